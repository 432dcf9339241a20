"""A workflow's waits for external events, which are inferred from their timeout timers.

There is no action that cancels a timer. SDKs give an event to the oldest wait of its name, so that
wait's timeout is no longer needed.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_sidecar.core.layered import Copier, Table


class EventWait(NamedTuple):
    """One open wait. `name` is in lower case, and `place` counts the waits for that name."""

    name: str
    place: int


class _Queue(NamedTuple):
    """The places of the open waits for one name, of which any but the first may have ended."""

    first: int = 0
    next: int = 0
    cancellable_from: int = 0
    """Earlier waits keep their timeouts, since it is unknown which one the SDK gives an event."""


@dataclass(slots=True)
class EventWaits:
    """The part of a `Ledger` that says which timeout an event cancels.

    Nothing here takes longer as more waits are open.
    """

    open: Table[int, EventWait] = field(default_factory=dict)
    """By the id of each one's timer, oldest first."""
    _timer_ids: Table[tuple[str, int], int] = field(default_factory=dict)
    _queues: Table[str, _Queue] = field(default_factory=dict)

    def copy(self, copy_of: Copier) -> "EventWaits":
        return EventWaits(copy_of(self.open), copy_of(self._timer_ids), copy_of(self._queues))

    def add(self, timer_id: int, name: str) -> None:
        if timer_id in self.open:
            self._remove(timer_id)
        key = _key(name)
        queue = self._queues.get(key) or _Queue()
        self.open[timer_id] = EventWait(name.lower(), queue.next)
        self._timer_ids[key, queue.next] = timer_id
        self._queues[key] = queue._replace(next=queue.next + 1)

    def is_cancellable(self, timer_id: int) -> bool:
        wait = self.open.get(timer_id)
        return wait is not None and wait.place >= self._queues[_key(wait.name)].cancellable_from

    def event_raised(self, name: str) -> int | None:
        """Ends the oldest wait for it, and returns the id of the timer that this cancels."""
        if (queue := self._queues.get(key := _key(name))) is None:
            return None
        timer_id = self._timer_ids[key, queue.first]
        if self.open[timer_id].name != name.lower():
            # Python matches "ß" with "ss" and JavaScript does not, so either wait may get it.
            self._keep_timeouts(key)
            return None
        self._remove(timer_id)
        return timer_id if queue.first >= queue.cancellable_from else None

    def timed_out(self, timer_id: int) -> None:
        # Java continues a long wait with a new timer, so the oldest timer for a name may no longer
        # belong to the oldest wait. Keep them all: an extra timeout is harmless, a lost one is not.
        if wait := self.open.get(timer_id):
            self._keep_timeouts(_key(wait.name))
            self._remove(timer_id)

    def _keep_timeouts(self, key: str) -> None:
        queue = self._queues[key]
        self._queues[key] = queue._replace(cancellable_from=queue.next)

    def _remove(self, timer_id: int) -> None:
        wait = self.open.pop(timer_id)
        queue = self._queues[key := _key(wait.name)]
        del self._timer_ids[key, wait.place]
        places = (n for n in range(queue.first, queue.next) if (key, n) in self._timer_ids)
        if (first := next(places, None)) is None:
            del self._queues[key]
        else:
            self._queues[key] = queue._replace(first=first)


def _key(name: str) -> str:
    return name.lower().casefold()
