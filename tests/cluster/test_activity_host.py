"""An app that only hosts activities needs no durable store."""

import shutil

import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.cluster import start_together, state_store
from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, new_id
from tests.support.sdk import Client, workers


@pytest.mark.parametrize(
    ("fast_path", "stores"),
    [(False, []), (True, [state_store("state.in-memory")])],
    ids=["default-no store", "fast-in memory"],
)
def test_an_activity_runs_again_when_its_apps_sidecar_is_replaced(
    replica, app_id, fast_path, stores
):
    caller, callee = replica(fast_path=fast_path), replica(app_id=f"{app_id}-host")
    callee.components, gate = stores, new_id("gate")
    start_together([caller, callee])
    with (
        workers(Deployment([caller]), app.register),
        workers(Deployment([callee]), app.register),
        probe.closed(gate),
        Client(caller.grpc_address) as client,
        Hub(caller.grpc_address) as hub,
    ):
        instance_id = client.start("call_in_app", [callee.app_id, "held", gate])
        probe.holds(gate)
        callee.kill()
        if not stores:
            shutil.rmtree(callee.data_dir)
        callee.start()

        probe.holds(gate, 2)
        probe.open(gate)
        assert client.output(instance_id) == gate
        assert kinds(hub.history(instance_id)).count("taskCompleted") == 1
