"""Takes each unresolved activity to a committed outcome."""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from perdure.jobs import Trigger
from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import code, hand_overs, outcomes
from perdure_sidecar.core.errors import PayloadCorrupt, Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import failure
from perdure_sidecar.core.stalls import PAYLOAD_CORRUPT
from perdure_sidecar.core.tasks import activity_request
from perdure_sidecar.runtime.activities.hand_overs import HandOvers
from perdure_sidecar.runtime.activities.hosts import ActivityHosts
from perdure_sidecar.runtime.activities.sender import OutcomeSender
from perdure_sidecar.runtime.activities.state import Run, Stage
from perdure_sidecar.runtime.activities.work import ActivityHooks, ActivityWork
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.stall_reports import StallReporter, Step
from perdure_sidecar.runtime.reminders.writer import ReminderWriter, activity_reminder
from perdure_sidecar.runtime.retry import retry_delay
from perdure_sidecar.runtime.router import Router

MAX_LOCAL_ATTEMPTS = 3

BY_JANITOR = "janitor_redispatch_escalated"
BY_FAILURES = "escalated"


@dataclass(eq=False, repr=False)
class ActivityDriver:
    """Queues activities for workers, retries those that are lost, and delivers their outcomes.

    There is at most one `Run` for an activity, and whoever asks for it again joins that one. Once a
    worker's answer is here, it is sent to the instance's owner until a commit acknowledges it.
    `Effects`, `Reconciler` and `Triggers` start activities, and `Completions` brings the answers.
    """

    _context: Context
    _cache: InstanceCache
    _pool: WorkerPool
    _dispatcher: Dispatcher
    _reminders: ReminderWriter
    _stall_reporter: StallReporter
    _router: Router
    _hosts: ActivityHosts

    def __post_init__(self) -> None:
        self._runs: dict[str, dict[TaskKey, Run]] = {}
        self._sender = OutcomeSender(
            self._context, self._dispatcher, self._router, self._outcome_stored
        )
        self._hand_overs = HandOvers(self._context, self._pool, self._router, self._timed_out)
        self._hooks = ActivityHooks(
            self._context,
            self.request,
            self._lost,
            self._blocked,
            self._commit_first,
            self._sending,
            self._hand_overs.update,
            self._hand_overs.follow_edit,
            self._delegate,
        )

    @property
    def can_run(self) -> bool:
        """Whether any replica has a worker. If none has, activities wait in the store alone."""
        return self._dispatcher.has_worker or self._hosts.has_worker

    def runs_of(self, instance_id: str) -> Mapping[TaskKey, Run]:
        return self._runs.get(instance_id, {})

    def __iter__(self) -> Iterator[Run]:
        return iter([run for runs in self._runs.values() for run in runs.values()])

    def is_current(self, run: Run) -> bool:
        return self.runs_of(run.instance_id).get(run.key) is run

    def schedule(self, instance: Instance, key: TaskKey) -> None:
        """Starts an activity that this sidecar has just committed, so no other host can have it."""
        if not self.can_run or key in self.runs_of(instance.id):
            return
        task = instance.ledger.activities[key]
        run = self._register(instance.id, key, task.name)
        if not task.caller:
            run.workflow = instance.summary.name, instance.header.inherited_priority
        if self._context.settings.fast_path:
            self._queue(run)
        else:
            self._arm(run)

    def ensure(self, instance: Instance, key: TaskKey, trigger: Trigger | None = None) -> bool:
        """Starts it unless it is under way. Returns whether it had to."""
        run = self.runs_of(instance.id).get(key)
        if run is None and (not self.can_run or self._hand_overs.is_held(instance, key)):
            if trigger:
                trigger.answer(True)
            return False
        started = run is None or run.stage is Stage.ARMED
        task, is_new = instance.ledger.activities[key], run is None
        run = run or self._register(instance.id, key, task.name)
        if not task.caller:
            run.workflow = instance.summary.name, instance.header.inherited_priority
        if is_new:
            run.past = self._hand_overs.past_of(instance, key)
            self._queue_once_unclaimed(run)
        elif started:
            self._queue(run)
        if trigger:
            run.triggers += (trigger,)
        return started

    def restart(self, run: Run) -> None:
        """Queues an activity whose host has lost its lease, and may have died of it."""
        run.past = Deliveries(lost=run.past.lost + 1)
        self._queue_once_unclaimed(run)

    def replace(self, run: Run, *, at_once: bool) -> None:
        """Queues an activity again, because the answer that it got was no outcome."""
        self._unregister(run)
        self._hosts.run_ended(run, False)
        again = self._register(run.instance_id, run.key, run.name)
        again.place, again.triggers, again.escalated_by = run.place, run.triggers, run.escalated_by
        again.past, again.workflow = run.past, run.workflow
        again.move_to(Stage.WAITING)
        if at_once:
            self._queue(again)
        else:
            self._wait(again, self._queue_after_backoff(again))

    def abandon(self, work: ActivityWork) -> None:
        """Frees the slot of an activity whose outcome is no longer needed."""
        self._dispatcher.give_up(work)
        if work.run.work is work and self.is_current(work.run):
            self._end(work.run, resolved=False)

    def requeue(self, run: Run) -> None:
        """Queues an activity that another replica has declined."""
        self._queue(run)

    def describe_load(self, report: wire.HostReport) -> None:
        """Fills in how much more this sidecar could host."""
        self._dispatcher.describe_load(report)

    def host(self, request: pb.ActivityRequest, past: Deliveries) -> Run | None:
        """Runs an activity for the replica that owns it, if a worker here has room for it now."""
        instance_id = request.workflowInstance.instanceId
        key = TaskKey(request.workflowInstance.executionId.value, request.taskId)
        if known := self.runs_of(instance_id).get(key):
            return known if known.is_here else None
        run = self._register(instance_id, key, request.name)
        run.move_to(Stage.RUNNING)
        run.past = past
        run.request, run.work = request, ActivityWork(run, self._hooks)
        if self._dispatcher.place_now(run.work):
            return run
        self._unregister(run)
        return None

    def escalate(self, run: Run, cause: str) -> None:
        """Puts it behind a durable reminder, as on the default path."""
        run.escalated_by = cause
        self._context.metrics.drives.add(cause)
        self._arm(run)

    def answered(self, execution_id: str, response: pb.ActivityResponse) -> None:
        """Takes the answer of any attempt, as the Python SDK sends a lost stream's on its next."""
        instance_id, key = response.instanceId, TaskKey(execution_id, response.taskId)
        run = self.runs_of(instance_id).get(key) or self._register(instance_id, key, "")
        if run.stage is Stage.DELIVERING:
            return
        self._stop_waiting(run)
        run.move_to(Stage.DELIVERING)
        run.answer_token = response.completionToken
        run.is_missing = code.lacks_activity(response, run.name)
        self._sender.send(run, response)

    def resolved(self, instance_id: str, key: TaskKey) -> None:
        if run := self.runs_of(instance_id).get(key):
            self._end(run, resolved=True)

    def drop_unowed(self, instance_id: str, owed: Mapping[TaskKey, object]) -> None:
        for run in [run for key, run in self.runs_of(instance_id).items() if key not in owed]:
            if run.stage not in (Stage.RUNNING, Stage.DELIVERING):
                self._end(run, resolved=True)

    def drop_unowned(self) -> None:
        """Activities that are running here go on, and their outcomes go to the new owner."""
        for run in self:
            if self._context.owns(run.instance_id):
                continue
            self._answer_triggers(run, False)
            if run.stage not in (Stage.RUNNING, Stage.DELIVERING):
                self._end(run, resolved=False)

    async def delivered(self) -> None:
        await self._sender.emptied()

    async def request(self, run: Run) -> pb.ActivityRequest | None:
        """What to send a worker. When there is nothing, the run has been ended or retried."""
        if run.request is not None:
            return run.request
        try:
            return self._request_from(await self._cache.read(run.instance_id), run)
        except Exception as error:
            if not isinstance(error, Unavailable):  # The cache reports outages.
                self._context.log.report("an activity cannot be sent", error, run.instance_id)
            if self.is_current(run) and run.stage is not Stage.DELIVERING:
                self.attempt_failed(run)
            return None

    def _request_from(self, instance: Instance | None, run: Run) -> pb.ActivityRequest | None:
        if not self.is_current(run) or run.stage is Stage.DELIVERING:
            return None
        if instance is None or run.key not in instance.owed.activities:
            self._end(run, resolved=True)
            return None
        self._hand_overs.refresh_past(run, instance)
        policy = self._context.settings.policy
        request = activity_request(instance, run.key, policy)
        if policy.max_body_size > 0:
            self._context.metrics.activity_size_ratio.observe(
                request.ByteSize() / policy.max_body_size, instance.summary.name, run.name
            )
        return request

    def attempt_failed(self, run: Run) -> None:
        run.work, run.request = None, None
        run.failures += 1
        if not self._context.owns(run.instance_id) or not self.can_run:
            self._end(run, resolved=False)
        elif run.triggers:
            run.move_to(Stage.ARMED)
            self._answer_triggers(run, False)
        elif run.failures >= MAX_LOCAL_ATTEMPTS:
            run.move_to(Stage.ARMED)
            self.escalate(run, BY_FAILURES)
        elif run.failures == 1:
            self._queue(run)
        else:
            run.move_to(Stage.WAITING)
            self._wait(run, self._queue_after_backoff(run))

    def _blocked(self, run: Run, cause: st.Stall | PayloadCorrupt) -> None:
        run.move_to(Stage.WAITING)
        run.work, run.request = None, None
        self._wait(run, self._retry_blocked(run, cause))

    def _sending(self, run: Run, work: Work) -> None:
        self._stall_reporter.clear(
            Step(self._context.settings.policy.app_id, run.instance_id, *run.key)
        )
        self._hand_overs.began(run, work)

    async def _commit_first(self, run: Run, work: Work) -> None:
        state = Deliveries(lost=run.past.lost, out=True, alone=work.alone)
        try:
            may_go = await self._hand_overs.report(run, state)
        except Unavailable:
            if run.work is work:
                self.attempt_failed(run)
        else:
            if not may_go and run.work is work:
                self._end(run, resolved=False)

    def _lost(self, run: Run, work: Work) -> None:
        if not work.worker_lost:
            self.attempt_failed(run)
            return
        run.move_to(Stage.WAITING)
        run.work, run.request = None, None
        run.past = Deliveries(
            lost=run.past.lost + 1, alone=work.alone, newest=work.is_newest_suspect
        )
        self._wait(run, self._count_loss(run))

    async def _count_loss(self, run: Run) -> None:
        may_go = True
        with suppress(Unavailable):  # The next hand-over stores the count in that case.
            may_go = await self._hand_overs.report(run, run.past)
        if self._is_unqueued(run) and may_go:
            self.attempt_failed(run)
        elif self._is_unqueued(run):
            self._end(run, resolved=False)

    def _timed_out(self, run: Run, work: Work) -> None:
        self._dispatcher.give_up(work)
        if run.work is work and isinstance(work, ActivityWork):
            work.count("failed")
            answer = outcomes.timed_out(run.instance_id, run.key.task_id, run.name)
            self.answered(run.key.execution_id, answer)

    async def _retry_blocked(self, run: Run, cause: st.Stall | PayloadCorrupt) -> None:
        now, (execution_id, task_id) = self._context.clock.monotonic(), run.key
        run.blocked_since = min(run.blocked_since, now)
        await self._stall_reporter.report(
            self._stall_reporter.step_of(run.instance_id, run.key), cause
        )
        if isinstance(cause, PayloadCorrupt):  # For one that has no workflow here to fail.
            failed = pb.ActivityResponse(instanceId=run.instance_id, taskId=task_id)
            failed.failureDetails.CopyFrom(failure(PAYLOAD_CORRUPT, str(cause)))
            self.answered(execution_id, failed)
            return
        what = "an activity cannot be sent"
        self._context.log.report(what, cause.description, run.instance_id, run.blocked_since)
        await asyncio.sleep(retry_delay(now - run.blocked_since))
        if self._context.owns(run.instance_id):
            self._queue_if_waiting(run)
        elif self.is_current(run) and run.stage is Stage.WAITING:
            self._end(run, resolved=False)

    def _register(self, instance_id: str, key: TaskKey, name: str) -> Run:
        run = Run(instance_id, key, name)
        self._runs.setdefault(instance_id, {})[key] = run
        return run

    def _unregister(self, run: Run) -> None:
        runs = self._runs[run.instance_id]
        del runs[run.key]
        if not runs:
            del self._runs[run.instance_id]

    def _arm(self, run: Run) -> None:
        name, now = activity_reminder(run.key), self._context.clock.now()
        self._reminders.arm_now(run.instance_id, name, run.key.execution_id, now)

    def _queue(self, run: Run) -> None:
        if run.place[0]:
            self._hand_overs.refresh_past(run, self._cache.peek(run.instance_id))
        if hand_overs.is_held_for_crashes(run.past):
            self._end(run, resolved=True)
            return
        work = run.work = ActivityWork(run, self._hooks)
        run.move_to(Stage.WAITING)
        work.order, work.queued_at = run.place
        self._dispatcher.submit(work)
        run.place = work.order, work.queued_at

    def _wait(self, run: Run, waiting: Coroutine[Any, Any, None]) -> None:
        """Nothing else would queue the run, so a failure of the wait counts as a failed attempt."""

        def failed() -> None:
            if self._is_unqueued(run):
                self.attempt_failed(run)

        self._context.tasks.spawn(waiting, "waiting activity", failed)

    def _is_unqueued(self, run: Run) -> bool:
        return self.is_current(run) and run.stage is Stage.WAITING and run.work is None

    def _queue_if_waiting(self, run: Run) -> None:
        if self._is_unqueued(run):
            self._queue(run)

    def _queue_once_unclaimed(self, run: Run) -> None:
        run.move_to(Stage.WAITING)
        run.work = None
        self._wait(run, self._queue_when_unclaimed(run))

    async def _queue_when_unclaimed(self, run: Run) -> None:
        await self._hosts.wait_for_claims(run)
        self._queue_if_waiting(run)

    async def _queue_after_backoff(self, run: Run) -> None:
        await self._context.before_retry(self._context.backoff().next())
        self._queue_if_waiting(run)

    def _delegate(self, run: Run, load: float) -> bool:
        needs_code = self._pool.may_have_activity(run.name)
        if not self._hosts.delegate(run, load, needs_code=needs_code):
            return False
        run.move_to(Stage.REMOTE)
        run.work = None
        return True

    def _outcome_stored(self, run: Run) -> None:
        if self.is_current(run):
            self._end(run, resolved=True)

    def _stop_waiting(self, run: Run) -> None:
        if run.work:
            self._dispatcher.withdraw(run.work)
        run.work, run.request = None, None

    def _answer_triggers(self, run: Run, succeeded: bool) -> None:
        triggers, run.triggers = run.triggers, ()
        for trigger in triggers:
            trigger.answer(succeeded)

    def _end(self, run: Run, *, resolved: bool) -> None:
        self._stop_waiting(run)
        self._unregister(run)
        self._answer_triggers(run, resolved)
        if resolved and run.escalated_by:
            self._reminders.disarm(run.instance_id, activity_reminder(run.key))
            if run.escalated_by == BY_JANITOR:
                self._context.metrics.drives.add("janitor_escalation_reaped")
        self._hosts.run_ended(run, resolved)
