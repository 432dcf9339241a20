"""Work of one kind that waits for room under this sidecar's limits, in the order that it leaves."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from math import inf
from operator import attrgetter
from typing import TypeAlias

from perdure_sidecar.core.policy import DEFAULT_PRIORITY, Policy
from perdure_sidecar.runtime.dispatch.rates import TokenBucket
from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.settings import Limit

FRONT = -1
"""The place in a queue that is ahead of all other work."""
MOST_PASSED = 9
"""Once more urgent work has gone first this many times in a row, less urgent work goes next."""
PACE_SAMPLE = 100
"""How many of the latest departures a waiting time is estimated from."""

_ORDER = attrgetter("order")
_LineKey: TypeAlias = tuple[str, TokenBucket | None, int]


class _Line(deque[Work]):
    """Work that waits for the same things and has the same priority, oldest first."""

    passed = 0


class WorkQueue:
    """The turns, or the activities, that wait for a worker, with a count of those that have one.

    Work leaves by priority and then oldest first, and no priority is starved. A name at its own
    limit or rate holds up no other name, and nor does work that has been set aside. `Dispatcher`
    fills and empties it. Where a method takes a name, the empty name means all work.
    """

    def __init__(self) -> None:
        self.limit = Limit()
        self.buckets: dict[str, TokenBucket] = {}
        """By the glob of their policy. `Permits` keeps them."""
        self.policy: Policy | None = None
        """None unless it gives some of this work a priority or a rate."""
        self.has_priorities = False
        self.waiting = 0
        self.out = 0
        self.started = Counter[str]()
        """Ever: in all, and for each name that has a limit."""
        self._waiting_by_name = Counter[str]()
        self._waiting_for_tokens = Counter[tuple[str, TokenBucket]]()
        self._out_by_name = Counter[str]()
        self._lines: dict[_LineKey, _Line] = {}
        self._aside: dict[_LineKey, _Line] = {}
        self._left_at: deque[float] = deque(maxlen=PACE_SAMPLE)

    def set_limit(self, limit: Limit) -> None:
        regroup, self.limit = limit.by_name.keys() != self.limit.by_name.keys(), limit
        if regroup:
            self._regroup()

    def set_policy(self, policy: Policy, *, has_priorities: bool) -> None:
        """Applies to the work that is already queued too."""
        before, self.policy = self.policy, policy if has_priorities or self.buckets else None
        self.has_priorities = has_priorities
        if before or self.policy:
            self._regroup()

    def __iter__(self) -> Iterator[Work]:
        for line in (*self._lines.values(), *self._aside.values()):
            yield from (work for work in line if not work.withdrawn)

    def room(self, name: str = "") -> float:
        total = inf if self.limit.total is None else self.limit.total - self.out
        return min(total, self.limit.by_name.get(name, inf) - self._out_by_name[name])

    def has_room(self, name: str) -> bool:
        limit = self.limit
        return (limit.total is None and not limit.by_name) or self.room(name) > 0

    def is_limited(self, name: str) -> bool:
        return self.limit.total is not None or name in self.limit.by_name

    def rooms_by_name(self) -> Mapping[str, int]:
        return {name: max(0, n - self._out_by_name[name]) for name, n in self.limit.by_name.items()}

    def out_of(self, name: str) -> int:
        return self._out_by_name[name] if name else self.out

    def waiting_of(self, name: str) -> int:
        return self._waiting_by_name[name] if name else self.waiting

    def held_back(self) -> int:
        """How much work could not start even if the workers and the total limit had room."""
        by_rate = self.held_back_by_rates()
        return by_rate.total() + sum(
            max(0, self._waiting_by_name[name] - by_rate[name] - room)
            for name, room in self.rooms_by_name().items()
        )

    def held_back_by_rates(self) -> Counter[str]:
        """How much work has no token: for each name that has a limit, and under "" for the rest."""
        held_back = Counter[str]()
        for (name, bucket), waiting in self._waiting_for_tokens.items():
            held_back[name] += max(0, waiting - bucket.tokens())
        return held_back

    def pace(self, now: float) -> float:
        """How much work has lately left in a second. It is measured only under a policy."""
        elapsed = now - self._left_at[0] if self._left_at else 0
        return len(self._left_at) / elapsed if elapsed > 0 else 0

    def add(self, work: Work) -> None:
        if self.policy:
            self._apply_policy(work, self.policy)
        key = work.name if work.name in self.limit.by_name else "", work.rate, work.priority
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = _Line()
        if line and work.order < line[-1].order:  # Another attempt keeps the first one's place.
            insort(line, work, key=_ORDER)
        else:
            line.append(work)
        self.waiting += 1
        self._waiting_by_name[work.name] += 1

    def heads(self) -> list[Work]:
        """The first of each line, in the order in which they should be tried."""
        heads, lines = [], (*self._lines.values(), *self._aside.values())
        for line in lines:
            while line and line[0].withdrawn:
                line.popleft()
            if line:
                heads.append(line[0])
        if self._aside:
            self._aside = {key: line for key, line in self._aside.items() if line}
        if len(heads) <= 1:
            return heads
        if self.has_priorities:
            return [line[0] for line in sorted(filter(None, lines), key=_urgency)]
        return sorted(heads, key=_ORDER)

    def set_aside(self, head: Work) -> bool:
        """Lets other work pass one that waits for a particular worker. Returns whether it moved."""
        line = next((line for line in self._lines.values() if line and line[0] is head), None)
        if line is None:
            return False
        aside = self._aside.setdefault((head.name, head.rate, head.priority), _Line())
        insort(aside, line.popleft(), key=_ORDER)
        return True

    def take(self, head: Work, now: float) -> None:
        """Under a policy, removes work whose turn has come, and reserves its token."""
        for line in filter(None, (*self._lines.values(), *self._aside.values())):
            if line[0] is head:
                line.popleft()
                line.passed = 0
            elif line[0].priority > head.priority and self._competes(line[0], head):
                line.passed += 1
        self._left_at.append(now)
        self.remove(head)
        if head.rate:
            head.rate.reserve()
            head.rate, head.reserved = None, head.rate

    def remove(self, work: Work) -> None:
        """It stays in its line, marked, until it reaches the front."""
        work.withdrawn = True
        self.waiting -= 1
        _decrement(self._waiting_by_name, work.name)
        if work.rate:
            self._count_for_tokens(work.name, work.rate, -1)

    def occupy(self, name: str) -> None:
        self.out += 1
        self._out_by_name[name] = self._out_by_name.get(name, 0) + 1
        self.started[""] += 1
        if name in self.limit.by_name:
            self.started[name] += 1

    def vacate(self, name: str) -> None:
        self.out -= 1
        _decrement(self._out_by_name, name)

    def _apply_policy(self, work: Work, policy: Policy) -> None:
        priority, rate = work.terms(policy)
        work.priority = priority if priority and self.has_priorities else DEFAULT_PRIORITY
        work.rate = self.buckets[rate.glob] if rate and not work.reserved else None
        if work.rate:
            self._count_for_tokens(work.name, work.rate, 1)

    def _count_for_tokens(self, name: str, bucket: TokenBucket, change: int) -> None:
        bucket.waiting += change
        self._waiting_for_tokens[name if name in self.limit.by_name else "", bucket] += change

    def _competes(self, waiting: Work, leaving: Work) -> bool:
        """Work that waits for a limit or a rate of its own has not been passed over."""
        name = waiting.name
        has_room = name == leaving.name or self._out_by_name[name] < self.limit.by_name.get(
            name, inf
        )
        return has_room and (waiting.rate is None or waiting.rate.has_token)

    def _regroup(self) -> None:
        queued = sorted(self, key=_ORDER)
        self._lines, self._aside, self.waiting = {}, {}, 0
        self._waiting_by_name.clear()
        self._waiting_for_tokens.clear()
        for bucket in self.buckets.values():
            bucket.waiting = 0
        for work in queued:
            work.priority, work.rate = DEFAULT_PRIORITY, None
            self.add(work)


def _urgency(line: _Line) -> tuple[int, int]:
    head = line[0]
    is_due = head.order == FRONT or line.passed >= MOST_PASSED
    return 0 if is_due else head.priority, head.order


def _decrement(counts: Counter[str], name: str) -> None:
    if left := counts.pop(name) - 1:
        counts[name] = left
