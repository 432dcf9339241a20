"""An instance as a store sees it: one summary row and numbered, opaque entries."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from perdure.instants import Instant

MAX_NAME_BYTES = 1024
"""The limit on an instance id or a name, in UTF-8. They may hold any character, and are indexed."""

SLOTS_ID_PREFIX = "perdure-max-running-"
"""Begins the id of the row that lists the holders of one `maxRunning`."""

UNREADABLE = "(unreadable)"
"""Stands in for the execution id or the name of a row in which that is damaged."""

ENCRYPTED = b"\xff"
"""The first byte of an encrypted entry. No unencrypted entry can begin with it."""


class Status(IntEnum):
    """An instance's status: the protocol's `OrchestrationStatus` values, and `PURGED`.

    Stores index it and listings filter on it, so the numbers are part of the stored format.
    """

    PURGED = -1
    """Clients see no instance. The row remains only for its outbox and its receipts."""
    RUNNING = 0
    COMPLETED = 1
    FAILED = 3
    CANCELED = 4
    TERMINATED = 5
    PENDING = 6
    SUSPENDED = 7
    STALLED = 8


TERMINAL = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELED, Status.TERMINATED})


class Section(IntEnum):
    """The groups into which a store divides an instance's entries.

    A reader can ask for only some of them. The numbers are part of the stored format.
    """

    HISTORY = 0
    INBOX = 1
    OUTBOX = 2
    DETAILS = 3
    RECEIPTS = 4


IMPORT_ENTRY = (Section.RECEIPTS, -1)
"""Where an import from Dapr keeps its receipt. It is never deleted, and so never encrypted: it
holds no payload, and has to outlive every key."""


class Fence(NamedTuple):
    """The execution id and version that a stored row must have for a write to be applied.

    Every store checks it atomically with the write, so a sidecar with an outdated copy of an
    instance cannot overwrite a newer one.
    """

    execution_id: str
    version: int


class Summary(NamedTuple):
    """An instance's row in the store, which every commit rewrites.

    It holds what listings and the sweep search by, and never a payload.
    """

    instance_id: str
    execution_id: str
    version: int
    name: str
    status: Status
    parent_id: str | None
    stall_reason: int | None
    """A finished instance has none."""
    created_at: Instant
    updated_at: Instant
    """When it was last written. Once it has finished, this stays at the time when it ended."""
    needs_worker: bool
    """Whether it owes a turn or has an activity with no outcome."""
    due_at: Instant | None
    """When it next owes something that needs no worker: a message, a timer or its expiry."""
    header: bytes
    """The serialized `Header`, which stores do not interpret."""

    @property
    def fence(self) -> Fence:
        return Fence(self.execution_id, self.version)


class Snapshot(NamedTuple):
    """An instance's row and entries, as a store read them at one moment.

    `restore` turns it into an `Instance`.
    """

    summary: Summary
    entries: Mapping[Section, Mapping[int, bytes]]
    """Every section that was asked for, each in ascending order of its numbers."""


@dataclass(slots=True)
class Write:
    """One change to one instance, which `Draft.seal` produces and a store commits.

    The store applies all of it, in the order of these fields, or none of it.
    """

    instance_id: str
    expected: Fence | None
    """What the stored row must hold. None means that there must be no row."""
    summary: Summary | None
    """None deletes the row and all of its entries."""
    clear: tuple[Section, ...] = ()
    remove: tuple[tuple[Section, int], ...] = ()
    put: tuple[tuple[Section, int, bytes], ...] = ()
    """Overwrites an entry that has the same section and number."""

    @property
    def is_purge(self) -> bool:
        """Whether it purges an instance or carries a purge on. A full store tries to take these."""
        row = self.summary
        return row is None or (row.status == Status.PURGED and self.expected is not None)
