"""Authenticates a sidecar by its pod's token, and checks that its request matches that pod."""

from dataclasses import dataclass

import grpc
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure.manifests.problems import quoted
from perdure.transport import Identity
from perdure.wire import operator_pb2 as wire
from perdure_operator import annotations
from perdure_operator.catalog import Catalog
from perdure_operator.kube import PODS, Kube, Object

_ACCOUNT_PREFIX = "system:serviceaccount:"
_POD_NAME = "authentication.kubernetes.io/pod-name"
_POD_UID = "authentication.kubernetes.io/pod-uid"
_TOKEN_REMEDY = f"Present the pod's projected token for the audience {annotations.TOKEN_AUDIENCE}."


class Refusal(Exception):
    """A sidecar's call is refused, with this gRPC status code.

    `Delivery` sends the text to the caller and logs it, so it never holds the token.
    """

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True, slots=True)
class Caller:
    """The pod behind a sidecar's call, and the app and Configuration that it is annotated with.

    `identify` builds it from what the Kubernetes API says, never from the request. Delivery uses it
    to decide which certificate and manifests to send.
    """

    identity: Identity
    pod: str
    pod_uid: str
    configuration: str
    """A name, or empty for none."""
    beside_daprd: bool

    @property
    def reference(self) -> Object:
        """Its pod, as the subject of an Event."""
        metadata = {"namespace": self.identity.namespace, "name": self.pod, "uid": self.pod_uid}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}


def public_key_of(request: wire.FollowRequest) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_der_public_key(request.public_key)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, "Send a P-256 public key, as DER.")
    return key


async def identify(request: wire.FollowRequest, kube: Kube, catalog: Catalog) -> Caller:
    """Raises `Refusal`, or `KubeError` if the Kubernetes API could not be asked."""
    pod = await _pod_of(request.token, kube)
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    caller = _caller(pod)
    app_id, configuration = caller.identity.app_id, caller.configuration
    if request.namespace != namespace:
        problem = f"is not in the namespace {quoted(request.namespace)}. Correct NAMESPACE."
    elif not catalog.serves(namespace):
        problem = "is in a namespace that Perdure does not serve. Label it to match the selector."
    elif not annotations.is_enabled(pod):
        problem = 'lacks the annotation dapr.io/enabled: "true". Add it to the pod\'s template.'
    elif request.app_id != app_id:
        problem = (
            f"has the app id {quoted(app_id)}, not {quoted(request.app_id)}. Set dapr.io/app-id "
            "in the pod's template, and replace the pod."
        )
    elif request.configuration != configuration:
        problem = (
            f"names the Configuration {quoted(configuration)}, not "
            f"{quoted(request.configuration)}. Set dapr.io/config in the pod's template, and "
            "replace the pod."
        )
    elif annotations.is_on(pod, annotations.OWN_PREFIX, annotations.IMPORT) and not (
        request.imports_from_dapr or request.HasField("running")
    ):
        problem = (
            "has the annotation perdure.io/import-from-dapr, and a sidecar that would not import. "
            "Finish upgrading Perdure's operator, and replace the pod."
        )
    elif pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        problem = "has ended."
    else:
        return caller
    raise Refusal(grpc.StatusCode.PERMISSION_DENIED, f"The pod {namespace}/{name} {problem}")


async def is_unchanged(caller: Caller, kube: Kube) -> bool:
    """Whether its pod still exists, with the same app id and Configuration."""
    pod = await kube.get(PODS, caller.identity.namespace, caller.pod)
    return pod is not None and annotations.is_enabled(pod) and _caller(pod) == caller


def _caller(pod: Object) -> Caller:
    metadata = pod["metadata"]
    identity = Identity(metadata["namespace"], annotations.app_id_of(pod))
    configuration = annotations.configuration_of(pod) or ""
    return Caller(
        identity, metadata["name"], metadata["uid"], configuration, annotations.is_beside_daprd(pod)
    )


async def _pod_of(token: str, kube: Kube) -> Object:
    if not token:
        raise _unauthenticated("There is no token.")
    review = await kube.review_token(token, annotations.TOKEN_AUDIENCE)
    # An authenticator that knows nothing of audiences accepts the token and lists none.
    for_us = annotations.TOKEN_AUDIENCE in (review.get("audiences") or ())
    if not review.get("authenticated") or not for_us:
        raise _unauthenticated("The token is not valid, has expired, or is for another audience.")
    user = review["user"]
    account, extra = user.get("username", ""), user.get("extra") or {}
    if not (account.startswith(_ACCOUNT_PREFIX) and extra.get(_POD_NAME) and extra.get(_POD_UID)):
        raise _unauthenticated("The token is not bound to a pod.")
    namespace = account.removeprefix(_ACCOUNT_PREFIX).partition(":")[0]
    pod = await kube.get(PODS, namespace, extra[_POD_NAME][0])
    # The API server remembers a good token for some seconds after its pod has gone.
    if pod is None or pod["metadata"]["uid"] != extra[_POD_UID][0]:
        raise _unauthenticated("The token's pod no longer exists.")
    return pod


def _unauthenticated(cause: str) -> Refusal:
    return Refusal(grpc.StatusCode.UNAUTHENTICATED, f"{cause} {_TOKEN_REMEDY}")
