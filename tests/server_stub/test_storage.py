import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, text

from server_stub.routes.context import Server
from server_stub.serving import prepare
from server_stub.storage import Storage
from server_stub.storage.tables import Table
from workunits.errors import InputError


def test_the_migrations_give_the_declared_schema(tmp_path):
    storage = Storage(tmp_path)
    prepare(tmp_path, Server(storage))
    with storage.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []
        for table in Table.metadata.tables.values():
            declared = {str(c.sqltext) for c in table.constraints if isinstance(c, CheckConstraint)}
            stored = inspect(connection).get_check_constraints(table.name)
            assert {check["sqltext"] for check in stored} == declared


def test_secrets_are_private_stay_across_restarts_and_are_stored_hashed(tmp_path):
    server = Server(Storage(tmp_path))
    token, invite = prepare(tmp_path, server)
    assert prepare(tmp_path, server) == (token, invite)
    assert (tmp_path / "admin.token").stat().st_mode & 0o077 == 0
    assert all(token.encode() not in path.read_bytes() for path in tmp_path.glob("project.*"))


def test_a_newer_database_is_refused(tmp_path):
    server = Server(Storage(tmp_path))
    prepare(tmp_path, server)
    with server.storage.database.writing() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(InputError, match=r"revision 999.*Upgrade mlcrunch"):
        prepare(tmp_path, server)
