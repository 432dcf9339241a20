"""One sending of a turn to a worker."""

import asyncio
import logging
from collections.abc import Collection
from enum import Enum, auto
from functools import partial
from typing import TypeAlias

from perdure.instants import seconds_between
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import deliveries, hand_overs, stalls
from perdure_sidecar.core.envelopes import refs_in_raw
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.owed import takes_turns
from perdure_sidecar.core.policy import DEFAULT_MAX_DELIVERIES, Policy, Rate
from perdure_sidecar.core.requests import request_parts, work_item
from perdure_sidecar.core.sizes import STALL_PERCENT, attribution
from perdure_sidecar.core.turn import (
    Turn,
    is_current,
    is_nearly_full,
    prepare,
    without_news,
)
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.workers import Deferred, Work, Worker
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.turns.folds import Folds

log = logging.getLogger(__name__)

QUICK_REUSE_SECONDS = 2
"""A lost turn is sent again unchanged only while the clock that it carries is about right."""
MAX_REUSE_SECONDS = 60
"""The same, for a worker whose answer to the earlier sending could pass for the later one's."""


class Unanswered(Enum):
    """Why a `TurnWork` ended with no answer. `TurnDriver` retries it unless it is not needed."""

    NOT_NEEDED = auto()
    LOST = auto()
    TAKEN_BACK = auto()


Outcome: TypeAlias = pb.WorkflowResponse | st.Stall | PayloadCorrupt


def wants_turn(instance: Instance | None, folds: Folds, forced: bool) -> bool:
    if instance is None or not takes_turns(instance):
        return False
    return forced or folds.holds(instance.id) or instance.owed.turn


