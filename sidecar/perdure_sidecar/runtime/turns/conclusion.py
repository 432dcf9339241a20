"""Commits a worker's answer to a turn, unless it shows a fault of the deployment."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from perdure.instants import seconds_between
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import code, hand_overs, stalls
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable
from perdure_sidecar.core.turn import SUGGESTION_REASON, Turn, Verdict, finish, is_current
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.large_answers import LARGE_BYTES
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.retry import retry_delay
from perdure_sidecar.runtime.turns.folds import Folds
from perdure_sidecar.runtime.turns.state import Attempt, Drive
from perdure_sidecar.runtime.turns.work import Outcome, TurnWork

MAX_STALE_ANSWERS = 3
"""After this many in a row, the workflow's code is wrong, and not the worker's cache."""


class _Doubt(Enum):
    NEEDS_REPLAY = auto()
    NEEDS_ANOTHER_WORKER = auto()
    NEEDS_ANOTHER_TRY = auto()


_Decision = Verdict | st.Stall | _Doubt


@dataclass(eq=False, repr=False)
class Conclusion:
    """Decides what a turn's outcome means: a commit, another worker, or a stall.

    Nothing of a turn is stored unless its code matched the history. Every worker of the app is
    asked before a workflow stalls for its code. `TurnDriver` owns it.
    """

    _context: Context
    _cache: InstanceCache
    _pool: WorkerPool
    _dispatcher: Dispatcher
    _folds: Folds
    _peers: Peers
    _wake: Callable[[str], None]

    def __post_init__(self) -> None:
        self._to_retry: set[str] = set()

    async def conclude(self, drive: Drive, work: TurnWork, turn: Turn, outcome: Outcome) -> Attempt:
        decision = await self._commit(work, turn, outcome, is_checked=False)
        if decision is _Doubt.NEEDS_REPLAY:
            decision = await self._replay(drive, work, outcome) or await self._commit(
                work, turn, outcome, is_checked=True
            )
        if decision is Verdict.COMMITTED:
            if turn.suggestion:
                self._context.metrics.suggestions.add(SUGGESTION_REASON)
            if work.worker:
                work.worker.note_match(turn.execution_id)
            self._folds.acknowledge(drive.instance_id, turn.folded)
            drive.stalled_on.clear()
            drive.stale_answers = drive.times_taken_back = 0
            drive.notified |= turn.leaves_more or self._folds.holds(drive.instance_id)
            return Attempt.DONE
        if work.worker:
            work.worker.forget(drive.instance_id)
        if decision is Verdict.STALE:
            self._context.metrics.wakes.add("stale_turn_rejected")
            drive.stale_answers += 1
            if drive.stale_answers >= MAX_STALE_ANSWERS:
                evidence = "It keeps asking for a step that its history already has."
                decision = code.diverged(drive.instance_id, evidence)
        if isinstance(decision, st.Stall):
            return await self._stall(drive, work, turn, decision)
        if decision in (Verdict.SUPERSEDED, _Doubt.NEEDS_ANOTHER_WORKER):
            drive.notified = True
            return Attempt.IDLE
        return Attempt.FAILED

    async def count_loss(self, work: TurnWork) -> None:
        if work.worker_lost:
            lost = Deliveries(
                lost=work.past.lost + 1, alone=work.alone, newest=work.is_newest_suspect
            )
            await self._cache.change(work.instance_id, partial(hand_overs.note_turn, report=lost))

    async def _commit(
        self, work: TurnWork, turn: Turn, outcome: Outcome, *, is_checked: bool
    ) -> _Decision:
        def decide(draft: Draft) -> _Decision:
            was_lost = draft.header.HasField("turn_deliveries")
            if was_lost:
                hand_overs.turn_answered(draft)
            if isinstance(outcome, st.Stall):
                return outcome
            if isinstance(outcome, PayloadCorrupt):
                return stalls.fail_corrupt(draft, turn, outcome)
            if not is_current(draft, turn):
                return Verdict.SUPERSEDED
            if doubt := self._doubt(draft, work, turn, outcome, is_checked):
                return doubt
            stalled_since = draft.header.stall.since if draft.header.HasField("stall") else 0
            verdict = finish(draft, turn, outcome)
            if (was_lost or stalled_since) and verdict is Verdict.COMMITTED:
                draft.header.ClearField("turn_deliveries")
                if stalled_since:
                    stalls.show_holds(draft, stalled_since)
            return verdict

        size = items = 0
        if isinstance(outcome, pb.WorkflowResponse):
            # Each action is an event, and may be a message with a copy of it.
            size, items = outcome.ByteSize(), 3 * len(outcome.actions)
        try:
            if size < LARGE_BYTES:
                return await self._cache.change(work.instance_id, decide, "reminder", items=items)
            async with self._dispatcher.large_answers.committing(size):
                return await self._cache.change(work.instance_id, decide, "reminder", items=items)
        except PayloadUnavailable as error:
            return stalls.unavailable(error)

    def _doubt(
        self,
        draft: Draft,
        work: TurnWork,
        turn: Turn,
        response: pb.WorkflowResponse,
        is_checked: bool,
    ) -> st.Stall | _Doubt | None:
        may_overlook = work.worker is not None and work.worker.may_overlook(turn.execution_id)
        if not may_overlook and code.is_ordinary(draft, response):
            return stalls.in_answer(draft, turn, response)
        if code.lacks_workflow(response, draft.name):
            if self._pool.may_have_workflow(draft.name):
                return _Doubt.NEEDS_ANOTHER_WORKER
            stall = code.missing_workflow(draft)
            return stall or (None if self._peers.knows_every_worker else _Doubt.NEEDS_ANOTHER_TRY)
        if not is_checked and code.fails_without_patches(draft, response):
            return _Doubt.NEEDS_REPLAY
        stall = stalls.in_answer(draft, turn, response) or code.reported_divergence(draft, response)
        if stall or is_checked:
            return stall
        needs_check = code.needs_check(draft, response, may_overlook=may_overlook)
        return _Doubt.NEEDS_REPLAY if needs_check else None

    async def _replay(
        self, drive: Drive, work: TurnWork, outcome: Outcome
    ) -> st.Stall | _Doubt | None:
        """Has the worker that answered replay the history alone. None means that it matched."""
        if work.worker is None:  # The answer came late, from a stream that has gone.
            return _Doubt.NEEDS_ANOTHER_TRY
        work.worker.forget(drive.instance_id)
        check = drive.work = work.replay_check()
        self._dispatcher.submit(check)
        answer = await check.outcome
        await self.count_loss(check)
        if not isinstance(answer, pb.WorkflowResponse) or check.worker is not work.worker:
            return _Doubt.NEEDS_ANOTHER_TRY
        if isinstance(outcome, pb.WorkflowResponse) and not outcome.version.patches:
            outcome.version.patches.extend(answer.version.patches)
        stall = code.divergence_in(drive.instance_id, answer)
        instance = await self._cache.read(drive.instance_id) if stall else None
        return None if instance and code.ran_out_of_retry_time(instance, answer) else stall

    async def _stall(self, drive: Drive, work: TurnWork, turn: Turn, stall: st.Stall) -> Attempt:
        """During a rolling deployment another worker may have the code, so all are asked first."""

        def has_untried_worker() -> bool:
            return by_worker and self._pool.may_have_workflow(work.name, but=drive.stalled_on)

        instance_id, by_worker = drive.instance_id, stall.reason in stalls.DEPENDS_ON_WORKER
        if by_worker and work.worker and work.worker.id not in drive.stalled_on:
            drive.stalled_on.append(work.worker.id)
        if not has_untried_worker():
            await self._cache.change(
                instance_id, lambda draft: stalls.record(draft, turn, stall), "reminder"
            )
            self._folds.refuse(instance_id)
        if stall.retried and instance_id not in self._to_retry:
            self._to_retry.add(instance_id)
            self._context.tasks.spawn(self._wake_later(instance_id), "stall retry")
        drive.notified |= has_untried_worker()
        return Attempt.DONE

    async def _wake_later(self, instance_id: str) -> None:
        now, cached = self._context.clock.now(), self._cache.peek(instance_id)
        since = (cached.header.stall.since or now) if cached else 0
        del cached
        try:
            await asyncio.sleep(retry_delay(seconds_between(since, now)))
        finally:
            self._to_retry.remove(instance_id)
            self._wake(instance_id)
