"""Asks the store's indexes which instances owe something, in case their reminders were lost.

This is why losing the scheduler's contents loses no work. It also gives distant alarms their
reminders as they come near. An instance that sleeps is not loaded.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from perdure.instants import Instant, after
from perdure.jobs import SchedulerUnavailable
from perdure.placement import shard_of
from perdure_sidecar.core import starts
from perdure_sidecar.core.instance import Alarm
from perdure_sidecar.core.owed import RETENTION, START, TIMER, alarm_name
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import intact_header
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.reads import PAGE, live_rows, pages
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.reminders.alarms import NEXT_ALARM, AlarmReminders
from perdure_sidecar.runtime.reminders.writer import MAX_BATCH, ReminderWriter
from perdure_sidecar.stores.protocol import StoreUnavailable

AT_ONCE = 16
MAX_COUNTED = 10_000
MAX_BACKLOG = 200_000
"""The sweep pauses while this much work is already waiting for a worker."""
END_OF_TIME = 2**63 - 2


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
            except (StoreUnavailable, SchedulerUnavailable) as error:
                self._context.log.report("the sweep failed and will be repeated", str(error))
                self._routine |= routine
                self.ask(asked)
                await context.before_retry(backoff.next())


@dataclass(eq=False, repr=False)
class Sweep:
    """Scans this sidecar's shards for near and overdue alarms, and for work that needs a worker.

    It runs every interval, and at once when `Engine` reports new shards, a new worker or a
    scheduler that has come back. Whatever is owed and has no reminder is therefore started within
    one interval.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _activities: ActivityDriver
    _reminders: ReminderWriter
    _alarms: AlarmReminders
    _reconciler: Reconciler

    def __post_init__(self) -> None:
        # Apart, so that no backlog holds up the timers that are about to come due.
        self._upcoming = _Pass(self._context, self._sweep_upcoming)
        self._overdue = _Pass(self._context, self._sweep_overdue)
        self._leftovers = _Pass(self._context, self._sweep_leftovers)
        self._work = _Pass(self._context, self._sweep_work)
        self._timeouts = _Pass(self._context, self._sweep_timeouts)

    def start(self) -> None:
        self._upcoming.start("sweep of upcoming alarms")
        self._overdue.start("sweep of overdue alarms")
        self._leftovers.start("sweep of leftover reminders")
        self._work.start("sweep of work")
        self._timeouts.start("sweep of timeouts")

    def everything(self, shards: frozenset[int]) -> None:
        self.alarms(shards)
        self._work.ask(shards)
        self._leftovers.ask(shards)
        self._timeouts.ask(shards)

    def policies_changed(self) -> None:
        self._work.ask(self._context.shards)
        self._timeouts.ask(self._context.shards)

    def alarms(self, shards: frozenset[int]) -> None:
        self._upcoming.ask(shards)
        self._overdue.ask(shards)

    def clock_jumped(self) -> None:
        """Alarms that were distant may now be near."""
        self._upcoming.ask(self._context.shards)

    def worker_arrived(self) -> None:
        self._work.ask(self._context.shards)

    async def count_needing_worker(self) -> int:
        context, count = self._context, 0
        async with aclosing(pages(partial(context.store.needing_worker, context.shards))) as scan:
            async for page in scan:
                count += sum(row.status != Status.STALLED for row in page)
                if count >= MAX_COUNTED:
                    break
        return count

    async def _sweep_upcoming(self, shards: frozenset[int], asked: bool) -> None:
        context, horizon, last = self._context, self._alarms.horizon(), None
        self._alarms.begin_scan()
        async for page in pages(partial(context.store.due, shards, horizon)):
            now, last = context.clock.now(), page[-1]
            for row in map(self._latest, page):
                if row.due_at is None or not context.owns(row.instance_id):
                    continue
                if row.due_at > now:
                    alarm = Alarm(alarm_name(row.status, intact_header(row)), row.due_at)
                    self._alarms.arm(row.instance_id, row.execution_id, alarm)
                elif asked:
                    self._overdue.ask(shards)  # It may have come due since that pass began.
            await self._reminders.room()
        earliest = await self._earliest_after(shards, horizon, last)
        self._alarms.end_scan(shards, earliest, rewrite=asked)

    async def _earliest_after(
        self, shards: frozenset[int], horizon: Instant, last: Summary | None
    ) -> dict[int, Instant]:
        """By shard. Each query leaves out the shards that have been found, so few rows are read."""
        earliest: dict[int, Instant] = {}
        while missing := shards.difference(earliest):
            page = await self._context.store.due(missing, END_OF_TIME, last, PAGE)
            for row in page:
                if row.due_at is not None and row.due_at > horizon:
                    earliest.setdefault(shard_of(row.instance_id), row.due_at)
            if len(page) < PAGE:
                break
            last = page[-1]
        return earliest

    async def _sweep_overdue(self, shards: frozenset[int], asked: bool) -> None:
        now = self._context.clock.now()
        async for page in pages(partial(self._context.store.due, shards, now)):
            await self._recover_all(list(map(self._latest, page)), asked, rearm=True)

    async def _sweep_leftovers(self, shards: frozenset[int], asked: bool) -> None:
        """Removes the reminders that the first release wrote for distant alarms."""
        last, more = None, asked
        while more:
            page = await self._reminders.held(last)
            horizon, more = self._alarms.horizon(), len(page) == MAX_BATCH
            for job in page:
                instance_id, name = last = job.key
                if shard_of(instance_id) not in shards or not self._context.owns(instance_id):
                    continue
                if name == NEXT_ALARM:
                    self._alarms.adopt(job)
                elif name in (START, TIMER, RETENTION) and job.due_at > horizon:
                    self._reminders.disarm(instance_id, name)
                    # A commit may have replaced the reminder since it was listed.
                    if cached := self._cache.peek(instance_id):
                        self._reconciler.arm_alarm(cached)
            await self._reminders.room()

    async def _sweep_work(self, shards: frozenset[int], asked: bool) -> None:
        dispatcher = self._dispatcher
        if not self._activities.can_run:
            return
        async for page in pages(partial(self._context.store.needing_worker, shards)):
            while dispatcher.turns.waiting + dispatcher.activities.waiting >= MAX_BACKLOG:  # noqa: ASYNC110
                await asyncio.sleep(1)
            if not self._activities.can_run:
                return
            rows = (row for row in page if not self._only_awaits_slot(row))
            await self._recover_all([r for r in rows if asked or self._is_suspect(r)], asked)

    async def _sweep_timeouts(self, shards: frozenset[int], asked: bool) -> None:
        """Finds the instances that have yet to be given a new or edited timeout, even asleep."""
        entries = self._context.settings.policy.workflow_policies if asked else ()
        for glob in [entry.name for entry in entries if entry.timeout]:
            async for page in live_rows(self._context.store, glob):
                ours = (row for row in page if shard_of(row.instance_id) in shards)
                await self._recover_all(list(filter(self._is_outdated, ours)), asked)

    def _is_outdated(self, row: Summary) -> bool:
        policy, header = self._context.settings.policy, intact_header(row)
        return header is not None and starts.is_outdated(policy, row.name, header)

    def _only_awaits_slot(self, row: Summary) -> bool:
        header = intact_header(row)
        is_queued = header is not None and header.queued and not header.owes_activities
        return is_queued and not self._is_outdated(row)

    def _is_suspect(self, row: Summary) -> bool:
        if self._cache.peek(row.instance_id):
            return True  # Looking costs nothing.
        return not self._reconciler.accounts_for(row)

    def _latest(self, row: Summary) -> Summary:
        cached = self._cache.peek(row.instance_id)
        return cached.summary if cached and cached.summary.version > row.version else row

    async def _recover_all(self, rows: list[Summary], asked: bool, rearm: bool = False) -> None:
        for first in range(0, len(rows), AT_ONCE):
            some = rows[first : first + AT_ONCE]
            await asyncio.gather(*(self._recover(row, asked, rearm) for row in some))

    async def _recover(self, row: Summary, asked: bool, rearm: bool) -> None:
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
            # While it has messages to send, the index shows their time and not its alarm's.
            await self._reconciler.check_alarm(instance, rearm=rearm or bool(instance.outbox))
        except Exception as error:
            if self._reconciler.should_retry(instance_id, error):
                self._reconciler.request_reconcile(instance_id)

    def _counts_as_recovery(self, row: Summary, asked: bool) -> bool:
        """Work that only waited for a worker, or for a reminder on its way, is no recovery."""
        if self._context.predates_ownership(row.instance_id, row.updated_at):
            return True
        grace = self._context.settings.periods.start_backstop
        return not asked and after(row.updated_at, grace) < self._context.clock.now()
