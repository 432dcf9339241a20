"""One committed state of a workflow instance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.backlog import Backlog
from perdure_sidecar.core.history import History
from perdure_sidecar.core.layered import Table
from perdure_sidecar.core.ledger import Ledger, Task, TaskKey
from perdure_sidecar.core.records import TERMINAL, Status, Summary

FORMAT = 1
SCHEDULE_FORMAT = 2
"""Of the rows that hold schedules. The first release would take them for purged instances.
The next value of `FORMAT` is therefore 3."""

OVER = TERMINAL | {Status.PURGED}

_STATUSES = {int(status): status for status in Status}
_STALLED = Status.STALLED

IMPORT_RECEIPT = "dapr-import"


class Detail(IntEnum):
    """The keys of the details section, which a `Draft` writes.

    These payloads are stored apart from history, so that reading a status loads no history. The
    numbers are part of the stored format.
    """

    START = 0
    END = 1
    CUSTOM_STATUS = 2
    PROPAGATED = 3
    EARLY_OUTCOMES = 4
    """Imported outcomes of actions that history does not have yet."""
    SCHEDULE = 70
    """A schedule's `Definition`."""


_DETAILS = tuple(map(int, Detail))


class Message(NamedTuple):
    """An outbox entry: a command for another instance, or a request to delete blobs.

    It stays in the outbox until the outbox sender commits its reply. `entry` is the stored form,
    and the other fields are copied from it so that routing needs no parsing.
    """

    app_id: str
    instance_id: str
    kind: str
    receipt: str
    entry: bytes

    @classmethod
    def of(cls, command: st.Command, entry: bytes) -> "Message":
        kind = command.WhichOneof("kind") or ""
        return cls(command.app_id, command.instance_id, kind, command.receipt, entry)

    def command(self) -> st.Command:
        return st.OutboxEntry.FromString(self.entry).command


class Receipt(NamedTuple):
    """The stored reply to a command, which `receipts` returns again if the command is repeated.

    `keep_until` is None for as long as the sender's outbox may still repeat the command.
    """

    number: int
    keep_until: Instant | None
    reply: bytes


class Alarm(NamedTuple):
    """The next time at which an instance has something due, and the name of the reminder for it.

    An instance has at most one: the earliest of its scheduled start, its timers and its expiry. The
    reconciler keeps a reminder set for it.
    """

    name: str
    at: Instant


class Owed(NamedTuple):
    """All the work that is outstanding for one committed state of an instance.

    It depends only on what is stored, and each item is safe to start again. The runtime starts what
    is newly owed after each commit, and the reconciler starts all of it after a failure.
    """

    turn: bool
    activities: Table[TaskKey, Task]
    messages: Mapping[int, Message]
    alarm: Alarm | None

    @property
    def needs_worker(self) -> bool:
        return self.turn or bool(self.activities)

    def activities_since(self, before: "Owed") -> list[TaskKey]:
        """The activities that were not owed before. They come last, so the rest are not scanned."""
        added = []
        for key in reversed(self.activities):
            if key in before.activities:
                break
            added.append(key)
        return added[::-1]


NOTHING = Owed(False, {}, {}, None)


@dataclass(slots=True)
class Instance:
    """One committed state of a workflow instance, as the instance cache holds it.

    It is never modified. A `Draft` builds the next state, so a failed commit has nothing to undo.
    """

    summary: Summary
    header: st.Header
    history: History
    ledger: Ledger
    inbox: Table[int, bytes]
    outbox: Table[int, Message]
    backlog: Backlog
    details: Table[int, bytes]
    receipts: Table[str, Receipt]
    damage: str | None = None
    """Why some of what is stored could not be read."""
    owed: Owed = field(init=False)
    """Worked out once, when the state is sealed or restored."""
    # These repeat other fields, which every step would otherwise look into many times.
    id: str = field(init=False)
    execution_id: str = field(init=False)
    live: bool = field(init=False)
    stalled: bool = field(init=False)
    event_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.execution_id = self.summary[:2]
        self.live = self.summary.status not in OVER
        self.stalled = self.summary.status == _STALLED
        self.event_count = self.history.length

    @property
    def waiting_items(self) -> int:
        """How many things a single change may have to go through, as a terminate does."""
        ledger = self.ledger
        return len(self.inbox) + len(ledger.timers) + len(ledger.children) + len(ledger.activities)

    @property
    def footprint(self) -> int:
        """Roughly the bytes of memory that it uses. The ledger holds scheduling events again."""
        ledger, details = self.ledger, self.details
        objects = self.history.commits + len(self.inbox) + len(self.outbox) + len(self.receipts)
        objects += len(ledger.activities) + len(ledger.children) + len(details)
        objects += 2 * (len(ledger.timers) + len(ledger.event_waits.open))
        return (
            3000
            + 250 * objects
            + self.history.size * (2 if ledger.activities else 1)
            + self.backlog.inbox_size
            + self.backlog.outbox_size
            + sum(map(len, filter(None, map(details.get, _DETAILS))))
        )


CommitWatcher: TypeAlias = Callable[[Instance | None, Instance | None], None]
"""Called after each commit with the old and the new state. It must not block or raise."""


def holds_schedules(header: st.Header) -> bool:
    return header.HasField("schedule") or bool(header.schedule_names)


def status_of(header: st.Header) -> Status:
    phase = _STATUSES[header.phase]
    if phase in OVER:
        return phase
    if header.HasField("stall"):
        return Status.STALLED
    return Status.SUSPENDED if header.suspended else phase


def origin_key(app_id: str, execution_id: str, action_id: int) -> str:
    """The receipt key for work sent to another instance, which is the same on every retry."""
    return f"{app_id}/{execution_id}/{action_id}"
