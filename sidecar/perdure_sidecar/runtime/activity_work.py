"""One attempt to have a worker run an activity."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.runs import Run, Stage
from perdure_sidecar.runtime.workers import Work, Worker


class ActivityHooks(NamedTuple):
    context: Context
    request: Callable[[Run], Awaitable[pb.ActivityRequest | None]]
    lost: Callable[[Run], None]


class ActivityWork(Work):
    __slots__ = ("_hooks", "_since", "run")

    def __init__(self, run: Run, hooks: ActivityHooks) -> None:
        super().__init__(run.name, run.instance_id, run.key.task_id)
        self.run = run
        self._hooks = hooks
        self._since = hooks.context.clock.monotonic()

    @property
    def token_suffix(self) -> str:
        return self.run.key.execution_id

    async def render(self, worker: Worker) -> bytes | None:
        run, context = self.run, self._hooks.context
        request = await self._hooks.request(run) if run.work is self else None
        if request is None or run.work is not self:
            return None
        run.stage, run.request = Stage.RUNNING, None
        self.task_id = request.taskId = worker.task_id_for(*run.key)
        context.telemetry.handovers.add(self.name, "success")
        context.telemetry.handover_latency.observe(
            context.ms_since(self._since), self.name, "success"
        )
        self._since = context.clock.monotonic()
        return pb.WorkItem(activityRequest=request, completionToken=self.token).SerializeToString()

    def lost(self) -> None:
        self.count("recoverable")
        if self.run.work is self:
            self._hooks.lost(self.run)

    def count(self, status: str) -> None:
        context = self._hooks.context
        telemetry, took = context.telemetry, context.ms_since(self._since)
        telemetry.activities.add(self.name, status)
        telemetry.activity_latency.observe(took, self.name, status)
        if context.settings.fast_path:
            # An activity that raised was still driven to its outcome.
            driven = "failed" if status == "recoverable" else "success"
            telemetry.drives.add(driven)
            telemetry.drive_latency.observe(took, driven)
