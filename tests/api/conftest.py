from functools import partial

import pytest

from tests.support.http import call
from tests.support.hub import Hub
from tests.support.raw_worker import RawWorker
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


def shared_sidecar(tmp_path_factory, fast_path):
    directory = tmp_path_factory.mktemp("api")
    with Sidecar(directory, fast_path=fast_path, flags=["--max-body-size", "64Ki"]) as sidecar:
        yield sidecar
    assert "level=error" not in sidecar.logs


@pytest.fixture(scope="session")
def default_sidecar(tmp_path_factory):
    yield from shared_sidecar(tmp_path_factory, False)


@pytest.fixture(scope="session")
def fast_sidecar(tmp_path_factory):
    yield from shared_sidecar(tmp_path_factory, True)


@pytest.fixture
def sidecar(request):
    """Shared, with a body limit of 64 KiB. Each test finds it with no instance and no worker."""
    sidecar = request.getfixturevalue(getattr(request, "param", "fast") + "_sidecar")
    yield sidecar
    eventually(lambda: not call(sidecar.http_port, "GET", "/v1.0/metadata").body["workflows"])
    with Hub(sidecar.grpc_address) as hub:
        for instance_id in hub.ids():
            hub.purge(instance_id, force=True)


def pytest_generate_tests(metafunc):
    if "worker" in metafunc.fixturenames:
        metafunc.parametrize("sidecar", ["default", "fast"], indirect=True)


@pytest.fixture
def http(sidecar):
    return partial(call, sidecar.http_port)


@pytest.fixture
def hub(sidecar):
    with Hub(sidecar.grpc_address) as hub:
        yield hub


@pytest.fixture
def worker(sidecar, http):
    """A test that takes a worker runs on both paths."""
    with RawWorker(sidecar.grpc_address) as worker:
        eventually(lambda: http("GET", "/v1.0/metadata").body["workflows"])
        yield worker
