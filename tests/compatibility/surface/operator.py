"""The pod annotations that a running operator's webhook acts on, and the operator's metrics."""

import base64
import http.client
import json
import ssl
from contextlib import closing

from tests.compatibility.surface.metrics import scrape
from tests.compatibility.trees import program_of, tree_of
from tests.support.http import call
from tests.support.kubernetes import ApiServer
from tests.support.pods import EVERYTHING, pod_with
from tests.support.servers import HOST, _Server, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually

ANNOTATIONS = {
    **EVERYTHING,
    "enabled": "false",
    "app-id": "another",
    "enable-metrics": "false",
    "enable-native-sidecar": "false",
    "sidecar-seccomp-profile-type": "Unconfined",
    **{
        f"sidecar-{probe}-probe-{setting}": "17"
        for probe in ("readiness", "liveness")
        for setting in ("delay-seconds", "timeout-seconds", "period-seconds", "threshold")
    },
}
"""Each with a value that is not its default."""


class Operator(_Server):
    """A tree's `perdure operator`, in the namespace `default`. `port` is its webhook's."""

    def __init__(self, directory, api_server, tree):
        super().__init__(directory)
        self.api_server, self.tree = api_server, tree
        self.healthz_port, self.metrics_port = free_port(), free_port()

    @property
    def logs(self):
        return self.log.read_text(errors="replace")

    def secret(self, name):
        reply = self.api_server.request("GET", f"/api/v1/namespaces/default/secrets/{name}")[1]
        return {key: base64.b64decode(value).decode() for key, value in reply["data"].items()}

    def trust(self):
        """A TLS context that trusts the certificate authority as it is now."""
        return ssl.create_default_context(cadata=self.secret("perdure-scheduler-tls")["ca.crt"])

    def review(self, pod, trust):
        """The webhook's answer to the creation of this pod."""
        request = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod}
        body = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
        link = http.client.HTTPSConnection(HOST, self.port, timeout=TIMEOUT_SECONDS, context=trust)
        with closing(link):
            link.request("POST", "/mutate", json.dumps(body), {"Content-Type": "application/json"})
            return json.load(link.getresponse())["response"]

    def _command(self):
        return [
            *("env", "NAMESPACE=default", *program_of(self.tree), "operator"),
            *(f"--kubeconfig={self.api_server.kubeconfig}", f"--work-dir={self.directory}"),
            *("--sidecar-image=perdure", f"--scheduler-host-address={HOST}:{free_port()}"),
            *(f"--webhook-port={self.port}", f"--delivery-port={free_port()}"),
            *(f"--healthz-port={self.healthz_port}", f"--metrics-port={self.metrics_port}"),
        ]

    def _serving(self):
        return call(self.healthz_port, "GET", "/healthz").status == 200


def install_crds_of(tree, api_server):
    api_server.kubectl("apply", "--server-side", "--force-conflicts", "-f", tree / "crds")
    api_server.kubectl("wait", "--for=condition=Established", "--timeout=120s", "-f", tree / "crds")


def observe(tree, directory):
    with ApiServer(directory / "api") as api_server:
        install_crds_of(tree, api_server)
        with Operator(directory / "operator", api_server, tree) as operator:
            return observe_running(operator)


def observe_running(operator):
    assert tree_of(operator) == operator.tree
    trust = operator.trust()
    plain = operator.review(pod_with(), trust)
    assert operator.review(pod_with({"unheard-of": "1"}), trust)["warnings"]
    found = {}
    for name, value in ANNOTATIONS.items():
        answer = operator.review(pod_with({name: value}), trust)
        if answer["allowed"] and not answer.get("warnings"):
            changes = answer.get("patch") != plain["patch"]
            found[f"annotation dapr.io/{name}"] = {"changes the pod"} if changes else set()

    configuration = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration", "spec": {}}
    path = "/apis/dapr.io/v1alpha1/namespaces/default/configurations"
    operator.api_server.create(path, configuration | {"metadata": {"name": "orders"}})

    def measured():
        text = call(operator.metrics_port, "GET", "/metrics").body
        return "configuration_condition{" in text and "status_writes_total{" in text

    eventually(measured)
    return found | scrape("operator", operator.metrics_port)
