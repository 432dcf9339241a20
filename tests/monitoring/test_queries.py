"""The chart's alerts and the KEDA example's query, in a real Prometheus, on samples set by hand.

The tests of each fault check that it changes its metric.
"""

from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric

from tests.support.chart import IMAGE, render
from tests.support.prometheus import Prometheus
from tests.support.servers import HOST
from tests.support.sidecar import METRIC_PREFIX
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("prometheus")

KEDA = Path(__file__).parents[2] / "examples" / "keda" / "orders.yaml"
APP = {"namespace": "default", "app_id": "orders"}


def series(name, **labels):
    return name, tuple(labels.items())


def of_sidecar(name, **labels):
    return series(METRIC_PREFIX + name, **APP, **labels)


def of_scheduler(name, number=0, **labels):
    return series(name, pod=f"perdure-scheduler-{number}", **labels)


def backlog(state, number=0, **labels):
    return of_scheduler("dapr_scheduler_workflow_backlog", number, state=state, **APP | labels)


def partitions(*counts):
    return {of_scheduler("perdure_scheduler_partitions", n): c for n, c in enumerate(counts)}


LEADER = of_scheduler("dapr_scheduler_placement_leader")
ETCD_SIZE = of_scheduler("perdure_scheduler_etcd_size_bytes")
ETCD_FULL = of_scheduler("perdure_scheduler_etcd_full_total")
OPERATOR = series("process_start_time_seconds", pod="perdure-operator-5d-x")
MEMBERS = [series("etcd_server_has_leader", pod=f"perdure-etcd-{number}") for number in range(3)]
HEALTHY = {
    **partitions(11, 11, 10),
    **dict.fromkeys([LEADER, OPERATOR, *MEMBERS], 1),
    ETCD_SIZE: 1 << 30,
    ETCD_FULL: 0,
    of_sidecar("state_store_reachable"): 1,
    of_sidecar("state_store_full"): 0,
    of_sidecar("schedulers_connected"): 3,
    of_sidecar("backlog_oldest_wait_seconds"): 30,
    of_sidecar("state_commit_count"): 5,
    of_sidecar("signature_failure_count"): 0,
}


class Samples:
    """What the one target exports. A value of None leaves a series out."""

    def __init__(self):
        self.values = HEALTHY

    def collect(self):
        families = {}
        for (name, labels), value in self.values.items():
            if value is not None:
                family = families.setdefault(name, Metric(name, "", "unknown"))
                family.add_sample(name, dict(labels), value)
        return families.values()


@pytest.fixture(scope="module")
def groups():
    chart = render(IMAGE, values={"monitoring": {"prometheusRule": True, "grafanaDashboard": True}})
    return chart["PrometheusRule/perdure-alerts"]["spec"]["groups"]


@pytest.fixture(scope="module")
def given(tmp_path_factory, groups):
    """Changes the healthy samples, and returns Prometheus once it has scraped the change."""
    samples, registry, changes = Samples(), CollectorRegistry(), 0
    registry.register(samples)
    server, _ = start_http_server(0, HOST, registry)

    def given(values):
        nonlocal changes
        changes += 1
        samples.values = HEALTHY | values | {series("changes"): changes}
        eventually(lambda: prometheus.query(f"changes == {changes}"))
        return prometheus

    try:
        target = f"{HOST}:{server.server_port}"
        with Prometheus(tmp_path_factory.mktemp("prometheus"), target, groups) as prometheus:
            yield given
    finally:
        server.shutdown()
        server.server_close()


SCALING = {
    "idle": ({backlog("running"): 0, backlog("limited"): 0}, [0]),
    "another app's work": ({backlog("due", app_id="mail"): 4}, [0]),
    "no replica": ({backlog("due"): 2, backlog("due", 2): 3, backlog("undelivered"): 4}, [9]),
    "only limited work": ({backlog("limited"): 500}, [1]),
    "busy": ({backlog("running"): 8, backlog("waiting"): 50, backlog("limited"): 500}, [59]),
    "a scheduler has just failed": (partitions(11, 11, None), []),
    "work is known all the same": (partitions(11, 11, None) | {backlog("due"): 2}, [2]),
    "no leader": ({LEADER: 0}, []),
    "work between two scrapes": ({of_sidecar("state_commit_count"): 6}, [1]),
}


