"""When jobs fire, and what follows an answer. It stores nothing and knows no transport.

A job is in one place at a time: waiting in a heap, parked in a group that has no receiver, or out
as an unanswered tick. The last two cost no work, however many there are.

First fires follow the wall clock. Retries and later ticks follow the monotonic one, so that
setting the clock back does not hold them up.
"""

import asyncio
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import TypeAlias

from perdure.clock import Clock
from perdure.instants import Instant, after, seconds_between
from perdure.jobs import Job, JobKey, deliver

FIRES_PER_PASS = 200
"""The event loop runs everything else between two passes."""
SHORTEST_SLEEP = 0.001
LONGEST_SLEEP = 1.0
"""The wall clock is read this often, in case it has jumped forward."""
_STALE_ITEMS_ALLOWED = 1000

Receiver: TypeAlias = Callable[["Tick"], None]


class JobGroup:
    """The jobs of one shard of one app, which all go to the same receiver.

    `EmbeddedJobs` and `OwnedJobs` create groups, and only the `Engine` changes them. A job that
    comes due while its group has no receiver is parked until there is one.
    """

    __slots__ = ("entries", "parked", "receiver")

    def __init__(self) -> None:
        self.entries: dict[JobKey, ScheduledJob] = {}
        self.parked: dict[JobKey, ScheduledJob] = {}
        self.receiver: Receiver | None = None


class ScheduledJob:
    """The engine's record of one write of a job.

    Overwriting or removing the job clears `live`, after which this record never fires again and a
    late answer to it is ignored.
    """

    __slots__ = ("due_at", "group", "job", "live", "next_tick", "revision")

    def __init__(self, group: JobGroup, job: Job, revision: int) -> None:
        self.group = group
        self.job = job
        self.revision = revision
        self.live = True
        self.due_at: Instant = job.due_at
        """When its next tick or retry is due."""
        self.next_tick: float | None = None
        """On the monotonic clock, once a repeating job has fired."""


class Tick:
    """One firing of a job, which the engine hands to a receiver as a `Trigger`.

    The job does not fire again until the receiver answers or asks for redelivery. Only the first of
    those calls counts.
    """

    __slots__ = ("_engine", "entry", "job")

    def __init__(self, engine: "Engine", entry: ScheduledJob) -> None:
        self._engine: Engine | None = engine
        self.entry = entry
        self.job = entry.job

    def answer(self, succeeded: bool) -> None:
        engine, self._engine = self._engine, None
        if engine and self.entry.live:
            engine.answered(self.entry, succeeded)

    def redeliver(self) -> None:
        """Delivers the tick again because its receiver is gone. That is not a failure."""
        engine, self._engine = self._engine, None
        if engine and self.entry.live:
            engine.redeliver(self.entry)


_Heap: TypeAlias = list[tuple[float, int, ScheduledJob]]


