"""Real processes that reach each other over IPv6 alone."""

import socket
from contextlib import ExitStack

import pytest

from perdure.status_ports import listen
from perdure.transport import SCHEDULER, Identity
from tests.support.certificates import Authority
from tests.support.cluster import (
    ClusterSidecar,
    SchedulerProcess,
    await_even_placement,
    start_together,
    state_store,
)
from tests.support.http import call
from tests.support.raw_worker import RawWorker, timer
from tests.support.servers import HOST, Redis, free_port
from tests.support.waiting import eventually

LOOPBACK = "::1"


class Scheduler(SchedulerProcess):
    def _command(self):
        command = [part for part in super()._command() if "--etcd" not in part]
        return [*command, "--in-memory", f"--listen-address={LOOPBACK}"]

    def _serving(self):
        return call(self.healthz_port, "GET", "/healthz", host=LOOPBACK).status == 200


class Sidecar(ClusterSidecar):
    """As in a pod: it listens for its peers on the address that it advertises."""

    def _command(self):
        return [part for part in super()._command() if "internal-grpc-listen" not in part]


def test_two_replicas_run_a_workflow_with_a_timer(tmp_path):
    authority, public_port = Authority(tmp_path / "authority"), free_port()
    with ExitStack() as stack:
        scheduler = Scheduler(tmp_path / "scheduler", [], tls=authority.issue(SCHEDULER))
        stack.enter_context(scheduler)
        redis = stack.enter_context(Redis(tmp_path / "redis", bind=f"{HOST} {LOOPBACK}"))
        first, second = sidecars = [
            Sidecar(
                tmp_path / name,
                [f"[{LOOPBACK}]:{scheduler.port}"],
                tls=authority.issue(Identity("default", "orders")),
                components=[state_store("state.redis", redisHost=f"[{LOOPBACK}]:{redis.port}")],
                env={"DAPR_HOST_IP": LOOPBACK},
            )
            for name in "ab"
        ]
        first.flags = [f"--dapr-public-port={public_port}", "--dapr-public-listen-address=0.0.0.0"]
        for sidecar in sidecars:
            stack.push(sidecar)
        start_together(sidecars)
        await_even_placement(sidecars)
        assert f"[{LOOPBACK}]:{first.internal_port}" in first.logs
        assert call(public_port, "GET", "/v1.0/healthz", host=LOOPBACK).status == 204
        assert first.metric("schedulers_connected") == 1

        # Every shard goes to the replica with the worker, so the other has to forward its call.
        with RawWorker(f"[{LOOPBACK}]:{first.grpc_port}") as worker:
            eventually(lambda: second.placement == (0, 2))
            turn = worker.begin()
            turn.answer(timer(1))
            worker.turn()
            path = f"/v1.0/workflows/dapr/{turn.instance_id}/terminate"
            assert call(second.http_port, "POST", path, host=LOOPBACK).status == 202


@pytest.mark.parametrize("everywhere", ["0.0.0.0", "::", "[::]"])
def test_a_port_on_every_interface_answers_in_both_families(everywhere):
    with listen(everywhere, 0, "--port") as server:
        for host in HOST, LOOPBACK:
            socket.create_connection((host, server.getsockname()[1]), timeout=5).close()