def test_the_keda_query_is_zero_only_when_the_app_is_known_to_be_idle(given):
    query = yaml.safe_load(KEDA.read_text())["spec"]["triggers"][0]["metadata"]["query"]
    found = {
        case: [value for _, value in given(values).query(query)]
        for case, (values, _) in SCALING.items()
    }
    assert found == {case: expected for case, (_, expected) in SCALING.items()}


# Those that look back in time come last, since they stay raised.
FAULTS = [
    ({backlog("waiting"): 50, backlog("running"): 1}, []),
    ({backlog("limited"): 50}, []),
    ({backlog("due", 1): 1}, ["BacklogUnserved"]),
    ({backlog("undelivered"): 1, backlog("running", app_id="mail"): 1}, ["BacklogUnserved"]),
    ({backlog("waiting"): 1, backlog("running"): 0}, ["BacklogUnserved"]),
    ({of_sidecar("backlog_oldest_wait_seconds"): 601}, ["BacklogOld"]),
    ({of_sidecar("state_store_reachable"): 0}, ["StateStoreUnreachable"]),
    ({of_sidecar("state_store_full"): 1}, ["StateStoreFull"]),
    ({of_sidecar("schedulers_connected"): 2}, ["SidecarMissesScheduler"]),
    (partitions(16, 16, None) | {of_sidecar("schedulers_connected"): 2}, ["SchedulerReplicaDown"]),
    (partitions(0, 0, 0), ["SchedulerReplicaDown", "SchedulerUnavailable"]),
    ({LEADER: 0}, ["SchedulerUnavailable"]),
    (partitions(None, None, None), ["SchedulerReplicaDown", "SchedulerUnavailable"]),
    ({MEMBERS[1]: None}, ["EtcdMemberDown"]),
    ({ETCD_SIZE: 1.7 * 2**30}, ["EtcdSpaceLow"]),
    ({OPERATOR: None}, ["OperatorDown"]),
    ({series("perdure_operator_pods_without_sidecar"): 2}, ["PodsWithoutSidecar"]),
    ({series("perdure_operator_authority_waiting"): 2}, ["AuthorityReplacementWaiting"]),
    ({of_sidecar("stalled_instances", reason="PATCH_MISMATCH"): 1}, ["WorkflowsStalled"]),
    ({of_sidecar("stalled_instances", reason="HISTORY_TAMPERED"): 1}, ["HistoryTampered"]),
    ({of_sidecar("schedule_problem_count"): 1}, ["ScheduleProblem"]),
    ({ETCD_FULL: 1}, ["EtcdFull"]),
    ({of_sidecar("signature_failure_count"): 1}, ["EtcdFull", "HistoryTampered"]),
]


def test_each_fault_raises_its_alert_and_no_other(given, groups):
    rules = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    for values, expected in [({}, []), *FAULTS]:
        prometheus = given(values)
        raised = [name for name, expression in rules.items() if prometheus.query(expression)]
        assert sorted(raised) == [f"Perdure{name}" for name in expected], values

    # A real sidecar raises the first group's.
    tested = {f"Perdure{name}" for _, names in FAULTS for name in names}
    assert rules.keys() - tested == {rule["alert"] for rule in groups[0]["rules"]}


def test_the_manual_explains_each_alert(groups):
    page = (KEDA.parents[2] / "docs" / "guides" / "production.md").read_text()
    explained = [line.split("`")[1] for line in page.splitlines() if line.startswith("| `Perdure")]
    assert sorted(explained) == sorted(r["alert"] for group in groups for r in group["rules"])
