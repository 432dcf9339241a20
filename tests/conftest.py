from contextlib import closing

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.cluster import Cluster  # noqa: E402
from tests.support.deployment import CLUSTERED, EMBEDDED, SERVERS, Pool  # noqa: E402


def layout_of(item):
    return item.callspec.params.get("layout") if hasattr(item, "callspec") else None


def is_async(item):
    return item.callspec.params.get("client") == "async"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests on a cluster run last, a layout at a time, and all in one xdist worker."""
    # The two clients make the same calls, so only the cheapest layouts run with both.
    spare = {i for i in items if layout_of(i) not in (None, *EMBEDDED) and is_async(i)}
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]
    items.sort(key=lambda item: layout_of(item) if layout_of(item) in CLUSTERED else "")
    for item in items:
        if layout_of(item) in CLUSTERED or item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Even an idle cluster takes time from the tests that follow."""
    pool = item.funcargs and item.funcargs.get("pool")
    try:
        return (yield)
    finally:
        if pool and layout_of(item) in CLUSTERED and layout_of(nextitem) not in CLUSTERED:
            pool.retire(CLUSTERED)
            SERVERS.end(Cluster)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    with closing(SERVERS), Pool(tmp_path_factory) as pool:
        yield pool


@pytest.fixture(params=EMBEDDED)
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
