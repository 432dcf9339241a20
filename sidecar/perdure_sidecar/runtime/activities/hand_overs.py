"""Follows an activity while a worker has it: stores its progress, and enforces its timeout."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure.wire.deliveries_pb2 import Deliveries, HandOver
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.runtime.activities.state import Run
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.router import Router

STORE_AFTER_SECONDS = 1.0
"""A quicker activity writes nothing, so a timeout costs most workflows no commit."""
REPORT_TIMEOUT_SECONDS = 5.0


class HandOvers:
    """Tells an instance's owner how the hand-overs of its activities go, and times them out.

    `ActivityDriver` owns it, in the sidecar whose worker has the activity. That sidecar enforces
    the timeout from memory, and the stored deadline takes over if it stops.
    """

    def __init__(
        self, context: Context, router: Router, timed_out: Callable[[Run, Work], None]
    ) -> None:
        self._context = context
        self._router = router
        self._timed_out = timed_out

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
        policy, loop = self._context.settings.policy, asyncio.get_running_loop()
        timeout = policy.for_activity(run.name).timeout if policy.activity_policies else None
        if timeout:
            work.timers += (loop.call_later(timeout, self._timed_out, run, work),)
        if (timeout or 0) > STORE_AFTER_SECONDS or run.past.HasField("held"):
            deadline = after(self._context.clock.now(), timeout) if timeout else 0
            work.timers += (loop.call_later(STORE_AFTER_SECONDS, self.update, run, work, deadline),)

    def update(self, run: Run, work: Work, deadline: int = 0) -> None:
        """Stores that the hand-over is still going on, and whether it is still alone."""
        self._context.tasks.spawn(self._keep_reporting(run, work, deadline), "hand-over")

    async def _keep_reporting(self, run: Run, work: Work, deadline: int) -> None:
        backoff = self._context.backoff()
        while run.work is work:
            state = Deliveries(lost=run.past.lost, out=True, alone=work.alone)
            with suppress(Unavailable):
                await self.report(run, state, deadline=deadline, lasted=True)
                return
            await asyncio.sleep(backoff.next())
