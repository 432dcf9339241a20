"""Resources for the tests' own apps."""

from e2e.cluster import APP_IMAGE, PROGRAMS

FAST_PATH = {"name": "WorkflowsFastPath", "enabled": True}


def resource(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def configuration(name, *, features=(FAST_PATH,), **workflow):
    spec = {"features": list(features), "workflow": workflow}
    return resource("dapr.io/v1alpha1", "Configuration", name, spec=spec)


def state_store(secret, user="postgres", password="example"):
    """The example's PostgreSQL, with its connection string in a Secret named `secret`."""
    connection = f"host=postgres.default.svc user={user} password={password} database=postgres"
    metadata = [
        {"name": "connectionString", "secretKeyRef": {"name": secret, "key": "connection"}},
        {"name": "actorStateStore", "value": "true"},
    ]
    spec = {"type": "state.postgresql", "version": "v2", "metadata": metadata}
    return (
        resource("v1", "Secret", secret, stringData={"connection": connection}),
        resource("dapr.io/v1alpha1", "Component", f"{secret}-store", spec=spec),
    )


def programs(*more):
    data = {path.name: path.read_text() for path in (*PROGRAMS.glob("*.py"), *more)}
    return resource("v1", "ConfigMap", "programs", data=data)


def template(*command, app_id=None, config=None, image=APP_IMAGE, **spec):
    """A pod that runs `command` beside the programs. With an `app_id`, it asks for a sidecar."""
    annotations = {"kubectl.kubernetes.io/default-container": "app"}
    if app_id:
        annotations |= {"dapr.io/enabled": "true", "dapr.io/app-id": app_id}
        annotations["dapr.io/sidecar-cpu-request"] = "50m"
    if config:
        annotations["dapr.io/config"] = config
    container = {
        "name": "app",
        "image": image,
        "command": list(command) or ["sleep", "infinity"],
        "resources": {"requests": {"cpu": "25m"}},  # With none, it starves on a busy node.
        "workingDir": "/programs",
        "volumeMounts": [{"name": "programs", "mountPath": "/programs"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec |= {
        "containers": [container],
        "volumes": [{"name": "programs", "configMap": {"name": "programs"}}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    if not command:
        spec["terminationGracePeriodSeconds"] = 1  # As process 1, sleep ignores SIGTERM.
    return {"metadata": {"annotations": annotations}, "spec": spec}


def pod(name, *command, **options):
    described = template(*command, **options)
    described["metadata"]["name"] = name
    return {"apiVersion": "v1", "kind": "Pod", **described}


def deployment(name, replicas, *command, **options):
    described = template(*command, **options)
    described["metadata"]["labels"] = {"app": name}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": described}
    return resource("apps/v1", "Deployment", name, spec=spec)


def job(name, *command, **options):
    described = template(*command, restartPolicy="Never", **options)
    return resource("batch/v1", "Job", name, spec={"backoffLimit": 0, "template": described})
