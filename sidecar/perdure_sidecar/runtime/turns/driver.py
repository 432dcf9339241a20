"""Drives each instance's turns, one at a time.

A wake is a notification and not a queue entry: a turn takes everything that is waiting, so any
number of wakes during one turn lead to one more. The fast path wakes an instance directly, and the
default path through a reminder. From there on they are the same.
"""

from dataclasses import dataclass
from functools import partial

from perdure.jobs import Trigger
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import deliveries, outcomes
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.owed import takes_turns
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.turn import (
    fail_if_unstartable,
    is_unstartable,
)
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.admission import Admission
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.turns.conclusion import Conclusion
from perdure_sidecar.runtime.turns.folds import Folds, is_awaited
from perdure_sidecar.runtime.turns.redelivery import TurnRedelivery
from perdure_sidecar.runtime.turns.state import Attempt, Drive
from perdure_sidecar.runtime.turns.work import (
    TurnWork,
    Unanswered,
    wants_turn,
)

_NONE_LOST, _ONE_LOST = Deliveries(), Deliveries(lost=1)
IMPATIENT_MOVES = 2
"""A turn that has been taken from this many workers may block, so it moves ever more rarely."""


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
    _pool: WorkerPool
    _dispatcher: Dispatcher
    _folds: Folds
    _admission: Admission
    _peers: Peers

    def __post_init__(self) -> None:
        self._drives: dict[str, Drive] = {}
        self._given_up: dict[str, None] = {}
        self._conclusion = Conclusion(
            *(self._context, self._cache, self._pool, self._dispatcher),
            *(self._folds, self._peers, self.wake),
        )
        self.redelivery = TurnRedelivery(self._context, self._dispatcher)

    def driving(self, instance_id: str) -> bool:
        return instance_id in self._drives

    def is_queued(self, instance_id: str) -> bool:
        drive = self._drives.get(instance_id)
        return bool(drive and drive.work and drive.work.worker is None)

    def is_under_way(self, instance_id: str) -> bool:
        return instance_id in self._drives

    def gave_up(self, instance_id: str) -> bool:
        """Whether its last turn kept failing, and nothing has woken it since."""
        return instance_id in self._given_up

    def wake(self, instance_id: str, trigger: Trigger | None = None) -> None:
        """With no worker this does nothing: a worker's arrival starts a sweep."""
        drive = self._drives.get(instance_id)
        if drive is None and self._dispatcher.has_worker:
            drive = self._drives[instance_id] = Drive(instance_id)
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

    async def fold(self, instance_id: str, key: TaskKey, result: st.Result) -> bool:
        """Returns whether a turn has committed this outcome. If not, it is still to be stored."""
        instance = await self._cache.read(instance_id)
        if instance is None or not is_awaited(instance, key):
            return False
        if not self._folds.holds(instance_id, key) and not self._can_fold(instance, key):
            return False
        task = instance.ledger.activities[key]
        event = outcomes.outcome_event(
            task, result.response, result.accepted_at
        ).SerializeToString()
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

    def _can_fold(self, instance: Instance, key: TaskKey) -> bool:
        """An outcome that has a stored deadline or count is committed together with its removal."""
        drive = self._drives.get(instance.id)
        has_slot = bool(drive and drive.work and drive.work.worker)
        return (
            takes_turns(instance)
            and not instance.stalled
            and deliveries.entry_of(instance, key) not in instance.details
            and self._dispatcher.has_worker
            and self._context.owns(instance.id)
            and self._folds.has_room(instance.id)
            and (has_slot or self._dispatcher.turns.has_room(instance.summary.name))
        )

    async def _run(self, drive: Drive) -> None:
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

    async def _turn_with_retries(self, drive: Drive) -> bool:
        context, failing_since, backoff = self._context, None, None
        while True:
            began = context.clock.monotonic()
            try:
                attempt = await self._attempt(drive)
            except WorkflowError:
                attempt = Attempt.FAILED
            except Exception as error:
                context.log.report("a turn failed", error, drive.instance_id)
                attempt = Attempt.FAILED
            if context.settings.fast_path and attempt is not Attempt.IDLE:
                status = "success" if attempt is Attempt.DONE else "failed"
                context.metrics.wakes.add(status)
                context.metrics.wake_latency.observe(context.ms_since(began), status)
            if attempt is not Attempt.FAILED:
                return True
            now = context.clock.monotonic()
            if failing_since is None or backoff is None:
                failing_since, backoff = now, context.backoff()
            if now - failing_since >= context.settings.periods.wake_retry_budget:
                return False
            await context.before_retry(backoff.next())

    async def _attempt(self, drive: Drive) -> Attempt:
        instance = await self._instance_if_ready(drive.instance_id, drive.forced)
        if instance is None:
            return Attempt.IDLE
        name, status, past = instance.summary.name, instance.summary.status, self._past_of(instance)
        inherited, phase = instance.header.inherited_priority, instance.header.phase
        del instance  # It may be unloaded while the turn waits.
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
            past=past,
        )
        work.patience = 10 ** max(0, drive.times_taken_back + 1 - IMPATIENT_MOVES)
        work.inherited_priority, work.is_first = inherited, phase == Status.PENDING
        drive.forced = False
        drive.notified |= lost is not None  # Sent again unchanged, it lacks what has come since.
        self._dispatcher.submit(work)
        if status == Status.PENDING:
            self._admission.awaits_first_turn(work)
        try:
            outcome = await work.outcome
            if outcome is Unanswered.NOT_NEEDED:
                drive.notified = True
                return Attempt.IDLE
            if isinstance(outcome, Unanswered) or work.turn is None:
                self.redelivery.keep(work)
                self._context.metrics.executions.add(name, "recoverable")
                if outcome is Unanswered.TAKEN_BACK:
                    drive.times_taken_back, drive.notified = drive.times_taken_back + 1, True
                    return Attempt.IDLE
                await self._conclusion.count_loss(work)
                return Attempt.FAILED
            return await self._conclusion.conclude(drive, work, work.turn, outcome)
        finally:
            drive.work = None
            self._admission.forget(work)
            if work.turn and drive.instance_id not in self.redelivery:
                self._folds.refuse(drive.instance_id, work.turn.folded)

    async def _instance_if_ready(self, instance_id: str, forced: bool) -> Instance | None:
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
        return instance

    def _past_of(self, instance: Instance) -> Deliveries:
        if instance.header.HasField("turn_deliveries"):
            return deliveries.before_next(instance.header.turn_deliveries)
        was_due = instance.owed.turn and not (instance.stalled or instance.damage)
        if was_due and self._context.predates_ownership(instance.id, instance.summary.updated_at):
            return _ONE_LOST
        return _NONE_LOST
