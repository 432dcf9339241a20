"""What the importer asks of the store in which Dapr keeps its rows."""

import binascii
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from perdure_sidecar.stores.protocol import StoreUnusable

KEYS_PER_SCAN = 5000
"""How many of the store's keys one step of a scan looks at, which bounds its time."""
UNDECODABLE = b"\xff"
"""Stands for a value that is not in the store's own encoding. No message begins like this."""


class NoDaprState(StoreUnusable):
    """Dapr has never written to the place that a Component names.

    The command reports it as a mistake. A sidecar that imports at its start has nothing to do.
    """


class Row(NamedTuple):
    """A row that `Source.scan` found. Bytes of a key that are not UTF-8 are kept as surrogates."""

    key: str
    value: bytes
    version: bytes
    """Changes whenever the row is written."""


class Source(Protocol):
    """A Dapr state store, opened only to be read. `open_source` returns one for the importer.

    Each step ends within the Component's timeout. Failures are raised as `StoreUnavailable`, or as
    `StoreUnusable` if somebody has to act. No character of a key is a wildcard.
    """

    @property
    def where(self) -> str:
        """Names the store in a message, and holds no secret."""

    def scan(self, prefix: str, suffix: str) -> AsyncIterator[Sequence[Row]]:
        """The rows whose keys begin and end like this, in pages of no particular order."""

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """Reads no key earlier than those before it in the list. None means that it is absent."""

    async def close(self) -> None: ...


def key_text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def key_bytes(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def from_base64(text: bytes) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        return UNDECODABLE
