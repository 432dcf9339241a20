"""Runs suspects one at a time, each on a worker that has nothing else.

When a worker dies, all of its work is lost together. Only a loss of work that ran alone shows which
of them killed it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue import FRONT
from perdure_sidecar.runtime.dispatch.workers import Work, Worker

# In multiples of `Periods.suspect_backoff`. Together they bound the delay to other work.
WAIT_FOR_IDLE = 10
KEEP_ALONE = 20
SPACING = 3
"""Between suspects that cannot be alone, so that a crash points at the latest of them."""

LONGEST_LINE = 32
"""With more suspects than this waiting, each one that survives lets twice as many go together."""


class Isolation:
    """Holds suspects back, and reserves a worker for each in turn. `Dispatcher` owns it.

    A worker is reserved for at most 30 seconds, and the work that this holds up then gets it for as
    long. A suspect whose worker does not become idle goes out anyway, and then proves nothing.
    """

    def __init__(
        self,
        context: Context,
        pool: WorkerPool,
        enqueue: Callable[[Work], None],
        pump: Callable[[], None],
    ) -> None:
        self._context = context
        self._pool = pool
        self._enqueue = enqueue
        self._pump = pump
        self._held: dict[Work, None] = {}
        self._line: deque[Work] = deque()
        self._group = 1
        self._busy = False
        self._changed = asyncio.Event()

    def __contains__(self, work: Work) -> bool:
        return work in self._held

    def add(self, work: Work, backoff: int) -> None:
        self._held[work] = None
        delay = backoff * self._context.settings.periods.suspect_backoff
        asyncio.get_running_loop().call_later(delay, self._line_up, work)

    def withdraw(self, work: Work) -> None:
        del self._held[work]
        work.withdrawn = True

    def adopt(self, work: Work, worker: Worker) -> None:
        """Keeps an idle worker for a suspect that another replica has sent, and cannot wait."""
        if not (self._busy or worker.assigned):
            worker.reserved_for = work
            self._start(adopted=(work, worker))

    def changed(self) -> None:
        """Work has ended or been withdrawn, or a worker has come or gone."""
        if self._busy:
            self._changed.set()

    def _line_up(self, work: Work) -> None:
        if work in self._held:
            self._line.insert(0 if work.backoff == 0 else len(self._line), work)
            self.changed()
            if not self._busy:
                self._start()

    def _start(self, adopted: tuple[Work, Worker] | None = None) -> None:
        self._busy = True
        self._context.tasks.spawn_critical(self._run(adopted), "isolation")

    async def _run(self, adopted: tuple[Work, Worker] | None) -> None:
        if adopted:
            await self._keep_alone(*adopted)
        while self._line:
            await self._until(lambda: self._pool.has_worker, None)
            if (work := self._line.popleft()) in self._held:
                await self._isolate(work)
        self._busy, self._group = False, 1

    async def _isolate(self, work: Work) -> None:
        suited = (worker for worker in self._pool.suited(work) if not worker.is_remote)
        worker = min(suited, key=lambda worker: len(worker.assigned), default=None)
        if worker is None:  # Only another replica has the code.
            self._release(work)
            return
        began, pause = self._context.clock.monotonic(), float(SPACING)
        if not self._has_long_work(worker):
            worker.reserved_for = work
            await self._until(lambda: not worker.assigned or work.withdrawn, WAIT_FOR_IDLE)
        if work in self._held and worker not in self._pool.workers:
            self._line.appendleft(work)
        elif work in self._held:
            work.order, work.preferred = FRONT, worker
            self._release(work)
        if worker.reserved_for is work:
            held_up_others = await self._keep_alone(work, worker)
            pause = self._periods_since(began) if held_up_others else 0
        if pause:
            await self._until(lambda: worker not in self._pool.workers, pause)
        self._release_a_group(survived=worker in self._pool.workers)
        if (latest := worker.newest_suspect) and latest.worker_lost and not latest.alone:
            # It must be first on the restarted worker, which may be back before its retry is.
            await self._until(lambda: bool(self._line) and self._line[0].backoff == 0, SPACING)

    def _has_long_work(self, worker: Worker) -> bool:
        oldest = next(iter(worker.assigned.values()), None)
        return oldest is not None and self._periods_since(oldest.assigned_at) >= WAIT_FOR_IDLE

    def _periods_since(self, moment: float) -> float:
        context = self._context
        return (context.clock.monotonic() - moment) / context.settings.periods.suspect_backoff

    async def _keep_alone(self, work: Work, worker: Worker) -> bool:
        """Ends the reservation, and returns whether other work was waiting for that."""

        def is_over() -> bool:
            if worker not in self._pool.workers:
                return True
            if work.worker is None:  # It may be waiting for room under a limit.
                return work.withdrawn or bool(worker.assigned)
            return not (work.alone and work.token in worker.assigned)

        await self._until(is_over, KEEP_ALONE)
        worker.reserved_for, before = None, len(worker.assigned)
        self._pump()
        return len(worker.assigned) > before

    def _release_a_group(self, survived: bool) -> None:
        """Thousands of bystanders would take hours one by one."""
        self._group = 2 * self._group if survived and len(self._line) > LONGEST_LINE else 1
        for _ in range(min(self._group - 1, len(self._line) - LONGEST_LINE)):
            if (work := self._line.pop()) in self._held:
                self._release(work)

    def _release(self, work: Work) -> None:
        del self._held[work]
        self._enqueue(work)

    async def _until(self, condition: Callable[[], bool], periods: float | None) -> None:
        period = self._context.settings.periods.suspect_backoff
        with suppress(TimeoutError):
            async with asyncio.timeout(periods and periods * period):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
