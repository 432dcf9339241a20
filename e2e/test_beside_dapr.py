"""Perdure in pods that Dapr injects too, with substitutes for Dapr's injector and for daprd."""

import base64
import json
import re
import sys

import pytest

from e2e import manifests
from e2e.cluster import (
    APP_IMAGE,
    CONTROL_PLANE,
    ROOT,
    Namespace,
    container_names,
    container_statuses,
    eventually,
    is_ready,
    name_of,
    run,
)
from perdure.transport import Identity
from tests.support import dapr_injector
from tests.support.certificates import Authority

SUPPORT = ROOT / "tests" / "support"
IMPORTING = ROOT / "tests" / "importing"
ENABLED = {"perdure.io/enabled": "true", "perdure.io/sidecar-cpu-request": "50m"}
NATIVE = {"dapr.io/enable-native-sidecar": "true"}
WEBHOOKS = {"first": "dapr-sidecar-injector", "last": "z-dapr-sidecar-injector"}
"""Kubernetes calls webhooks in the order of their names. A pod's label `dapr` chooses one."""


def upgrade(beside_dapr):
    release = "perdure", "charts/perdure", "--namespace", CONTROL_PLANE.name
    run("helm", "upgrade", *release, "--reuse-values", f"--set=besideDapr={beside_dapr}", "--wait")


class Apps(Namespace):
    def ask(self, pod, *arguments):
        return json.loads(self.kubectl("exec", pod, "--", "python", "beside.py", *arguments))

    def perdure(self, app_id, *arguments):
        command = sys.executable, "-m", "perdure_cli", "workflow", *arguments
        return run(*command, "-k", "-n", self.name, "-a", app_id)


def for_dapr(described, annotations=(), order="first"):
    """Takes a pod, a Deployment or a Job."""
    metadata = described["spec"].get("template", described)["metadata"]
    metadata["annotations"] |= dict(annotations)
    metadata.setdefault("labels", {})["dapr"] = order
    return described


def install_injector(apps, directory):
    host, port = f"injector.{apps.name}.svc", dapr_injector.PORT
    files = Authority(directory).issue(Identity(apps.name, "injector"), hosts=[host])
    data = {"tls.crt": files.cert.read_text(), "tls.key": files.key.read_text()}
    programs = manifests.programs(
        SUPPORT / "upstream.py", SUPPORT / "dapr_injector.py", IMPORTING / "app.py"
    )
    programs["data"] |= data
    server = manifests.pod("injector", "python", "dapr_injector.py", *data, APP_IMAGE)
    server["metadata"]["labels"] = {"app": "injector"}
    server["spec"]["terminationGracePeriodSeconds"] = 1
    service = {"selector": {"app": "injector"}, "ports": [{"port": 443, "targetPort": port}]}
    apps.apply(programs, server, manifests.resource("v1", "Service", "injector", spec=service))
    for order, name in WEBHOOKS.items():
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        webhook = {
            "name": "sidecar-injector.dapr.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "failurePolicy": "Ignore",
            "objectSelector": {"matchLabels": {"dapr": order}},
            "rules": [rule | {"operations": ["CREATE"]}],
            "clientConfig": {
                "service": {"namespace": apps.name, "name": "injector"},
                "caBundle": base64.b64encode(files.ca.read_bytes()).decode(),
            },
        }
        kind = "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"
        apps.apply(manifests.resource(*kind, name, webhooks=[webhook]))


@pytest.fixture(scope="module")
def apps(quick_start, tmp_path_factory):
    apps = Apps("beside").create()
    try:
        install_injector(apps, tmp_path_factory.mktemp("injector"))
        upgrade("true")
        pubsub = {"type": "pubsub.kafka", "version": "v1", "metadata": []}
        apps.apply(
            *manifests.state_store("database"),
            manifests.resource("dapr.io/v1alpha1", "Component", "events", spec=pubsub),
        )
        trial = for_dapr(manifests.pod("trial", app_id="trial"), ENABLED, "last")
        eventually(lambda: apps.admitted(trial))
        yield apps
    finally:
        apps.kubectl("delete", "mutatingwebhookconfigurations", *WEBHOOKS.values())
        apps.kubectl("delete", "namespace", apps.name, "--wait=false")
        upgrade("false")


def test_only_pods_that_ask_get_perdure_and_never_without_their_daprd(apps):
    def admitted(annotations, order="first"):
        pod = for_dapr(manifests.pod("trial", app_id="trial"), annotations, order)
        return container_names(apps.admitted(pod))

    assert admitted({}) == ["app", "daprd"]
    assert admitted({}, order="never") == ["app"]
    assert admitted(ENABLED | {"dapr.io/enabled": ""}) == ["daprd", "app"]
    with pytest.raises(AssertionError, match="Dapr's injector did not add daprd"):
        admitted(ENABLED, order="never")


