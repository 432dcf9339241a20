"""Work goes on, once, while the cluster changes under it."""

import itertools
import re
from contextlib import ExitStack

import pytest

from perdure.placement import SHARD_COUNT, shard_of
from tests.support import app
from tests.support.app import probe
from tests.support.cluster import await_even_placement, start_together
from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, new_id, only
from tests.support.raw_worker import RawWorker, finish, task
from tests.support.sdk import Client, workers
from tests.support.waiting import eventually

both_paths = pytest.mark.parametrize("fast_path", [False, True], ids=["default", "fast"])

SLEEPERS = 20
NAP = 15
"""Seconds. Long enough to start every workflow and wipe etcd on a busy machine."""


def jobs_created(cluster):
    counts = re.findall(r"jobs_created_total\S* (\S+)$", cluster.schedulers[0].metrics(), re.M)
    return sum(float(count) for count in counts if count[0].isdigit())


def test_timers_and_retention_outlive_a_wipe_of_etcd(cluster, replica):
    settings = {
        "periods": {"sweep_interval": "1h"},
        "workflow": {
            "stateRetentionPolicy": {"completed": "2s", "terminated": f"{NAP}s", "failed": "1h"}
        },
    }
    apps = [
        Deployment(replica(app_id=name, fast_path=name == "fast", **settings) for _ in range(2))
        for name in ("default", "fast")
    ]
    start_together([sidecar for each in apps for sidecar in each.sidecars])
    with ExitStack() as stack:
        for each in apps:
            stack.enter_context(workers(each, app.register))
            await_even_placement(each.sidecars)
        clients = [stack.enter_context(Client(each.address)) for each in apps]
        failed, passing = {}, {}
        for client in clients:
            failed[client] = client.start("fail", "no")
            client.terminate_workflow(terminated := client.start("wait"))
            passing[client] = [terminated, *(client.start("sleep", NAP) for _ in range(SLEEPERS))]
        eventually(lambda: jobs_created(cluster) >= 2 * len(apps) + len(apps) * SLEEPERS)

        cluster.etcd.kill()
        for client in clients:
            statuses = [client.status(instance_id) for instance_id in passing[client]]
            assert statuses == ["TERMINATED"] + ["RUNNING"] * SLEEPERS
        cluster.etcd.wipe()

        for each, client in zip(apps, clients, strict=True):
            for instance_id in passing[client]:
                client.reaches(instance_id, None)
            assert (
                each.metric("execution_count", workflow_name="sleep", status="success") == SLEEPERS
            )
            assert list(client.iter_workflow_instance_ids()) == [failed[client]]


@both_paths
@pytest.mark.sampled
def test_a_new_replica_starts_no_second_body(cluster, replica, fast_path):
    old, new = (replica(fast_path=fast_path, periods={"janitor_period": "3s"}) for _ in range(2))
    # An owner keeps its lowest shards, so the last one moves.
    ids = (new_id() for _ in itertools.count())
    instance_id = next(each for each in ids if shard_of(each) == SHARD_COUNT - 1)

    def heartbeat():
        of_instance = f"convert_from(instance_id, 'UTF8') = '{instance_id}'"
        return int(
            cluster.postgres.sql(f"SELECT max(heartbeat) FROM perdure_claims WHERE {of_instance}")
            or 0
        )

    old.start()
    gate = new_id("gate")
    with workers(Deployment([old]), app.register), Hub(old.grpc_address) as hub, probe.closed(gate):
        hub.start("call", ["held", gate], instance_id)
        probe.holds(gate)
        new.start()
        with workers(Deployment([new]), app.register):
            await_even_placement([old, new])
            # Six heartbeats are three janitor periods, and an unrenewed claim lasts for two.
            first = eventually(heartbeat)
            eventually(lambda: heartbeat() >= first + 6 or probe.inside[gate] > 1)
            probe.open(gate)

            assert hub.output(instance_id) == gate
            assert probe.inputs(instance_id) == [gate]
            assert len(only(hub.history(instance_id), "taskCompleted")) == 1
            eventually(lambda: new.metric("execution_count", status="success") == 1)
            eventually(lambda: not heartbeat())


@both_paths
def test_a_worker_may_report_to_another_sidecar(replica, fast_path):
    giver, other = (
        replica(fast_path=fast_path, features=["WorkflowsClusteredDeployment"]) for _ in range(2)
    )
    start_together([giver, other])
    with RawWorker(giver.grpc_address) as worker, Hub(other.grpc_address) as elsewhere:
        eventually(lambda: (giver.placement, other.placement) == ((SHARD_COUNT, 2), (0, 2)))
        turn = worker.begin()
        turn.answer(task(1), via=elsewhere)
        activity = worker.activity()
        activity.answer("first", via=elsewhere)
        last = worker.turn(turn.instance_id)
        activity.answer("second", via=elsewhere)
        last.answer(finish("done"), via=elsewhere)

        assert elsewhere.output(turn.instance_id) == "done"
        history = elsewhere.history(turn.instance_id)
        assert [done.result.value for done in only(history, "taskCompleted")] == ['"first"']
        assert kinds(history).count("taskScheduled") == 1
        assert worker.rest() == []
