"""Sidecars that relay to the stand-in for daprd, or under `make e2e-dapr` to the real one."""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.daprd import STAND_IN, Daprd, EchoApp
from tests.support.grpc_servers import SERVERS
from tests.support.http import call
from tests.support.hub import Hub
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

PROGRAM = (real,) if (real := os.environ.get("PERDURE_TEST_DAPRD")) else STAND_IN


def pytest_collection_modifyitems(items):
    for item in items:
        if {"over_grpc", "over_http"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.xdist_group("relay"))


@contextmanager
def beside(directory, program=PROGRAM, *, daprd_flags=(), token="", flags=(), **settings):
    with ExitStack() as stack:
        daprd = Daprd(directory / "daprd", program, token=token, flags=daprd_flags)
        settings |= {"flags": [*daprd.sidecar_flags, *flags], "env": {"DAPR_API_TOKEN": token}}
        sidecar = Sidecar(directory, fast_path=True, **settings)
        stack.callback(lambda: print(sidecar.logs[-6000:]))
        stack.callback(sidecar.kill)
        sidecar.launch()
        stack.enter_context(daprd)
        eventually(lambda: "sidecar is ready" in sidecar.logs)
        hub = stack.enter_context(Hub(sidecar.grpc_address, [("grpc.max_metadata_size", 1 << 20)]))
        yield SimpleNamespace(
            sidecar=sidecar, daprd=daprd, hub=hub, http=partial(call, sidecar.http_port)
        )
        assert "level=error" not in sidecar.logs


@pytest.fixture
def pair(tmp_path):
    """Starts a sidecar and a daprd of the test's own."""
    with ExitStack() as stack:
        yield lambda *program, **settings: stack.enter_context(
            beside(tmp_path, *program, **settings)
        )


@pytest.fixture(scope="session")
def with_echo_app(tmp_path_factory):
    """A daprd calls its app over one protocol. The stand-in answers both by itself."""
    pairs = {}

    def start(protocol, server):
        directory, flags = tmp_path_factory.mktemp("relay"), []
        if PROGRAM != STAND_IN:
            app = stack.enter_context(EchoApp(directory / "app"))
            flags = [f"--app-protocol={protocol}", f"--app-port={app.ports[protocol]}"]
        flags += ["--max-body-size=16Mi", "--read-buffer-size=64Ki"]
        started = stack.enter_context(
            beside(directory, daprd_flags=flags, flags=["--grpc-server", server])
        )
        eventually(lambda: started.http("GET", "/v1.0/healthz").status == 204)
        return started

    def get(protocol, server="native"):
        key = PROGRAM != STAND_IN and protocol, server
        if key not in pairs:
            pairs[key] = start(protocol, server)
        return pairs[key]

    with ExitStack() as stack:
        yield get


@pytest.fixture(params=SERVERS)
def over_grpc(request, with_echo_app):
    return with_echo_app("grpc", request.param)


@pytest.fixture
def over_http(with_echo_app):
    return with_echo_app("http")
