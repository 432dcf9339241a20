"""Compares what an instance owes with what is under way, and starts the difference."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from perdure.instants import after, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import starts
from perdure_sidecar.core.alarms import elapse
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.owed import START
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.state import Stage
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.long_polls import Waits
from perdure_sidecar.runtime.outbox.sender import OutboxSender
from perdure_sidecar.runtime.reconcile.schedules import report_damage
from perdure_sidecar.runtime.reminders.alarms import AlarmReminders
from perdure_sidecar.runtime.reminders.janitors import Janitors
from perdure_sidecar.runtime.reminders.writer import ReminderWriter
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.runtime.turns.driver import TurnDriver
from perdure_sidecar.runtime.turns.folds import Folds

MAX_STARTED_AT_ONCE = 2000
PORTION_INTERVAL = 0.2
MAX_REQUESTED = 10_000
"""Further instances are left to the sweep."""


class Recovered(NamedTuple):
    """What one call of `Reconciler.reconcile` had to start because nobody was doing it.

    The janitor and the sweep count it in the recovery metrics, which stay at zero while nothing
    fails.
    """

    turn: str | None
    """The status to count, if a turn had to be started."""
    activities: list[TaskKey]


@dataclass(eq=False, repr=False)
class Reconciler:
    """Starts the turn, activities, messages and alarm that an instance owes and nobody has started.

    Everything that it starts is safe to start twice, so it can be called at any time. The janitor,
    the sweep and `request_reconcile` all recover an instance through it.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _turns: TurnDriver
    _folds: Folds
    _activities: ActivityDriver
    _outbox: OutboxSender
    _reminders: ReminderWriter
    _alarms: AlarmReminders
    _janitors: Janitors
    _waits: Waits
    _router: Router
    _requested: dict[str, bool] = field(default_factory=dict)
    _unreadable: set[str] = field(default_factory=set)
    """Instances whose rows could not be read. The sweep retries their stalls after a repair."""

    def is_driven(self, instance_id: str) -> bool:
        """Whether it is known, without loading it, to be waiting for a worker or with one."""
        if self._turns.gave_up(instance_id):
            return False
        runs = self._activities.runs_of(instance_id).values()
        under_way = bool(runs) and all(run.stage is not Stage.ARMED for run in runs)
        return under_way or self._turns.driving(instance_id)

    def accounts_for(self, row: Summary) -> bool:
        """Like `is_driven`, and sees an inbox entry that another sidecar has written."""
        if row.status == Status.STALLED:  # It rests, unless an attempt to go on was given up.
            return not (self._turns.gave_up(row.instance_id) or row.instance_id in self._unreadable)
        try:
            header = read_header(row)
        except WorkflowError:
            return False
        if header is None or header.owes_turn:
            return self._turns.driving(row.instance_id)
        return self.is_driven(row.instance_id)

    def reconcile(self, instance: Instance, *, retry_stalled: bool = False) -> Recovered:
        """Starts its turn, its activities and its messages. All of it is safe to repeat."""
        if not self._context.owns(instance.id):
            return Recovered(None, [])
        instance = self._cache.peek(instance.id) or instance
        owes, turn = instance.owed, None
        self._waits.notify(instance)
        if instance.header.guessed:
            self._unreadable.add(instance.id)
        elif instance.id in self._unreadable:
            self._unreadable.remove(instance.id)
            retry_stalled = True
        if instance.stalled:
            if owes.turn and (retry_stalled or self._turns.gave_up(instance.id)):
                self._turns.wake(instance.id)
        elif owes.turn or self._folds.holds(instance.id):
            if self._dispatcher.has_worker and not self._turns.driving(instance.id):
                turn = "janitor_recovered" if owes.turn else "janitor_fold_recovered"
            self._turns.wake(instance.id)
        self._activities.drop_unowed(instance.id, owes.activities)
        started = self._start_activities(instance)
        if owes.messages:
            self._outbox.deliver(instance.id)
        if owes.needs_worker and not instance.stalled:
            self.keep_janitor(instance)
        return Recovered(turn, started)

    def _start_activities(self, instance: Instance) -> list[TaskKey]:
        """Those of a very wide fan-out are started in portions, with the loop free in between."""
        unstarted = partial(self._activities.ensure, instance)
        started = list(islice(filter(unstarted, instance.owed.activities), MAX_STARTED_AT_ONCE))
        if len(started) == MAX_STARTED_AT_ONCE:
            self._context.tasks.spawn(self._start_more_activities(instance.id), "recovery")
        return started

    async def _start_more_activities(self, instance_id: str) -> None:
        await asyncio.sleep(PORTION_INTERVAL)
        with suppress(Unavailable):  # The sweep comes back to it.
            instance = await self._cache.read(instance_id)
            if instance and self._context.owns(instance_id):
                self._start_activities(instance)

    def arm_alarm(self, instance: Instance) -> None:
        if alarm := instance.owed.alarm:
            self._alarms.arm(instance.id, instance.execution_id, alarm)

    def keep_janitor(self, instance: Instance) -> None:
        """On the fast path, a live instance that is in memory has a janitor."""
        driven_here = self._context.settings.fast_path and self._dispatcher.has_worker
        header = instance.header
        if driven_here and instance.live and not (header.queued or header.HasField("start_at")):
            self._janitors.keep(instance)

    def redrive_if_overdue(self, state: pb.WorkflowState) -> None:
        """A client has read a pending instance. If its start is long overdue, this wakes it."""
        context, instance_id = self._context, state.instanceId
        due = max(map(from_timestamp, (state.lastUpdatedTimestamp, state.scheduledStartTimestamp)))
        if (
            after(due, context.settings.periods.start_backstop) < context.clock.now()
            and context.owns(instance_id)
            and self._dispatcher.has_worker
            and not self.is_driven(instance_id)
            and not context.settings.policy.for_workflow(state.name).max_running
        ):
            context.metrics.wakes.add("pending_start_redriven")
            self._reminders.arm_now(instance_id, START, state.executionId.value, due)

    def count(self, recovered: Recovered) -> None:
        metrics = self._context.metrics
        if recovered.turn:
            metrics.wakes.add(recovered.turn)
        if recovered.activities:
            metrics.drives.add("janitor_redispatched", amount=len(recovered.activities))

    async def check_alarm(self, instance: Instance, *, rearm: bool) -> None:
        """Acts on a due alarm or an edited policy, or else sets the reminder again if `rearm`."""
        owes = instance.owed
        if instance.damage:
            report_damage(self._context, instance)
        if (owes.alarm and owes.alarm.at <= self._context.clock.now()) or self.is_outdated(
            instance
        ):
            await self.elapse(instance.id)
        elif rearm:
            self.arm_alarm(self._cache.peek(instance.id) or instance)

    def is_outdated(self, instance: Instance) -> bool:
        policy, name = self._context.settings.policy, instance.summary.name
        return not instance.damage and starts.is_outdated(policy, name, instance.header)

    async def elapse(self, instance_id: str) -> None:
        def decide(draft: Draft) -> bool:
            existed = draft.exists
            elapse(draft)
            return existed and not draft.exists

        clock = self._context.clock
        began = clock.monotonic()
        if await self._cache.change(instance_id, decide, "reminder"):
            self._context.metrics.operation("purge_workflow", True, clock.monotonic() - began)

    async def retry(self, instance_id: str) -> None:
        """Reads the instance from the store, and starts what it owes even if it is stalled."""
        if instance := await self._cache.verified(instance_id):
            self.reconcile(instance, retry_stalled=True)
            await self.check_alarm(instance, rearm=True)

    def request_reconcile(self, instance_id: str) -> None:
        """Reloads the instance in the background, and starts whatever it owes.

        Call it after a commit with an unknown outcome, or after another sidecar's write. Requests
        for one instance are merged. Past 10,000 instances, the rest are left to the sweep.
        """
        if instance_id not in self._requested:
            if len(self._requested) >= MAX_REQUESTED:
                return
            self._context.tasks.spawn(self._serve_requests(instance_id), "recovery")
        self._requested[instance_id] = True

    def should_retry(self, instance_id: str, error: Exception) -> bool:
        """Reports a failure to recover an instance. A lasting refusal waits for the next sweep."""
        if not isinstance(error, Unavailable):  # The cache reports outages.
            self._context.log.report("cannot recover a workflow", error, instance_id)
        lasting = isinstance(error, WorkflowError) and not isinstance(error, Unavailable)
        if lasting:
            self._unreadable.add(instance_id)
        return not lasting and self._context.owns(instance_id)

    async def _serve_requests(self, instance_id: str) -> None:
        backoff = self._context.backoff()
        try:
            while self._requested[instance_id]:
                try:
                    await self._context.before_retry(backoff.next())
                    self._requested[instance_id] = False
                    await self._reload(instance_id)
                except Exception as error:
                    self._requested[instance_id] = self.should_retry(instance_id, error)
        finally:
            del self._requested[instance_id]

    async def _reload(self, instance_id: str) -> None:
        if not self._context.owns(instance_id):
            app_id = self._context.settings.policy.app_id
            command = st.Command(app_id=app_id, instance_id=instance_id, reconcile=st.Reconcile())
            await self._router.send(command)
        else:
            await self.retry(instance_id)
