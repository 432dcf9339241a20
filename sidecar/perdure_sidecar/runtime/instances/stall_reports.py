"""Shows on a workflow why one of its activities or children, or its result, is held up."""

from contextlib import suppress
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import deliveries
from perdure_sidecar.core.errors import PayloadCorrupt, WorkflowError
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.stalls import HOLDS, of_hold
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.router import Router


class Step(NamedTuple):
    """Names an action whose outcome a workflow waits for, such as an activity or a child.

    It includes the execution, so a report that `StallReporter` sends late cannot stall another.
    """

    app_id: str
    instance_id: str
    execution_id: str
    action_id: int

    @classmethod
    def served_by(cls, message: st.Command, sender_id: str) -> "Step":
        """A terminate serves none, and gives a step of no execution."""
        if message.HasField("notice"):
            notice = message.notice
            return cls(message.app_id, message.instance_id, notice.execution_id, notice.action_id)
        if message.HasField("activity"):
            asked = message.activity
            return cls(asked.caller, sender_id, asked.execution_id, asked.scheduled.eventId)
        origin = message.start.origin
        return cls(origin.app_id, sender_id, origin.execution_id, origin.action_id)


class StallReporter:
    """Stalls a workflow when one of its steps is blocked, and ends the stall when that step moves.

    `ActivityDriver`, `OutboxSender` and `LocalHandler` call it. A report is sent only once, but its
    caller keeps retrying the step, and so reports again if the first was lost.
    """

    def __init__(self, context: Context, cache: InstanceCache, router: Router) -> None:
        self._router = router
        self._context = context
        self._cache = cache

    def step_of(self, instance_id: str, key: TaskKey) -> Step:
        cached = self._cache.peek(instance_id)
        task = cached.ledger.activities.get(key) if cached else None
        app_id = task.caller if task and task.caller else self._context.settings.policy.app_id
        return Step(app_id, instance_id, *key)

    async def report(self, step: Step, what: st.Stall | PayloadCorrupt) -> None:
        if isinstance(what, PayloadCorrupt):
            await self._send(step, st.StallReport(corruption=str(what)))
        elif self._known_stall(step) is None:
            await self._send(step, st.StallReport(stall=what))

    def clear(self, step: Step) -> None:
        """Where the stall is not known, the step's outcome will end it."""
        stall = self._known_stall(step)
        if stall is None or stall.reason in HOLDS:  # A hold ends once the hand-over has lasted.
            return
        if stall.HasField("action_id") and stall.action_id == step.action_id:
            self._context.tasks.spawn(self._send(step, st.StallReport()), "stall ended")

    def warn_if_held_unawaited(self, instance_id: str, key: TaskKey) -> None:
        """An activity that has outlived its execution has no workflow to stall."""
        cached = self._cache.peek(instance_id)
        task = cached.ledger.activities.get(key) if cached else None
        if cached and task and task.outbox_number is not None and not task.caller:
            record = deliveries.of_activity(cached, key)
            if record is not None and record.HasField("held"):
                what = "an activity that no workflow waits for is held"
                self._context.log.report(what, of_hold(record.held).description, instance_id)

    def _known_stall(self, step: Step) -> st.Stall | None:
        is_here = step.app_id == self._context.settings.policy.app_id
        cached = self._cache.peek(step.instance_id) if is_here else None
        return cached.header.stall if cached and cached.stalled else None

    async def _send(self, step: Step, report: st.StallReport) -> None:
        report.execution_id, report.action_id = step.execution_id, step.action_id
        command = st.Command(app_id=step.app_id, instance_id=step.instance_id, stall_report=report)
        with suppress(WorkflowError):
            if step.execution_id:
                await self._router.send(command, timeout=0)
