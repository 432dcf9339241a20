"""A state store in memory: no I/O, no threads, and no durability.

Python orders strings by code point, which is also the order of their UTF-8 bytes.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from heapq import nlargest, nsmallest

from perdure.instants import Instant
from perdure.placement import shard_of
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Conflict,
    Counts,
    Grouping,
    Position,
    Query,
    Tally,
)
from perdure_sidecar.stores.rows import group_of, scanned


class MemoryStore:
    """The `state.in-memory` store, which is lost when the process ends.

    Tests also use it as the model of what the other stores must answer. Several sidecars may share
    one object, so `close` leaves it working. Every call yields to the event loop once, as a real
    store would, and then acts atomically.
    """

    def __init__(self, identity: str = "memory") -> None:
        self.identity = identity
        self._summaries: dict[str, Summary] = {}
        self._entries: dict[str, dict[Section, dict[int, bytes]]] = {}
        self._claims: dict[str, dict[ClaimKey, Claim]] = {}

    async def commit(self, write: Write) -> None:
        await asyncio.sleep(0)
        instance_id = write.instance_id
        stored = self._summaries.get(instance_id)
        if (stored.fence if stored else None) != write.expected:
            raise Conflict(instance_id)
        if write.summary is None:
            self._summaries.pop(instance_id, None)
            self._entries.pop(instance_id, None)
            self._claims.pop(instance_id, None)
            return
        self._summaries[instance_id] = write.summary
        entries = self._entries.setdefault(instance_id, {})
        for section in write.clear:
            entries.pop(section, None)
        for section, number in write.remove:
            entries.get(section, {}).pop(number, None)
        for section, number, data in write.put:
            entries.setdefault(section, {})[number] = data

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        await asyncio.sleep(0)
        summary = self._summaries.get(instance_id)
        if summary is None:
            return None
        entries = self._entries[instance_id]
        return Snapshot(summary, {s: dict(sorted(entries.get(s, {}).items())) for s in sections})

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        await asyncio.sleep(0)
        matches = (
            row
            for row in self._summaries.values()
            if query.matches(row) and (after is None or row.instance_id > after)
        )
        return nsmallest(limit, matches, key=lambda row: row.instance_id)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        await asyncio.sleep(0)
        matches = (
            row
            for row in self._summaries.values()
            if query.matches(row) and (after is None or query.position(row) < after)
        )
        return nlargest(limit, matches, key=query.position)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        await asyncio.sleep(0)
        matches = filter(query.matches, self._summaries.values())
        return dict(Counter(group_of(row, query, by) for row in matches))

    async def counts(self, only: Status | None = None) -> Counts:
        await asyncio.sleep(0)
        counted: Counter[tuple[Status, int | None]] = Counter(
            (row.status, row.stall_reason)
            for row in self._summaries.values()
            if row.status != Status.PURGED and only in (None, row.status)
        )
        return dict(counted)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        await asyncio.sleep(0)
        rows = [r for r in self._summaries.values() if r.due_at is not None and r.due_at <= until]
        return _page(rows, shards, lambda row: (row.due_at or 0, row.instance_id), after, limit)

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        await asyncio.sleep(0)
        rows = [row for row in self._summaries.values() if row.needs_worker]
        return _page(rows, shards, _position, after, limit)

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        await asyncio.sleep(0)
        return scanned(nsmallest(limit, (i for i in self._summaries if i > (after or ""))), limit)

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        await asyncio.sleep(0)
        return sorted(self._claims.get(instance_id, {}).values())

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        await asyncio.sleep(0)
        for claim in put:
            self._claims.setdefault(claim.key.instance_id, {})[claim.key] = claim
        for key in remove:
            claims = self._claims.get(key.instance_id, {})
            if claims.pop(key, None) and not claims:
                del self._claims[key.instance_id]

    async def close(self) -> None:
        """There is nothing to release."""


def _position(row: Summary) -> Position:
    return row.created_at, row.instance_id


def _page(
    rows: Sequence[Summary],
    shards: frozenset[int],
    order: Callable[[Summary], tuple[Instant, str]],
    after: Summary | None,
    limit: int,
) -> list[Summary]:
    matches = (
        row
        for row in rows
        if shard_of(row.instance_id) in shards and (after is None or order(row) > order(after))
    )
    return nsmallest(limit, matches, key=order)
