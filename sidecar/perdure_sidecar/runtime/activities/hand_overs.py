"""Follows an activity while a worker has it: stores its progress, and enforces its timeout."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.instants import after, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries, HandOver
from perdure_sidecar.core import deliveries, hand_overs
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.activities.state import Run
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.router import Router

STORE_AFTER_SECONDS = 1.0
"""A quicker activity writes nothing, so a timeout costs most workflows no commit."""
REPORT_TIMEOUT_SECONDS = 5.0


class HandOvers:
    """Reads and reports what is stored about activities' hand-overs, and times them out.

    `ActivityDriver` owns it. The sidecar whose worker has an activity enforces its timeout from
    memory, and the stored deadline takes over if that sidecar stops.
    """

    def __init__(
        self,
        context: Context,
        pool: WorkerPool,
        router: Router,
        timed_out: Callable[[Run, Work], None],
    ) -> None:
        self._context = context
        self._pool = pool
        self._router = router
        self._timed_out = timed_out

    def is_held(self, instance: Instance, key: TaskKey) -> bool:
        record = deliveries.of_activity(instance, key)
        if record is None or not record.HasField("held"):
            return False
        name = instance.ledger.activities[key].name
        return hand_overs.is_held_for_crashes(record) or not self._pool.may_have_activity(name)

    def past_of(self, instance: Instance, key: TaskKey) -> Deliveries:
        if (record := deliveries.of_activity(instance, key)) is not None:
            return deliveries.before_next(record)
        scheduled = pb.HistoryEvent.FromString(instance.ledger.activities[key].scheduled)
        at = from_timestamp(scheduled.timestamp)
        return Deliveries(lost=int(self._context.predates_ownership(instance.id, at)))

    def refresh_past(self, run: Run, instance: Instance | None) -> None:
        """The store knows more if a host has reported a loss, or the activity has been held."""
        if instance and run.key in instance.ledger.activities:
            record = deliveries.of_activity(instance, run.key)
            if record is not None and record.lost + record.out >= run.past.lost:
                run.past = deliveries.before_next(record)

    async def report(
        self, run: Run, state: Deliveries, *, deadline: int = 0, lasted: bool = False
    ) -> bool:
        """Returns whether the activity may go on. Raises `Unavailable` if that is not known."""
        command = st.Command(
            app_id=self._context.settings.policy.app_id,
            instance_id=run.instance_id,
            hand_over=HandOver(
                execution_id=run.key.execution_id,
                task_id=run.key.task_id,
                deliveries=state,
                deadline=deadline,
                lasted=lasted,
            ),
        )
        try:
            return not (await self._router.send(command, REPORT_TIMEOUT_SECONDS)).error
        except Unavailable:
            raise
        except WorkflowError:  # The owner is of a release that counts nothing.
            return True

    def began(self, run: Run, work: Work) -> None:
        self._set_timer(run, work, elapsed=0)
        if (run.timeout or 0) > STORE_AFTER_SECONDS or run.past.HasField("held"):
            loop = asyncio.get_running_loop()
            work.timers += (loop.call_later(STORE_AFTER_SECONDS, self.update, run, work),)

    def follow_edit(self, run: Run, work: Work) -> None:
        """An edited timeout applies to an activity that is running, from its hand-over."""
        if self._timeout_of(run) == run.timeout:
            return
        for timer in work.timers:
            timer.cancel()
        had_deadline, work.timers = bool(run.deadline), ()
        self._set_timer(run, work, elapsed=self._context.clock.monotonic() - work.written_at)
        self.update(run, work, anew=had_deadline)

    def update(self, run: Run, work: Work, *, anew: bool = False) -> None:
        """Stores that the hand-over is still going on, and whether it is still alone."""
        self._context.tasks.spawn(self._keep_reporting(run, work, anew), "hand-over")

    def _timeout_of(self, run: Run) -> float | None:
        policy = self._context.settings.policy
        return policy.for_activity(run.name).timeout if policy.activity_policies else None

    def _set_timer(self, run: Run, work: Work, elapsed: float) -> None:
        run.timeout, run.deadline = self._timeout_of(run), 0
        if run.timeout:
            left = max(0, run.timeout - elapsed)
            run.deadline = after(self._context.clock.now(), left)
            work.timers += (
                asyncio.get_running_loop().call_later(left, self._timed_out, run, work),
            )

    async def _keep_reporting(self, run: Run, work: Work, anew: bool) -> None:
        backoff = self._context.backoff()
        while run.work is work:
            with suppress(Unavailable):
                if anew:  # A stored deadline stands until its hand-over is reported as over.
                    await self.report(run, Deliveries(lost=run.past.lost))
                if run.work is work:
                    state = Deliveries(lost=run.past.lost, out=True, alone=work.alone)
                    await self.report(run, state, deadline=run.deadline, lasted=True)
                return
            await self._context.before_retry(backoff.next())
