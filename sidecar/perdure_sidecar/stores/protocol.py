"""What the runtime asks of a state store. One `Store` serves one app of one namespace."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from perdure.instants import Instant
from perdure_sidecar.core.records import TERMINAL, Section, Snapshot, Status, Summary, Write


class Conflict(Exception):
    """`Store.commit` found another execution or version than expected, and wrote nothing.

    The caller loads the instance again and repeats its decision.
    """


class StoreUnavailable(Exception):
    """The store cannot serve a call now, and the caller may try again.

    The message gives the cause and the remedy, and no payload. A write that raises this may or may
    not have been committed.
    """


class StoreUnreachable(StoreUnavailable):
    """The server gave no connection or no answer, so any other call would most likely fail too."""


class StoreFull(StoreUnavailable):
    """The store has no room for this write. It may still serve reads and purges."""


class StoreUnusable(Exception):
    """A store or an offload target cannot be opened until somebody acts.

    The message says what to do. When it is raised during start-up, the sidecar exits with that
    message.
    """


@dataclass(frozen=True, slots=True)
class Query:
    """The filters of a listing, for `Store.find`, `Store.newest` and `Store.tally`.

    An instance must match every filter that is set. Purged instances never match.
    """

    statuses: frozenset[Status] | None = None
    created_from: Instant | None = None
    created_to: Instant | None = None
    """Both bounds are inclusive."""
    name: str | None = None
    id_prefix: str | None = None
    parent_id: str | None = None
    """These three are compared as text, and no character in them is a wildcard."""
    stall_reason: int | None = None
    ended_from: Instant | None = None
    ended_to: Instant | None = None
    """Inclusive bounds on the `updated_at` of a finished instance. No other instance matches."""
    by_end: bool = False
    """Orders by that time in place of creation, and so matches only finished instances too."""
    verified: bool = field(default=True, kw_only=True)
    """False saves checking the rows' signatures, where they only say which instances to ask."""

    @property
    def only_finished(self) -> bool:
        return self.by_end or self.ended_from is not None or self.ended_to is not None

    def position(self, row: Summary) -> "Position":
        return row.updated_at if self.by_end else row.created_at, row.instance_id

    def matches(self, row: Summary) -> bool:
        return (
            row.status != Status.PURGED
            and (self.statuses is None or row.status in self.statuses)
            and (self.created_from is None or row.created_at >= self.created_from)
            and (self.created_to is None or row.created_at <= self.created_to)
            and self.name in (None, row.name)
            and row.instance_id.startswith(self.id_prefix or "")
            and self.parent_id in (None, row.parent_id)
            and self.stall_reason in (None, row.stall_reason)
            and (not self.only_finished or row.status in TERMINAL)
            and (self.ended_from is None or row.updated_at >= self.ended_from)
            and (self.ended_to is None or row.updated_at <= self.ended_to)
        )


Position: TypeAlias = tuple[Instant, str]
"""The time by which a query orders a row, and the row's id."""
Counts: TypeAlias = Mapping[tuple[Status, int | None], int]
"""By status and stall reason."""


class Intervals(NamedTuple):
    """Consecutive spans of time, each `length` microseconds long and numbered from 0."""

    start: Instant
    length: int
    number: int

    @property
    def last_instant(self) -> Instant:
        return self.start + self.length * self.number - 1


Grouping: TypeAlias = Literal["name"] | Intervals | None
Tally: TypeAlias = Mapping[Any, int]


class ClaimKey(NamedTuple):
    """Identifies a claim: one activity of one execution, and the sidecar that runs it."""

    instance_id: str
    execution_id: str
    task_id: int
    host: str


class Claim(NamedTuple):
    """A sidecar's stored statement that an activity is still running on one of its workers.

    The instance's next owner reads it, and waits while `heartbeat` keeps changing instead of
    starting the activity again.
    """

    key: ClaimKey
    heartbeat: int
    completed: bool


class Store(Protocol):
    """The durable state of one app's workflows, as the runtime uses it.

    Every call ends within a bounded time, and any of them may raise `StoreUnavailable`. In a paged
    call, `after` is the last row of the page before, a page shorter than `limit` is the last, and
    ids are ordered by their UTF-8 bytes. A row that cannot be decoded fails no call: see
    `CheckedStore`.
    """

    @property
    def identity(self) -> str:
        """Random, and minted when the store was first used. Replicas compare theirs."""

    async def commit(self, write: Write) -> None:
        """Returns once the write is durable, or raises `Conflict`.

        Concurrent writes may share a transaction, and one's conflict does not fail the rest.
        """

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        """The latest committed state, purged rows included."""

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        """In order of id; `after` is an id."""

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        """In descending order of `query.position`."""

    async def tally(self, query: Query, by: Grouping) -> Tally:
        """Counts the matches by name, by the number of their interval, or all under the key None.

        Intervals divide the time that the query orders by, and its bounds on that time have to lie
        within them. The result holds no zero.
        """

    async def counts(self, only: Status | None = None) -> Counts:
        """Leaves out purged rows, and holds no zero."""

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        """Rows with `due_at <= until`, purged ones included, in order of (due_at, id)."""

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        """Rows with `needs_worker`, in order of (created_at, id)."""

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        """The ids of about `limit` rows, purged ones included, and what to pass as `after` next.

        That is None at the end. A row that exists throughout is given at least once.
        """

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        """In order of key."""

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        """Claims are not fenced. Deleting an instance's row deletes its claims too."""

    async def close(self) -> None: ...
