"""AES-GCM, for offloaded payloads and for the entries of a state store.

Encrypted bytes are 0xFF, the format's version, 8 bytes that identify the key, a nonce of 12, and
the ciphertext with its tag. The tag also covers what precedes the nonce, and the caller's context.
"""

import asyncio
import hmac
import logging
import os
import struct
from collections.abc import Collection
from dataclasses import replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure.clock import Clock
from perdure_sidecar.core.records import ENCRYPTED, IMPORT_ENTRY, Section, Snapshot, Write
from perdure_sidecar.payloads.protocol import BlobCorrupt, BlobUnavailable, Cipher
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.protocol import Store

log = logging.getLogger(__name__)

FORMAT = 1
HEADER_BYTES = 10
ERROR_LOG_INTERVAL = 10.0
"""Seconds between log lines about entries that cannot be decrypted."""

_NONCE_BYTES, _TAG_BYTES = 12, 16
_BYTES_AT_A_TIME = 1 << 20
"""About a millisecond of work, after which other tasks may run."""


def header_for(key: bytes) -> bytes:
    """The id comes from the key itself, so it does not matter what the key is called."""
    key_id = hmac.digest(key, b"perdure key id", "sha256")
    return (ENCRYPTED + bytes([FORMAT]) + key_id)[:HEADER_BYTES]


def known_header(data: bytes, known: Collection[bytes]) -> bytes:
    """Raises as `Cipher.decrypt` does."""
    header = data[:HEADER_BYTES]
    if len(header) < HEADER_BYTES or header[:1] != ENCRYPTED or header[1] < FORMAT:
        raise BlobCorrupt("It is not in the encrypted format. Restore it from a backup.")
    if header[1] > FORMAT:
        raise BlobUnavailable(
            f"It is encrypted in format {header[1]}, and this Perdure reads up to {FORMAT}. "
            "Upgrade this sidecar."
        )
    if header not in known:
        raise BlobUnavailable(
            f"It is encrypted with the key of id {header[2:].hex()}, and this sidecar has "
            f"{' and '.join(each[2:].hex() for each in known)}. Put the earlier key back."
        )
    return header


def seal(key: AESGCM, header: bytes, data: bytes, context: bytes) -> bytes:
    # Never from an injected generator: a nonce that repeats gives the key away.
    nonce = os.urandom(_NONCE_BYTES)
    return b"".join((header, nonce, key.encrypt(nonce, data, header + context)))


def unseal(key: AESGCM, header: bytes, data: bytes, context: bytes) -> bytes:
    body = memoryview(data)[len(header) :]
    try:
        if len(body) < _NONCE_BYTES + _TAG_BYTES:
            raise InvalidTag
        return key.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], header + context)
    except InvalidTag:
        raise altered() from None


def altered() -> BlobCorrupt:
    return BlobCorrupt("It was changed or moved after it was encrypted. Restore it from a backup.")


class AesCipher:
    """The `Cipher` for AES keys, used for state store entries and for offloaded payloads.

    It encrypts with the primary key and decrypts with either, so a key can be rotated.
    """

    def __init__(self, primary: bytes, secondary: bytes | None = None) -> None:
        self._header = header_for(primary)
        self._keys = {header_for(key): AESGCM(key) for key in (primary, secondary) if key}

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        return seal(self._keys[self._header], self._header, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        header = known_header(data, self._keys)
        return unseal(self._keys[header], header, data, context)


class EncryptedStore(ForwardingStore):
    """Encrypts every entry. `protect` wraps a store in it if the Component has keys.

    Summaries and claims hold no payload, and stay readable. An entry that cannot be decrypted is
    loaded as it is stored, beginning with `ENCRYPTED`, so that it stalls only its own instance.
    """

    def __init__(self, store: Store, cipher: Cipher, clock: Clock) -> None:
        super().__init__(store)
        self._cipher = cipher
        self._clock = clock
        self._quiet_until = clock.monotonic()

    async def commit(self, write: Write) -> None:
        pace, put = _Pace(), []
        for section, number, data in write.put:
            await pace.before(data)
            context = _context(write.instance_id, section, number)
            is_plain = (section, number) == IMPORT_ENTRY
            put.append((section, number, data if is_plain else self._cipher.encrypt(data, context)))
        await self._store.commit(replace(write, put=tuple(put)))

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        if (snapshot := await self._store.load(instance_id, sections)) is None:
            return None
        pace = _Pace()
        entries: dict[Section, dict[int, bytes]] = {section: {} for section in snapshot.entries}
        for section, stored in snapshot.entries.items():
            for number, data in stored.items():
                await pace.before(data)
                entries[section][number] = self._opened(instance_id, section, number, data)
        return Snapshot(snapshot.summary, entries)

    def _opened(self, instance_id: str, section: Section, number: int, data: bytes) -> bytes:
        if not data.startswith(ENCRYPTED):
            return data  # From before encryption was turned on.
        try:
            return self._cipher.decrypt(data, _context(instance_id, section, number))
        except (BlobCorrupt, BlobUnavailable) as error:
            if (now := self._clock.monotonic()) >= self._quiet_until:
                self._quiet_until = now + ERROR_LOG_INTERVAL
                where = {"instance_id": instance_id, "section": section.name, "number": number}
                log.error("cannot decrypt an entry of the state store. %s", error, extra=where)
            return data


class _Pace:
    def __init__(self) -> None:
        self._done = 0

    async def before(self, data: bytes) -> None:
        if self._done >= _BYTES_AT_A_TIME:
            self._done = 0
            await asyncio.sleep(0)
        self._done += max(len(data), 4096)  # A small entry costs its overhead.


def _context(instance_id: str, section: Section, number: int) -> bytes:
    return struct.pack(">Bq", section, number) + instance_id.encode(errors="surrogatepass")
