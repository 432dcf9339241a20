"""Drives each instance's turns, one at a time.

A wake is a notification and not a queue entry: a turn takes everything that is waiting, so any
number of wakes during one turn lead to one more. The fast path wakes an instance directly, and the
default path through a reminder. From there on they are the same.
"""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from perdure.instants import seconds_between
from perdure.jobs import Trigger
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import stalls, tasks
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.owed import takes_turns
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.turn import (
    SUGGESTION_REASON,
    Turn,
    Verdict,
    fail_if_unstartable,
    finish,
    is_unstartable,
)
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.admission import Admission
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.workers import Worker
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.retry import retry_delay
from perdure_sidecar.runtime.turns.folds import Folds, is_awaited
from perdure_sidecar.runtime.turns.redelivery import TurnRedelivery
from perdure_sidecar.runtime.turns.work import (
    Outcome,
    TurnWork,
    Unanswered,
    wants_turn,
)

MAX_STALE_ANSWERS = 3
"""After this many in a row, the workflow's code is wrong, and not the worker's cache."""


class _Attempt(Enum):
    IDLE = auto()
    DONE = auto()
    FAILED = auto()


@dataclass(slots=True)
class _Drive:
    instance_id: str
    notified: bool = True
    triggers: list[Trigger] = field(default_factory=list)
    work: TurnWork | None = None
    forced: bool = False
    """The next turn runs even if there is nothing new for it."""
    stalled_on: list[Worker] = field(default_factory=list)
    stale_answers: int = 0


