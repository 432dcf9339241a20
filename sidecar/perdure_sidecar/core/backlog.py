"""An index of an instance's inbox and outbox, so that no commit has to read all of either."""

from dataclasses import dataclass, field

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.envelopes import may_hold_one, refs_in, refs_in_raw
from perdure_sidecar.core.layered import Copier, Table


@dataclass(slots=True)
class Backlog:
    """What the core needs to know of the entries that wait in an instance's inbox and outbox.

    It is never stored. A `Draft` updates it with each entry, and `restore` rebuilds it.
    """

    inbox_size: int = 0
    outcomes_size: int = 0
    outbox_size: int = 0
    """These three are in bytes."""
    outcomes: Table[int, int | None] = field(default_factory=dict)
    """The inbox entries that are not raised events, with a timer's id for each `timerFired`."""
    fired: Table[int, int] = field(default_factory=dict)
    """The inbox number of each `timerFired`, by its timer's id."""
    blobs: Table[str, int] = field(default_factory=dict)
    """How many times the inbox refers to each blob."""
    requests: Table[str, tuple[int, ...]] = field(default_factory=dict)
    """The outbox numbers of the messages that carry each receipt key."""

    def copy(self, copy_of: Copier) -> "Backlog":
        return Backlog(
            self.inbox_size,
            self.outcomes_size,
            self.outbox_size,
            copy_of(self.outcomes),
            copy_of(self.fired),
            copy_of(self.blobs),
            copy_of(self.requests),
        )

    def without_inbox(self) -> "Backlog":
        return Backlog(outbox_size=self.outbox_size, requests=self.requests)

    def entered_inbox(self, number: int, raw: bytes, event: pb.HistoryEvent) -> None:
        self.inbox_size += len(raw)
        kind = event.WhichOneof("eventType")
        if kind == "timerFired":
            self.outcomes[number] = timer_id = event.timerFired.timerId
            self.fired[timer_id] = number
        elif kind != "eventRaised":
            self.outcomes[number] = None
        if kind != "eventRaised":
            self.outcomes_size += len(raw)
        if may_hold_one(raw):
            for ref in refs_in(event):
                self.blobs[ref.key] = self.blobs.get(ref.key, 0) + 1

    def left_inbox(self, number: int, raw: bytes) -> None:
        self.inbox_size -= len(raw)
        if number in self.outcomes:
            self.outcomes_size -= len(raw)
            if (timer_id := self.outcomes.pop(number)) is not None:
                self.fired.pop(timer_id, None)
        if self.blobs:
            for ref in refs_in_raw(pb.HistoryEvent, [raw]):
                if others := self.blobs.pop(ref.key) - 1:
                    self.blobs[ref.key] = others

    def entered_outbox(self, number: int, raw: bytes, receipt: str) -> None:
        self.outbox_size += len(raw)
        if receipt:
            self.requests[receipt] = (*self.requests.get(receipt, ()), number)

    def left_outbox(self, number: int, raw: bytes, receipt: str) -> None:
        self.outbox_size -= len(raw)
        if receipt and (others := tuple(n for n in self.requests.pop(receipt) if n != number)):
            self.requests[receipt] = others
