"""One back-off for the whole state store, so that an outage is cheap however much work waits."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from math import inf
from typing import TypeVar, TypeVarTuple

from perdure.clock import Clock
from perdure.instants import Instant
from perdure.together import wait_at_most
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Counts,
    Grouping,
    Position,
    Query,
    Store,
    StoreFull,
    StoreUnavailable,
    StoreUnreachable,
    Tally,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

FRESH_SECONDS = 0.1
"""For this long after a probe has failed, calls fail without another."""
PROBE_INTERVAL = 0.5
"""Seconds between probes when no call asks for one, and between retries on a full store."""
FAILURE_MEMORY_SECONDS = 30.0
"""Work retries a failed write sooner than this, so an older failure is holding nothing up."""


class CircuitBreaker(ForwardingStore):
    """Keeps calls from a store that cannot be reached, and holds retries until they can succeed.

    Once a call and then a probe have found the store unreachable, only probes go to it, one at a
    time. A call then fails as the latest probe did, or waits for the next if that one is not fresh.
    A full store still gets every call, since it serves reads and purges.

    `Engine` wraps its store in one. Whatever retries in the background awaits `may_retry` first.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        super().__init__(store)
        self._clock = clock
        self._outage: str | None = None
        """Why the latest probe failed, if it did."""
        self._probed_at = -inf
        self._probe_wanted = asyncio.Event()
        self._probed = asyncio.Event()
        self._retries: deque[asyncio.Future[None]] = deque()
        self._retry_held = asyncio.Event()
        self._write_failure: tuple[float, str] | None = None
        self.full = False
        """Whether a write has found no room, and none but purges has succeeded since."""

    @property
    def reachable(self) -> bool:
        return self._outage is None

    @property
    def write_failure(self) -> str | None:
        """Why the latest write failed, if it did so lately."""
        at, cause = self._write_failure or (-inf, None)
        return cause if self._clock.monotonic() - at < FAILURE_MEMORY_SECONDS else None

    async def may_retry(self) -> None:
        """Returns at once, unless the store is unreachable or full."""
        if self.full or not self.reachable:
            self._retries.append(retry := asyncio.get_running_loop().create_future())
            self._retry_held.set()
            await retry

    def release_retries(self) -> None:
        while self._retries:
            self._release_one()

    async def probe_forever(self) -> None:
        try:
            await self._keep_probing()
        finally:  # The sidecar is stopping, and no call may wait for a probe that will not come.
            self._outage = None
            self._probed.set()

    async def _keep_probing(self) -> None:
        while True:
            if self.reachable:
                await self._probe_wanted.wait()
            else:
                await wait_at_most(PROBE_INTERVAL, self._probe_wanted.wait())
            was_reachable, self._outage = self.reachable, await self._probe()
            self._probed_at = self._clock.monotonic()
            self._probe_wanted.clear()
            self._probed.set()
            self._probed.clear()
            if self.reachable and not was_reachable:
                self.release_retries()

    async def try_writes_forever(self) -> None:
        """Only a real write shows whether a full store has room, so retries take turns to try."""
        while await self._retry_held.wait():
            await asyncio.sleep(PROBE_INTERVAL)
            if self._retries and self.reachable:
                self._release_one()
            if not self._retries:
                self._retry_held.clear()

    async def commit(self, write: Write) -> None:
        try:
            await self._call(self._store.commit, write)
        except StoreUnavailable as error:
            self._write_failure = self._clock.monotonic(), str(error)
            self.full |= isinstance(error, StoreFull)
            raise
        if self._write_failure and not write.is_purge:
            self._write_failure = None
        if self.full and not write.is_purge:
            self.full = False
            self.release_retries()

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        return await self._call(self._store.load, instance_id, sections)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._call(self._store.find, query, after, limit)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        return await self._call(self._store.newest, query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        return await self._call(self._store.tally, query, by)

    async def counts(self, only: Status | None = None) -> Counts:
        return await self._call(self._store.counts, only)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._call(self._store.due, shards, until, after, limit)

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._call(self._store.needing_worker, shards, after, limit)

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        return await self._call(self._store.claims, instance_id)

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        await self._call(self._store.write_claims, put, remove)

    async def _call(self, method: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
        if self._outage is not None and self._clock.monotonic() - self._probed_at > FRESH_SECONDS:
            self._probe_wanted.set()
            await self._probed.wait()
        if self._outage is not None:
            raise StoreUnreachable(self._outage)
        try:
            return await method(*arguments)
        except StoreUnreachable:
            if self.reachable:  # It may be only this call that was too slow.
                self._probe_wanted.set()
            raise

    async def _probe(self) -> str | None:
        try:
            await self._store.claims("")
        except StoreUnreachable as error:
            return str(error)
        except StoreUnavailable:
            pass  # It has answered, if only with an error.
        except Exception:  # The calls that now go through report it to their callers.
            log.exception("a probe of the state store failed unexpectedly")
        return None

    def _release_one(self) -> None:
        if not (retry := self._retries.popleft()).done():
            retry.set_result(None)
