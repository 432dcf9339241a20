"""The ways to deploy Perdure that the SDK tests run against.

To run them against another, add an entry to `LAYOUTS`: a context manager that takes a directory
and `Sidecar`'s keyword arguments, and yields a started `Deployment`.
"""

import itertools
import json
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection

from tests.support.cluster import Cluster, await_even_placement, start_together, state_store
from tests.support.servers import HOST, Redis
from tests.support.sidecar import Sidecar, sum_of
from tests.support.waiting import TIMEOUT_SECONDS, eventually


class Deployment:
    """The sidecars of one app."""

    def __init__(self, sidecars):
        self.sidecars = list(sidecars)
        self.app_id = self.sidecars[0].app_id
        self.fast_path = self.sidecars[0].fast_path
        self.address = self.sidecars[0].grpc_address
        """Where clients connect."""

    @property
    def logs(self):
        return "".join(sidecar.logs for sidecar in self.sidecars)

    def samples(self):
        return [sample for sidecar in self.sidecars for sample in sidecar.samples()]

    def metric(self, name, /, **labels):
        return sum_of(self.samples(), name, labels)

    def connected_workers(self):
        return sum(_workflows(sidecar).get("connectedWorkers", 0) for sidecar in self.sidecars)

    def await_workers(self, count):
        eventually(lambda: self.connected_workers() == count)

    def restart(self, **settings):
        """Kills every sidecar, changes `Sidecar`'s attributes, and starts them again."""
        for sidecar in self.sidecars:
            sidecar.kill()
            vars(sidecar).update(settings)
        start_together(self.sidecars)


class ClusterDeployment(Deployment):
    def await_workers(self, count):
        super().await_workers(count)
        # Shards follow the workers, which connect one at a time.
        if count and count % len(self.sidecars) == 0:
            await_even_placement(self.sidecars)


def _workflows(sidecar):
    connection = HTTPConnection(HOST, sidecar.http_port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/v1.0/metadata")
        return json.load(connection.getresponse()).get("workflows", {})
    finally:
        connection.close()


@contextmanager
def embedded(directory, **settings):
    with Sidecar(directory, **settings) as sidecar:
        yield Deployment([sidecar])


class SharedServers:
    """Started on first use. Each deployment on them has an app id of its own."""

    def __init__(self):
        self._running = {}
        self._numbers = itertools.count(1)

    def get(self, kind, near, **options):
        if kind not in self._running:
            directory = near.with_name(f"servers-{next(self._numbers)}")
            self._running[kind] = kind(directory, **options).__enter__()
        return self._running[kind]

    def end(self, *kinds):
        for kind in kinds:
            if server := self._running.pop(kind, None):
                server.close()

    def close(self):
        self.end(*self._running)

    def new_app_id(self):
        return f"orders-{next(self._numbers)}"


SERVERS = SharedServers()


@contextmanager
def on_redis(directory, **settings):
    """With the Component that `dapr init` writes, and a server that keeps no append-only file."""
    redis = SERVERS.get(Redis, directory, appendonly="no")
    store = state_store("state.redis", redisHost=f"localhost:{redis.port}", redisPassword="")
    app_id = SERVERS.new_app_id()
    with embedded(directory, app_id=app_id, components=[store], **settings) as deployment:
        yield deployment


@contextmanager
def clustered(directory, **settings):
    cluster = SERVERS.get(Cluster, directory, etcd_members=3, schedulers=3, tls=True)
    app_id = SERVERS.new_app_id()
    sidecars = [cluster.sidecar(directory / name, app_id=app_id, **settings) for name in "abc"]
    with ExitStack() as stack:
        for sidecar in sidecars:
            stack.push(sidecar)
        start_together(sidecars)
        await_even_placement(sidecars)
        yield ClusterDeployment(sidecars)


EMBEDDED = {
    "default": partial(embedded, fast_path=False),
    "fast": partial(embedded, fast_path=True),
}
ONE_SIDECAR = EMBEDDED | {
    "redis-default": partial(on_redis, fast_path=False),
    "redis-fast": partial(on_redis, fast_path=True),
}
CLUSTERED = {
    "cluster-default": partial(clustered, fast_path=False),
    "cluster-fast": partial(clustered, fast_path=True),
}
LAYOUTS = ONE_SIDECAR | CLUSTERED

IDLE_CLUSTERED_DEPLOYMENTS = 3
"""Each is three processes that keep up their heartbeats."""


class Pool(ExitStack):
    """Deployments that tests share, since starting a process costs more than most tests do."""

    def __init__(self, tmp_path_factory):
        super().__init__()
        self._new_directory = tmp_path_factory.mktemp
        self._deployments = {}
        """With the stack that ends each, and the least recently used first."""
        self.callback(self.retire, LAYOUTS)

    def retire(self, layouts, keep=0):
        keys = [key for key in self._deployments if key[0] in layouts]
        with ExitStack() as ending:
            for key in keys[: max(0, len(keys) - keep)]:
                ending.push(self._deployments.pop(key)[1])

    @contextmanager
    def borrow(self, layout, purpose, *, prepare=None, **settings):
        """`prepare(deployment)` is a context manager that lasts as long as the deployment."""
        key = layout, purpose
        if key not in self._deployments:
            directory = self._new_directory(f"{layout}-{purpose}")
            with ExitStack() as stack:
                deployment = stack.enter_context(LAYOUTS[layout](directory, **settings))
                if prepare:
                    stack.enter_context(prepare(deployment))
                self._deployments[key] = deployment, stack.pop_all()
        deployment, _ = self._deployments[key] = self._deployments.pop(key)
        self.retire(CLUSTERED, keep=IDLE_CLUSTERED_DEPLOYMENTS)
        earlier = [len(sidecar.logs) for sidecar in deployment.sidecars]
        yield deployment
        # pytest shows this only for a test that failed.
        for sidecar, start in zip(deployment.sidecars, earlier, strict=True):
            print(sidecar.logs[start:][-6000:])
