"""The Kubernetes API as plain dicts.

The `kubernetes` client finds and refreshes the credentials. The requests go through aiohttp,
because that client blocks a thread for each, and a thread cannot be cancelled.
"""

import json
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import aiohttp
from kubernetes import client, config
from yarl import URL

Object = dict[str, Any]

DEADLINE = 10.0
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_DEEPEST = 100
"""Far more than a sidecar accepts, so a resource that is cut off here is refused all the same."""
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


class Kind(NamedTuple):
    api: str
    plural: str

    def path(self, namespace: str | None, name: str | None = None) -> str:
        within = () if namespace is None else ("namespaces", namespace)
        parts = (*within, self.plural, *(() if name is None else (name,)))
        for part in parts:
            if part in ("", ".", "..") or "/" in part:
                raise KubeError(HTTPStatus.BAD_REQUEST, f"{part!r} is not a Kubernetes name")
        return "/".join((self.api, *(quote(part, safe="") for part in parts)))


PODS = Kind("/api/v1", "pods")
SECRETS = Kind("/api/v1", "secrets")
EVENTS = Kind("/api/v1", "events")
NAMESPACES = Kind("/api/v1", "namespaces")
CONFIGURATIONS = Kind("/apis/dapr.io/v1alpha1", "configurations")
COMPONENTS = Kind("/apis/dapr.io/v1alpha1", "components")
TOKEN_REVIEWS = Kind("/apis/authentication.k8s.io/v1", "tokenreviews")
MUTATING_WEBHOOKS = Kind("/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")


class KubeError(Exception):
    """A request failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFound(KubeError):
    pass


class Conflict(KubeError):
    """The object already exists, or has changed since the resourceVersion given."""


class Kube:
    """`namespace` is None for a cluster-wide kind, and to list all namespaces."""

    def __init__(self, kubeconfig: Path | str | None) -> None:
        """None means the pod's service account, never the user's own kubeconfig."""
        self.access = client.Configuration()
        if kubeconfig is None:
            config.load_incluster_config(client_configuration=self.access)  # type: ignore[no-untyped-call]
        else:
            config.load_kube_config(str(kubeconfig), client_configuration=self.access)  # type: ignore[no-untyped-call]
        self._tls = ssl.create_default_context(cafile=self.access.ssl_ca_cert)
        # Python 3.13 would refuse the authorities of older clusters, which lack key identifiers.
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not self.access.verify_ssl:
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE
        if self.access.cert_file:
            self._tls.load_cert_chain(self.access.cert_file, self.access.key_file)
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def authorization(self) -> str | None:
        """The header's value as of now: a service account's token is replaced as it ages."""
        bearer = self.access.auth_settings().get("BearerToken")
        return bearer["value"] if bearer else None

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        try:
            return await self.request("GET", kind.path(namespace, name))
        except NotFound:
            return None

    async def create(self, kind: Kind, namespace: str | None, body: Object) -> Object:
        return await self.request("POST", kind.path(namespace), body)

    async def replace(self, kind: Kind, namespace: str | None, name: str, body: Object) -> Object:
        return await self.request("PUT", kind.path(namespace, name), body)

    async def patch(
        self,
        kind: Kind,
        namespace: str | None,
        name: str,
        body: object,
        content_type: str = MERGE_PATCH,
    ) -> Object:
        return await self.request("PATCH", kind.path(namespace, name), body, content_type)

    async def review_token(self, token: str, audience: str) -> Object:
        """The TokenReview's status: `authenticated`, `audiences`, `user`, `error`."""
        review = {"spec": {"token": token, "audiences": [audience]}}
        return dict((await self.create(TOKEN_REVIEWS, None, review)).get("status", {}))

    async def list(self, kind: Kind, namespace: str | None, labels: str = "") -> list[Object]:
        query = {"labelSelector": labels} if labels else {}
        return list((await self.request("GET", kind.path(namespace), query=query))["items"] or ())

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        query: Mapping[str, str] | None = None,
    ) -> Object:
        if self._session is None:
            self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=DEADLINE))
        headers = {"Accept": "application/json", "Content-Type": content_type}
        if authorization := self.authorization():
            headers["Authorization"] = authorization
        try:
            async with self._session.request(
                method,
                URL(self.access.host.rstrip("/") + path, encoded=True),
                params=query,
                data=None if body is None else json.dumps(body),
                headers=headers,
                ssl=self._tls,
            ) as response:
                is_json = response.content_type == "application/json"
                answer: Object = await response.json(loads=_loads) if is_json else {}
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or f"nothing came in {DEADLINE:g} s"
            raise KubeError(0, f"the Kubernetes API did not answer: {cause}") from error
        except ValueError as error:
            raise KubeError(0, f"the answer to {method} {path} is unreadable: {error}") from None
        if response.ok:
            return answer
        failure = {404: NotFound, 409: Conflict}.get(response.status, KubeError)
        message = answer.get("message") or f"{method} {path}: {response.status} {response.reason}"
        raise failure(response.status, message)


def _loads(text: str) -> Any:
    """The API server stores deeper nesting than Python reads, and a list holds every tenant's."""
    try:
        return json.loads(text)
    except RecursionError:
        return json.loads(_cut_off(text))


def _cut_off(text: str) -> str:
    """JSON with null in place of whatever is nested too deeply."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _DEEPEST:
                kept += [text[start : token.start()], "null"]
        elif token[0] in ("]", "}"):
            if depth == _DEEPEST:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]
