"""These tests share deployments, so they use unique ids and never assume an empty store."""

from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import app
from tests.support.deployment import LAYOUTS
from tests.support.hub import Hub, new_id
from tests.support.sdk import Client, workers


@pytest.fixture(params=LAYOUTS)
def layout(request, pool):
    """The pool ends whatever servers the layout starts."""
    return request.param


@pytest.fixture
def shared(pool, layout):
    """Borrows the deployment kept for a purpose, with the app's workers connected."""
    prepare = partial(workers, register=app.register)
    with ExitStack() as stack:
        yield lambda purpose, **settings: stack.enter_context(
            pool.borrow(layout, purpose, prepare=prepare, **settings)
        )


@pytest.fixture
def deployment(shared):
    """With default settings. Modules that need others override this."""
    return shared("app")


@pytest.fixture
def deploy(layout, tmp_path_factory):
    """Starts a deployment, without workers, that is this test's alone."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            LAYOUTS[layout](tmp_path_factory.mktemp(layout), **settings)
        )


@pytest.fixture(params=["sync", "async"])
def client(request, deployment):
    with Client(deployment.address, request.param) as client:
        yield client


@pytest.fixture
def sync_client(deployment):
    """For scenarios too heavy to run with both clients."""
    with Client(deployment.address) as client:
        yield client


@pytest.fixture
def hub(deployment):
    with Hub(deployment.address) as hub:
        yield hub


@pytest.fixture
def gate():
    """The name of a closed gate: the `held` activity waits at it until `probe.open(gate)`."""
    name = new_id("gate")
    with app.probe.closed(name):
        yield name
