"""The chart on a real API server. No pod runs there, so the tests start what they need of one."""

import json
import re
import shutil
import socket
import ssl
import sys
from base64 import b64decode
from contextlib import ExitStack
from functools import partial

import pytest
import yaml

from perdure.clock import SystemClock
from perdure.units import TRUE
from perdure_operator.annotations import is_enabled
from perdure_operator.inject.patch import LABEL
from perdure_operator.kube import connect
from perdure_operator.pki.keeper import Pki
from perdure_operator.settings import OperatorSettings
from tests.support.chart import CHART, IMAGE, NAMESPACE, container_of, pod_of, render
from tests.support.http import call
from tests.support.kubernetes import ApiServer, CommandFailed
from tests.support.server_install import program
from tests.support.servers import HOST, _run, _Server, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually

pytestmark = pytest.mark.xdist_group("chart")

WEBHOOK = (
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/perdure-sidecar-injector"
)
CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/configurations.dapr.io"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
APPS = f"/apis/apps/v1/namespaces/{NAMESPACE}"
WORKLOADS = (
    "Deployment/perdure-operator",
    "StatefulSet/perdure-scheduler",
    "StatefulSet/perdure-etcd",
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Not the shared server, since a release changes admission in every namespace."""
    with ApiServer(tmp_path_factory.mktemp("chart")) as server:
        server.namespace(NAMESPACE, {"pod-security.kubernetes.io/enforce": "restricted"})
        helm(server, "install")
        yield server


@pytest.fixture
async def certificates(cluster, tmp_path):
    """Written by the operator's code, with no rights but those that the chart grants."""
    async with connect(cluster.kubeconfig_for(NAMESPACE, "perdure-operator")) as kube:
        settings = OperatorSettings(namespace=NAMESPACE, work_dir=tmp_path)
        await Pki(kube, settings, SystemClock()).start()


def helm(server, verb, *flags, chart=CHART):
    return server.helm(verb, "perdure", chart, "-n", NAMESPACE, IMAGE, *flags)


def read(server, path):
    status, found = server.request("GET", path)
    assert status == 200, found
    return found


def try_pod(server, namespace, annotations):
    """Returns whether the webhook, which is down, was asked."""
    pod = {
        "metadata": {"name": "app", "annotations": annotations},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    }
    status, answer = server.request("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
    assert status == 201 or "failed calling webhook" in answer["message"], answer
    return status != 201


@pytest.mark.parametrize("workload", WORKLOADS)
def test_pods_are_admitted_as_restricted_while_the_operator_is_down(cluster, workload):
    rendered = render(IMAGE)[workload]
    spec = pod_of(rendered)
    for claim in rendered["spec"].get("volumeClaimTemplates", ()):
        name = claim["metadata"]["name"]
        spec["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    pod = {"metadata": {"name": "trial"}, "spec": spec}
    [container] = cluster.create(f"{CORE}/pods?dryRun=All", pod)["spec"]["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]


def test_only_pods_that_ask_for_a_sidecar_depend_on_the_webhook(cluster):
    namespace = cluster.namespace()
    eventually(lambda: try_pod(cluster, namespace, {"dapr.io/enabled": "true"}))
    spellings = (*TRUE, "True", " YES\n", "false", "", "0", "enabled")
    cases = [{"dapr.io/enabled": text} for text in spellings]
    cases += [
        {"dapr.io/enabled": daprs, "perdure.io/enabled": own}
        for daprs in ("true", "false")
        for own in (" Yes", "", "OFF")
    ]
    for annotations in None, {"a": "true"}, *cases:
        wanted = is_enabled({"metadata": {"annotations": annotations}})
        assert try_pod(cluster, namespace, annotations) == wanted, annotations


@pytest.mark.parametrize(
    ("verb", "resource", "namespace", "name", "allowed"),
    [
        ("get", "secrets", "shop", "database", True),
        ("list", "secrets", "shop", "", False),
        ("create", "secrets", "shop", "", False),
        ("update", "secrets", NAMESPACE, "perdure-etcd-tls", True),
        ("update", "secrets", NAMESPACE, "sh.helm.release.v1.perdure.v1", False),
        ("delete", "secrets", NAMESPACE, "perdure-ca", False),
        ("list", "pods", "shop", "", True),
        ("patch", "pods", "shop", "app", False),
        ("create", "pods/eviction", NAMESPACE, "perdure-etcd-2", True),
        ("create", "pods/eviction", NAMESPACE, "perdure-scheduler-0", False),
        ("patch", "configmaps", NAMESPACE, "perdure-ca-replacement", True),
        ("patch", "components.dapr.io", "shop", "store", False),
        ("patch", "configurations.dapr.io", "shop", "limits", False),
        ("patch", "mutatingwebhookconfigurations.admissionregistration.k8s.io", "", "other", False),
    ],
)
def test_the_operators_rights(cluster, verb, resource, namespace, name, allowed):
    resource, _, subresource = resource.partition("/")
    resource, _, group = resource.partition(".")
    asked = {
        "verb": verb,
        "group": group,
        "resource": resource,
        "subresource": subresource,
        "namespace": namespace,
        "name": name,
    }
    user = f"system:serviceaccount:{NAMESPACE}:perdure-operator"
    review = {"spec": {"user": user, "resourceAttributes": asked}}
    answer = cluster.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
    assert answer["status"]["allowed"] == allowed


@pytest.mark.usefixtures("certificates")
def test_upgrade_uninstall_and_reinstall_keep_what_users_have(cluster, tmp_path):
    shop, other = cluster.namespace(labels={"workflows": "perdure"}), cluster.namespace()
    store = {
        "type": "state.redis",
        "version": "v1",
        "metadata": [{"name": "redisHost", "value": "a:1"}],
    }
    kept = [CRD, f"{CORE}/secrets/perdure-ca"]
    for kind, spec in ("Configuration", {}), ("Component", store):
        path = f"/apis/dapr.io/v1alpha1/namespaces/{shop}/{kind.lower()}s"
        body = {"apiVersion": "dapr.io/v1alpha1", "kind": kind, "metadata": {"name": "mine"}}
        cluster.create(path, body | {"spec": spec})
        kept.append(f"{path}/mine")

    def identities():
        found = (read(cluster, path)["metadata"] for path in kept)
        return [(metadata["uid"], metadata.get("deletionTimestamp")) for metadata in found]

    def bundle():
        return read(cluster, WEBHOOK)["webhooks"][0]["clientConfig"]["caBundle"]

    before, trusted = identities(), bundle()
    etcd = read(cluster, f"{APPS}/statefulsets/perdure-etcd")["spec"]
    assert etcd["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Retain"

    newer = shutil.copytree(CHART, tmp_path / "newer")
    edit(newer / "Chart.yaml", lambda chart: chart.update(version="9.0.0", appVersion="9.0.0"))
    edit(
        newer / "files" / "crds" / "configurations.yaml",
        lambda crd: crd["spec"]["names"].update(shortNames=["newer"]),
    )
    notes = helm(
        cluster, "upgrade", "--set=namespaceSelector.matchLabels.workflows=perdure", chart=newer
    )
    assert "--selector 'workflows=perdure'" in notes
    assert read(cluster, CRD)["spec"]["names"]["shortNames"] == ["newer"]
    assert read(cluster, f"{APPS}/statefulsets/perdure-etcd")["spec"] == etcd
    assert (identities(), bundle()) == (before, trusted)
    eventually(lambda: not try_pod(cluster, other, {"dapr.io/enabled": "true"}))
    assert try_pod(cluster, shop, {"dapr.io/enabled": "true"})

    cluster.helm("uninstall", "perdure", "-n", NAMESPACE, "--cascade=background")
    assert cluster.request("GET", WEBHOOK)[0] == 404
    assert read(cluster, f"{APPS}/statefulsets")["items"] == []
    assert identities() == before

    helm(cluster, "install")
    assert identities() == before
    assert read(cluster, f"{APPS}/statefulsets/perdure-etcd")["spec"] == etcd


def test_more_schedulers_are_refused_until_every_pod_knows_of_them(cluster):
    def flag(values):
        operator = render(IMAGE, values={"scheduler": values})["Deployment/perdure-operator"]
        return next(each for each in container_of(operator)["args"] if "scheduler-host" in each)

    def start_pod(name, values):
        sidecar = {"name": "daprd", "image": "a", "args": [flag(values)], "restartPolicy": "Always"}
        spec = {"initContainers": [sidecar], "containers": [{"name": "app", "image": "a"}]}
        cluster.create(pods, {"metadata": {"name": name}, "spec": spec})

    def rehearse(replicas):
        return helm(cluster, "upgrade", "--dry-run=server", f"--set=scheduler.replicas={replicas}")

    shop = cluster.namespace()
    pods = f"/api/v1/namespaces/{shop}/pods"
    start_pod("old", {})
    start_pod("restarted", {"plannedReplicas": 5})
    with pytest.raises(CommandFailed, match=f"such as {shop}/old\\. .*plannedReplicas=5"):
        rehearse(5)
    cluster.request("DELETE", f"{pods}/old")
    assert "--replica-count=5" in rehearse(5)


def test_etcd_cannot_be_resized_by_helm_or_from_a_rendered_chart(cluster):
    with pytest.raises(CommandFailed, match=r"set up with 3 .* delete statefulset,pvc"):
        helm(cluster, "upgrade", "--dry-run=server", "--set=etcd.replicas=5")
    rendered = render(IMAGE, "--set=etcd.replicas=5")["StatefulSet/perdure-etcd"]
    path = f"{APPS}/statefulsets/perdure-etcd?dryRun=All"
    status, answer = cluster.request("PATCH", path, rendered)
    assert (status, "Forbidden" in answer["message"]) == (422, True)


def test_an_upgrade_leaves_alone_a_crd_for_policies_that_dapr_left_behind(cluster):
    path = CRD.replace("configurations", "workflowaccesspolicies")
    [ours] = read(cluster, path)["spec"]["versions"]
    daprs = {key: value for key, value in ours.items() if key != "subresources"}
    assert cluster.request("PATCH", path, {"spec": {"versions": [daprs]}})[0] == 200
    try:
        planned = helm(cluster, "upgrade", "--dry-run=server")
    finally:
        cluster.request("PATCH", path, {"spec": {"versions": [ours]}})
    assert "name: configurations.dapr.io" in planned
    assert "name: workflowaccesspolicies.dapr.io" not in planned


def test_in_a_cluster_that_runs_dapr_it_installs_only_so_as_to_leave_daprs_pods_alone(cluster):
    daprs = render(IMAGE)["MutatingWebhookConfiguration/perdure-sidecar-injector"]
    daprs["metadata"] = {"name": "dapr-sidecar-injector"}
    daprs["webhooks"][0]["failurePolicy"] = "Ignore"
    namespace, pod = cluster.namespace(), {"dapr.io/enabled": "true"}
    cluster.helm("uninstall", "perdure", "-n", NAMESPACE, "--cascade=background")
    cluster.create(WEBHOOK.rpartition("/")[0], daprs)
    try:
        with pytest.raises(CommandFailed, match="--set besideDapr=true"):
            helm(cluster, "install")
        assert "perdure.io/enabled" in helm(cluster, "install", "--set=besideDapr=true")
        assert "CustomResourceDefinition" not in cluster.helm(
            "get", "manifest", "perdure", "-n", NAMESPACE
        )
        eventually(lambda: try_pod(cluster, namespace, pod | {"perdure.io/enabled": "true"}))
        assert try_pod(cluster, namespace, pod | {"perdure.io/enabled": "ture"})
        assert not try_pod(cluster, namespace, pod)
        assert not try_pod(cluster, namespace, pod | {"perdure.io/enabled": "false"})
    finally:
        cluster.request("DELETE", WEBHOOK.replace("perdure-", "dapr-"))
        helm(cluster, "upgrade", "--install", "--reset-values")


def test_a_pod_that_daprs_injector_missed_is_refused(cluster):
    namespace = cluster.namespace()

    def refusal(*names):
        metadata = {"name": "app", "labels": {LABEL: "beside-daprd"}}
        pod = {
            "metadata": metadata,
            "spec": {"containers": [{"name": n, "image": n} for n in names]},
        }
        path = f"/api/v1/namespaces/{namespace}/pods?dryRun=All"
        return cluster.request("POST", path, pod)[1].get("message", "")

    eventually(lambda: "Dapr's injector did not add daprd" in refusal("app"))
    assert refusal("app", "daprd", "perdure") == ""


def edit(path, change):
    document = yaml.safe_load(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def is_ready(workload, port):
    path = container_of(render(IMAGE)[workload])["readinessProbe"]["httpGet"]["path"]
    with socket.create_connection((HOST, port), timeout=5) as link:
        link.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return b" 200 " in link.recv(64)


class Operator(_Server):
    """With the chart's arguments and service account, on local ports."""

    def __init__(self, directory, cluster, values):
        super().__init__(directory)
        self.metrics_port = free_port()
        self.tls_ports = {name: free_port() for name in ("webhook", "delivery")}
        self.arguments = [
            *container_of(render(IMAGE, values=values)["Deployment/perdure-operator"])["args"],
            *(f"--{name}-port={port}" for name, port in self.tls_ports.items()),
            f"--metrics-port={self.metrics_port}",
            f"--healthz-port={self.port}",
            f"--work-dir={directory}",
            f"--kubeconfig={cluster.kubeconfig_for(NAMESPACE, 'perdure-operator')}",
        ]

    def _command(self):
        perdure = sys.executable, "-m", "perdure_cli"
        return ["env", f"NAMESPACE={NAMESPACE}", "POD_NAME=operator", *perdure, *self.arguments]

    def _serving(self):
        return is_ready("Deployment/perdure-operator", self.port)

    def stop(self):
        self._process.terminate()
        return self._process.wait(TIMEOUT_SECONDS)


def test_the_operator_works_with_the_charts_arguments_and_rights(cluster, tmp_path, request):
    terms = [
        {"key": "tier", "operator": "In", "values": ["a", "b"]},
        {"key": "frozen", "operator": "DoesNotExist"},
    ]
    selector = {"matchExpressions": terms}
    helm(cluster, "upgrade", f"--set-json=namespaceSelector={json.dumps(selector)}")
    request.addfinalizer(lambda: helm(cluster, "upgrade", "--reset-values"))
    with Operator(tmp_path, cluster, {"namespaceSelector": selector}) as operator:
        shop = cluster.namespace(labels={"tier": "b"})
        path = f"/apis/dapr.io/v1alpha1/namespaces/{shop}/configurations"
        body = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration"}
        cluster.create(path, body | {"metadata": {"name": "mine"}, "spec": {}})
        eventually(lambda: read(cluster, f"/api/v1/namespaces/{shop}/events")["items"])
        limited = {"spec": {"workflow": {"globalMaxConcurrentWorkflowInvocations": 100}}}
        cluster.request("PATCH", mine := f"{path}/mine", limited)
        eventually(lambda: read(cluster, mine)["status"]["summary"]["limits"] == "workflows=99")
        assert not {"finalizers", "annotations"} & set(read(cluster, mine)["metadata"])
        assert 'condition="Accepted"' in str(call(operator.metrics_port, "GET", "/").body)
        for port in operator.port, operator.metrics_port, *operator.tls_ports.values():
            socket.create_connection(("::1", port), timeout=5).close()
        check_that_secrets_follow_the_selector(cluster, shop)
        assert operator.stop() == 0
    log = operator.log.read_text().lower()
    assert not [word for word in ("forbidden", "level=error", "kopf") if word in log], log


def check_that_secrets_follow_the_selector(cluster, served):
    """Tries, with the operator's own token, to go beyond what its code does."""
    config = json.loads(cluster.kubeconfig_for(NAMESPACE, "perdure-operator").read_text())
    as_operator = partial(cluster.request, token=config["users"][0]["user"]["token"])

    def may_read(namespace):
        return as_operator("GET", f"/api/v1/namespaces/{namespace}/secrets/database")[0] == 404

    def refusal(method, path, body):
        return as_operator(method, f"{path}?dryRun=All", body)[1].get("message", "")

    bindings = "/apis/rbac.authorization.k8s.io/v1/namespaces/{}/rolebindings".format
    eventually(lambda: may_read(served))
    binding = read(cluster, f"{bindings(served)}/perdure-secret-reader")
    binding["metadata"] = {"name": "perdure-secret-reader"}
    for other in cluster.namespace(), cluster.namespace(labels={"tier": "a", "frozen": "yes"}):
        assert not may_read(other)
        eventually(lambda: "match its selector" in refusal("POST", bindings(other), binding))  # noqa: B023
    shared = binding | {"subjects": [{"kind": "User", "name": "somebody"}]}
    assert "only to itself" in refusal("POST", bindings(served), shared)

    [webhook] = read(cluster, WEBHOOK)["webhooks"]
    widened = {"webhooks": [webhook | {"namespaceSelector": {}}]}
    eventually(lambda: "may not change which requests" in refusal("PATCH", WEBHOOK, widened))
    webhook["clientConfig"]["caBundle"] = "YQ=="
    assert refusal("PATCH", WEBHOOK, {"webhooks": [webhook]}) == ""

    unlabelled = {"metadata": {"labels": {"tier": None}}}
    cluster.request("PATCH", f"/api/v1/namespaces/{served}", unlabelled)
    eventually(lambda: not may_read(served))


class Member(_Server):
    """etcd with the chart's arguments, each pod's addresses and paths swapped for local ones."""

    def __init__(self, directory, number, ports):
        super().__init__(directory / str(number))
        self.client_port, self.peer_port, self.metrics_port = ports[number].values()
        arguments = " ".join(container_of(render(IMAGE)["StatefulSet/perdure-etcd"])["args"])
        arguments = arguments.replace("$(POD_NAME)", f"perdure-etcd-{number}")
        self.arguments = [
            argument.replace("/var/lib/etcd", str(self.directory)).replace(
                "/var/run/perdure/tls", str(directory / "perdure-etcd-tls")
            )
            for argument in re.sub(
                r"//(?:0\.0\.0\.0|perdure-etcd-(\d)[\w.-]+):(\d+)",
                lambda url: "//{}:{}".format(
                    HOST if url[1] else "0.0.0.0", ports[int(url[1] or number)][url[2]]
                ),
                arguments,
            ).split()
        ]

    def _command(self):
        return [program("etcd", "etcd"), *self.arguments]

    def _serving(self):
        return is_ready("StatefulSet/perdure-etcd", self.metrics_port)


@pytest.mark.usefixtures("certificates")
def test_etcd_admits_only_its_own_and_survives_losing_every_pod(cluster, tmp_path):
    scheduler, peer, mesh = (
        "perdure-scheduler-etcd-tls",
        "perdure-etcd-tls",
        "perdure-scheduler-tls",
    )
    for secret in scheduler, peer, mesh:
        (tmp_path / secret).mkdir()
        for name, text in read(cluster, f"{CORE}/secrets/{secret}")["data"].items():
            (tmp_path / secret / name).write_bytes(b64decode(text))
    authority = tmp_path / scheduler / "ca.crt"

    def answers(port, secret):
        context = ssl.create_default_context(cafile=authority)
        if secret:
            context.load_cert_chain(tmp_path / secret / "tls.crt", tmp_path / secret / "tls.key")
        # Like a pod, this calls from an address that no certificate names.
        plain = socket.create_connection((HOST, port), 30, source_address=("127.0.0.2", 0))
        try:
            with plain, context.wrap_socket(plain, server_hostname=HOST) as link:
                link.sendall(b"GET /version HTTP/1.0\r\n\r\n")
                return b" 200 " in link.recv(64)
        except (ssl.SSLError, ConnectionError):
            return False

    def etcdctl(member, *arguments):
        files = tmp_path / scheduler
        flags = f"--cacert={authority}", f"--cert={files}/tls.crt", f"--key={files}/tls.key"
        endpoint = f"--endpoints=https://{HOST}:{member.client_port}"
        return _run(
            [program("etcd", "etcdctl"), endpoint, *flags, "--command-timeout=60s", *arguments]
        )

    ports = [{port: free_port() for port in ("2379", "2380", "2381")} for _ in range(3)]
    members = [Member(tmp_path, number, ports) for number in range(3)]

    def restart():
        for step in Member.kill, Member.launch, Member.start:
            for member in members:
                step(member)

    with ExitStack() as stack:
        for member in members:
            stack.callback(member.kill)
        restart()
        first = members[0]
        for port in ports[0].values():
            socket.create_connection(("::1", port), timeout=5).close()
        assert [s for s in (scheduler, mesh, None) if answers(first.client_port, s)] == [scheduler]
        assert [s for s in (peer, scheduler, mesh, None) if answers(first.peer_port, s)] == [peer]
        etcdctl(first, "put", "reminder", "kept")
        restart()
        assert etcdctl(members[2], "get", "reminder", "--print-value-only") == "kept"
