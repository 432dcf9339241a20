"""One committed state of a workflow instance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.history import History
from perdure_sidecar.core.ledger import Ledger
from perdure_sidecar.core.records import TERMINAL, Status, Summary

FORMAT = 1

OVER = TERMINAL | {Status.PURGED}


class Detail(IntEnum):
    """Payloads that a status read needs, stored apart so that it reads no history."""

    START = 0
    END = 1
    CUSTOM_STATUS = 2
    PROPAGATED = 3


class Message(NamedTuple):
    """An outbox entry: a command for another instance."""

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
    number: int
    keep_until: Instant | None
    reply: bytes


@dataclass(slots=True)
class Instance:
    """Nothing changes one of these: a `Draft` makes the next, so a failed commit undoes nothing."""

    summary: Summary
    header: st.Header
    history: History
    ledger: Ledger
    inbox: Mapping[int, bytes]
    inbox_size: int
    outbox: Mapping[int, Message]
    details: Mapping[int, bytes]
    receipts: Mapping[str, Receipt]
    damage: str | None = None
    """Why some of what is stored could not be read."""

    @property
    def id(self) -> str:
        return self.summary.instance_id

    @property
    def execution_id(self) -> str:
        return self.summary.execution_id

    @property
    def live(self) -> bool:
        return self.summary.status not in OVER

    @property
    def stalled(self) -> bool:
        return self.summary.status == Status.STALLED

    @property
    def footprint(self) -> int:
        """Roughly the bytes of memory it holds. Scheduling events are held twice."""
        ledger = self.ledger
        objects = len(self.history.chunks) + len(self.inbox) + len(self.receipts)
        objects += len(ledger.activities) + len(ledger.timers) + len(ledger.children)
        return (
            3000
            + 250 * objects
            + self.history.size * (2 if ledger.activities else 1)
            + self.inbox_size
            + sum(map(len, self.details.values()))
            + sum(250 + len(message.entry) for message in self.outbox.values())
        )


CommitWatcher: TypeAlias = Callable[[Instance | None, Instance | None], None]
"""Is shown an instance before and after each commit. It must not block or raise."""


def status_of(header: st.Header) -> Status:
    phase = Status(header.phase)
    if phase in OVER:
        return phase
    if header.HasField("stall"):
        return Status.STALLED
    return Status.SUSPENDED if header.suspended else phase


def origin_key(app_id: str, execution_id: str, action_id: int) -> str:
    """The receipt of work sent elsewhere: it repeats exactly when these three match."""
    return f"{app_id}/{execution_id}/{action_id}"
