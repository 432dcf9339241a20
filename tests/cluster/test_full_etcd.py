"""An etcd that jobs have filled recovers by itself, and no workflow is lost meanwhile."""

import asyncio
import re
from contextlib import suppress

from perdure.clock import SystemClock
from perdure.instants import after
from perdure.jobs import Job, JobKey
from perdure.transport import Identity
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.protocol import Put, StorageFull, Transaction
from tests.support import app
from tests.support.cluster import Cluster
from tests.support.deployment import Deployment
from tests.support.sdk import Client, workers
from tests.support.waiting import eventually

QUOTA = 2 << 20
NAP = 4


async def fill(endpoints):
    """With the jobs of an app that has gone, which no sidecar will ever delete."""
    kv, gone = EtcdKeyValue(endpoints, deadline=30), Identity("default", "gone")
    next_week = after(SystemClock().now(), 7 * 86_400)
    with suppress(StorageFull):
        for batch in range(10_000):
            jobs = [Job(JobKey(f"{batch}-{n}", "timer"), "x" * 500, next_week) for n in range(50)]
            puts = [Put(layout.job_key(gone, job.key), layout.encode_job(job)) for job in jobs]
            await kv.commit(Transaction([], puts))
        raise AssertionError("etcd never filled.")
    await kv.close()


def test_it_recovers_and_a_restarted_sidecar_joins_and_fires_its_timer(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.etcd.settings["quota_backend_bytes"] = QUOTA
    with cluster:
        [scheduler], [sidecar] = cluster.schedulers, cluster.start_sidecars(1)
        deployment = Deployment([sidecar])
        with workers(deployment, app.register), Client(sidecar.grpc_address) as client:
            sleeper = client.start("sleep", NAP)
            client.reaches(sleeper, "RUNNING")
        # Stopped, so that etcd is as full as jobs can make it before the scheduler sees that.
        sidecar.stop()
        scheduler.stop()
        asyncio.run(fill(cluster.etcd.endpoints))

        scheduler.launch()
        sidecar.start()
        with workers(deployment, app.register), Client(sidecar.grpc_address) as client:
            client.output(sleeper)
            client.run("sleep", 1)
        assert scheduler._serving()
        assert "its jobs were deleted" in scheduler.logs

        def measured(name):
            found = re.search(rf"^perdure_scheduler_{name} (\S+)", scheduler.metrics(), re.M)
            return float(found[1]) if found else 0

        assert measured("etcd_full_total") >= 1
        eventually(lambda: 0 < measured("etcd_size_bytes") < QUOTA / 2)
