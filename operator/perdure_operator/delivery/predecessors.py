"""Finds the pods in which Dapr may still run an app's workflows, so that an import can wait."""

from http import HTTPStatus

import grpc

from perdure import delivery
from perdure.wire import operator_pb2 as wire
from perdure_operator import annotations, events
from perdure_operator.delivery.identity import Caller, Refusal
from perdure_operator.inject import daprd
from perdure_operator.kube import Kube, KubeError, Object
from perdure_operator.pods import name_of, unended

MAX_NAMED = 5


async def pods_without_perdure(caller: Caller, kube: Kube) -> wire.Pods:
    namespace, app_id = caller.identity.namespace, caller.identity.app_id
    try:
        names = [name_of(p) async for p in unended(kube, namespace) if _is_predecessor(p, app_id)]
    except KubeError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise Refusal(
            grpc.StatusCode.PERMISSION_DENIED,
            "The operator may not list pods, so it cannot tell when to import from Dapr. "
            "Upgrade Perdure's Helm chart, which grants that.",
        ) from None
    return wire.Pods(count=len(names), names=names[:MAX_NAMED])


def _is_predecessor(pod: Object, app_id: str) -> bool:
    if annotations.sidecar_name(pod):
        return False
    if annotations.is_on(pod, annotations.PREFIX, "enabled"):
        return annotations.app_id_of(pod) == app_id
    # A daprd that was written into the pod by hand needs no annotation.
    return any(
        daprd.app_id(container) == app_id
        for _, container in annotations.containers_of(pod)
        if annotations.SIDECAR in f"{container.get('name')} {container.get('image')}"
    )


async def post_waiting(caller: Caller, pods: wire.Pods, now: str, kube: Kube) -> None:
    """Tells `kubectl describe pod`, once, why the caller's pod is not ready."""
    notice = events.Notice("Warning", "ImportWaiting", delivery.why_import_waits(pods))
    await events.post(kube, caller.reference, notice, notice.reason, now)
