"""What offload asks of the places that hold payloads, and of the keys that protect them."""

from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from perdure.instants import Instant


class BlobUnavailable(Exception):
    """It may be there later. The message gives the cause and the remedy, and no payload.

    A put that raises this may or may not have been stored.
    """


class BlobMissing(BlobUnavailable):
    """The target answered, and has nothing under that key."""


class BlobCorrupt(Exception):
    """The bytes are there, and are not those that were stored."""


class Blob(NamedTuple):
    key: str
    written_at: Instant
    """By the target's clock, where it has one."""


class Target(Protocol):
    """Every call ends within a bounded time, and any of them may raise `BlobUnavailable`.

    A key has at most 900 bytes, in segments of at most 250 that are joined by `/` and consist of
    ASCII letters, digits, `-`, `_` and `.`. A key is written once, with any number of bytes.
    """

    async def put(self, key: str, data: bytes) -> None:
        """Returns once it is durable. Repeating it is harmless."""

    async def get(self, key: str) -> bytes: ...

    async def delete(self, key: str) -> None:
        """Succeeds if there is nothing to delete."""

    def list(self, prefix: str) -> AsyncIterator[Blob]:
        """Everything below `prefix`, which ends in `/`, in any order."""

    async def close(self) -> None: ...


class Cipher(Protocol):
    """One key. `context` is authenticated and not stored, so bytes cannot be moved elsewhere."""

    def encrypt(self, data: bytes, context: bytes) -> bytes: ...

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        """Raises `BlobCorrupt`, or `BlobUnavailable` if another key encrypted it."""


class BlobStores(Protocol):
    """The app's Components by name, as an envelope names them. Both raise `BlobUnavailable`."""

    async def target(self, component: str) -> Target: ...

    async def cipher(self, component: str, key_name: str) -> Cipher: ...
