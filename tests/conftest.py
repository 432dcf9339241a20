import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.deployment import LAYOUTS, Pool  # noqa: E402


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    with Pool(tmp_path_factory) as pool:
        yield pool


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def bare(pool, layout):
    """A shared deployment with no instances and no workers. The test connects its own."""
    from tests.support.hub import Hub  # Only the tests that use the SDK pay for importing it.

    with pool.borrow(layout, "bare", periods={"health_ping_interval": "200ms"}) as deployment:
        yield deployment
        deployment.await_workers(0)
        with Hub(deployment.address) as hub:
            for instance_id in hub.ids():
                hub.terminate(instance_id)
            for instance_id in hub.ids():
                hub.purge(instance_id)
