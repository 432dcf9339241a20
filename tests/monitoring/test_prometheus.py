"""A real Prometheus scrapes a real sidecar, with the alerts and the dashboard that Helm renders."""

import json
import re

import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb

from tests.support.chart import IMAGE, render
from tests.support.http import call
from tests.support.prometheus import Prometheus
from tests.support.raw_worker import RawWorker, finish, task
from tests.support.servers import HOST
from tests.support.sidecar import METRIC_PREFIX, Sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("prometheus")

VARIABLES = {
    "$namespace": "default",
    "$app_id": "orders",
    "$__rate_interval": "5m",
    "$__range": "1h",
}
NEED_MORE = {
    *("Undelivered", "Calls from other apps", "Schedule runs", "Signature failures"),
    *("Backlog at the schedulers", "Partitions", "Reminders", "etcd's size"),
}
"""The panels that stay empty without a cluster, a schedule, a policy or signing."""


@pytest.fixture(scope="module")
def chart():
    return render(IMAGE, values={"monitoring": {"prometheusRule": True, "grafanaDashboard": True}})


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    """Set so that even a short workflow meets a limit, a suggestion and offload."""
    directory = tmp_path_factory.mktemp("sidecar")
    root = {"name": "rootPath", "value": str(directory / "blobs")}
    blobs = {"apiVersion": "dapr.io/v1alpha1", "kind": "Component", "metadata": {"name": "blobs"}}
    with Sidecar(
        directory,
        fast_path=True,
        features=["WorkflowsFastPathWithLimits", "WorkflowPayloadOffload"],
        workflow={
            "activityConcurrencyLimits": [{"name": "step", "maxConcurrent": 10}],
            "historySize": {"suggestRatio": 0.00001},
            "payloadOffload": {"component": "blobs", "threshold": "1Ki"},
        },
        components=[blobs | {"spec": {"type": "bindings.localstorage", "metadata": [root]}}],
        periods={"reaper_scan_interval": "250ms"},
    ) as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, chart, sidecar):
    groups = chart["PrometheusRule/perdure-alerts"]["spec"]["groups"]
    directory = tmp_path_factory.mktemp("prometheus")
    with Prometheus(directory, f"{HOST}:{sidecar.metrics_port}", groups) as prometheus:
        eventually(lambda: prometheus.query("up == 1"))
        yield prometheus


def run_a_workflow(worker, status="COMPLETED"):
    turn = worker.begin(value="x" * 2000)
    turn.answer(task(1))
    worker.activity().answer(failureDetails=pb.TaskFailureDetails(errorType="Declined"))
    worker.turn().answer(finish(status=status))
    if status == "FAILED":
        worker.turn().answer()  # The replay that checks the code before a failure is committed.
    worker.finished(turn.instance_id)


def test_each_alert_fires_on_its_fault_and_not_before(sidecar, prometheus):
    def firing(count):
        return eventually(lambda: len(found := prometheus.firing()) >= count and found)

    with RawWorker(sidecar.grpc_address) as worker:
        run_a_workflow(worker)
        # The rules have been evaluated since a scrape that saw healthy work.
        folded = f'{METRIC_PREFIX}completions_fold_count{{status="folded"}}'
        eventually(lambda: prometheus.query(f"increase({folded}[5m] offset 1s) > 0"))
        assert prometheus.firing() == {}

        # The worker is lost while its turn holds an activity's outcome.
        worker.begin().answer(task(1))
        worker.activity().answer()
        worker.turn()
    assert list(firing(1)) == ["PerdureFoldedCompletionsRefused"]

    # The sidecar crashes while a turn and an activity are with a worker.
    with RawWorker(sidecar.grpc_address) as worker:
        worker.turn().answer(task(2))
        worker.activity()
        worker.begin()
        sidecar.kill()
    sidecar.start()
    with RawWorker(sidecar.grpc_address) as worker:
        alerts = firing(3)
        for item in (worker.take(), worker.take()):
            worker.terminate(item.instance_id)
    assert sorted(alerts) == [
        "PerdureActivityDispatchLost",
        "PerdureFoldedCompletionsRefused",
        "PerdureJanitorRescuedWorkflow",
    ]
    assert all(a["app_id"] == "orders" and "orders" in a["summary"] for a in alerts.values())


def test_a_stall_starts_the_wait_of_an_alert_that_names_its_reason(sidecar, prometheus):
    def reasons():
        pending = prometheus.query('ALERTS{alertname="PerdureWorkflowsStalled"}')
        return [labels["reason"] for labels, _ in pending]

    assert reasons() == []
    with RawWorker(sidecar.grpc_address) as worker:
        turn = worker.begin()
        turn.answer(finish(status="STALLED"))
        assert eventually(reasons) == ["VERSION_NOT_AVAILABLE"]
        worker.terminate(turn.instance_id)
    eventually(lambda: not reasons())


@pytest.fixture(scope="module")
def dashboard(chart):
    [text] = chart["ConfigMap/perdure-dashboard"]["data"].values()
    return json.loads(text)


def filled(expression):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], expression)


def test_the_dashboard_names_only_metrics_that_the_sidecar_registers(dashboard, sidecar):
    exposed = call(sidecar.metrics_port, "GET", "/metrics").body
    registered = {
        f"{name}_bucket" if kind == "histogram" else name
        for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)$", exposed)
    }
    named = set(re.findall(r"dapr_runtime_\w+", json.dumps(dashboard)))
    assert named
    assert named - registered <= {f"{METRIC_PREFIX}signature_failure_count"}


def test_every_query_of_the_dashboard_finds_series(dashboard, sidecar, prometheus):
    def empty_panels():
        empty = []
        for panel in dashboard["panels"]:
            for target in panel.get("targets", ()):
                series = prometheus.query(filled(target["expr"].removesuffix(" or vector(0)")))
                legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
                if not any(legend <= labels.keys() for labels, _ in series):
                    empty.append(panel["title"])
        return empty

    with RawWorker(sidecar.grpc_address) as worker:

        def all_have_data():
            for status in ("COMPLETED", "FAILED"):
                run_a_workflow(worker, status)
            assert set(empty_panels()) == NEED_MORE
            return True

        eventually(all_have_data)

    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        [(labels, _)] = prometheus.query(filled(selector))
        assert labels[label] == VARIABLES[f"${variable['name']}"]
