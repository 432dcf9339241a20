"""Reads and writes Kubernetes objects as plain dicts, through the `kubernetes.aio` client.

The few kinds that the operator uses are declared here. The client's typed APIs take long to import,
and its discovery would ask the server about every API group.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client, config
from kubernetes.aio.dynamic import DynamicClient, Resource
from kubernetes.aio.dynamic.exceptions import DynamicApiError

Object = dict[str, Any]

REQUEST_TIMEOUT_SECONDS = 10.0
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_MAX_DEPTH = 100
"""Far more than a sidecar accepts, so a resource that is cut off here is refused all the same."""
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


def _kind(group: str, version: str, kind: str) -> Resource:
    # With `namespaced`, a path includes a namespace only if the caller gives one.
    prefix, plural = "apis" if group else "api", re.sub("y$", "ie", kind.lower()) + "s"
    return Resource(prefix, group, version, kind, name=plural, namespaced=True)


PODS = _kind("", "v1", "Pod")
SECRETS = _kind("", "v1", "Secret")
CONFIG_MAPS = _kind("", "v1", "ConfigMap")
EVENTS = _kind("", "v1", "Event")
NAMESPACES = _kind("", "v1", "Namespace")
CONFIGURATIONS = _kind("dapr.io", "v1alpha1", "Configuration")
COMPONENTS = _kind("dapr.io", "v1alpha1", "Component")
ACCESS_POLICIES = _kind("dapr.io", "v1alpha1", "WorkflowAccessPolicy")
TOKEN_REVIEWS = _kind("authentication.k8s.io", "v1", "TokenReview")
MUTATING_WEBHOOKS = _kind("admissionregistration.k8s.io", "v1", "MutatingWebhookConfiguration")
VALIDATING_WEBHOOKS = _kind("admissionregistration.k8s.io", "v1", "ValidatingWebhookConfiguration")
CLUSTER_ROLES = _kind("rbac.authorization.k8s.io", "v1", "ClusterRole")
ROLE_BINDINGS = _kind("rbac.authorization.k8s.io", "v1", "RoleBinding")


class KubeError(Exception):
    """A request to the Kubernetes API failed. `Kube` raises it, and its callers retry or report it.

    `status` is the HTTP status, or 0 if there was no readable answer.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFound(KubeError):
    """The object does not exist, or its kind's CRD is not installed. `Kube.get` returns None."""


class Conflict(KubeError):
    """The object already exists, or has changed since the resourceVersion in the request.

    Nothing was written. The PKI and the reconciler take it to mean that another writer was first.
    """


