"""The base of a store that wraps another."""

from collections.abc import Collection, Sequence

from perdure.instants import Instant
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Counts,
    Grouping,
    Position,
    Query,
    Store,
    Tally,
)


class ForwardingStore:
    """A `Store` that passes every call on to another, unchanged.

    Wrappers such as `EncryptedStore` and `CheckedStore` derive from it, and override only the calls
    that they change.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def identity(self) -> str:
        return self._store.identity

    async def commit(self, write: Write) -> None:
        await self._store.commit(write)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        return await self._store.load(instance_id, sections)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._store.find(query, after, limit)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        return await self._store.newest(query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        return await self._store.tally(query, by)

    async def counts(self, only: Status | None = None) -> Counts:
        return await self._store.counts(only)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._store.due(shards, until, after, limit)

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._store.needing_worker(shards, after, limit)

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        return await self._store.scan(after, limit)

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        return await self._store.claims(instance_id)

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        await self._store.write_claims(put, remove)

    async def close(self) -> None:
        await self._store.close()
