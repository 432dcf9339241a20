"""What offload asks of the places that hold payloads, and of the keys that protect them."""

from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from perdure.instants import Instant


class BlobUnavailable(Exception):
    """A target or a key cannot be used now, and the caller may try again.

    The message gives the cause and the remedy, and no payload. A put that raises this may or may
    not have been stored.
    """


class BlobMissing(BlobUnavailable):
    """The target answered, and has nothing under that key. The blob may still be put back."""


class BlobCorrupt(Exception):
    """A cipher or a checksum found that the bytes are not those that were stored.

    Trying again does not help, so `Pipeline` raises it as `PayloadCorrupt`.
    """


class Blob(NamedTuple):
    """One item of `Target.list`, from which the blob sweeper learns a blob's age."""

    key: str
    written_at: Instant
    """By the target's clock, where it has one."""


class Target(Protocol):
    """A place that holds offloaded payloads, used by `Pipeline` and the blob sweeper.

    Every call ends within a bounded time, and any of them may raise `BlobUnavailable`. A key has at
    most 900 bytes, in segments of at most 250 that are joined by `/` and consist of ASCII letters,
    digits, `-`, `_` and `.`. A key is written once, with any number of bytes.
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
    """Authenticated encryption with one key, for `Pipeline` and `EncryptedStore`.

    `context` is authenticated but not stored, so bytes that are moved elsewhere do not decrypt.
    """

    def encrypt(self, data: bytes, context: bytes) -> bytes: ...

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        """Raises `BlobCorrupt`, or `BlobUnavailable` if another key encrypted it."""


class BlobStores(Protocol):
    """Finds a target or a key by the Component name in a payload's reference, for `Pipeline`.

    Both methods raise `BlobUnavailable` if the Component is missing or cannot be used.
    """

    async def target(self, component: str) -> Target: ...

    async def cipher(self, component: str, key_name: str) -> Cipher: ...
