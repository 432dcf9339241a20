"""What each reminder does when it fires."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from perdure.instants import seconds_between
from perdure.jobs import Trigger
from perdure.placement import shard_of
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.owed import RETENTION, START, TIMER
from perdure_sidecar.runtime.activities.driver import BY_JANITOR, ActivityDriver
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.reconcile.sweep import Sweep
from perdure_sidecar.runtime.reminders.alarms import NEXT_ALARM
from perdure_sidecar.runtime.reminders.janitors import Janitor, Janitors
from perdure_sidecar.runtime.reminders.writer import JANITOR, NEW_EVENT, RUN_ACTIVITY, task_of
from perdure_sidecar.runtime.turns.driver import TurnDriver

LONGEST_EARLY_WAIT = 5.0
"""A scheduler's clock may be ahead. Up to this many seconds are waited out here."""


@dataclass(eq=False, repr=False)
class Triggers:
    """Handles the reminders that the scheduler fires at this sidecar. It is the `JobListener`.

    Every trigger is answered. The answer is a success only once the work is committed or no longer
    needed, and the scheduler fires a failed one again.
    """

    _context: Context
    _cache: InstanceCache
    _turns: TurnDriver
    _activities: ActivityDriver
    _janitors: Janitors
    _reconciler: Reconciler
    _sweep: Sweep

    def reconnected(self) -> None:
        self._janitors.rearm_all()
        self._sweep.everything(self._context.shards)

    def triggered(self, trigger: Trigger) -> None:
        instance_id, name = trigger.job.key
        if not self._context.owns(instance_id):
            trigger.answer(False)
        elif name == NEW_EVENT:
            self._turns.wake(instance_id, trigger)
        elif name == JANITOR:
            self._handle(trigger, self._janitor)
        elif name.startswith(f"{RUN_ACTIVITY}-"):
            self._handle(trigger, self._activity)
        elif name == START:
            self._handle(trigger, self._start)
        elif name in (TIMER, RETENTION):
            self._handle(trigger, self._alarm)
        elif name == NEXT_ALARM:
            self._sweep.alarms(frozenset({shard_of(instance_id)}))
            trigger.answer(True)
        else:
            remedy = f"this release does not know {name!r}. Upgrade this sidecar."
            self._context.log.report("a reminder was refused, and is kept", remedy, instance_id)
            trigger.answer(False)

    def _handle(self, trigger: Trigger, handler: Callable[[Trigger], Awaitable[None]]) -> None:
        async def attempt() -> None:
            try:
                await handler(trigger)
            except Unavailable:
                # The scheduler fires it again only once it is answered.
                await self._context.store.may_retry()
                raise

        async def run() -> None:
            try:
                await attempt()
            except BaseException as error:
                trigger.answer(False)
                if not isinstance(error, Exception):
                    raise
                if not isinstance(error, Unavailable):  # The cache reports outages.
                    self._context.log.report(
                        "a reminder failed", error, trigger.job.key.instance_id
                    )

        self._context.tasks.spawn(run(), "reminder")

    async def _start(self, trigger: Trigger) -> None:
        instance_id = trigger.job.key.instance_id
        cached = self._cache.peek(instance_id)
        if cached and cached.owed.turn:
            self._turns.wake(instance_id, trigger)
        else:
            await self._alarm(trigger)
            self._turns.wake(instance_id)

    async def _alarm(self, trigger: Trigger) -> None:
        job, clock = trigger.job, self._context.clock
        while (early := seconds_between(clock.now(), job.due_at)) > 0:
            if early > LONGEST_EARLY_WAIT:
                trigger.answer(False)
                return
            await asyncio.sleep(early + 0.001)
        await self._reconciler.elapse(job.key.instance_id)
        trigger.answer(True)

    async def _activity(self, trigger: Trigger) -> None:
        instance_id, key = trigger.job.key.instance_id, task_of(trigger.job)
        instance = self._cache.peek(instance_id)
        if instance is None or key not in instance.owed.activities:
            instance = await self._cache.verified(instance_id)
        if instance is None or key not in instance.owed.activities:
            trigger.answer(True)
        elif self._context.owns(instance_id):
            self._activities.ensure(instance, key, trigger)
        else:
            trigger.answer(False)

    async def _janitor(self, trigger: Trigger) -> None:
        instance_id = trigger.job.key.instance_id
        janitor = self._janitors.fired(instance_id)
        instance = self._cache.peek(instance_id)
        if instance is None and self._reconciler.is_driven(instance_id):
            trigger.answer(True)
            return
        if not self._activities.can_run:
            instance = None
        elif janitor.should_probe(instance) or instance is None:
            instance = await self._cache.verified(instance_id)
        if instance:
            self._inspect(instance, janitor)
            await self._reconciler.check_alarm(instance, rearm=not instance.live)
        if instance is None or not instance.live:
            self._janitors.remove(instance_id)
        trigger.answer(True)

    def _inspect(self, instance: Instance, janitor: Janitor) -> None:
        drives, unresolved = self._context.metrics.drives, instance.ledger.activities
        if self._turns.driving(instance.id):
            if unresolved:
                drives.add("janitor_redispatch_suppressed")
            return
        recovered = self._reconciler.reconcile(instance)
        self._reconciler.count(recovered)
        if busy := len(unresolved) - len(recovered.activities):
            drives.add("janitor_redispatch_busy", amount=busy)
        # One that was sent again a period ago and is still unresolved gets a durable reminder.
        runs = self._activities.runs_of(instance.id)
        overdue = [key for key in janitor.redispatched if key in runs]
        for key in overdue:
            self._activities.escalate(runs[key], BY_JANITOR)
        janitor.redispatched = list(dict.fromkeys(overdue + recovered.activities))
