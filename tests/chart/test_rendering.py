import re
import tomllib

import pytest
import typer
import yaml

from perdure_cli.main import app
from tests.support.chart import CHART, IMAGE, NAMESPACE, container_of, flags_of, pod_of, render
from tests.support.kubernetes import CommandFailed

OPERATOR = "Deployment/perdure-operator"
SCHEDULER = "StatefulSet/perdure-scheduler"
ETCD = "StatefulSet/perdure-etcd"
WEBHOOK = "MutatingWebhookConfiguration/perdure-sidecar-injector"

SELECTOR = {
    "matchLabels": {"workflows": "true"},
    "matchExpressions": [
        {"key": "tier", "operator": "NotIn", "values": ["a", "b"]},
        {"key": "team", "operator": "Exists"},
        {"key": "example.com/legacy", "operator": "DoesNotExist"},
    ],
}
TUNED = {
    "image": {"tag": "1.10", "pullPolicy": "Never"},
    "imagePullSecrets": [{"name": "pull"}],
    "crds": {"install": False},
    "namespaceSelector": SELECTOR,
    "clusterDomain": "corp.internal",
    "log": {"level": "debug", "json": True},
    "nodeSelector": {"pool": "true"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
    "operator": {
        "nativeSidecar": False,
        "certificateLifetime": "1h30m",
        "sidecarRequests": {"cpu": 0.1, "memory": 134217728},
    },
    "monitoring": {"podMonitor": True, "prometheusRule": True, "labels": {"release": "metrics"}},
}
both = pytest.mark.parametrize("values", [{}, TUNED], ids=["default", "tuned"])


def test_the_chart_has_the_version_of_the_package():
    version = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    assert container_of(render(IMAGE)[OPERATOR])["image"] == f"localhost:5000/perdure:{version}"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("image.repository=", "no Perdure image is published"),
        ("image.repository=perdure:dev", "Move that part to image.tag"),
        ("operator.replica=3", "'replica' not allowed"),
        ("operator.replicas=0", "/operator/replicas"),
        ("scheduler.replicas=0", "/scheduler/replicas"),
        ("etcd.replicas=2", "/etcd/replicas"),
        ("operator.certificateLifetime=1day", "/operator/certificateLifetime"),
        ("namespaceSelector.team=a", "'team' not allowed"),
        (
            "namespaceSelector.matchExpressions[0].key=a,"
            "namespaceSelector.matchExpressions[0].operator=In",
            "In and NotIn need values",
        ),
        ("etcd.external.endpoints={etcd}", "/etcd/external/endpoints/0"),
        ("etcd.external.userSecret=mine", "Set etcd.external.endpoints too"),
        ("etcd.external.tlsSecret=mine", "Set etcd.external.endpoints too"),
        ("etcd.external.tlsSecret=mine,etcd.external.endpoints={http://a:1}", "as HOST:PORT"),
    ],
)
def test_bad_values_are_refused(setting, message):
    with pytest.raises(CommandFailed, match=re.escape(message)):
        render(IMAGE, f"--set={setting}")


@both
@pytest.mark.parametrize("workload", [OPERATOR, SCHEDULER])
def test_the_command_takes_every_flag_and_listens_on_the_declared_ports(values, workload):
    container = container_of(render(IMAGE, values=values)[workload])
    name, *arguments = container["args"]
    command = typer.main.get_command(app).commands[name]
    # The certificates exist only in the pod, and the parser wants a file.
    arguments = [re.sub("=/var/run/.*", f"={__file__}", argument) for argument in arguments]
    given = command.make_context(name, arguments).params
    listening = {value for flag, value in given.items() if flag.endswith("port")}
    assert listening == {port["containerPort"] for port in container["ports"]}


@both
@pytest.mark.parametrize("workload", [OPERATOR, SCHEDULER, ETCD])
def test_a_service_and_a_budget_select_each_workload_alone(values, workload):
    objects = render(IMAGE, values=values)
    name = workload.split("/")[1]
    budget = objects[f"PodDisruptionBudget/{name}"]["spec"]
    assert budget["maxUnavailable"] == 1
    for selector in (
        objects[f"Service/{name}"]["spec"]["selector"],
        budget["selector"]["matchLabels"],
    ):
        assert [workload] == [
            other
            for other in (OPERATOR, SCHEDULER, ETCD)
            if selector.items() <= objects[other]["spec"]["template"]["metadata"]["labels"].items()
        ]


def test_each_pod_holds_only_its_own_credentials():
    objects = render(IMAGE)
    held = {
        name: (
            pod_of(objects[name]).get("automountServiceAccountToken", True),
            [v["secret"]["secretName"] for v in pod_of(objects[name])["volumes"] if "secret" in v],
        )
        for name in (OPERATOR, SCHEDULER, ETCD)
    }
    assert held == {
        OPERATOR: (True, []),
        SCHEDULER: (False, ["perdure-scheduler-tls", "perdure-scheduler-etcd-tls"]),
        ETCD: (False, ["perdure-etcd-tls"]),
    }


@pytest.mark.parametrize("workload", [SCHEDULER, ETCD])
def test_members_start_together_and_an_outage_restarts_none(workload):
    objects = render(IMAGE)
    spec = objects[workload]["spec"]
    assert (spec["replicas"], spec["podManagementPolicy"]) == (3, "Parallel")
    assert objects[f"Service/{spec['serviceName']}"]["spec"]["publishNotReadyAddresses"]
    assert "livenessProbe" not in container_of(objects[workload])


