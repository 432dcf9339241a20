import uuid
from pathlib import Path

import pytest

from perdure_sidecar.stores.opening import open_store
from tests.support.servers import PgBouncer, Postgres, Redis


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One xdist worker runs this directory, so that the shared servers start only once."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("stores"))


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """Shared, so a test that harms its server starts one of its own."""
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(tmp_path_factory, postgres):
    with PgBouncer(tmp_path_factory.mktemp("pgbouncer"), postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
async def opened(tmp_path):
    """Opens stores, by default for an app that only this test uses, and closes them afterwards."""
    stores, own_app = [], f"app-{uuid.uuid4()}"

    async def open_one(kind, *, app_id=own_app, namespace="default", version="v1", **metadata):
        data_dir = metadata.pop("data_dir", tmp_path / "data")
        lowered = {key.lower(): str(value) for key, value in metadata.items()}
        store = await open_store(
            kind, lowered, version=version, data_dir=data_dir, namespace=namespace, app_id=app_id
        )
        stores.append(store)
        return store

    yield open_one
    for store in stores:
        await store.close()


@pytest.fixture
def component(request, tmp_path):
    """The type and metadata of the store that the test's parameter names."""
    match request.param:
        case "memory":
            return "state.in-memory", {}
        case "sqlite":
            return "state.sqlite", {"connectionstring": str(tmp_path / "state.db")}
        case "postgres" | "pgbouncer":
            server = request.getfixturevalue(request.param)
            return "state.postgresql", {"connectionstring": server.connection_string}
        case "redis":
            return "state.redis", {"redishost": request.getfixturevalue("redis").address}


@pytest.fixture
def connect(component, opened):
    kind, metadata = component
    return lambda **options: opened(kind, **(metadata | options))
