"""Pods and their tokens on a real API server, and the sidecar process of such a pod."""

from tests.support.sidecar import Sidecar

AUDIENCE = "perdure.io/operator"


def make_pod(api_server, namespace, name="orders-0", injected=False, **annotations):
    """`app_id="x"` sets dapr.io/app-id, and None leaves an annotation out."""
    wanted = {"enabled": "true", "app_id": "orders"} | annotations
    written = {f"dapr.io/{key.replace('_', '-')}": text for key, text in wanted.items() if text}
    pod = {
        "metadata": {"name": name, "annotations": written},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    }
    if injected:
        sidecar = {"name": "daprd", "image": "perdure", "env": [{"name": "PERDURE_TRUST_ANCHORS"}]}
        pod["spec"]["containers"].append(sidecar)
    return api_server.create(f"/api/v1/namespaces/{namespace}/pods", pod)


def token_for(api_server, pod, audience=AUDIENCE, bound=True):
    """What the kubelet would project into it."""
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    spec = {"audiences": [audience] if audience else []}
    if bound:
        spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": name}
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default/token"
    return api_server.create(path, {"spec": spec})["status"]["token"]


def make_secret(api_server, namespace, name, **values):
    secret = {"metadata": {"name": name}, "stringData": values}
    api_server.create(f"/api/v1/namespaces/{namespace}/secrets", secret)


def resource(kind, namespace, name, **rest):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "dapr.io/v1alpha1", "kind": kind, "metadata": metadata, **rest}


def component(namespace, name="state", kind="state.redis", settings=None, marked=True, **rest):
    """A setting given as (name, key) is a secretKeyRef."""
    given = ({"actorStateStore": "true"} if marked else {}) | (settings or {})
    items = [
        {"name": setting, "secretKeyRef": {"name": value[0], "key": value[1]}}
        if isinstance(value, tuple)
        else {"name": setting, "value": value}
        for setting, value in given.items()
    ]
    spec = {"type": kind, "version": "v1", "metadata": items}
    return resource("Component", namespace, name, spec=spec, **rest)


class PodSidecar(Sidecar):
    """Started as the injector starts it, with the pod's files in `directory`."""

    def __init__(self, directory, *, operator, trust, namespace, token, config="", **options):
        env = {"NAMESPACE": namespace, "PERDURE_TRUST_ANCHORS": trust}
        super().__init__(directory, env=env, **options)
        self.operator = operator
        self.configuration_name = config
        self.certificates = self.directory / "certificates"
        self.token_file = self.directory / "token"
        self.termination_log = self.directory / "termination-log"
        self.directory.mkdir(parents=True, exist_ok=True)
        self.token_file.write_text(token)
        self.termination_log.touch()

    def _command(self):
        command = super()._command()
        command[command.index("--config") + 1] = self.configuration_name
        return [
            *command,
            *("--mode", "kubernetes", "--control-plane-address", self.operator),
            *("--identity-token-file", str(self.token_file)),
            *("--certificate-dir", str(self.certificates)),
            *("--termination-log", str(self.termination_log)),
        ]
