"""The part of etcd that the scheduler uses. Every call is linearizable and has a deadline."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

MAX_OPERATIONS = 128
"""Stock etcd's limit on a transaction's conditions, and on its operations. A nested transaction
may hold only as many as its parent left unused."""
MAX_REQUEST_BYTES = 1536 * 1024


class KeyValueError(Exception):
    """The base of every error that a `KeyValue` raises. The scheduler's services retry on these."""


class Unavailable(KeyValueError):
    """etcd did not answer in time. A write may have been applied, or may be applied later.

    Callers retry, so each of their writes is conditional or safe to repeat.
    """


class StorageFull(Unavailable):
    """etcd is over its quota, and refuses puts and leases until it has been defragmented.

    The job service's `Session` tries to free space when it sees this.
    """

    def __str__(self) -> str:
        return (
            "etcd is over its storage quota. The scheduler frees the space that it can. If this "
            "lasts or comes back, raise etcd's --quota-backend-bytes."
        )


class HistoryLost(KeyValueError):
    """The revision was compacted away, or the store was wiped and has not reached it.

    The caller may have missed changes, and must load its data again.
    """


class LeaseExpired(KeyValueError):
    """The lease has ended and its keys are gone. Its holder must start again with a new one."""


class Refused(KeyValueError):
    """The request breaks one of etcd's limits. Nothing was written, and a retry would fail too."""


class Entry(NamedTuple):
    """A key and its value, as `KeyValue.range` returns them."""

    key: bytes
    value: bytes
    revision: int
    """The revision of the key's last write."""


class Page(NamedTuple):
    """What one call of `KeyValue.range` read, all at one revision. `more` says that keys remain."""

    entries: Sequence[Entry]
    """In key order."""
    revision: int
    """The revision that was read."""
    more: bool


class Put(NamedTuple):
    """The operation of a `Transaction` that creates or overwrites a key."""

    key: bytes
    value: bytes
    lease: int = 0
    """The key is deleted when this lease ends."""


class Delete(NamedTuple):
    """The operation of a `Transaction` that deletes a key, if it exists."""

    key: bytes


class RevisionIs(NamedTuple):
    """A transaction's condition that a key was last written at this revision (0: is absent)."""

    key: bytes
    revision: int


class ValueIs(NamedTuple):
    """A transaction's condition that a key exists and has this value.

    Unlike a revision, a random value cannot match again after a wipe.
    """

    key: bytes
    value: bytes


Condition: TypeAlias = RevisionIs | ValueIs


class Transaction(NamedTuple):
    """An atomic write for `KeyValue.commit`: every operation applies if every condition holds.

    A key that is put may appear only once. A nested transaction's conditions see the store as it
    was before the outer one, and their failure skips only that transaction.
    """

    conditions: Sequence[Condition]
    operations: Sequence["Put | Delete | Transaction"]


Operation: TypeAlias = Put | Delete | Transaction


class Outcome(NamedTuple):
    """What `KeyValue.commit` returns once etcd has decided a transaction."""

    succeeded: bool
    """Whether the outermost conditions held."""
    revision: int
    """The store's revision afterwards, which all of the transaction's writes share."""


class Change(NamedTuple):
    """One write or deletion of a key, as `KeyValue.watch` reports it."""

    key: bytes
    value: bytes | None
    """None for a deletion."""
    revision: int


class Space(NamedTuple):
    """The bytes in a member's database file, which etcd's quota limits, and how many are in use."""

    size: int
    in_use: int


class KeyValue(Protocol):
    """The scheduler's only access to etcd, shared by the job service and placement.

    `EtcdKeyValue` implements it. Every call is linearizable, and any may raise `Unavailable`.
    """

    async def range(
        self, prefix: bytes, *, after: bytes = b"", limit: int = 1000, revision: int = 0
    ) -> Page:
        """Reads the keys under `prefix` that sort after `after`, at `revision` or else now."""

    async def commit(self, transaction: Transaction) -> Outcome:
        """Raises `Refused`, `StorageFull`, or `LeaseExpired` for a put on a lease that ended."""

    async def grant(self, ttl: int) -> int:
        """Returns a lease that ends `ttl` seconds (at least 2) after it was last kept alive."""

    async def keep_alive(self, lease: int) -> None:
        """Renews the lease once, or raises `LeaseExpired`."""

    async def revoke(self, lease: int) -> None:
        """Ends the lease, if it has not ended."""

    def watch(self, prefix: bytes, after: int) -> AsyncGenerator[Sequence[Change], None]:
        """Yields every change under `prefix` later than revision `after`, once and in order.

        A batch is never empty and never splits a revision. The watch outlives broken and silent
        connections. It raises `Unavailable` when it cannot show that it is up to date, and may
        then be opened again from the last revision seen. It raises `HistoryLost` after a
        compaction or a wipe. A wiped store can overtake the old revision unnoticed, so a caller
        that must be sure checks `incarnation`. Close it with `contextlib.aclosing`.
        """

    async def compact(self, revision: int) -> None:
        """Discards the history before `revision`, unless that has been done."""

    async def delete_all(self, prefix: bytes) -> int:
        """Returns how many keys it deleted. Unlike a transaction, it works on a full etcd."""

    async def space(self) -> Space:
        """Of one member."""

    async def defragment(self) -> bool:
        """After `StorageFull`: reclaims compacted space. Returns whether puts are taken again."""


async def pages(kv: KeyValue, prefix: bytes, revision: int = 0) -> AsyncIterator[Page]:
    """Everything under `prefix` as of one revision. There is always a page, if an empty one."""
    after = b""
    while True:
        page = await kv.range(prefix, after=after, revision=revision)
        yield page
        if not page.more:
            return
        after, revision = page.entries[-1].key, page.revision


async def get(kv: KeyValue, key: bytes) -> Entry | None:
    page = await kv.range(key, limit=1)
    return page.entries[0] if page.entries and page.entries[0].key == key else None


def prefix_end(prefix: bytes) -> bytes:
    """The first key that sorts after all those under `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])
