"""Finds what an instance owes and nobody is doing, and starts it.

The janitor, the sweep and a doubtful commit all come here.
"""

import asyncio
import logging
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.commands import elapse
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.runtime.activities import Activities
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.courier import Courier
from perdure_sidecar.runtime.dispatch import Dispatcher
from perdure_sidecar.runtime.effects import Effects
from perdure_sidecar.runtime.folds import Folds
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.routing import Router
from perdure_sidecar.runtime.runs import Stage
from perdure_sidecar.runtime.turns import Turns
from perdure_sidecar.runtime.waits import Waits

log = logging.getLogger(__name__)

MAX_DOUBTED = 10_000
"""Further instances are left to the sweep."""


class Recovered(NamedTuple):
    turn: str | None
    """The status to count, if a turn had to be started."""
    activities: list[TaskKey]


class Recovery:
    def __init__(
        self,
        context: Context,
        residents: Residents,
        dispatcher: Dispatcher,
        turns: Turns,
        folds: Folds,
        activities: Activities,
        courier: Courier,
        effects: Effects,
        waits: Waits,
        router: Router,
    ) -> None:
        self._context = context
        self._residents = residents
        self._dispatcher = dispatcher
        self._turns = turns
        self._folds = folds
        self._activities = activities
        self._courier = courier
        self._effects = effects
        self._waits = waits
        self._router = router
        self._doubted: dict[str, bool] = {}

    def is_driven(self, instance_id: str) -> bool:
        """Whether it is known, without loading it, to be waiting for a worker or with one."""
        if self._turns.gave_up(instance_id):
            return False
        runs = self._activities.runs_of(instance_id).values()
        under_way = bool(runs) and all(run.stage is not Stage.ARMED for run in runs)
        return under_way or self._turns.driving(instance_id)

    def accounts_for(self, row: Summary) -> bool:
        """Like `is_driven`, and sees an inbox entry that another sidecar has written."""
        if row.status == Status.STALLED:  # It rests, unless an attempt to go on was given up.
            return not self._turns.gave_up(row.instance_id)
        try:
            header = read_header(row)
        except WorkflowError:
            return False
        if header is None or header.owes_turn:
            return self._turns.driving(row.instance_id)
        return self.is_driven(row.instance_id)

    def converge(self, instance: Instance, *, retry_stalled: bool = False) -> Recovered:
        """Starts its turn, its activities and its messages. All of it is safe to repeat."""
        if not self._context.owns(instance.id):
            return Recovered(None, [])
        instance = self._residents.peek(instance.id) or instance
        debt, turn = owed(instance), None
        self._waits.notify(instance)
        if instance.stalled:
            if debt.turn and (retry_stalled or self._turns.gave_up(instance.id)):
                self._turns.wake(instance.id)
        elif debt.turn or self._folds.holds(instance.id):
            if self._dispatcher.has_worker and not self._turns.driving(instance.id):
                turn = "janitor_recovered" if debt.turn else "janitor_fold_recovered"
            self._turns.wake(instance.id)
        self._activities.drop_unowed(instance.id, debt.activities)
        started = [key for key in debt.activities if self._activities.ensure(instance, key)]
        if debt.messages:
            self._courier.deliver(instance.id)
        if debt.needs_worker and not instance.stalled:
            self._effects.watch(instance)
        return Recovered(turn, started)

    def count(self, recovered: Recovered) -> None:
        telemetry = self._context.telemetry
        if recovered.turn:
            telemetry.wakes.add(recovered.turn)
        if recovered.activities:
            telemetry.drives.add("janitor_redispatched", amount=len(recovered.activities))

    async def keep_time(self, instance: Instance, *, rearm: bool) -> None:
        """Acts on its alarm if that is due."""
        debt = owed(instance)
        if debt.alarm and debt.alarm.at <= self._context.clock.now():
            await self.elapse(instance.id)
        elif rearm:
            latest = self._residents.peek(instance.id) or instance
            self._effects.arm_alarm(latest, owed(latest))

    async def elapse(self, instance_id: str) -> None:
        def decide(draft: Draft) -> bool:
            existed = draft.exists
            elapse(draft)
            return existed and not draft.exists

        clock = self._context.clock
        began = clock.monotonic()
        if await self._residents.change(instance_id, decide, "reminder"):
            self._context.telemetry.operation("purge_workflow", True, clock.monotonic() - began)

    def doubt(self, instance_id: str) -> None:
        """The store may hold a commit whose effects nobody has started."""
        if instance_id not in self._doubted:
            if len(self._doubted) >= MAX_DOUBTED:
                return
            self._context.tasks.spawn(self._settle_doubt(instance_id), "recovery")
        self._doubted[instance_id] = True

    async def _settle_doubt(self, instance_id: str) -> None:
        backoff = self._context.backoff()
        try:
            while self._doubted[instance_id]:
                await asyncio.sleep(backoff.next())
                self._doubted[instance_id] = False
                try:
                    await self._look_again(instance_id)
                except Unavailable:
                    self._doubted[instance_id] = self._context.owns(instance_id)
        except WorkflowError as error:
            log.error("cannot recover: %s", error, extra={"instance_id": instance_id})
        finally:
            del self._doubted[instance_id]

    async def _look_again(self, instance_id: str) -> None:
        if not self._context.owns(instance_id):
            app_id = self._context.settings.policy.app_id
            nudge = st.Command(app_id=app_id, instance_id=instance_id, nudge=st.Nudge())
            await self._router.send(nudge)
        elif instance := await self._residents.verified(instance_id):
            self.converge(instance, retry_stalled=True)
            await self.keep_time(instance, rearm=True)
