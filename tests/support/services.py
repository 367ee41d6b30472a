"""A place for one test's project: a folder, or a database and a bucket of its own."""

import os
import secrets
from contextlib import contextmanager

import pytest
from sqlalchemy import make_url

from server_stub.storage import Location


@contextmanager
def location_on(kind, folder):
    folder.mkdir()
    if kind == "sqlite":
        yield Location(folder=folder)
        return
    database, store = (os.environ.get(f"MLCRUNCH_TEST_{name}") for name in ("DATABASE", "STORE"))
    if not (database and store):
        pytest.skip("needs PostgreSQL and an S3 server: run it through .ci/with-services")
    import psycopg

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        url = make_url(database).set(database=name).render_as_string(hide_password=False)
        yield Location(folder=folder, database=url, store=f"{store}/{name}")
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