@pytest.mark.parametrize(
    ("tag", "prefix"),
    [("v3.5.21", "experimental-"), ("ours", "experimental-"), ("3.6.4-0", ""), ("v3.10.0", "")],
)
def test_etcds_renamed_flag_is_chosen_by_its_version(tag, prefix):
    etcd = render(IMAGE, values={"etcd": {"image": {"tag": tag}}})[ETCD]
    assert f"--{prefix}peer-skip-client-san-verification=true" in container_of(etcd)["args"]


def test_an_outside_etcds_password_stays_off_the_command_line():
    external = {"endpoints": ["a:2379"], "userSecret": "mine"}
    scheduler = container_of(render(IMAGE, values={"etcd": {"external": external}})[SCHEDULER])
    sources = {each["name"]: each["valueFrom"].get("secretKeyRef") for each in scheduler["env"]}
    assert sources["PERDURE_ETCD_PASSWORD"] == {"name": "mine", "key": "password"}
    assert sources["ETCD_USERNAME"] == {"name": "mine", "key": "username"}
    assert "--etcd-client-username=$(ETCD_USERNAME)" in scheduler["args"]


def test_a_new_image_leaves_etcd_running():
    assert render(IMAGE, "--set=image.tag=next")[ETCD]["spec"] == render(IMAGE)[ETCD]["spec"]


def test_values_reach_the_operator_and_the_webhook():
    objects = render(IMAGE, values=TUNED)
    domain = f"perdure-scheduler.{NAMESPACE}.svc.corp.internal"
    assert flags_of(objects[OPERATOR]) == {
        "--sidecar-image": "localhost:5000/perdure:1.10",
        "--sidecar-image-pull-policy": "Never",
        "--scheduler-host-address": ",".join(
            f"perdure-scheduler-{number}.{domain}:50006" for number in range(3)
        ),
        "--scheduler-replica-count": "3",
        "--no-native-sidecar": "",
        "--sidecar-cpu-request": "0.1",
        "--sidecar-memory-request": "134217728",
        "--certificate-lifetime": "1h30m",
        "--cluster-domain": "corp.internal",
        "--listen-address": "0.0.0.0",
        "--namespace-selector": "workflows=true,tier notin (a,b),team,!example.com/legacy",
        "--log-level": "debug",
        "--log-as-json": "",
    }
    assert objects[WEBHOOK]["webhooks"][0]["namespaceSelector"] == SELECTOR


@pytest.mark.parametrize("workload", [OPERATOR, SCHEDULER, ETCD])
def test_placement_values_reach_every_pod(workload):
    pod = pod_of(render(IMAGE, values=TUNED)[workload])
    for key in "imagePullSecrets", "nodeSelector", "tolerations", "priorityClassName":
        assert pod[key] == TUNED[key]


@pytest.mark.parametrize("secret", ["", "mine"])
def test_an_outside_etcd_replaces_the_charts(secret):
    external = {"endpoints": ["a:2379", "b:2379"], "tlsSecret": secret}
    objects = render(IMAGE, values={"etcd": {"external": external}})
    assert not [name for name in objects if "etcd" in name]
    flags = flags_of(objects[SCHEDULER])
    assert flags["--etcd-endpoints"] == "a:2379,b:2379"
    assert ("--etcd-cert" in flags) == bool(secret)
    mounted = [volume["secret"]["secretName"] for volume in pod_of(objects[SCHEDULER])["volumes"]]
    assert mounted[1:] == ([secret] if secret else [])


def test_the_crds_are_the_generated_ones_and_can_be_left_out():
    def specs(values):
        objects = render(IMAGE, values=values).values()
        return [found["spec"] for found in objects if found["kind"] == "CustomResourceDefinition"]

    files = sorted((CHART / "files" / "crds").glob("*.yaml"))
    assert len(files) == 3
    assert specs({}) == [yaml.safe_load(path.read_text())["spec"] for path in files]
    assert specs(TUNED) == []


def test_monitoring_is_optional_and_labelled():
    def monitoring(values):
        objects = render(IMAGE, values=values).values()
        return [found for found in objects if found["apiVersion"].startswith("monitoring.")]

    assert monitoring({}) == []
    assert [found["metadata"]["labels"]["release"] for found in monitoring(TUNED)] == [
        "metrics"
    ] * 4


def test_the_dashboard_is_optional_and_labelled_for_grafana():
    assert "ConfigMap/perdure-dashboard" not in render(IMAGE)
    values = {"monitoring": {"grafanaDashboard": True, "labels": {"release": "metrics"}}}
    found = render(IMAGE, values=values)["ConfigMap/perdure-dashboard"]
    labels = found["metadata"]["labels"]
    assert (labels["grafana_dashboard"], labels["release"]) == ("1", "metrics")
    assert found["data"] == {"perdure-workflows.json": (CHART / "files/dashboard.json").read_text()}


def test_the_alerts_and_the_dashboard_name_metrics_and_statuses_that_exist():
    groups = render(IMAGE, values=TUNED)["PrometheusRule/perdure-alerts"]["spec"]["groups"]
    expressions = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    panels = (CHART / "files" / "dashboard.json").read_text()
    metrics = re.findall(r"(?:dapr_runtime_workflow_|dapr_scheduler_|perdure_)(\w+)", expressions)
    metrics += re.findall(r"(?:dapr|perdure)_scheduler_(\w+)", panels)
    statuses = "|".join(re.findall(r'(?:status|state)=~?"(.*?)"', expressions)).split("|")
    parts = (CHART.parents[1] / part for part in ("sidecar", "scheduler", "operator"))
    source = "".join(path.read_text() for part in parts for path in part.rglob("*.py"))
    assert {"state_store_full", "workflow_backlog", "escalated", "due"} <= {*metrics, *statuses}
    assert [name for name in metrics + statuses if f'{name}"' not in source] == []