class Engine:
    """Fires jobs when they are due, oldest first, and schedules their retries and later ticks.

    A job never fires early, and has at most one unanswered tick. `EmbeddedJobs` runs an engine
    inside a sidecar, and `OwnedJobs` runs one in each scheduler replica.
    """

    def __init__(
        self,
        clock: Clock,
        *,
        finished: Callable[[ScheduledJob], None] | None = None,
        parked: Callable[[], None] | None = None,
    ) -> None:
        """`finished` is called with each one-shot job that has ended and left the engine."""
        self._clock = clock
        self._finished = finished
        self._parked = parked
        self._ready: _Heap = []
        self._first_fires: _Heap = []
        self._repeats: _Heap = []
        self._count = 0
        self._pushes = 0
        self._running: asyncio.Future[None] | None = None
        """What `run` awaits. Passes are callbacks, so they report their errors through it."""
        self._next_pass: asyncio.Handle | None = None
        self._sleeping = True

    def __len__(self) -> int:
        return self._count

    async def run(self) -> None:
        """Fires jobs until cancelled, or until a pass fails, whose error it raises."""
        self._running = asyncio.get_running_loop().create_future()
        self._wake()
        try:
            await self._running
        finally:
            if self._next_pass:
                self._next_pass.cancel()
            self._running, self._sleeping = None, True

    def put(self, group: JobGroup, job: Job, revision: int = 0) -> None:
        self.remove(group, job.key)
        entry = group.entries[job.key] = ScheduledJob(group, job, revision)
        self._count += 1
        self._push(
            self._ready if job.due_at <= self._clock.now() else self._first_fires, job.due_at, entry
        )

    def remove(self, group: JobGroup, key: JobKey) -> None:
        if entry := group.entries.pop(key, None):
            entry.live = False
            group.parked.pop(key, None)
            self._count -= 1
            self._prune_heaps()

    def clear(self, group: JobGroup) -> None:
        for entry in group.entries.values():
            entry.live = False
        self._count -= len(group.entries)
        group.entries.clear()
        group.parked.clear()
        self._prune_heaps()

    def route(self, group: JobGroup, receiver: Receiver | None) -> None:
        """Ticks that are already out stay with the former receiver."""
        group.receiver = receiver
        if receiver:
            for entry in group.parked.values():
                self._push(self._ready, entry.due_at, entry)
            group.parked.clear()

    def redeliver(self, entry: ScheduledJob) -> None:
        self._push(self._ready, entry.due_at, entry)

    def answered(self, entry: ScheduledJob, succeeded: bool) -> None:
        job = entry.job
        if not succeeded and job.retry_interval is not None:
            self._delay(entry, self._clock.monotonic() + job.retry_interval)
        elif entry.next_tick is not None:
            self._delay(entry, entry.next_tick)
        else:
            self.remove(entry.group, job.key)
            if self._finished:
                self._finished(entry)

    def _delay(self, entry: ScheduledJob, until: float) -> None:
        entry.due_at = after(self._clock.now(), until - self._clock.monotonic())
        self._push(self._repeats, until, entry)

    def _push(self, heap: _Heap, at: float, entry: ScheduledJob) -> None:
        self._pushes += 1
        heappush(heap, (at, self._pushes, entry))
        if heap[0][2] is entry:
            self._wake()

    def _wake(self) -> None:
        if self._sleeping and self._running:
            if self._next_pass:
                self._next_pass.cancel()
            self._sleeping = False
            self._next_pass = self._running.get_loop().call_soon(self._pass)

    def _pass(self) -> None:
        self._sleeping = False
        try:
            now, monotonic = self._clock.now(), self._clock.monotonic()
            self._promote(self._first_fires, now)
            self._promote(self._repeats, monotonic)
            for _ in range(min(len(self._ready), FIRES_PER_PASS)):
                # A receiver that removes jobs can empty the heap.
                if self._ready and (entry := heappop(self._ready)[2]).live:
                    self._fire(entry, now, monotonic)
            self._plan_next_pass(now, monotonic)
        except Exception as error:
            if self._running and not self._running.done():
                self._running.set_exception(error)

    def _promote(self, heap: _Heap, now: float) -> None:
        room = FIRES_PER_PASS
        while room and heap and heap[0][0] <= now:
            _, order, entry = heappop(heap)
            if entry.live:
                heappush(self._ready, (entry.due_at, order, entry))
                room -= 1

    def _fire(self, entry: ScheduledJob, now: Instant, monotonic: float) -> None:
        group, period = entry.group, entry.job.period
        if group.receiver is None:
            group.parked[entry.job.key] = entry
            if self._parked:
                self._parked()
            return
        if period is not None:
            if entry.next_tick is None:
                entry.next_tick = monotonic - max(0, seconds_between(entry.job.due_at, now))
            if entry.next_tick <= monotonic:
                # This one tick replaces all those that were missed.
                entry.next_tick += period * ((monotonic - entry.next_tick) // period + 1)
        deliver(Tick(self, entry), group.receiver)

    def _plan_next_pass(self, now: Instant, monotonic: float) -> None:
        self._sleeping, self._next_pass = True, None
        waits = []
        if self._first_fires:
            waits.append(min(seconds_between(now, int(self._first_fires[0][0])), LONGEST_SLEEP))
        if self._repeats:
            waits.append(self._repeats[0][0] - monotonic)
        if self._ready or (waits and min(waits) <= 0):
            self._wake()
        elif waits and self._running:
            delay = max(min(waits), SHORTEST_SLEEP)
            self._next_pass = self._running.get_loop().call_later(delay, self._pass)

    def _prune_heaps(self) -> None:
        """Forgets removed jobs, which would otherwise stay in a heap until they were due."""
        items = len(self._ready) + len(self._first_fires) + len(self._repeats)
        if items > 2 * self._count + _STALE_ITEMS_ALLOWED:
            for heap in (self._ready, self._first_fires, self._repeats):
                heap[:] = [item for item in heap if item[2].live]
                heapify(heap)
