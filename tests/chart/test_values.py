"""The values that size the control plane and fit it to a cluster's rules."""

import shutil
import subprocess

import pytest
import yaml

from tests.chart.test_network_policies import PRODUCTION, RESTRICTED
from tests.compatibility.trees import RELEASE
from tests.support.chart import CHART, IMAGE, container_of, flags_of, pod_of, render

OPERATOR, SCHEDULER, ETCD = WORKLOADS = (
    "Deployment/perdure-operator",
    "StatefulSet/perdure-scheduler",
    "StatefulSet/perdure-etcd",
)
MONITORING = {"monitoring": {"podMonitor": True, "prometheusRule": True, "grafanaDashboard": True}}


def hosts(addresses):
    return [address.split(".")[0].rpartition("/")[2] for address in addresses.split(",")]


@pytest.mark.parametrize(("schedulers", "members"), [(1, 5), (5, 1)])
def test_everything_follows_the_numbers_of_replicas(schedulers, members):
    sizes = {"scheduler": {"replicas": schedulers}, "etcd": {"replicas": members}}
    objects = render(IMAGE, values=sizes | MONITORING)
    operator, scheduler, etcd = (flags_of(objects[name]) for name in WORKLOADS)

    assert [objects[name]["spec"]["replicas"] for name in WORKLOADS[1:]] == [schedulers, members]
    assert operator["--scheduler-replica-count"] == scheduler["--replica-count"] == str(schedulers)
    told = hosts(operator["--scheduler-host-address"])
    assert told == [f"perdure-scheduler-{number}" for number in range(schedulers)]
    names = [f"perdure-etcd-{number}" for number in range(members)]
    assert hosts(scheduler["--etcd-endpoints"]) == hosts(etcd["--initial-cluster"]) == names
    groups = objects["PrometheusRule/perdure-alerts"]["spec"]["groups"]
    rules = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    assert rules["PerdureSchedulerReplicaDown"].endswith(f">= {schedulers})")
    assert rules["PerdureEtcdMemberDown"].endswith(f">= {members})")


def test_the_first_releases_values_alone_give_what_the_defaults_do(tmp_path):
    """`--reuse-values` leaves out every key that has been added since."""
    old = subprocess.check_output(["git", "show", f"{RELEASE}:./values.yaml"], cwd=CHART)
    reused = shutil.copytree(CHART, tmp_path / "chart")
    (reused / "values.yaml").write_bytes(old)

    objects = render(IMAGE, values=MONITORING, chart=reused)

    assert objects == render(IMAGE, values=MONITORING)
    assert not [name for name in objects if name.startswith("NetworkPolicy/")]
    assert not [flag for flag in flags_of(objects[OPERATOR]) if "request" in flag]


def test_the_production_values_turn_on_policies_and_requests():
    objects = render(IMAGE, PRODUCTION, values=RESTRICTED)
    assert len([name for name in objects if name.startswith("NetworkPolicy/")]) == 3
    assert len([flag for flag in flags_of(objects[OPERATOR]) if "request" in flag]) == 2


def test_a_parent_charts_values_reach_every_pod():
    values = {
        "enabled": True,
        "podLabels": {"team": "platform", "app.kubernetes.io/component": "ignored"},
        "podAnnotations": {"example.com/note": 'a: "b"'},
        "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": 0},
        "securityContext": {"readOnlyRootFilesystem": False},
    }
    objects = render(IMAGE, values=values)
    for workload in (objects[name] for name in WORKLOADS):
        metadata, selector = workload["spec"]["template"]["metadata"], workload["spec"]["selector"]
        assert metadata["labels"] == selector["matchLabels"] | {"team": "platform"}
        assert metadata["annotations"] == values["podAnnotations"]
        security = pod_of(workload)["securityContext"]
        assert (security["runAsNonRoot"], security["fsGroup"]) == (True, 0)
        assert not {"runAsUser", "runAsGroup"} & security.keys()
        assert container_of(workload)["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": False,
            "capabilities": {"drop": ["ALL"]},
        }


def test_a_namespaces_editors_get_every_kind_and_its_viewers_no_components():
    objects = render(IMAGE)
    files = (CHART / "files" / "crds").glob("*.yaml")
    kinds = {yaml.safe_load(path.read_text())["spec"]["names"]["plural"] for path in files}

    def granted(role, verb):
        label = f"rbac.authorization.k8s.io/aggregate-to-{role}"
        return kinds & {
            resource
            for each in objects.values()
            if each["metadata"].get("labels", {}).get(label) == "true"
            for rule in each["rules"]
            for resource in rule["resources"]
            if verb in rule["verbs"]
        }

    assert granted("admin", "create") == granted("edit", "get") == kinds
    assert (granted("view", "get"), granted("view", "create")) == (kinds - {"components"}, set())


def test_no_gitops_tool_prunes_a_crd():
    for name, found in render(IMAGE).items():
        if name.startswith("CustomResourceDefinition/"):
            annotations = found["metadata"]["annotations"]
            assert annotations["argocd.argoproj.io/sync-options"] == "Prune=false,Delete=false"
            assert annotations["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
