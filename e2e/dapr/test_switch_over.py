"""Workflows that the real daprd has begun are imported and finished, or handed back to it."""

import sqlite3
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.importing.finishing import worker
from tests.support.cluster import ClusterSidecar, SchedulerProcess, state_store
from tests.support.dapr_cluster import DaprCluster
from tests.support.sdk import Client
from tests.support.servers import Etcd, Postgres
from tests.support.sidecar import PERDURE, Sidecar, clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually

APP = Path(__file__).with_name("switching_app.py")


class Site(DaprCluster):
    """Dapr's control plane, and the state store that all of its apps share."""

    def __init__(self, directory, daprd):
        super().__init__(directory, daprd)
        self.runs = directory / "runs"

    def on_daprd(self, stack, app_id, **variables):
        """Runs the app until `stack` closes, which kills it, and returns a client."""
        daprd = stack.enter_context(self.sidecar(app_id))
        stack.enter_context(worker(daprd.port, self.runs, APP, **variables))
        stack.callback(daprd.kill)
        return stack.enter_context(Client(daprd.address))

    def import_app(self, app_id):
        return subprocess.run(
            [*PERDURE, "import", "dapr", f"--app-id={app_id}", "--resources-path=resources"],
            cwd=self.directory,
            env=clean_environment(),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def ran(self):
        return sorted(self.runs.read_text().splitlines())


@pytest.fixture
def site(tmp_path, daprd):
    with Site(tmp_path, daprd) as site:
        yield site
    for log in tmp_path.glob("*/server-*.log"):
        print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")


def recorded(client, instance_id, kind):
    eventually(lambda: client.status(instance_id) and kind in client.kinds(instance_id))


def test_two_apps_switch_over_in_the_middle_of_their_workflows(site, tmp_path):
    postgres = site.enter_context(Postgres(tmp_path / "postgres"))
    site.start(state_store("state.postgresql", "v2", connectionString=postgres.connection_string))
    with ExitStack() as dapr:
        payments = site.on_daprd(dapr, "payments", HOLD="1")
        orders = site.on_daprd(dapr, "orders", HOLD="1")
        payments.start("approval", 1, instance_id="done")
        payments.raise_workflow_event("done", "go", data="early")
        payments.output("done")
        for name in ("order", "family", "stranded", "ticker"):
            orders.start(name, 5, instance_id=name)
        orders.start("approval", 7, instance_id="paused")
        for instance_id in ("paused", "order-approval", "family:0001"):
            recorded(orders, instance_id, "timerCreated")
        recorded(payments, "order-audit", "timerCreated")
        recorded(orders, "stranded", "executionStarted")
        # Its start stays in the inbox, and the result of its first activity follows that.
        eventually(lambda: postgres.sql("SELECT 1 FROM state WHERE key LIKE '%stranded||inbox-%1'"))
        orders.pause_workflow("paused")
        orders.raise_workflow_event("paused", "go", data="held")
        recorded(orders, "paused", "eventRaised")
        eventually(lambda: "order charge" in site.ran())

        refused = site.import_app("orders")
        assert refused.returncode == 1
        assert "are still changing" in refused.stderr
    site.runs.write_text("")

    for app_id, count in (("orders", 7), ("payments", 2)):
        done = site.import_app(app_id)
        assert done.stdout.endswith(f"Imported {count} workflows.\n"), done.stderr

    with ExitStack() as perdure:
        etcd = perdure.enter_context(Etcd(tmp_path))
        scheduler = SchedulerProcess(tmp_path / "perdure", [etcd.members[0].address])
        schedulers = [perdure.enter_context(scheduler).address]
        orders, payments, _ = (
            on_perdure(perdure, site, ClusterSidecar(tmp_path / a, schedulers, app_id=a))
            for a in ("orders", "payments", "late")
        )
        payments.raise_workflow_event("order-audit", "go")
        orders.raise_workflow_event("order-approval", "go", data="yes")
        orders.resume_workflow("paused")
        orders.terminate_workflow("family", recursive=True)

        assert orders.output("order") == [5, -5, ["orders"], [5, "yes"]]
        assert orders.output("paused") == [7, "held"]
        assert orders.output("stranded") == [1, 1]
        assert orders.output("ticker") is True
        assert payments.output("done") == [1, "early"]
        orders.reaches("family:0001", "TERMINATED")
        assert site.ran() == ["order charge", "stranded reserve"]
        orders.purge_workflow("order", recursive=True)
        assert (orders.status("order-approval"), payments.status("order-audit")) == (None, None)


def on_perdure(stack, site, sidecar):
    sidecar.components = [site.store]
    stack.enter_context(sidecar)
    stack.enter_context(worker(sidecar.grpc_port, site.runs, APP))
    return stack.enter_context(Client(sidecar.grpc_address))


def test_going_back_works_until_a_workflow_has_moved_on(site, tmp_path):
    site.start(state_store("state.sqlite", connectionString=str(tmp_path / "state.db")))
    with ExitStack() as dapr:
        orders = site.on_daprd(dapr, "orders")
        orders.start("approval", 3, instance_id="waiting")
        recorded(orders, "waiting", "timerCreated")
    assert site.import_app("orders").returncode == 0
    with ExitStack() as perdure:
        orders = on_perdure(perdure, site, Sidecar(tmp_path / "perdure", app_id="orders"))
        assert orders.status("waiting") == "RUNNING"

    with ExitStack() as dapr:
        orders = site.on_daprd(dapr, "orders")
        orders.raise_workflow_event("waiting", "go", data="back")
        assert orders.output("waiting") == [3, "back"]

    assert site.ran() == ["waiting reserve"]
    again = site.import_app("orders")
    assert again.returncode == 1
    assert "has changed in Dapr's store since it was imported" in again.stderr

    with closing(sqlite3.connect(tmp_path / "state.db")) as database, database:
        database.execute("UPDATE perdure_apps SET app_id = 'orders.old' WHERE app_id = 'orders'")
    assert site.import_app("orders").stdout.split()[2:4] == ["COMPLETED", "1"]
