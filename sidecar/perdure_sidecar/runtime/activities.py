"""Sees each unresolved activity through to a committed outcome.

There is at most one `Run` for an activity, and whoever asks for it again joins that one. The
sidecar that takes a worker's answer is its sender: it retries until a commit acknowledges it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping

from perdure.jobs import Trigger
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import PayloadCorrupt, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import failure
from perdure_sidecar.core.stalls import PAYLOAD_CORRUPT
from perdure_sidecar.core.tasks import activity_request
from perdure_sidecar.runtime.activity_work import ActivityHooks, ActivityWork
from perdure_sidecar.runtime.complaints import Complaints
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch import Dispatcher
from perdure_sidecar.runtime.obstacles import Obstacles, Step
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.reminders import Reminders, activity_reminder
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.retrying import retry_delay
from perdure_sidecar.runtime.runs import Run, Stage

MAX_LOCAL_ATTEMPTS = 3
MAX_UNDELIVERED_BYTES = 64 << 20
"""While this much cannot be committed, no further activity is started."""

BY_JANITOR = "janitor_redispatch_escalated"
BY_FAILURES = "escalated"


class Activities:
    send: Callable[[st.Command], Awaitable[st.Reply]]
    """To the instance's owner, which may be this sidecar."""

    def __init__(
        self,
        context: Context,
        residents: Residents,
        dispatcher: Dispatcher,
        reminders: Reminders,
        obstacles: Obstacles,
        peers: Peers,
    ) -> None:
        self._obstacles = obstacles
        self._context = context
        self._residents = residents
        self._dispatcher = dispatcher
        self._reminders = reminders
        self._peers = peers
        self._runs: dict[str, dict[TaskKey, Run]] = {}
        self._hooks = ActivityHooks(
            context, self.request, self.attempt_failed, self._obstructed, self._sending
        )
        self._complaints = Complaints(context.clock)
        self._deliveries = 0
        self._undelivered_size = 0
        self._delivered = asyncio.Event()
        dispatcher.offload = self._offload  # type: ignore[assignment]

    @property
    def can_run(self) -> bool:
        """If not, nothing is kept in memory: a worker's arrival starts a sweep."""
        return self._dispatcher.has_worker or self._peers.has_worker

    def runs_of(self, instance_id: str) -> Mapping[TaskKey, Run]:
        return self._runs.get(instance_id, {})

    def __iter__(self) -> Iterator[Run]:
        return iter([run for runs in self._runs.values() for run in runs.values()])

    def is_current(self, run: Run) -> bool:
        return self.runs_of(run.instance_id).get(run.key) is run

    def schedule(self, instance: Instance, key: TaskKey) -> None:
        """For an activity that this sidecar has just committed, and so nobody else can have."""
        if not self.can_run or key in self.runs_of(instance.id):
            return
        run = self._register(instance.id, key, instance.ledger.activities[key].name)
        if self._context.settings.fast_path:
            self._queue(run)
        else:
            self._arm(run)

    def ensure(self, instance: Instance, key: TaskKey, trigger: Trigger | None = None) -> bool:
        """Starts it unless it is under way. Returns whether it had to."""
        run = self.runs_of(instance.id).get(key)
        if run is None and not self.can_run:
            if trigger:
                trigger.answer(True)
            return False
        started = run is None or run.stage is Stage.ARMED
        if run is None:
            run = self._register(instance.id, key, instance.ledger.activities[key].name)
            self.restart(run)
        elif started:
            self._queue(run)
        if trigger:
            run.triggers += (trigger,)
        return started

    def restart(self, run: Run) -> None:
        """For one that another host may have been running."""
        run.stage, run.work = Stage.WAITING, None
        self._context.tasks.spawn(self._queue_when_unclaimed(run), "activity claim")

    def requeue(self, run: Run) -> None:
        """For one that another replica turned down."""
        self._queue(run)

    def host(self, request: pb.ActivityRequest) -> Run | None:
        """Runs one for its owner, if a worker here has room for it now."""
        instance_id = request.workflowInstance.instanceId
        key = TaskKey(request.workflowInstance.executionId.value, request.taskId)
        if known := self.runs_of(instance_id).get(key):
            return known if known.stage in (Stage.RUNNING, Stage.DELIVERING) else None
        run = self._register(instance_id, key, request.name)
        run.stage, run.request, run.work = Stage.RUNNING, request, ActivityWork(run, self._hooks)
        if self._dispatcher.place_now(run.work):
            return run
        self._unregister(run)
        return None

    def escalate(self, run: Run, cause: str) -> None:
        """Puts it behind a durable reminder, as on the default path."""
        run.escalated_by = cause
        self._context.telemetry.drives.add(cause)
        self._arm(run)

    def answered(self, execution_id: str, response: pb.ActivityResponse) -> None:
        """From any attempt: Python sends the outcomes of a lost stream on its next one."""
        instance_id, key = response.instanceId, TaskKey(execution_id, response.taskId)
        run = self.runs_of(instance_id).get(key) or self._register(instance_id, key, "")
        if run.stage is Stage.DELIVERING:
            return
        self._stop_waiting(run)
        run.stage = Stage.DELIVERING
        command = st.Command()
        command.app_id, command.instance_id = self._context.settings.policy.app_id, instance_id
        command.result.execution_id = execution_id
        command.result.response.CopyFrom(response)
        self._deliveries += 1
        size = 1000 + len(response.result.value)
        self._note_undelivered(size)
        self._context.tasks.spawn(self._deliver(run, command, size), "activity outcome")

    def resolved(self, instance_id: str, key: TaskKey) -> None:
        if run := self.runs_of(instance_id).get(key):
            self._end(run, resolved=True)

    def drop_unowed(self, instance_id: str, owed: Mapping[TaskKey, object]) -> None:
        for run in [run for key, run in self.runs_of(instance_id).items() if key not in owed]:
            if run.stage not in (Stage.RUNNING, Stage.DELIVERING):
                self._end(run, resolved=True)

    def drop_unowned(self) -> None:
        """Bodies that are running here go on, and their outcomes go to the new owner."""
        for run in self:
            if self._context.owns(run.instance_id):
                continue
            self._answer_triggers(run, False)
            if run.stage not in (Stage.RUNNING, Stage.DELIVERING):
                self._end(run, resolved=False)

    async def delivered(self) -> None:
        while self._deliveries:
            self._delivered.clear()
            await self._delivered.wait()

    async def request(self, run: Run) -> pb.ActivityRequest | None:
        """What to send a worker. When there is nothing, the run has been ended or retried."""
        if run.request is not None:
            return run.request
        try:
            instance = await self._residents.read(run.instance_id)
        except WorkflowError:
            if self.is_current(run) and run.stage is not Stage.DELIVERING:
                self.attempt_failed(run)
            return None
        if not self.is_current(run) or run.stage is Stage.DELIVERING:
            return None
        if instance is None or run.key not in instance.ledger.activities:
            self._end(run, resolved=True)
            return None
        policy = self._context.settings.policy
        request = activity_request(instance, run.key, policy)
        if policy.max_body_size > 0:
            self._context.telemetry.activity_size_ratio.observe(
                request.ByteSize() / policy.max_body_size, instance.summary.name, run.name
            )
        return request

    def attempt_failed(self, run: Run) -> None:
        run.work, run.request = None, None
        run.failures += 1
        if not self._context.owns(run.instance_id) or not self.can_run:
            self._end(run, resolved=False)
        elif run.triggers:
            run.stage = Stage.ARMED
            self._answer_triggers(run, False)
        elif run.failures >= MAX_LOCAL_ATTEMPTS:
            run.stage = Stage.ARMED
            self.escalate(run, BY_FAILURES)
        elif run.failures == 1:
            self._queue(run)
        else:
            run.stage = Stage.WAITING
            self._context.tasks.spawn(self._queue_after_backoff(run), "activity retry")

    def _obstructed(self, run: Run, obstacle: st.Stall | PayloadCorrupt) -> None:
        run.stage, run.work, run.request = Stage.WAITING, None, None
        self._context.tasks.spawn(self._wait_out(run, obstacle), "activity obstacle")

    def _sending(self, run: Run) -> None:
        self._obstacles.passed(
            Step(self._context.settings.policy.app_id, run.instance_id, *run.key)
        )

    async def _wait_out(self, run: Run, obstacle: st.Stall | PayloadCorrupt) -> None:
        now, (execution_id, task_id) = self._context.clock.monotonic(), run.key
        run.obstructed_since = min(run.obstructed_since, now)
        await self._obstacles.met(self._obstacles.step_of(run.instance_id, run.key), obstacle)
        if isinstance(obstacle, PayloadCorrupt):  # For one that has no workflow here to fail.
            failed = pb.ActivityResponse(instanceId=run.instance_id, taskId=task_id)
            failed.failureDetails.CopyFrom(failure(PAYLOAD_CORRUPT, str(obstacle)))
            self.answered(execution_id, failed)
            return
        what = "an activity cannot be sent"
        self._complaints.note(what, obstacle.description, run.instance_id, run.obstructed_since)
        await asyncio.sleep(retry_delay(now - run.obstructed_since))
        if self._context.owns(run.instance_id):
            self._queue_if_waiting(run)
        elif self.is_current(run) and run.stage is Stage.WAITING:
            self._end(run, resolved=False)

    def _register(self, instance_id: str, key: TaskKey, name: str) -> Run:
        run = Run(instance_id, key, name, Stage.ARMED)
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
        work = run.work = ActivityWork(run, self._hooks)
        run.stage, (work.order, work.queued_at) = Stage.WAITING, run.place
        self._dispatcher.submit(work)
        run.place = work.order, work.queued_at

    def _queue_if_waiting(self, run: Run) -> None:
        if self.is_current(run) and run.stage is Stage.WAITING and run.work is None:
            self._queue(run)

    async def _queue_when_unclaimed(self, run: Run) -> None:
        await self._peers.outwait_claims(run)
        self._queue_if_waiting(run)

    async def _queue_after_backoff(self, run: Run) -> None:
        await asyncio.sleep(self._context.backoff().next())
        self._queue_if_waiting(run)

    def _offload(self, work: ActivityWork, load: float) -> bool:
        run = work.run
        if not self._peers.offload(run, load):
            return False
        run.stage, run.work = Stage.REMOTE, None
        return True

    async def _deliver(self, run: Run, command: st.Command, size: int) -> None:
        backoff, began = self._context.backoff(), self._context.clock.monotonic()
        try:
            while True:
                try:
                    await self.send(command)
                    break
                except WorkflowError as error:
                    what = "an activity's outcome cannot be stored yet"
                    self._complaints.note(what, error, run.instance_id, began)
                    await asyncio.sleep(backoff.next())
        finally:
            self._deliveries -= 1
            self._delivered.set()
            self._note_undelivered(-size)
        if self.is_current(run):
            self._end(run, resolved=True)

    def _note_undelivered(self, size: int) -> None:
        self._undelivered_size += size
        self._dispatcher.hold_activities(self._undelivered_size > MAX_UNDELIVERED_BYTES)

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
                self._context.telemetry.drives.add("janitor_escalation_reaped")
        self._peers.run_ended(run, resolved)
