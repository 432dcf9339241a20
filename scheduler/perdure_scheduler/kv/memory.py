"""etcd in memory: deterministic, on the event loop's clock, and with etcd's stock limits."""

import asyncio
from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from perdure_scheduler.kv.protocol import (
    MAX_OPERATIONS,
    MAX_REQUEST_BYTES,
    Change,
    Condition,
    Delete,
    Entry,
    HistoryLost,
    LeaseExpired,
    Outcome,
    Page,
    Put,
    Refused,
    RevisionIs,
    Space,
    StorageFull,
    Transaction,
    prefix_end,
)

_SHORTEST_TTL = 2
_revision_of = attrgetter("revision")


@dataclass
class _Lease:
    ttl: int
    expiry: asyncio.TimerHandle
    keys: dict[bytes, None] = field(default_factory=dict)


@dataclass(eq=False)
class _Watcher:
    prefix: bytes
    unseen: list[Change]
    wiped: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryKeyValue:
    """`KeyValue` in memory, on which `perdure scheduler --in-memory` and the simulation run.

    It keeps etcd's revisions, leases, watches and default limits, and passes the same contract
    tests as `EtcdKeyValue`.
    """

    def __init__(self) -> None:
        self.full = False
        """Set it to act as an etcd over its quota."""
        self._leases: dict[int, _Lease] = {}
        self._last_lease = 0
        self._watchers: list[_Watcher] = []
        self.wipe()

    def wipe(self) -> None:
        """Forgets everything, and starts again from revision 1."""
        for lease in self._leases.values():
            lease.expiry.cancel()
        self._leases.clear()
        self.revision = 1
        self.compacted = 0
        self._keys: list[bytes] = []
        self._versions: dict[bytes, list[Change]] = {}
        self._lease_of: dict[bytes, int] = {}
        self._log: list[Change] = []
        for watcher in self._watchers:
            watcher.wiped = True
            watcher.woken.set()

    async def range(
        self, prefix: bytes, *, after: bytes = b"", limit: int = 1000, revision: int = 0
    ) -> Page:
        await asyncio.sleep(0)
        revision = revision or self.revision
        if not self.compacted <= revision <= self.revision:
            raise HistoryLost(f"etcd does not have revision {revision}.")
        first = max(bisect_left(self._keys, prefix), bisect_right(self._keys, after))
        entries: list[Entry] = []
        for key in self._keys[first : bisect_left(self._keys, prefix_end(prefix))]:
            if entry := self._read(key, revision):
                if len(entries) == limit:
                    return Page(entries, revision, more=True)
                entries.append(entry)
        return Page(entries, revision, more=False)

    async def commit(self, transaction: Transaction) -> Outcome:
        await asyncio.sleep(0)
        _check_limits(transaction)
        if self.full and any(isinstance(write, Put) for write in _all_writes(transaction)):
            raise StorageFull
        succeeded = all(map(self._holds, transaction.conditions))
        writes = list(self._chosen_writes(transaction))
        for write in writes:
            if isinstance(write, Put) and write.lease and write.lease not in self._leases:
                raise LeaseExpired(f"Lease {write.lease} has ended.")
        self._apply(writes)
        return Outcome(succeeded, self.revision)

    async def grant(self, ttl: int) -> int:
        await asyncio.sleep(0)
        if self.full:
            raise StorageFull
        ttl = max(ttl, _SHORTEST_TTL)
        lease = self._last_lease = self._last_lease + 1
        self._leases[lease] = _Lease(ttl, self._expire_in(ttl, lease))
        return lease

    async def keep_alive(self, lease: int) -> None:
        await asyncio.sleep(0)
        if (held := self._leases.get(lease)) is None:
            raise LeaseExpired(f"Lease {lease} has ended.")
        held.expiry.cancel()
        held.expiry = self._expire_in(held.ttl, lease)

    async def revoke(self, lease: int) -> None:
        await asyncio.sleep(0)
        self._end(lease)

    async def watch(self, prefix: bytes, after: int) -> AsyncGenerator[Sequence[Change], None]:
        if not self.compacted <= after <= self.revision:
            raise HistoryLost(f"etcd does not have the changes after revision {after}.")
        past = self._log[bisect_right(self._log, after, key=_revision_of) :]
        watcher = _Watcher(prefix, [change for change in past if change.key.startswith(prefix)])
        self._watchers.append(watcher)
        try:
            while not watcher.wiped:
                if watcher.unseen:
                    changes, watcher.unseen = watcher.unseen, []
                    yield changes
                else:
                    watcher.woken.clear()
                    await watcher.woken.wait()
            raise HistoryLost("etcd was wiped.")
        finally:
            self._watchers.remove(watcher)

    async def compact(self, revision: int = 0) -> None:
        """With no revision, discards all history."""
        revision = revision or self.revision
        if revision > self.revision:
            raise HistoryLost(f"etcd does not have revision {revision}.")
        if revision <= self.compacted:
            return
        self.compacted = revision
        del self._log[: bisect_left(self._log, revision, key=_revision_of)]
        for key, versions in list(self._versions.items()):
            del versions[: max(0, bisect_right(versions, revision, key=_revision_of) - 1)]
            if len(versions) == 1 and versions[0].value is None:
                del self._versions[key]
        self._keys = sorted(self._versions)

    async def delete_all(self, prefix: bytes) -> int:
        await asyncio.sleep(0)
        keys = [k for k in self._keys if k.startswith(prefix) and self._read(k, self.revision)]
        self._apply([Delete(key) for key in keys])
        return len(keys)

    async def space(self) -> Space:
        return Space(0, 0)  # It has no file.

    async def defragment(self) -> bool:
        return not self.full

    def _read(self, key: bytes, revision: int) -> Entry | None:
        for version in reversed(self._versions.get(key, ())):
            if version.revision <= revision:
                if version.value is None:
                    return None
                return Entry(key, version.value, version.revision)
        return None

    def _holds(self, condition: Condition) -> bool:
        entry = self._read(condition.key, self.revision)
        if isinstance(condition, RevisionIs):
            return condition.revision == (entry.revision if entry else 0)
        return entry is not None and entry.value == condition.value

    def _chosen_writes(self, transaction: Transaction) -> Iterator[Put | Delete]:
        if all(map(self._holds, transaction.conditions)):
            for operation in transaction.operations:
                if isinstance(operation, Transaction):
                    yield from self._chosen_writes(operation)
                else:
                    yield operation

    def _apply(self, writes: Sequence[Put | Delete]) -> None:
        revision = self.revision + 1
        for write in writes:
            key = write.key
            if isinstance(write, Delete) and self._read(key, revision) is None:
                continue
            if former := self._leases.get(self._lease_of.pop(key, 0)):
                del former.keys[key]
            if isinstance(write, Put) and write.lease:
                self._lease_of[key] = write.lease
                self._leases[write.lease].keys[key] = None
            if key not in self._versions:
                self._versions[key] = []
                insort(self._keys, key)
            change = Change(key, write.value if isinstance(write, Put) else None, revision)
            self._versions[key].append(change)
            self._log.append(change)
            self.revision = revision
            for watcher in self._watchers:
                if key.startswith(watcher.prefix):
                    watcher.unseen.append(change)
                    watcher.woken.set()

    def _expire_in(self, ttl: int, lease: int) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(ttl, self._end, lease)

    def _end(self, lease: int) -> None:
        if held := self._leases.pop(lease, None):
            held.expiry.cancel()
            self._apply([Delete(key) for key in sorted(held.keys)])


def _all_writes(transaction: Transaction) -> Iterator[Put | Delete]:
    for operation in transaction.operations:
        if isinstance(operation, Transaction):
            yield from _all_writes(operation)
        else:
            yield operation


def _check_limits(transaction: Transaction) -> None:
    _check_count(transaction, MAX_OPERATIONS)
    writes = list(_all_writes(transaction))
    puts = [write for write in writes if isinstance(write, Put)]
    deleted = {write.key for write in writes if isinstance(write, Delete)}
    if len({put.key for put in puts} - deleted) < len(puts):
        raise Refused("A key that is put appears twice in one transaction.")
    size = sum(len(write.key) for write in writes) + sum(len(put.value) for put in puts)
    if size > MAX_REQUEST_BYTES:
        raise Refused("The transaction is too large.")


def _check_count(transaction: Transaction, allowed: int) -> None:
    count = max(len(transaction.conditions), len(transaction.operations))
    if count > allowed:
        raise Refused("The transaction has too many operations.")
    for operation in transaction.operations:
        if isinstance(operation, Transaction):
            _check_count(operation, allowed - count)