class Kube:
    """The client through which the operator reads and writes the cluster. `connect` makes one.

    Every request ends within `REQUEST_TIMEOUT_SECONDS`, can be cancelled, and raises `KubeError` if
    it fails. Pass None as `namespace` for a cluster-wide kind, or to list all namespaces.
    """

    def __init__(self, api: client.ApiClient) -> None:
        self.configuration = api.configuration
        self._client = DynamicClient(api)

    async def get(self, kind: Resource, namespace: str | None, name: str) -> Object | None:
        try:
            return await self.request("GET", path_of(kind, namespace, name))
        except NotFound:
            return None

    async def create(self, kind: Resource, namespace: str | None, body: Object) -> Object:
        return await self.request("POST", path_of(kind, namespace), body)

    async def replace(self, kind: Resource, namespace: str, name: str, body: Object) -> Object:
        return await self.request("PUT", path_of(kind, namespace, name), body)

    async def patch(self, path: str, body: object, content_type: str = MERGE_PATCH) -> Object:
        return await self.request("PATCH", path, body, content_type=content_type)

    async def write_status(self, kind: Resource, resource: Object, status: Object) -> None:
        """Raises `Conflict` if the resource has changed since it was read."""
        metadata = resource["metadata"]
        version = metadata["resourceVersion"]
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = path_of(kind, metadata["namespace"], metadata["name"])
        await self.patch(f"{path}/status", patch, JSON_PATCH)

    async def pod_is_alive(self, namespace: str, name: str) -> bool | None:
        """None if there is no such pod. One that was evicted, or whose node has died, is not."""
        if (pod := await self.get(PODS, namespace, name)) is None:
            return None
        conditions = pod.get("status", {}).get("conditions", ())
        return not any((each["type"], each["status"]) == ("Ready", "False") for each in conditions)

    async def review_token(self, token: str, audience: str) -> Object:
        """Returns the TokenReview's status: `authenticated`, `audiences`, `user` and `error`."""
        review = {"spec": {"token": token, "audiences": [audience]}}
        return dict((await self.create(TOKEN_REVIEWS, None, review)).get("status", {}))

    async def has_status(self, kind: Resource) -> bool:
        """Whether the server gives this kind a status subresource."""
        served = await self.request("GET", f"/{kind.prefix}/{kind.group_version}")
        return any(each["name"] == f"{kind.name}/status" for each in served["resources"])

    async def list(self, kind: Resource, namespace: str | None, labels: str = "") -> list[Object]:
        found = await self.request("GET", path_of(kind, namespace), label_selector=labels or None)
        return list(found["items"] or ())

    async def wait_for_change(self, kind: Resource, version: str, seconds: float) -> None:
        """Returns once one has changed since that version of their list, or after `seconds`."""
        watch = {"watch": "true", "resource_version": version, "serialize": False}
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    reply = await self._client.request("GET", path_of(kind, None), **watch)
                    with closing(reply):
                        await reply.content.readany()
        except (DynamicApiError, aiohttp.ClientError, OSError, config.ConfigException) as error:
            raise KubeError(0, f"cannot watch {kind.name}: {type(error).__name__}") from error

    async def request(self, method: str, path: str, body: object = None, **options: Any) -> Object:
        """`options` are those of the dynamic client, such as `label_selector`."""
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                reply = await self._client.request(method, path, body, serialize=False, **options)
                answer: Object = await reply.json(loads=loads)
                return answer
        except DynamicApiError as error:
            failure = {404: NotFound, 409: Conflict}.get(error.status, KubeError)
            raise failure(error.status, error.summary().strip()) from None
        except (aiohttp.ContentTypeError, ValueError) as error:
            raise KubeError(0, f"the answer to {method} {path} is unreadable: {error}") from None
        except (aiohttp.ClientError, OSError, config.ConfigException) as error:
            cause = str(error) or f"nothing came in {REQUEST_TIMEOUT_SECONDS:g} s"
            raise KubeError(0, f"the Kubernetes API did not answer: {cause}") from error


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Kube]:
    """None means the pod's service account, whose token the client reads again every minute."""
    # A proxy in the environment is meant for other hosts, and the watches would not use it.
    configuration = client.Configuration(client_session_kwargs={"trust_env": False})
    # Python 3.13 would refuse the authorities of older clusters, which lack key identifiers.
    configuration.disable_strict_ssl_verification = True
    if kubeconfig is None:
        config.load_incluster_config(configuration)
    else:
        loader = await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
        if hasattr(loader, "exec_plugin_expiry"):  # It runs the plugin again near that time.
            configuration.refresh_api_key_hook = loader.load_and_set
    async with client.ApiClient(configuration) as api:
        yield Kube(api)


def path_of(kind: Resource, namespace: str | None, name: str | None = None) -> str:
    """The client does not check names, and a tenant's name must not reach another object."""
    for part in (namespace, name):
        if part is not None and (part in ("", ".", "..") or "/" in part):
            raise KubeError(HTTPStatus.BAD_REQUEST, f"{part!r} is not a Kubernetes name")
    return str(kind.path(name and quote(name), namespace and quote(namespace)))


def loads(text: str) -> Any:
    """Parses JSON of any depth, so that one tenant's deep resource cannot break a whole list."""
    try:
        return json.loads(text)
    except RecursionError:
        return json.loads(_cut_off(text))


def _cut_off(text: str) -> str:
    """Returns the JSON with null in place of whatever is nested too deeply."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _MAX_DEPTH:
                kept += [text[start : token.start()], "null"]
        elif token[0] in ("]", "}"):
            if depth == _MAX_DEPTH:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]