@dataclass(eq=False, repr=False)
class TurnDriver:
    """Sends an instance's history to a worker, and commits the actions that the worker answers
    with.

    An instance has at most one turn under way in this sidecar, and an answer to a state that has
    since changed is not committed. `Effects`, `Triggers` and `Reconciler` wake it, and
    `LocalHandler` offers it activity results to fold.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _folds: Folds
    _admission: Admission

    def __post_init__(self) -> None:
        self._drives: dict[str, _Drive] = {}
        self._given_up: dict[str, None] = {}
        self._to_retry: set[str] = set()
        self.redelivery = TurnRedelivery(self._context, self._dispatcher)

    def driving(self, instance_id: str) -> bool:
        return instance_id in self._drives

    def is_queued(self, instance_id: str) -> bool:
        drive = self._drives.get(instance_id)
        return bool(drive and drive.work and drive.work.worker is None)

    def gave_up(self, instance_id: str) -> bool:
        """Whether its last turn kept failing, and nothing has woken it since."""
        return instance_id in self._given_up

    def wake(self, instance_id: str, trigger: Trigger | None = None) -> None:
        """With no worker this does nothing: a worker's arrival starts a sweep."""
        drive = self._drives.get(instance_id)
        if drive is None and self._dispatcher.has_worker:
            drive = self._drives[instance_id] = _Drive(instance_id)
            self._given_up.pop(instance_id, None)
            self._context.tasks.spawn(
                self._run(drive), "turns", partial(self._give_up, instance_id)
            )
        if drive:
            drive.notified = True
        if drive and trigger:
            drive.triggers.append(trigger)
        elif trigger:
            trigger.answer(True)

    async def fold(self, instance_id: str, result: st.Result) -> bool:
        """Returns whether a turn has committed this outcome. If not, it is still to be stored."""
        instance, key = await self._cache.read(instance_id), tasks.key_of(result)
        if instance is None or not is_awaited(instance, key):
            return False
        if not self._folds.holds(instance_id, key) and not self._can_fold(instance):
            return False
        task = instance.ledger.activities[key]
        event = tasks.outcome_event(task, result.response, result.accepted_at).SerializeToString()
        del instance  # It may be unloaded while this waits.
        committed = self._folds.hold(instance_id, key, event)
        self.wake(instance_id)
        return await committed

    def answered_late(self, response: pb.WorkflowResponse, peer: str) -> None:
        """Python sends the answers of a lost stream on its next one."""
        instance_id = response.instanceId
        drive = self._drives.get(instance_id)
        from_worker = any(worker.profile.peer == peer for worker in self._dispatcher.workers)
        if not response.completionToken and from_worker and self._cache.peek(instance_id):
            # So does JS, with no token, and an earlier answer may have been taken for this one.
            # One more turn has the worker ask for anything that was missed.
            self.wake(instance_id)
            if drive := self._drives.get(instance_id):
                drive.forced = True
        elif drive and drive.work and drive.work.repeats(response.completionToken):
            self._dispatcher.withdraw(drive.work)
            drive.work.settle(response)

    def abandon(self, instance_id: str) -> None:
        """Stops waiting for a turn whose answer can no longer be used."""
        self._given_up.pop(instance_id, None)
        drive = self._drives.get(instance_id)
        if drive and drive.work:
            self._dispatcher.withdraw(drive.work)
            drive.work.settle(Unanswered.NOT_NEEDED)

    def abandon_unowned(self) -> None:
        self._folds.refuse_all(only_unowned=True)
        for instance_id in [i for i in self._drives | self._given_up if not self._context.owns(i)]:
            self.abandon(instance_id)

    def _can_fold(self, instance: Instance) -> bool:
        drive = self._drives.get(instance.id)
        has_slot = bool(drive and drive.work and drive.work.worker)
        return (
            takes_turns(instance)
            and not instance.stalled
            and self._dispatcher.has_worker
            and self._context.owns(instance.id)
            and self._folds.has_room(instance.id)
            and (has_slot or self._dispatcher.turns.has_room(instance.summary.name))
        )

    async def _run(self, drive: _Drive) -> None:
        triggers: list[Trigger] = []
        try:
            while drive.notified:
                drive.notified = False
                triggers, drive.triggers = drive.triggers, []
                if not await self._turn_with_retries(drive):
                    self._give_up(drive.instance_id)
                    break
                for trigger in triggers:
                    trigger.answer(self._context.owns(drive.instance_id))
        finally:
            del self._drives[drive.instance_id]
            for trigger in (*triggers, *drive.triggers):
                trigger.answer(False)

    def _give_up(self, instance_id: str) -> None:
        """Leaves it to the reminder's retry, the janitor or the sweep."""
        self._given_up[instance_id] = None
        self.redelivery.take(instance_id)

    async def _turn_with_retries(self, drive: _Drive) -> bool:
        context, failing_since, backoff = self._context, None, self._context.backoff()
        while True:
            began = context.clock.monotonic()
            try:
                attempt = await self._attempt(drive)
            except WorkflowError:
                attempt = _Attempt.FAILED
            except Exception as error:
                context.log.report("a turn failed", error, drive.instance_id)
                attempt = _Attempt.FAILED
            if context.settings.fast_path and attempt is not _Attempt.IDLE:
                status = "success" if attempt is _Attempt.DONE else "failed"
                context.metrics.wakes.add(status)
                context.metrics.wake_latency.observe(context.ms_since(began), status)
            if attempt is not _Attempt.FAILED:
                return True
            now = context.clock.monotonic()
            failing_since = now if failing_since is None else failing_since
            if now - failing_since >= context.settings.periods.wake_retry_budget:
                return False
            await asyncio.sleep(backoff.next())

    async def _attempt(self, drive: _Drive) -> _Attempt:
        summary = await self._summary_if_ready(drive.instance_id, drive.forced)
        if summary is None:
            return _Attempt.IDLE
        name = summary.name
        lost = self.redelivery.take(drive.instance_id)
        work = drive.work = TurnWork(
            self._context,
            self._cache,
            self._folds,
            name=name,
            instance_id=drive.instance_id,
            earlier=lost,
            avoided=drive.stalled_on,
            forced=drive.forced,
        )
        drive.forced = False
        drive.notified |= lost is not None  # Sent again unchanged, it lacks what has come since.
        self._dispatcher.submit(work)
        if summary.status == Status.PENDING:
            self._admission.awaits_first_turn(work)
        try:
            outcome = await work.outcome
            if outcome is Unanswered.NOT_NEEDED:
                drive.notified = True
                return _Attempt.IDLE
            if outcome is Unanswered.LOST or work.turn is None:
                self.redelivery.keep(work)
                self._context.metrics.executions.add(name, "recoverable")
                return _Attempt.FAILED
            return await self._conclude(drive, work, work.turn, outcome)
        finally:
            drive.work = None
            self._admission.forget(work)
            if work.turn and drive.instance_id not in self.redelivery:
                self._folds.refuse(drive.instance_id, work.turn.folded)

    async def _summary_if_ready(self, instance_id: str, forced: bool) -> Summary | None:
        if not self._context.owns(instance_id) or not self._dispatcher.has_worker:
            self._folds.refuse(instance_id)
            return None
        instance = await self._cache.read(instance_id)
        if instance is None or not wants_turn(instance, self._folds, forced):
            self._folds.dismiss(instance_id)
            return None
        if is_unstartable(instance):
            if await self._cache.change(instance_id, fail_if_unstartable, "reminder"):
                self._context.metrics.wakes.add("unstartable_failed")
            return None
        return instance.summary

    async def _conclude(
        self, drive: _Drive, work: TurnWork, turn: Turn, outcome: Outcome
    ) -> _Attempt:
        def decide(draft: Draft) -> Verdict | st.Stall:
            if isinstance(outcome, st.Stall):
                return outcome
            if isinstance(outcome, PayloadCorrupt):
                return stalls.fail_corrupt(draft, turn, outcome)
            return stalls.in_answer(draft, turn, outcome) or finish(draft, turn, outcome)

        try:
            verdict = await self._cache.change(drive.instance_id, decide, "reminder")
        except PayloadUnavailable as error:
            verdict = stalls.unavailable(error)
        if verdict is Verdict.COMMITTED:
            if turn.suggestion:
                self._context.metrics.suggestions.add(SUGGESTION_REASON)
            self._folds.acknowledge(drive.instance_id, turn.folded)
            drive.stalled_on.clear()
            drive.stale_answers = 0
            drive.notified |= self._folds.holds(drive.instance_id)
            return _Attempt.DONE
        if work.worker:
            work.worker.forget(drive.instance_id)
        if verdict is Verdict.SUPERSEDED:
            drive.notified = True
            return _Attempt.IDLE
        if verdict is Verdict.STALE:
            self._context.metrics.wakes.add("stale_turn_rejected")
            drive.stale_answers += 1
            if drive.stale_answers < MAX_STALE_ANSWERS:
                return _Attempt.FAILED
            verdict = stalls.diverged()
        return await self._stall(drive, work, turn, verdict)

    async def _stall(self, drive: _Drive, work: TurnWork, turn: Turn, stall: st.Stall) -> _Attempt:
        """During a rolling deployment another worker may have the code, so all are asked first."""
        instance_id, by_worker = drive.instance_id, stall.reason in stalls.DEPENDS_ON_WORKER
        if by_worker and work.worker:
            if work.worker in drive.stalled_on:  # The others are full.
                await asyncio.sleep(self._context.backoff().next())
            else:
                drive.stalled_on.append(work.worker)
        if not (by_worker and self._has_untried_worker(drive)):
            await self._cache.change(
                instance_id, lambda draft: stalls.record(draft, turn, stall), "reminder"
            )
            self._folds.refuse(instance_id)
        if stall.retried and instance_id not in self._to_retry:
            self._to_retry.add(instance_id)
            self._context.tasks.spawn(self._wake_later(instance_id), "stall retry")
        drive.notified |= by_worker and self._has_untried_worker(drive)
        return _Attempt.DONE

    async def _wake_later(self, instance_id: str) -> None:
        now, cached = self._context.clock.now(), self._cache.peek(instance_id)
        since = (cached.header.stall.since or now) if cached else 0
        del cached
        try:
            await asyncio.sleep(retry_delay(seconds_between(since, now)))
        finally:
            self._to_retry.remove(instance_id)
            self.wake(instance_id)

    def _has_untried_worker(self, drive: _Drive) -> bool:
        return any(worker not in drive.stalled_on for worker in self._dispatcher.workers)
