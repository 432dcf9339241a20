"""Work of one kind that waits for room under this sidecar's limits, oldest first."""

from collections import Counter, deque

from perdure_sidecar.runtime.settings import Limit
from perdure_sidecar.runtime.workers import Work


class Lane:
    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.waiting = 0
        self.out = 0
        self._out_by_name: Counter[str] = Counter()
        # A name with a limit has a queue of its own, so that it holds up no other.
        self._queues: dict[str | None, deque[Work]] = {}

    @property
    def room(self) -> float:
        return float("inf") if self.limit.total is None else self.limit.total - self.out

    def has_room(self, name: str) -> bool:
        return self.room > 0 and self._name_has_room(name)

    def add(self, work: Work) -> None:
        self._queues.setdefault(self._queue_of(work.name), deque()).append(work)
        self.waiting += 1

    def oldest(self) -> Work | None:
        """Of those that their name's limit lets through."""
        heads = []
        for name, queue in self._queues.items():
            while queue and queue[0].withdrawn:
                queue.popleft()
            if queue and (name is None or self._name_has_room(name)):
                heads.append(queue[0])
        return min(heads, key=lambda work: work.order, default=None)

    def take(self, work: Work) -> None:
        """`work` is what `oldest` returned."""
        self._queues[self._queue_of(work.name)].popleft()
        self.waiting -= 1

    def occupy(self, name: str) -> None:
        self.out += 1
        self._out_by_name[name] += 1

    def vacate(self, name: str) -> None:
        self.out -= 1
        self._out_by_name[name] -= 1
        if not self._out_by_name[name]:
            del self._out_by_name[name]

    def _queue_of(self, name: str) -> str | None:
        return name if name in self.limit.by_name else None

    def _name_has_room(self, name: str) -> bool:
        limit = self.limit.by_name.get(name)
        return limit is None or self._out_by_name[name] < limit
