"""Finds the pods that the operator looks at on its own account. Pods are plain API objects."""

from collections.abc import AsyncIterator

from perdure_operator.kube import PODS, Kube, Object, path_of

_PAGE_SIZE = 200
_NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"


async def unended(kube: Kube, namespace: str | None, labels: str = "") -> AsyncIterator[Object]:
    """Asks the API server and no cache. Pods that have yet to start or to stop count too."""
    token = None
    while True:
        page = await kube.request(
            "GET",
            path_of(PODS, namespace),
            field_selector=_NOT_ENDED,
            label_selector=labels or None,
            limit=_PAGE_SIZE,
            _continue=token,
        )
        for pod in page["items"] or ():
            yield pod
        if not (token := page["metadata"].get("continue")):
            return


async def of_component(kube: Kube, namespace: str, component: str) -> list[Object]:
    """The pods of the chart's operator, scheduler or etcd, in order of name."""
    labels = f"app.kubernetes.io/name=perdure,app.kubernetes.io/component={component}"
    return [pod async for pod in unended(kube, namespace, labels)]


def name_of(pod: Object) -> str:
    return str(pod["metadata"]["name"])


def address_of(pod: Object, port_name: str) -> tuple[str, int] | None:
    """None until the pod has an IP address."""
    if host := pod.get("status", {}).get("podIP"):
        for container in pod["spec"]["containers"]:
            for port in container.get("ports", ()):
                if port.get("name") == port_name:
                    return host, port["containerPort"]
    return None


def is_running(pod: Object, container: str) -> bool:
    status = pod.get("status", {})
    return any(
        each["name"] == container and "running" in each.get("state", {})
        for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    )


def is_ready(pod: Object) -> bool:
    return "deletionTimestamp" not in pod["metadata"] and any(
        (each["type"], each["status"]) == ("Ready", "True")
        for each in pod.get("status", {}).get("conditions", ())
    )
