"""Pods as a Deployment makes them, fit for a namespace under the restricted standard."""

EVERYTHING = {
    "app-id": "orders",
    "config": "limits",
    "app-port": "8080",
    "app-protocol": "grpc",
    "http-port": "4000",
    "grpc-port": "4001",
    "internal-grpc-port": "4002",
    "public-port": "4003",
    "metrics-port": " 4004\n",
    "enable-metrics": "Yes",
    "enable-native-sidecar": "true",
    "sidecar-listen-addresses": "[::1], 127.0.0.1",
    "max-body-size": "16Mi",
    "http-max-request-size": "8",
    "log-level": "DEBUG",
    "log-as-json": "true",
    "graceful-shutdown-seconds": "9",
    "block-shutdown-duration": "3s",
    "api-token-secret": "api",
    "env": "HOSTS=a,b, QUERY=x=1",
    "env-from-secret": "PASSWORD=db:password,KEY=key",
    "volume-mounts": "data:/mnt/in",
    "volume-mounts-rw": "data:/mnt/out",
    "sidecar-image": "localhost:5000/perdure:2",
    "sidecar-cpu-request": "250m",
    "sidecar-cpu-limit": "1",
    "sidecar-memory-request": "128Mi",
    "sidecar-memory-limit": "1Gi",
    "sidecar-seccomp-profile-type": "RuntimeDefault",
    "sidecar-readiness-probe-period-seconds": "7",
    "sidecar-liveness-probe-delay-seconds": "0",
}


def pod_with(annotations=None, **spec):
    """`annotations` are named without `dapr.io/`."""
    annotations = {"enabled": "true", "app-id": "orders"} | (annotations or {})
    security = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    ports = [{"containerPort": 8080}]
    app = {"name": "app", "image": "orders:1", "ports": ports, "securityContext": security}
    return {
        "metadata": {
            "generateName": "orders-",
            "annotations": {f"dapr.io/{name}": value for name, value in annotations.items()},
        },
        "spec": {"containers": [app], "volumes": [{"name": "data", "emptyDir": {}}], **spec},
    }


def container_named(name, pod):
    containers = [*(pod["spec"].get("initContainers") or ()), *pod["spec"]["containers"]]
    [container] = [each for each in containers if each["name"] == name]
    return container


def variables_of(container):
    return {each["name"]: each.get("valueFrom") or each["value"] for each in container["env"]}
