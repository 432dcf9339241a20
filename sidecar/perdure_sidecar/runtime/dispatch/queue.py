"""Work of one kind that waits for room under this sidecar's limits, oldest first."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Mapping
from heapq import merge
from math import inf
from operator import attrgetter

from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.settings import Limit

_ORDER = attrgetter("order")


class WorkQueue:
    """The turns, or the activities, that wait for a worker, with a count of those that have one.

    Work leaves oldest first, except that a name at its own limit holds up no other name, and nor
    does work that has been set aside. `Dispatcher` fills and empties it. Where a method takes a
    name, the empty name means all work.
    """

    def __init__(self) -> None:
        self.limit = Limit()
        self.waiting = 0
        self.out = 0
        self.started = Counter[str]()
        """Ever: in all, and for each name that has a limit."""
        self._waiting_by_name = Counter[str]()
        self._out_by_name = Counter[str]()
        # A name with a limit has a queue of its own, so that it holds up no other.
        self._queues: dict[str, deque[Work]] = {"": deque()}
        self._aside: dict[str, deque[Work]] = {}

    def set_limit(self, limit: Limit) -> None:
        regroup, self.limit = limit.by_name.keys() != self.limit.by_name.keys(), limit
        if regroup:
            queued = merge(*self._queues.values(), key=_ORDER)
            self._queues = {name: deque() for name in ("", *limit.by_name)}
            for work in queued:
                self._queue_of(work.name).append(work)

    def room(self, name: str = "") -> float:
        total = inf if self.limit.total is None else self.limit.total - self.out
        return min(total, self.limit.by_name.get(name, inf) - self._out_by_name[name])

    def has_room(self, name: str) -> bool:
        return self.room(name) > 0

    def is_limited(self, name: str) -> bool:
        return self.limit.total is not None or name in self.limit.by_name

    def rooms_by_name(self) -> Mapping[str, int]:
        return {name: max(0, n - self._out_by_name[name]) for name, n in self.limit.by_name.items()}

    def out_of(self, name: str) -> int:
        return self._out_by_name[name] if name else self.out

    def waiting_of(self, name: str) -> int:
        return self._waiting_by_name[name] if name else self.waiting

    def held_back_by_name(self) -> int:
        rooms = self.rooms_by_name().items()
        return sum(max(0, self._waiting_by_name[name] - room) for name, room in rooms)

    def add(self, work: Work) -> None:
        queue = self._queue_of(work.name)
        if queue and work.order < queue[-1].order:  # Another attempt keeps the first one's place.
            insort(queue, work, key=_ORDER)
        else:
            queue.append(work)
        self.waiting += 1
        self._waiting_by_name[work.name] += 1

    def heads(self) -> list[Work]:
        """The first of each queue, oldest first."""
        heads = []
        for queue in (*self._queues.values(), *self._aside.values()):
            while queue and queue[0].withdrawn:
                queue.popleft()
            if queue:
                heads.append(queue[0])
        if self._aside:
            self._aside = {name: queue for name, queue in self._aside.items() if queue}
        return sorted(heads, key=_ORDER) if len(heads) > 1 else heads

    def set_aside(self, head: Work) -> bool:
        """Lets other work pass one that waits for a particular worker. Returns whether it moved."""
        queue = self._queue_of(head.name)
        if not queue or queue[0] is not head:
            return False
        insort(self._aside.setdefault(head.name, deque()), queue.popleft(), key=_ORDER)
        return True

    def remove(self, work: Work) -> None:
        """It stays in its queue, marked, until it reaches the front."""
        work.withdrawn = True
        self.waiting -= 1
        _decrement(self._waiting_by_name, work.name)

    def occupy(self, name: str) -> None:
        self.out += 1
        self._out_by_name[name] += 1
        self.started[""] += 1
        if name in self.limit.by_name:
            self.started[name] += 1

    def vacate(self, name: str) -> None:
        self.out -= 1
        _decrement(self._out_by_name, name)

    def _queue_of(self, name: str) -> deque[Work]:
        return self._queues[name if name in self.limit.by_name else ""]


def _decrement(counts: Counter[str], name: str) -> None:
    counts[name] -= 1
    if not counts[name]:
        del counts[name]
