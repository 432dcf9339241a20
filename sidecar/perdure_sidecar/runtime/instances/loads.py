"""Loads instances from the store, a bounded number of bytes at a time."""

import asyncio

from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import Section
from perdure_sidecar.core.restore import restore
from perdure_sidecar.stores.protocol import Store

MAX_AT_ONCE = 16
MAX_BYTES_AT_ONCE = 16 << 20
MANY_ITEMS = 15_000
"""With this many events, timers or children to deal with, one step can take half a second. It then
runs in a thread, so that the loop keeps the lease and answers health checks."""
_SMALLEST_EVENT_BYTES = 40


class Loads:
    """Reads and restores whole instances for `InstanceCache`, in the order of the calls.

    An instance's size is unknown until it has been read, so the sizes of the latest ones decide
    how many are read at once.
    """

    def __init__(self, store: Store, memory_share: float) -> None:
        self._most = MAX_BYTES_AT_ONCE * memory_share
        self._store = store
        self._line = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._running = 0
        self._expected = MAX_BYTES_AT_ONCE / 4

    async def load(self, instance_id: str) -> Instance | None:
        async with self._line:
            while self._running >= min(MAX_AT_ONCE, self._most / self._expected):
                self._one_ended.clear()
                await self._one_ended.wait()
            self._running += 1
        try:
            return await self._load(instance_id)
        finally:
            self._running -= 1
            self._one_ended.set()

    async def _load(self, instance_id: str) -> Instance | None:
        snapshot = await self._store.load(instance_id, tuple(Section))
        entries = snapshot.entries if snapshot else {}
        sizes = {section: sum(map(len, each.values())) for section, each in entries.items()}
        self._expected = max(1, sum(sizes.values()), self._expected * 0.8)
        if snapshot is None:
            return None
        events = sizes[Section.HISTORY] // _SMALLEST_EVENT_BYTES
        if events + sum(map(len, entries.values())) < MANY_ITEMS:
            return restore(snapshot)
        return await asyncio.to_thread(restore, snapshot)
