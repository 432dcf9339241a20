"""How an explanation names an outage of the scheduler or the state store."""

from typing import NamedTuple

from perdure.instants import Instant
from perdure.wire import state_pb2 as st

Waiting = st.Explanation.Waiting

_WORDS = {
    "scheduler": (
        "It needs a scheduler, and none is available.",
        "Check that the schedulers run, and that they reach etcd.",
    ),
    "store": ("The state store is refusing writes.", "Repair the store, or make room in it."),
}


class Outage(NamedTuple):
    """A server's failure that keeps a step from going on. `Explainer` finds it."""

    kind: str
    """`scheduler` or `store`."""
    cause: str

    def wait(self, name: str, since: Instant) -> Waiting:
        detail, remedy = _WORDS[self.kind]
        return Waiting(
            kind=self.kind,
            name=name,
            since=since,
            detail=f"{detail} {self.cause}",
            remedy=f"{remedy} The workflow then goes on by itself.",
        )

    def in_place_of(self, wait: Waiting, now: Instant) -> Waiting:
        """A wait that its time should have ended is now one for this outage."""
        is_overdue = wait.kind in ("timer", "event", "start") and 0 < wait.until <= now
        return self.wait(wait.name, wait.until) if is_overdue else wait