class TurnWork(Work):
    """One attempt to have a worker take a turn. `TurnDriver` submits it and awaits `outcome`.

    Its content is chosen only when the worker's stream is ready, so it includes all that arrived
    while it was queued. Once sent, its token always means that same turn.
    """

    __slots__ = (
        "_avoided",
        "_cache",
        "_context",
        "_earlier",
        "_folds",
        "_forced",
        "_is_check",
        "inherited_priority",
        "is_first",
        "outcome",
        "past",
        "resendings",
        "sent_at",
        "turn",
    )

    def __init__(
        self,
        context: Context,
        cache: InstanceCache,
        folds: Folds,
        *,
        name: str,
        instance_id: str,
        earlier: "TurnWork | None",
        avoided: Collection[str],
        forced: bool,
        past: Deliveries,
    ) -> None:
        super().__init__(name, instance_id, None)
        self._context = context
        self._cache = cache
        self._folds = folds
        self._avoided = avoided
        self._forced = forced
        self._is_check = False
        self.inherited_priority = 0
        self.is_first = False
        self.past = past
        self.backoff = deliveries.backoff(past, DEFAULT_MAX_DELIVERIES)
        self.turn: Turn | None = earlier.turn if earlier else None
        self._earlier = (earlier.token, earlier.turn) if earlier and earlier.sent_at else None
        self.sent_at: float | None = None
        self.resendings = 0
        self.outcome: asyncio.Future[Outcome | Unanswered] = (
            asyncio.get_running_loop().create_future()
        )

    @property
    def avoided(self) -> Collection[str]:
        return self._avoided

    def terms(self, policy: Policy) -> tuple[int, Rate | None]:
        rate = policy.for_workflow(self.name).rate_limit if self.is_first else None
        return policy.priority_of(self.name, self.inherited_priority), rate

    def replay_check(self) -> "TurnWork":
        """Work for the same worker, which replays this turn's history with nothing new."""
        check = TurnWork(
            *(self._context, self._cache, self._folds),
            name=self.name,
            instance_id=self.instance_id,
            earlier=None,
            avoided=(),
            forced=False,
            past=Deliveries(),
        )
        check.turn, check._is_check = self.turn and without_news(self.turn), True
        check.past, check.preferred, check.patience = self.past, self.worker, self.patience
        check.order, check.queued_at = self.order, self.queued_at
        check.inherited_priority = self.inherited_priority
        return check

    def repeats(self, token: str) -> bool:
        """Whether it is the very turn that was sent under that token."""
        return (
            self._earlier is not None
            and self._earlier[0] == token
            and self._earlier[1] is self.turn
        )

    def settle(self, outcome: Outcome | Unanswered) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def answered(self, response: pb.WorkflowResponse) -> None:
        for action in response.actions:
            if action.HasField("completeWorkflow") and self.worker:
                self.worker.forget(self.instance_id)  # As the worker has.
        self.settle(response)

    def lost(self) -> None:
        self.settle(Unanswered.LOST)

    def taken_back(self) -> None:
        self.settle(Unanswered.TAKEN_BACK)

    async def render(self, worker: Worker) -> bytes | Deferred | None:
        try:
            instance = await self._cache.read(self.instance_id)
        except WorkflowError:
            self.lost()
            return None
        wanted = instance is not None and not self.outcome.done()
        turn = self._choose_turn(instance, worker) if instance and wanted else None
        if instance is None or turn is None:
            self.settle(Unanswered.NOT_NEEDED)
            return None

        self.turn, policy = turn, self._context.settings.policy
        if not self._is_check:
            self._signal_growth(instance, turn, policy)
        if stall := stalls.before_dispatch(instance, turn, policy):
            self.settle(stall)
            return None
        cached = worker.take_cursor(instance.id, turn.execution_id, turn.past_length)
        parts = request_parts(instance, turn, cached, worker.traits)
        size = sum(map(len, parts))
        offloaded = 0
        if policy.offload or turn.size.restored != turn.size.stored:
            offloaded = sum(ref.size for ref in refs_in_raw(pb.WorkflowRequest, parts))
        if worker.would_break(size + offloaded):
            self.settle(stalls.unreceivable(size + offloaded, worker.receive_limit))
            return None
        if offloaded or self.past.lost:
            build = partial(self._prepared_item, worker, turn, parts, bool(offloaded))
            return Deferred(size + offloaded, build)
        return self._item(worker, turn, parts)

    async def _prepared_item(
        self, worker: Worker, turn: Turn, parts: list[bytes], is_offloaded: bool
    ) -> bytes | None:
        try:
            if is_offloaded:
                parts = await self._context.payloads.restore_all(pb.WorkflowRequest, parts)
            if self.past.lost and self.sent_at is None:
                report = Deliveries(lost=self.past.lost, out=True, alone=self.alone)
                note = partial(hand_overs.note_turn, report=report)
                if not await self._cache.change(self.instance_id, note):
                    self.settle(Unanswered.NOT_NEEDED)
        except PayloadUnavailable as error:
            self.settle(stalls.unavailable(error))
        except PayloadCorrupt as error:
            self.settle(error)
        except WorkflowError:
            self.lost()
        return None if self.outcome.done() else self._item(worker, turn, parts)

    def _item(self, worker: Worker, turn: Turn, parts: list[bytes]) -> bytes:
        if self.sent_at is None:
            self.sent_at = self._context.clock.monotonic()
        worker.advance(self.instance_id, turn.execution_id, turn.past_length)
        return work_item(parts, self.token)

    def _signal_growth(self, instance: Instance, turn: Turn, policy: Policy) -> None:
        metrics, full = self._context.metrics, turn.fullness
        if full is None:
            return
        metrics.size_ratio.observe(turn.size.stored / policy.max_body_size, self.name)
        metrics.history_ratio.observe(full.ratio, self.name)
        metrics.history_events.observe(turn.past_length, self.name)
        if is_nearly_full(turn, policy) and not (instance.header.warned or full.stalls):
            log.warning(
                "a workflow's history is %d bytes, %.0f%% of %s %d bytes; it stalls at %d%%. %s",
                *(full.size, full.ratio * 100, full.bound.name, full.bound.size, STALL_PERCENT),
                " ".join(attribution(instance, turn.folded.values(), full, policy)),
                extra={"instance_id": instance.id, "workflow": self.name},
            )

    def _choose_turn(self, instance: Instance, worker: Worker) -> Turn | None:
        receive_limit = worker.receive_limit
        longest_reuse = QUICK_REUSE_SECONDS if worker.echoes_tokens else MAX_REUSE_SECONDS
        earlier, now = self.turn, self._context.clock.now()
        if self.sent_at is not None or self._is_check:  # Under one token, only ever one turn.
            return earlier if earlier and is_current(instance, earlier) else None
        if instance.summary.name != self.name or not takes_turns(instance):
            return None
        if (
            earlier
            and is_current(instance, earlier)
            and earlier.receive_limit == receive_limit
            and seconds_between(earlier.dispatched_at, now) < longest_reuse
        ):
            return earlier
        folded = self._folds.for_turn(instance)
        if not folded:
            self._folds.dismiss(instance.id)
        needed = self._forced or folded or instance.owed.turn
        return (
            prepare(instance, folded, now, self._context.settings.policy, receive_limit)
            if needed
            else None
        )
