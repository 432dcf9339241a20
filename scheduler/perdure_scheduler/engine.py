"""When jobs fire, and what follows an answer. It stores nothing and knows no transport.

A job is in one place at a time: waiting in a heap, parked in a lane that has no receiver, or out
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
from perdure.jobs import Job, JobKey

FIRES_PER_PASS = 200
"""The event loop runs everything else between two passes."""
SHORTEST_SLEEP = 0.001
LONGEST_SLEEP = 1.0
"""The wall clock is read this often, in case it has jumped forward."""
_TOLERATED_DEAD = 1000

Receiver: TypeAlias = Callable[["Tick"], None]


class Lane:
    """Jobs that go to the same receiver: one shard of one app."""

    __slots__ = ("parked", "receiver", "slots")

    def __init__(self) -> None:
        self.slots: dict[JobKey, Slot] = {}
        self.parked: dict[JobKey, Slot] = {}
        self.receiver: Receiver | None = None


class Slot:
    """One write of a job. Overwriting or removing the job ends it."""

    __slots__ = ("due_at", "job", "lane", "live", "next_tick", "revision")

    def __init__(self, lane: Lane, job: Job, revision: int) -> None:
        self.lane = lane
        self.job = job
        self.revision = revision
        self.live = True
        self.due_at: Instant = job.due_at
        """Of the tick or retry at hand."""
        self.next_tick: float | None = None
        """On the monotonic clock, once a repeating job has fired."""


class Tick:
    """A `Trigger`."""

    __slots__ = ("_engine", "job", "slot")

    def __init__(self, engine: "Engine", slot: Slot) -> None:
        self._engine: Engine | None = engine
        self.slot = slot
        self.job = slot.job

    def answer(self, succeeded: bool) -> None:
        engine, self._engine = self._engine, None
        if engine and self.slot.live:
            engine._answered(self.slot, succeeded)

    def recall(self) -> None:
        """Its receiver is gone: the tick is delivered again, and does not count as failed."""
        engine, self._engine = self._engine, None
        if engine and self.slot.live:
            engine._push(engine._ready, self.slot.due_at, self.slot)


_Heap: TypeAlias = list[tuple[float, int, Slot]]


class Engine:
    def __init__(
        self,
        clock: Clock,
        *,
        finished: Callable[[Slot], None] | None = None,
        parked: Callable[[], None] | None = None,
    ) -> None:
        """`finished` hears of each one-shot job that has run its course and left the engine."""
        self._clock = clock
        self._finished = finished
        self._parked = parked
        self._ready: _Heap = []
        self._dated: _Heap = []
        self._delayed: _Heap = []
        self._count = 0
        self._pushes = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._next_pass: asyncio.Handle | None = None
        self._sleeping = True

    def __len__(self) -> int:
        return self._count

    async def run(self) -> None:
        """Fires jobs until cancelled."""
        self._loop = asyncio.get_running_loop()
        self._wake()
        try:
            await self._loop.create_future()
        finally:
            if self._next_pass:
                self._next_pass.cancel()
            self._loop, self._sleeping = None, True

    def put(self, lane: Lane, job: Job, revision: int = 0) -> None:
        self.remove(lane, job.key)
        slot = lane.slots[job.key] = Slot(lane, job, revision)
        self._count += 1
        self._push(
            self._ready if job.due_at <= self._clock.now() else self._dated, job.due_at, slot
        )

    def remove(self, lane: Lane, key: JobKey) -> None:
        if slot := lane.slots.pop(key, None):
            slot.live = False
            lane.parked.pop(key, None)
            self._count -= 1
            self._drop_the_dead()

    def clear(self, lane: Lane) -> None:
        for slot in lane.slots.values():
            slot.live = False
        self._count -= len(lane.slots)
        lane.slots.clear()
        lane.parked.clear()
        self._drop_the_dead()

    def route(self, lane: Lane, receiver: Receiver | None) -> None:
        """Ticks that are already out stay with the former receiver."""
        lane.receiver = receiver
        if receiver:
            for slot in lane.parked.values():
                self._push(self._ready, slot.due_at, slot)
            lane.parked.clear()

    def _answered(self, slot: Slot, succeeded: bool) -> None:
        job = slot.job
        if not succeeded and job.retry_interval is not None:
            self._delay(slot, self._clock.monotonic() + job.retry_interval)
        elif slot.next_tick is not None:
            self._delay(slot, slot.next_tick)
        else:
            self.remove(slot.lane, job.key)
            if self._finished:
                self._finished(slot)

    def _delay(self, slot: Slot, until: float) -> None:
        slot.due_at = after(self._clock.now(), until - self._clock.monotonic())
        self._push(self._delayed, until, slot)

    def _push(self, heap: _Heap, at: float, slot: Slot) -> None:
        self._pushes += 1
        heappush(heap, (at, self._pushes, slot))
        if heap[0][2] is slot:
            self._wake()

    def _wake(self) -> None:
        if self._sleeping and self._loop:
            if self._next_pass:
                self._next_pass.cancel()
            self._sleeping = False
            self._next_pass = self._loop.call_soon(self._pass)

    def _pass(self) -> None:
        now, monotonic = self._clock.now(), self._clock.monotonic()
        try:
            self._promote(self._dated, now)
            self._promote(self._delayed, monotonic)
            for _ in range(min(len(self._ready), FIRES_PER_PASS)):
                # A receiver that removes jobs can empty the heap.
                if self._ready and (slot := heappop(self._ready)[2]).live:
                    self._fire(slot, now, monotonic)
        finally:
            self._plan_next_pass(now, monotonic)

    def _promote(self, heap: _Heap, now: float) -> None:
        room = FIRES_PER_PASS
        while room and heap and heap[0][0] <= now:
            _, order, slot = heappop(heap)
            if slot.live:
                heappush(self._ready, (slot.due_at, order, slot))
                room -= 1

    def _fire(self, slot: Slot, now: Instant, monotonic: float) -> None:
        lane, period = slot.lane, slot.job.period
        if lane.receiver is None:
            lane.parked[slot.job.key] = slot
            if self._parked:
                self._parked()
            return
        if period is not None:
            if slot.next_tick is None:
                slot.next_tick = monotonic - max(0, seconds_between(slot.job.due_at, now))
            if slot.next_tick <= monotonic:
                # This tick stands for all that were missed.
                slot.next_tick += period * ((monotonic - slot.next_tick) // period + 1)
        lane.receiver(Tick(self, slot))

    def _plan_next_pass(self, now: Instant, monotonic: float) -> None:
        self._sleeping, self._next_pass = True, None
        waits = []
        if self._dated:
            waits.append(min(seconds_between(now, int(self._dated[0][0])), LONGEST_SLEEP))
        if self._delayed:
            waits.append(self._delayed[0][0] - monotonic)
        if self._ready or (waits and min(waits) <= 0):
            self._wake()
        elif waits and self._loop:
            self._next_pass = self._loop.call_later(max(min(waits), SHORTEST_SLEEP), self._alarm)

    def _alarm(self) -> None:
        self._sleeping = False
        self._pass()

    def _drop_the_dead(self) -> None:
        """A cancelled timer would otherwise stay in its heap until due, perhaps for years."""
        entries = len(self._ready) + len(self._dated) + len(self._delayed)
        if entries > 2 * self._count + _TOLERATED_DEAD:
            for heap in (self._ready, self._dated, self._delayed):
                heap[:] = [entry for entry in heap if entry[2].live]
                heapify(heap)
