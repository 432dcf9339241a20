"""Asks the store's indexes which instances owe something, in case their reminders were lost.

This is why losing the scheduler's contents loses no work. Instances that sleep for longer than two
sweep intervals are not read.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from perdure.instants import after
from perdure_sidecar.core.owed import alarm_name
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.reminders.writer import ReminderWriter
from perdure_sidecar.stores.protocol import StoreUnavailable

PAGE = 500
AT_ONCE = 16
MAX_COUNTED = 10_000
MAX_BACKLOG = 200_000
"""The sweep pauses while this much work is already waiting for a worker."""


class _Pass:
    """Runs a sweep every interval, and at once for the shards that are asked for."""

    def __init__(
        self, context: Context, sweep: Callable[[frozenset[int], bool], Awaitable[None]]
    ) -> None:
        self._context = context
        self._sweep = sweep
        self._asked: frozenset[int] = frozenset()
        self._routine = False
        self._woken = asyncio.Event()

    def start(self, name: str) -> None:
        self._context.tasks.spawn_critical(self._tick(), f"{name} ticks")
        self._context.tasks.spawn_critical(self._run(), name)

    def ask(self, shards: frozenset[int]) -> None:
        self._asked |= shards
        self._woken.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._context.settings.periods.sweep_interval)
            self._routine = True
            self._woken.set()

    async def _run(self) -> None:
        context, backoff = self._context, self._context.backoff()
        while await self._woken.wait():
            self._woken.clear()
            asked, self._asked = self._asked & context.shards, frozenset()
            routine, self._routine = self._routine, False
            try:
                if asked:
                    await self._sweep(asked, True)
                if routine and context.shards:
                    await self._sweep(context.shards, False)
                backoff.reset()
            except StoreUnavailable as error:
                self._context.log.report("the sweep failed and will be repeated", error)
                self._routine |= routine
                self.ask(asked)
                await asyncio.sleep(backoff.next())


@dataclass(eq=False, repr=False)
class Sweep:
    """Scans this sidecar's shards for overdue alarms and for work that needs a worker.

    It runs every interval, and at once when `Engine` reports new shards, a new worker or a
    scheduler that has come back. Whatever is owed and has no reminder is therefore started within
    one interval.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _activities: ActivityDriver
    _reminders: ReminderWriter
    _reconciler: Reconciler

    def __post_init__(self) -> None:
        # Apart, so that a backlog of work never holds up timers.
        self._times = _Pass(self._context, self._sweep_times)
        self._work = _Pass(self._context, self._sweep_work)

    def start(self) -> None:
        self._times.start("sweep of times")
        self._work.start("sweep of work")

    def everything(self, shards: frozenset[int]) -> None:
        self._times.ask(shards)
        self._work.ask(shards)

    def worker_arrived(self) -> None:
        self._work.ask(self._context.shards)

    async def count_needing_worker(self) -> int:
        context, count = self._context, 0
        async with aclosing(_pages(partial(context.store.needing_worker, context.shards))) as pages:
            async for page in pages:
                count += sum(row.status != Status.STALLED for row in page)
                if count >= MAX_COUNTED:
                    break
        return count

    async def _sweep_times(self, shards: frozenset[int], asked: bool) -> None:
        context = self._context
        horizon = after(context.clock.now(), 2 * context.settings.periods.sweep_interval)
        async for page in _pages(partial(context.store.due, shards, horizon)):
            now, overdue = context.clock.now(), []
            for stored in page:
                row = self._latest(stored)
                if row.due_at is None or not context.owns(row.instance_id):
                    continue
                if row.due_at <= now:
                    overdue.append(row)
                else:
                    name = alarm_name(row.status)
                    self._reminders.arm(row.instance_id, name, row.execution_id, row.due_at)
            await self._recover_all(overdue, asked)

    async def _sweep_work(self, shards: frozenset[int], asked: bool) -> None:
        dispatcher = self._dispatcher
        if not self._activities.can_run:
            return
        async for page in _pages(partial(self._context.store.needing_worker, shards)):
            while dispatcher.turns.waiting + dispatcher.activities.waiting >= MAX_BACKLOG:  # noqa: ASYNC110
                await asyncio.sleep(1)
            if not self._activities.can_run:
                return
            await self._recover_all([r for r in page if asked or self._is_suspect(r)], asked)

    def _is_suspect(self, row: Summary) -> bool:
        if self._cache.peek(row.instance_id):
            return True  # Looking costs nothing.
        return not self._reconciler.accounts_for(row)

    def _latest(self, row: Summary) -> Summary:
        cached = self._cache.peek(row.instance_id)
        return cached.summary if cached and cached.summary.version > row.version else row

    async def _recover_all(self, rows: list[Summary], asked: bool) -> None:
        for first in range(0, len(rows), AT_ONCE):
            await asyncio.gather(*(self._recover(r, asked) for r in rows[first : first + AT_ONCE]))

    async def _recover(self, row: Summary, asked: bool) -> None:
        instance_id = row.instance_id
        if not self._context.owns(instance_id):
            return
        try:
            instance = self._cache.peek(instance_id)
            if instance is None or instance.summary.fence != row.fence:
                instance = await self._cache.verified(instance_id)
            if instance is None:
                return
            recovered = self._reconciler.reconcile(instance, retry_stalled=asked)
            if self._counts_as_recovery(instance.summary, asked):
                self._reconciler.count(recovered)
            await self._reconciler.check_alarm(instance, rearm=bool(instance.outbox))
        except Exception as error:
            if self._reconciler.should_retry(instance_id, error):
                self._reconciler.request_reconcile(instance_id)

    def _counts_as_recovery(self, row: Summary, asked: bool) -> bool:
        """Work that only waited for a worker, or for a reminder on its way, is no recovery."""
        if self._context.predates_ownership(row.instance_id, row.updated_at):
            return True
        grace = self._context.settings.periods.start_backstop
        return not asked and after(row.updated_at, grace) < self._context.clock.now()


async def _pages(
    query: Callable[[Summary | None, int], Awaitable[Sequence[Summary]]],
) -> AsyncGenerator[Sequence[Summary], None]:
    last = None
    while page := await query(last, PAGE):
        yield page
        if len(page) < PAGE:
            return
        last = page[-1]
