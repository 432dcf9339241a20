from pathlib import Path

import pytest

from perdure_sidecar.importing import importer
from tests.importing import dapr_stores
from tests.support import servers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One xdist worker runs this directory, so that the shared servers start only once."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("importing"))


@pytest.fixture(autouse=True)
def _no_quiet_period(monkeypatch):
    monkeypatch.setattr(importer, "QUIET_SECONDS", 0)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with servers.Postgres(tmp_path_factory.mktemp("postgres"), fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with servers.Redis(tmp_path_factory.mktemp("redis"), appendonly="no") as server:
        yield server


@pytest.fixture(params=dapr_stores.KINDS)
def dapr(request, tmp_path):
    """A store as daprd left it. A parameter may add a table's name, as in `sqlite:orders`."""
    kind, *table = request.param.split(":")
    if kind == "sqlite":
        return dapr_stores.Sqlite(tmp_path / "dapr.db", *table)
    if kind == "redis":
        return dapr_stores.Redis(request.getfixturevalue("redis"))
    return dapr_stores.Postgres(request.getfixturevalue("postgres"), kind[-2:], *table)
