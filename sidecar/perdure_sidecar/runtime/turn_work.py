"""One sending of a turn to a worker."""

import asyncio
from collections.abc import Collection
from enum import Enum, auto

from perdure.instants import seconds_between
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import stalls
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.owed import owed, takes_turns
from perdure_sidecar.core.turn import Turn, is_current, prepare, work_item
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.folds import Folds
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.workers import Work, Worker

MAX_REUSE_SECONDS = 60
"""A turn is sent again unchanged only while the clock that it carries is about right."""


class Unanswered(Enum):
    NOT_NEEDED = auto()
    LOST = auto()


def wants_turn(instance: Instance | None, folds: Folds, forced: bool) -> bool:
    if instance is None or not takes_turns(instance):
        return False
    return forced or folds.holds(instance.id) or owed(instance).turn


class TurnWork(Work):
    __slots__ = (
        "_avoided",
        "_context",
        "_earlier",
        "_folds",
        "_forced",
        "_residents",
        "outcome",
        "resendings",
        "sent_at",
        "turn",
    )

    def __init__(
        self,
        context: Context,
        residents: Residents,
        folds: Folds,
        *,
        name: str,
        instance_id: str,
        earlier: "TurnWork | None",
        avoided: Collection[Worker],
        forced: bool,
    ) -> None:
        super().__init__(name, instance_id, None)
        self._context = context
        self._residents = residents
        self._folds = folds
        self._avoided = avoided
        self._forced = forced
        self.turn: Turn | None = earlier.turn if earlier else None
        self._earlier = (earlier.token, earlier.turn) if earlier and earlier.sent_at else None
        self.sent_at: float | None = None
        self.resendings = 0
        self.outcome: asyncio.Future[pb.WorkflowResponse | st.Stall | Unanswered] = (
            asyncio.get_running_loop().create_future()
        )

    @property
    def avoided(self) -> Collection[Worker]:
        return self._avoided

    def repeats(self, token: str) -> bool:
        """Whether it is the very turn that was sent under that token."""
        return (
            self._earlier is not None
            and self._earlier[0] == token
            and self._earlier[1] is self.turn
        )

    def settle(self, outcome: pb.WorkflowResponse | st.Stall | Unanswered) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def answered(self, response: pb.WorkflowResponse) -> None:
        if self.worker and any(action.HasField("completeWorkflow") for action in response.actions):
            self.worker.forget(self.instance_id)  # As the worker has.
        self.settle(response)

    def lost(self) -> None:
        self.settle(Unanswered.LOST)

    async def render(self, worker: Worker) -> bytes | None:
        try:
            instance = await self._residents.read(self.instance_id)
        except WorkflowError:
            self.lost()
            return None
        turn = None if self.outcome.done() or instance is None else self._choose_turn(instance)
        if instance is None or turn is None:
            self.settle(Unanswered.NOT_NEEDED)
            return None

        self.turn, policy = turn, self._context.settings.policy
        if policy.max_body_size > 0:
            self._context.telemetry.size_ratio.observe(turn.size / policy.max_body_size, self.name)
        if stall := stalls.before_dispatch(instance, turn, policy):
            self.settle(stall)
            return None
        if self.sent_at is None:
            self.sent_at = self._context.clock.monotonic()
        cached = worker.advance(instance.id, turn.execution_id, turn.past_length)
        return work_item(instance, turn, self.token, cached)

    def _choose_turn(self, instance: Instance) -> Turn | None:
        earlier, now = self.turn, self._context.clock.now()
        if self.sent_at is not None:  # Under one token, only ever one turn.
            return earlier if earlier and is_current(instance, earlier) else None
        if instance.summary.name != self.name or not takes_turns(instance):
            return None
        if (
            earlier
            and is_current(instance, earlier)
            and seconds_between(earlier.dispatched_at, now) < MAX_REUSE_SECONDS
        ):
            return earlier
        folded = self._folds.for_turn(instance)
        if not folded:
            self._folds.dismiss(instance.id)
        needed = self._forced or folded or owed(instance).turn
        return prepare(instance, folded, now) if needed else None
