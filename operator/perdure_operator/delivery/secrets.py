"""Reads the Secrets that a sidecar's Components refer to, and notices when they change."""

import base64
import hashlib
import json
from collections.abc import Sequence
from http import HTTPStatus

from perdure.manifests.problems import quoted
from perdure.wire import operator_pb2 as wire
from perdure_operator.kube import SECRETS, Kube, KubeError

_FORBIDDEN = b""


class Undeliverable(Exception):
    """The text names the cause and the remedy, and holds no secret."""


class Secrets:
    """Reads each Secret once, for one update of one sidecar's manifests."""

    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._data: dict[str, dict[str, str]] = {}
        self.digests: dict[str, bytes] = {}
        """Of each Secret that was asked for, by name, whether or not it could be read."""

    async def read(self, wanted: Sequence[tuple[str, str]]) -> list[wire.SecretValue]:
        """A missing value is left out, and the sidecar reports it if it needs that value."""
        values = []
        for name, key in wanted:
            if name not in self._data:
                self.digests[name] = _FORBIDDEN
                self._data[name] = await _data_of(name, self._namespace, self._kube)
                self.digests[name] = _digest(self._data[name])
            if key in self._data[name]:
                try:
                    text = base64.b64decode(self._data[name][key] or "").decode()
                except UnicodeDecodeError:
                    raise Undeliverable(
                        f"The key {quoted(key)} of the Secret {quoted(name)} is not UTF-8 text. "
                        "Store the setting as text."
                    ) from None
                values.append(wire.SecretValue(name=name, key=key, value=text))
        return values


async def _data_of(name: str, namespace: str, kube: Kube) -> dict[str, str]:
    try:
        secret = await kube.get(SECRETS, namespace, name)
    except KubeError as error:
        if error.status == HTTPStatus.BAD_REQUEST:  # No Secret can have that name.
            return {}
        if error.status == HTTPStatus.FORBIDDEN:
            raise Undeliverable(
                f"The operator may not read the Secret {quoted(name)} in the namespace "
                f"{namespace}. Grant its service account get on it."
            ) from None
        raise
    return dict((secret or {}).get("data") or {})


async def digest_now(name: str, namespace: str, kube: Kube) -> bytes:
    """Equals the entry in `Secrets.digests` until the Secret changes. Raises `KubeError`."""
    try:
        return _digest(await _data_of(name, namespace, kube))
    except Undeliverable:
        return _FORBIDDEN


def _digest(data: dict[str, str]) -> bytes:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()
