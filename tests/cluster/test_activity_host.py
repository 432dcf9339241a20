"""An app that only hosts activities needs no durable store."""

import shutil
from contextlib import ExitStack

from tests.support import app
from tests.support.app import probe
from tests.support.cluster import start_together, state_store
from tests.support.deployment import Deployment
from tests.support.hub import new_id
from tests.support.sdk import Client, workers


def test_an_activity_runs_again_when_its_apps_sidecar_is_replaced(replica, app_id):
    """Both paths and both kinds of callee share one wait for the old sidecars' leases."""
    callers = [replica(app_id=f"{app_id}-{fast}", fast_path=fast) for fast in (False, True)]
    without_store, in_memory = callees = [replica(app_id=f"{app_id}-{n}") for n in ("a", "b")]
    without_store.components, in_memory.components = [], [state_store("state.in-memory")]
    start_together([*callers, *callees])
    with ExitStack() as stack:
        for sidecar in (*callers, *callees):
            stack.enter_context(workers(Deployment([sidecar]), app.register))
        stack.enter_context(probe.closed(gate := new_id("gate")))
        clients = [stack.enter_context(Client(caller.grpc_address)) for caller in callers]
        calls = [
            (client, client.start("call_in_app", [callee.app_id, "held", gate]))
            for client in clients
            for callee in callees
        ]
        probe.holds(gate, len(calls))
        for callee in callees:
            callee.kill()
        shutil.rmtree(without_store.data_dir)
        start_together(callees)

        probe.holds(gate, 2 * len(calls))
        probe.open(gate)
        for client, instance_id in calls:
            assert client.output(instance_id) == gate
            assert client.kinds(instance_id).count("taskCompleted") == 1
