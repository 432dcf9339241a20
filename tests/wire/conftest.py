from contextlib import ExitStack

import pytest

from tests.support.hub import Hub
from tests.support.raw_worker import RawWorker


@pytest.fixture(params=["default", "fast"])
def layout(request):
    """These tests are about one sidecar and its streams."""
    return request.param


@pytest.fixture
def connect(bare):
    """Connects a raw worker, and returns once the sidecar has its stream."""
    with ExitStack() as stack:
        workers = []

        def connect(**options):
            workers.append(stack.enter_context(RawWorker(bare.address, **options)))
            bare.await_workers(sum(worker.ended_with is None for worker in workers))
            return workers[-1]

        yield connect


@pytest.fixture
def worker(connect):
    return connect()


@pytest.fixture
def hub(bare):
    with Hub(bare.address) as hub:
        yield hub
