"""An instance as a store sees it: one summary row and numbered, opaque entries."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from perdure.instants import Instant

MAX_NAME_BYTES = 1024
"""For instance ids and workflow names, in UTF-8. Stores index both, and they hold any character."""

ENCRYPTED = b"\xff"
"""Begins an encrypted entry. Neither protobuf nor UTF-8 can begin with this byte."""


class Status(IntEnum):
    """The wire's `OrchestrationStatus` values, and one of our own."""

    PURGED = -1
    """Gone for every reader. The row remains only for its outbox and its receipts."""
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
    HISTORY = 0
    INBOX = 1
    OUTBOX = 2
    DETAILS = 3
    RECEIPTS = 4


class Fence(NamedTuple):
    execution_id: str
    version: int


class Summary(NamedTuple):
    instance_id: str
    execution_id: str
    version: int
    name: str
    status: Status
    parent_id: str | None
    stall_reason: int | None
    created_at: Instant
    updated_at: Instant
    needs_worker: bool
    """It owes a turn or has an unresolved activity."""
    due_at: Instant | None
    """When it next owes something that takes no worker: a message, a timer, retention."""
    header: bytes
    """The rest, opaque to stores. It holds no payload."""

    @property
    def fence(self) -> Fence:
        return Fence(self.execution_id, self.version)


class Snapshot(NamedTuple):
    """One instance, read at one moment."""

    summary: Summary
    entries: Mapping[Section, Mapping[int, bytes]]
    """Every section that was asked for, each in ascending order of its numbers."""


@dataclass(frozen=True, slots=True)
class Write:
    """One atomic change to one instance, applied in the order of these fields."""

    instance_id: str
    expected: Fence | None
    """What the stored row must hold. None means that there must be no row."""
    summary: Summary | None
    """None deletes the row and all of its entries."""
    clear: tuple[Section, ...] = ()
    remove: tuple[tuple[Section, int], ...] = ()
    put: tuple[tuple[Section, int, bytes], ...] = ()
    """Overwrites an entry that has the same section and number."""
