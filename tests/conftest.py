import os

import pytest
from hypothesis import settings

from tests.support.builders import ROOT
from tests.support.live import live_server
from tests.support.programs import Programs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLCRUNCH_HOME", str(tmp_path / "own-home"))
    for name in ("MLCRUNCH_SERVER", "MLCRUNCH_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def programs(tmp_path, cache):
    owned = Programs(tmp_path, cache)
    yield owned
    owned.close()


@pytest.fixture
def live(tmp_path):
    with live_server(tmp_path / "project") as server:
        yield server


@pytest.fixture
def real_data():
    """Other people's files, which are no part of the repository."""
    folder = ROOT / os.environ.get("MLCRUNCH_TEST_DATA", "../shared/data")
    if not (folder / "usps.h5").exists():
        pytest.skip("set MLCRUNCH_TEST_DATA to a folder with the data of examples/README.md")
    return folder.resolve()
