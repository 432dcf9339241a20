"""A sidecar on a store that has no room still purges."""

import resource

from redis import Redis as Client

from tests.support import app
from tests.support.cluster import state_store
from tests.support.deployment import Deployment
from tests.support.hub import Hub, refused
from tests.support.sdk import workers
from tests.support.servers import HOST, Redis
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


def plant_trees(sidecar, hub, value):
    """A finished parent with a child, and a running one with children of two generations."""
    with workers(Deployment([sidecar]), app.register):
        hub.start("parent", {"workflow": "echo", "input": value, "instance_id": "child"}, "done")
        hub.start("leave_children", [2, 2], "running")
        assert hub.output("done") == value
        for child in ("2-0", "2-1", "1-0", "1-1"):
            hub.reaches(f"running-{child}", "RUNNING")


def purge_trees(hub):
    assert hub.purge("done", recursive=True) == 2
    assert hub.purge("running", recursive=True, force=True) == 5


def test_redis_over_its_memory_limit(tmp_path):
    with Redis(tmp_path / "redis") as server, Client(HOST, server.port) as raw:
        sidecar = Sidecar(
            tmp_path,
            components=[state_store("state.redis", redisHost=server.address)],
            workflow={"stateRetentionPolicy": {"terminated": "2s"}},
        )
        with sidecar, Hub(sidecar.grpc_address) as hub:
            plant_trees(sidecar, hub, "small")
            hub.terminate(hub.start("wait", instance_id="expiring"))
            raw.config_set("maxmemory", 1)
            with refused("UNAVAILABLE", "out of memory"):
                hub.start("echo")
            assert sidecar.metric("state_store_full") == 1

            purge_trees(hub)
            eventually(lambda: hub.ids() == [])
            eventually(lambda: not raw.keys("*:entries:[0123]:*"))
            raw.config_set("maxmemory", 0)
            hub.start("echo")
            assert sidecar.metric("state_store_full") == 0


def test_sqlite_when_no_file_can_grow(tmp_path):
    with Sidecar(tmp_path) as sidecar, Hub(sidecar.grpc_address) as hub:
        plant_trees(sidecar, hub, "x" * 500_000)
        log = (sidecar.data_dir / "state.db-wal").stat().st_size
        resource.prlimit(
            sidecar.pid, resource.RLIMIT_FSIZE, (log + 100_000, resource.RLIM_INFINITY)
        )
        with refused("UNAVAILABLE", "disk"):
            for _ in range(100):
                hub.start("echo", "x" * 200_000)
        purge_trees(hub)