@pytest.mark.parametrize(
    ("order", "annotations", "containers"),
    [("first", {}, ["app", "daprd", "perdure"]), ("last", NATIVE, ["daprd", "perdure", "app"])],
    ids=["ordinary", "native"],
)
def test_activities_reach_daprd_at_the_usual_ports_even_while_the_pod_stops(
    apps, order, annotations, containers
):
    name, token = f"dapr-{order}", {"name": "DAPR_API_TOKEN", "value": "sesame"}
    annotations = ENABLED | annotations | {"dapr.io/api-token-secret": "token"}
    worker = manifests.deployment(name, 1, "python", "beside.py", "work", app_id=name)
    worker["spec"]["template"]["spec"]["containers"][0]["env"] = [token]
    secret = manifests.resource("v1", "Secret", "token", stringData={"token": token["value"]})
    apps.apply(secret, for_dapr(worker, annotations, order))
    [pod] = apps.wait_for_pods(name, 1)
    first = name_of(pod)
    assert container_names(pod) == containers

    assert apps.ask(first, "output", apps.ask(first, "start", "early")) == first
    [listed] = json.loads(apps.perdure(name, "list", "-o", "json"))
    assert listed["name"] == "checkout"
    assert "without a daprd" not in apps.kubectl("logs", first, "-c", "perdure")

    apps.ask(first, "start", "late", first)
    eventually(lambda: "waiting for the pod to end" in apps.kubectl("logs", first))
    apps.kubectl("delete", "pod", first, "--wait=false")
    apps.kubectl("exec", first, "--", "touch", "/tmp/ending")
    [second] = apps.wait_for_pods(name, 1)
    assert apps.ask(name_of(second), "output", "late") == first
    apps.kubectl("delete", "deployment", name, "--wait=false")


def test_jobs_finish_as_they_do_on_dapr(apps):
    jobs = {"job-native": (NATIVE, ""), "job-shutdown": ({}, "and shut down")}
    for name, (annotations, ending) in jobs.items():
        job = manifests.job(name, "python", "beside.py", "work_once", ending, app_id=name)
        apps.apply(for_dapr(job, ENABLED | annotations))

    for name in jobs:
        apps.kubectl("wait", f"job/{name}", "--for=condition=Complete", "--timeout=180s")
        [pod] = apps.pods(name)
        assert json.dumps(name_of(pod)) in apps.kubectl("logs", name_of(pod)).splitlines()


def test_an_import_waits_for_daprs_last_pod_and_happens_once(apps):
    def instances():
        listed = json.loads(apps.perdure("shop", "list", "-o", "json"))
        return {each["instanceID"]: each["runtimeStatus"] for each in listed}

    def imported():
        query = "select count(*) from perdure_instances where instance_id = 'timer-far'"
        return int(Namespace("default").kubectl(*psql, "-At", "-c", query))

    def waiting_pod():
        [event] = apps.get("events", "--field-selector=reason=ImportWaiting")["items"] or [None]
        assert event
        assert "strategy: Recreate" in event["message"]
        assert name_of(old) in event["message"]
        return apps.get("pod", event["involvedObject"]["name"])

    rows = (IMPORTING / "dumps" / "daprd-postgres-v2.sql").read_text()
    rows = rows.replace("dapr.internal.default.", f"dapr.internal.{apps.name}.")
    psql = "exec", "-i", "postgres-0", "--", "psql", "--set=ON_ERROR_STOP=1"
    Namespace("default").kubectl(*psql, stdin=rows)
    expected = json.loads((IMPORTING / "dumps" / "instances.json").read_text())
    worker = manifests.deployment("orders", 2, "python", "app.py", app_id="shop")
    worker["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 6
    worker["spec"]["template"]["spec"]["containers"][0]["env"] = [
        {"name": "RUNS", "value": "/tmp/runs"}
    ]
    apps.apply(for_dapr(worker, {"perdure.io/sidecar-cpu-request": "50m"}))
    old, _ = apps.wait_for_pods("orders", 2)

    guide = (ROOT / "docs" / "guides" / "kubernetes-beside-dapr.md").read_text()
    patch = re.search(r"kubectl patch deployment orders --patch '(.*?)'", guide, re.DOTALL)[1]
    apps.kubectl("patch", "deployment/orders", "--patch", re.sub(r".*strategy.*", "", patch))
    waiting = eventually(waiting_pod)
    assert not is_ready(waiting)
    assert "strategy: Recreate" in apps.kubectl("logs", name_of(waiting), "-c", "perdure")
    assert imported() == 0

    apps.kubectl("patch", "deployment/orders", "--patch", patch)
    apps.kubectl("rollout", "status", "deployment/orders", "--timeout=240s")
    for pod in apps.wait_for_pods("orders", 2):
        assert container_statuses(pod)["perdure"]["restartCount"] == 0
    assert imported() == 1
    apps.perdure("shop", "raise-event", "event/go", "-x", '"a"')
    ends = {each["id"]: each["finalStatus"] for each in expected}
    unaided = ["timer-past", "mid-activity", "inbox", "inbox-terminate", "failed", "event"]
    eventually(lambda: {(id_, ends[id_]) for id_ in unaided} <= instances().items())
    assert instances().keys() == ends.keys()

    apps.perdure("shop", "purge", "completed")
    apps.apply(for_dapr(manifests.pod("stray", app_id="shop")))
    apps.kubectl("delete", "pods", "--selector=app=orders")
    apps.wait_for_pods("orders", 2)
    assert instances().keys() == ends.keys() - {"completed"}
