"""The target that the others are measured against: no I/O, no threads, and no durability."""

import asyncio
from collections.abc import AsyncIterator

from perdure.clock import Clock
from perdure.instants import Instant
from perdure_sidecar.payloads.protocol import Blob
from perdure_sidecar.payloads.targets.keys import check_key, check_prefix, missing


class MemoryTarget:
    """Several sidecars may share one object, so `close` leaves it working.

    Every call yields to the event loop once, as a real target would, and then acts atomically.
    """

    def __init__(self, clock: Clock) -> None:
        self.blobs: dict[str, bytes] = {}
        self.written_at: dict[str, Instant] = {}
        """What was placed in `blobs` directly counts as written at the epoch."""
        self._clock = clock

    async def put(self, key: str, data: bytes) -> None:
        check_key(key)
        await asyncio.sleep(0)
        self.blobs[key] = data
        self.written_at[key] = self._clock.now()

    async def get(self, key: str) -> bytes:
        check_key(key)
        await asyncio.sleep(0)
        if key not in self.blobs:
            raise missing(key, "the in-memory target")
        return self.blobs[key]

    async def delete(self, key: str) -> None:
        check_key(key)
        await asyncio.sleep(0)
        self.blobs.pop(key, None)
        self.written_at.pop(key, None)

    async def list(self, prefix: str) -> AsyncIterator[Blob]:
        check_prefix(prefix)
        await asyncio.sleep(0)
        keys = (key for key in self.blobs if key.startswith(prefix))
        for blob in sorted(Blob(key, self.written_at.get(key, 0)) for key in keys):
            yield blob

    async def close(self) -> None:
        """There is nothing to release."""
