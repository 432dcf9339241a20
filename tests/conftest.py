import os
import zlib
from contextlib import closing

import pytest

pytest.register_assert_rewrite("tests.support")
# Starting a server as another user forks. gRPC would restart its threads in the child, and those
# can abort it before it runs the server. This has to be set before gRPC is imported.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.support.cluster import Cluster  # noqa: E402
from tests.support.deployment import CLUSTERED, EMBEDDED, SERVERS, Pool  # noqa: E402
from tests.support.kubernetes import ApiServer  # noqa: E402
from tests.support.scale import FULL  # noqa: E402


def layout_of(item):
    return item.callspec.params.get("layout") if hasattr(item, "callspec") else None


def variant_of(item):
    client = item.callspec.params.get("client", "sync")
    return item.parent, item.originalname, client, layout_of(item)


def is_spare(item, variants):
    """Usually both paths run on SQLite. The cluster gets one of them, and Redis the other."""
    parent, name, client, layout = variant_of(item)
    if client == "async" and layout not in EMBEDDED:
        return True  # The two clients make the same calls.
    if FULL or (client == "sync" and layout in EMBEDDED):
        return False
    # By file, whose tests then share one deployment, and keep their paths when others are added.
    heads = (zlib.crc32(item.path.name.encode()) + layout.startswith("redis")) % 2
    kept = layout.replace("fast", "default") if heads else layout.replace("default", "fast")
    return kept != layout and (parent, name, client, kept) in variants


def left_to_the_full_run(items):
    """A sampled test keeps one case, chosen by its name, and on a cluster only if it has to be."""
    cases = {}
    for item in items:
        if item.get_closest_marker("sampled"):
            cases.setdefault((item.parent, item.originalname), []).append(item)
    left = {item for item in items if item.get_closest_marker("full_only")}
    for each in cases.values():
        each.sort(key=lambda item: (layout_of(item) in CLUSTERED, zlib.crc32(item.name.encode())))
        left.update(each[1:])
    return left


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of a layout run together in one xdist worker, so its deployments start once."""
    variants = {variant_of(item) for item in items if layout_of(item)}
    spare = {item for item in items if layout_of(item) and is_spare(item, variants)}
    if not FULL:
        spare |= left_to_the_full_run([item for item in items if item not in spare])
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]
    items.sort(key=lambda item: (layout_of(item) in CLUSTERED, layout_of(item) or ""))
    for item in items:
        if layout_of(item) in CLUSTERED or item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif layout_of(item):
            item.add_marker(pytest.mark.xdist_group(layout_of(item)))
        elif item.path.parent.name == "dashboard":
            item.add_marker(pytest.mark.xdist_group("dashboard"))
            item.add_marker(pytest.mark.timeout(900))  # The first may have to install Chromium.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Even an idle deployment takes time from the tests that follow."""
    pool = item.funcargs and item.funcargs.get("pool")
    try:
        return (yield)
    finally:
        if pool and layout_of(item) != layout_of(nextitem):
            pool.retire([layout_of(item)])
            if layout_of(nextitem) not in CLUSTERED:
                SERVERS.end(Cluster)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    with closing(SERVERS), Pool(tmp_path_factory) as pool:
        yield pool


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """Shared: mark tests `xdist_group("kubernetes")`, and give each `api_server.namespace()`."""
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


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
