"""Pod objects that stand for processes which a test runs itself, as a kubelet would report them."""

from base64 import b64decode

from perdure.files import replace_private_file
from perdure.transport.tls import TlsFiles
from tests.support.servers import HOST

_PORT_NAMES = {"scheduler": "grpc", "etcd": "client"}


def running_pod(api_server, namespace, name, component, address=None, **spec):
    """One of the chart's pods. `address` is where the test's own process listens."""
    labels = {"app.kubernetes.io/name": "perdure", "app.kubernetes.io/component": component}
    container = {"name": component, "image": component}
    if address:
        port = int(address.rpartition(":")[2])
        container["ports"] = [{"name": _PORT_NAMES[component], "containerPort": port}]
    pod = {
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [container], **spec},
    }
    set_status(
        api_server, api_server.create(f"/api/v1/namespaces/{namespace}/pods", pod), component
    )


def set_status(api_server, pod, container, ready=True):
    running = {"name": container, "image": "", "imageID": "", "ready": ready, "restartCount": 0}
    status = {
        "phase": "Running",
        "podIP": HOST,
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [running | {"state": {"running": {}}}],
    }
    path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
    code, answer = api_server.request("PATCH", path, {"status": status})
    assert code == 200, answer


def mounted(api_server, namespace, secret, directory):
    """Writes a TLS Secret's present contents under `directory`."""
    stored = api_server.request("GET", f"/api/v1/namespaces/{namespace}/secrets/{secret}")[1]
    for key, text in stored["data"].items():
        replace_private_file(directory / secret / key, b64decode(text))
    return TlsFiles(*(directory / secret / key for key in ("tls.crt", "tls.key", "ca.crt")))
