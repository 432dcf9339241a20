"""Changes a pod in the ways that matter to Perdure, as Dapr's sidecar injector does.

Tests call `inject`. In a cluster, `python dapr_injector.py CERT KEY IMAGE` serves it as a webhook,
and the container that it adds runs `upstream.py` from the pod's volume named `programs`.
"""

import base64
import copy
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 4000


def inject(pod, image="daprio/daprd:1.18.0"):
    pod = copy.deepcopy(pod)
    metadata, spec = pod["metadata"], pod["spec"]
    annotations = metadata.get("annotations") or {}

    def setting(name, default=""):
        return annotations.get(f"dapr.io/{name}", default).strip()

    names = [each["name"] for each in [*(spec.get("initContainers") or ()), *spec["containers"]]]
    if setting("enabled") != "true" or "daprd" in names:
        return pod

    grpc, internal = setting("grpc-port", "50001"), setting("internal-grpc-port", "50002")
    metrics = setting("metrics-port", "9090")
    for app in spec["containers"]:
        defined = [variable["name"] for variable in app.setdefault("env", [])]
        given = {"DAPR_HTTP_PORT": "3500", "DAPR_GRPC_PORT": grpc, "APP_PROTOCOL": "http"}
        app["env"] += [{"name": n, "value": v} for n, v in given.items() if n not in defined]
    ports = {"http": 3500, "grpc": grpc, "internal": internal, "metrics": metrics}
    daprd = {
        "name": "daprd",
        "image": image,
        "args": [
            *("/daprd", "--dapr-http-port", "3500", "--dapr-grpc-port", grpc),
            *("--dapr-internal-grpc-port", internal, "--dapr-listen-addresses"),
            *(setting("sidecar-listen-addresses", "[::1],127.0.0.1"), "--dapr-public-port", "3501"),
            *("--app-id", setting("app-id"), "--enable-metrics", "--metrics-port", metrics),
        ],
        "ports": [{"name": f"dapr-{n}", "containerPort": int(port)} for n, port in ports.items()],
        "env": [],
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if block := setting("block-shutdown-duration"):
        daprd["args"] += ["--dapr-block-shutdown-duration", block]
    if secret := setting("api-token-secret"):
        source = {"secretKeyRef": {"name": secret, "key": "token"}}
        daprd["env"].append({"name": "DAPR_API_TOKEN", "valueFrom": source})
    if setting("enable-native-sidecar") == "true":
        spec.setdefault("initContainers", []).append(daprd | {"restartPolicy": "Always"})
    else:
        spec["containers"].append(daprd)
    labels = {"sidecar-injected": "true", "app-id": setting("app-id"), "metrics-enabled": "true"}
    metadata.setdefault("labels", {}).update({f"dapr.io/{n}": v for n, v in labels.items()})
    return pod


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        review["response"] = {"uid": request["uid"], "allowed": True}
        if (pod := inject(request["object"], sys.argv[3])) != request["object"]:
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
                if container["name"] == "daprd":
                    container["args"][:1] = ["python", "/programs/upstream.py"]
                    container["volumeMounts"] = [{"name": "programs", "mountPath": "/programs"}]
                    container["resources"] = {"requests": {"cpu": "25m"}}
            patch = [{"op": "add", "path": f"/{k}", "value": pod[k]} for k in ("metadata", "spec")]
            encoded = base64.b64encode(json.dumps(patch).encode()).decode()
            review["response"] |= {"patchType": "JSONPatch", "patch": encoded}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


if __name__ == "__main__":
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*sys.argv[1:3])
    with ThreadingHTTPServer(("", PORT), Webhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.serve_forever()
