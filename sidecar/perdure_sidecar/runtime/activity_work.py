"""One attempt to have a worker run an activity."""

from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import stalls
from perdure_sidecar.core.envelopes import may_hold_one, refs_in
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable
from perdure_sidecar.core.sizes import Size
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.runs import Run, Stage
from perdure_sidecar.runtime.workers import Deferred, Work, Worker


class ActivityHooks(NamedTuple):
    context: Context
    request: Callable[[Run], Awaitable[pb.ActivityRequest | None]]
    lost: Callable[[Run], None]
    obstructed: Callable[[Run, st.Stall | PayloadCorrupt], None]
    sending: Callable[[Run], None]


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

    async def render(self, worker: Worker) -> bytes | Deferred | None:
        run, context = self.run, self._hooks.context
        request = await self._hooks.request(run) if run.work is self else None
        if request is None or run.work is not self:
            return None
        raw = request.SerializeToString()
        offloaded = sum(ref.size for ref in refs_in(request)) if may_hold_one(raw) else 0
        size, stall = len(raw) + offloaded, None
        if offloaded:
            stall = stalls.oversize_activity(
                *(run.instance_id, run.key.task_id, run.name),
                *(Size(0, size), context.settings.policy, worker.reach),
            )
        if context.breakages.would_break(worker.profile.user_agent, size):
            stall = stalls.unreceivable(size, worker.reach)
        if stall:
            self._hooks.obstructed(run, stall)
            return None
        if offloaded:
            return Deferred(size, partial(self._restored_item, worker, request))
        return self._item(worker, request)

    async def _restored_item(self, worker: Worker, request: pb.ActivityRequest) -> bytes | None:
        obstacle: st.Stall | PayloadCorrupt | None = None
        try:
            await self._hooks.context.payloads.restore(request := copy(request))
        except PayloadUnavailable as error:
            obstacle = stalls.unavailable(error)
        except PayloadCorrupt as error:
            obstacle = error
        if self.run.work is not self:
            return None
        if obstacle is None:
            return self._item(worker, request)
        self._hooks.obstructed(self.run, obstacle)
        return None

    def _item(self, worker: Worker, request: pb.ActivityRequest) -> bytes:
        run, context = self.run, self._hooks.context
        run.stage, run.request = Stage.RUNNING, None
        self._hooks.sending(run)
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
