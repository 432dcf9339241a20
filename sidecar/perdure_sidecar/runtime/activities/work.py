"""One attempt to have a worker run an activity."""

from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import deliveries, stalls
from perdure_sidecar.core.envelopes import may_hold_one, refs_in
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable
from perdure_sidecar.core.policy import Policy, Rate
from perdure_sidecar.core.requests import activity_item
from perdure_sidecar.core.sizes import Size
from perdure_sidecar.runtime.activities.state import Run, Stage
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.workers import Deferred, Work, Worker


class ActivityHooks(NamedTuple):
    """The methods of `ActivityDriver` that each `ActivityWork` calls back.

    The driver builds one for all of its work. They keep the decisions about a run in the driver.
    """

    context: Context
    request: Callable[[Run], Awaitable[pb.ActivityRequest | None]]
    lost: Callable[[Run, "ActivityWork"], None]
    blocked: Callable[[Run, st.Stall | PayloadCorrupt], None]
    commit_first: Callable[[Run, "ActivityWork"], Awaitable[None]]
    sending: Callable[[Run, "ActivityWork"], None]
    joined: Callable[[Run, "ActivityWork"], None]
    reconfigured: Callable[[Run, "ActivityWork"], None]
    delegate: Callable[[Run, float], bool]


class ActivityWork(Work):
    """One attempt to have a worker run an activity. `ActivityDriver` submits it to `Dispatcher`.

    It reads the input only when the stream is ready. Once its run has moved on to another attempt,
    it sends nothing.
    """

    __slots__ = ("_hooks", "_since", "run")

    def __init__(self, run: Run, hooks: ActivityHooks) -> None:
        super().__init__(run.name, run.instance_id, run.key.task_id)
        self.run = run
        self._hooks = hooks
        self._since = hooks.context.clock.monotonic()
        if run.past.lost:
            limit = deliveries.limit_for(hooks.context.settings.policy, run.name)
            self.backoff = deliveries.backoff(run.past, limit)

    @property
    def token_suffix(self) -> str:
        return self.run.key.execution_id

    def terms(self, policy: Policy) -> tuple[int, Rate | None]:
        own, workflow = policy.for_activity(self.name), self.run.workflow
        return own.priority or (policy.priority_of(*workflow) if workflow else 0), own.rate_limit

    def delegate(self, load: float) -> bool:
        return self._hooks.delegate(self.run, load)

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
                *(Size(0, size), context.settings.policy, worker.receive_limit),
            )
        if worker.would_break(size):
            stall = stalls.unreceivable(size, worker.receive_limit)
        if stall:
            self._hooks.blocked(run, stall)
            return None
        if offloaded or run.past.lost:
            return Deferred(size, partial(self._prepared_item, worker, request, bool(offloaded)))
        return self._item(worker, request, raw)

    async def _prepared_item(
        self, worker: Worker, request: pb.ActivityRequest, is_offloaded: bool
    ) -> bytes | None:
        cause: st.Stall | PayloadCorrupt | None = None
        try:
            if is_offloaded:
                await self._hooks.context.payloads.restore(request := copy(request))
        except PayloadUnavailable as error:
            cause = stalls.unavailable(error)
        except PayloadCorrupt as error:
            cause = error
        if cause is None and self.run.past.lost and self.run.work is self:
            await self._hooks.commit_first(self.run, self)
        if self.run.work is not self:
            return None
        if cause is None:
            return self._item(worker, request, request.SerializeToString())
        self._hooks.blocked(self.run, cause)
        return None

    def _item(self, worker: Worker, request: pb.ActivityRequest, raw: bytes) -> bytes:
        run, context = self.run, self._hooks.context
        run.move_to(Stage.RUNNING)
        run.request = None
        self._hooks.sending(run, self)
        self.task_id = worker.task_id_for(*run.key)
        if self.task_id != request.taskId:
            request.taskId = self.task_id
            raw = request.SerializeToString()
        context.metrics.handovers.add(self.name, "success")
        queued_at, self._since = self._since, context.clock.monotonic()
        waited = (self._since - queued_at) * 1000
        context.metrics.handover_latency.observe(waited, self.name, "success")
        return activity_item(raw, self.token)

    def lost(self) -> None:
        self.count("recoverable")
        if self.run.work is self:
            self._hooks.lost(self.run, self)

    def joined(self) -> None:
        super().joined()
        self._hooks.joined(self.run, self)

    def reconfigured(self) -> None:
        if self.sent and not self.given_up:
            self._hooks.reconfigured(self.run, self)

    def count(self, status: str) -> None:
        context = self._hooks.context
        metrics, took = context.metrics, context.ms_since(self._since)
        metrics.activities.add(self.name, status)
        metrics.activity_latency.observe(took, self.name, status)
        if context.settings.fast_path:
            # An activity that raised was still driven to its outcome.
            driven = "failed" if status == "recoverable" else "success"
            metrics.drives.add(driven)
            metrics.drive_latency.observe(took, driven)
