"""Gathers what only an instance's owner knows, for the core to explain it."""

from dataclasses import dataclass

from perdure.jobs import Jobs
from perdure.limits import ACTIVITY, WORKFLOW, LimitKey
from perdure.wire import state_pb2 as st
from perdure.wire.peers_pb2 import SlotQuery
from perdure_sidecar.core import sdks
from perdure_sidecar.core.errors import NotFound, Unavailable
from perdure_sidecar.core.explain import explain
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.outages import Outage
from perdure_sidecar.core.waiting import Surroundings
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.state import Stage
from perdure_sidecar.runtime.commands.repairs import Repairs
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.permits import Permits
from perdure_sidecar.runtime.dispatch.queue_reports import places_of
from perdure_sidecar.runtime.instances.reads import read_instance
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.slots.service import Slots
from perdure_sidecar.runtime.turns.driver import TurnDriver


@dataclass(eq=False, repr=False)
class Explainer:
    """Answers the `explain` command for `LocalHandler`: what is this instance waiting for?

    It reads the stored state, adds what only the owner knows, such as workers and limits, and
    changes nothing.
    """

    _context: Context
    _dispatcher: Dispatcher
    _permits: Permits
    _turns: TurnDriver
    _activities: ActivityDriver
    _peers: Peers
    _repairs: Repairs
    _slots: Slots
    _jobs: Jobs

    async def explain(self, instance_id: str) -> st.Explanation:
        try:
            instance = await read_instance(self._context.store, instance_id)
        except Unavailable as error:
            raise Unavailable(
                f"The state store is unavailable, and every workflow waits for it. {error}"
            ) from error
        if instance is None:
            raise NotFound(f"workflow instance {instance_id!r} not found")
        place = await self._slots.place_of(instance)
        runs, policy = self._activities.runs_of(instance_id), self._context.settings.policy

        def is_running(key: TaskKey) -> bool:
            return key in runs and runs[key].stage not in (Stage.ARMED, Stage.WAITING)

        def activity_limit(key: TaskKey) -> str | None:
            limit = LimitKey(ACTIVITY, instance.ledger.activities[key].name)
            return None if is_running(key) else self._permits.reached(limit)

        clock, queues = self._context.clock, (self._dispatcher.turns, self._dispatcher.activities)
        self._permits.check_lease()
        of_turns, of_activities = (places_of(q, instance_id, clock.monotonic()) for q in queues)
        places = {
            k: of_activities[run.work] for k, run in runs.items() if run.work in of_activities
        }
        holders = []
        if limited := next(filter(activity_limit, instance.ledger.activities), None):
            name = instance.ledger.activities[limited].name
            query = SlotQuery(name=name if self._dispatcher.activities.room() > 0 else "")
            holders = await self._repairs.holders(query)
        workers = self._dispatcher.workers
        is_full = policy.has_window and not any(w.room_for_activities() for w in workers)
        queued = self._turns.is_queued(instance_id)
        limits = (worker.receive_limit for worker in self._dispatcher.workers)
        of_store, of_scheduler = self._store_outage(), self._scheduler_outage()

        def outage_for(key: TaskKey | None) -> Outage | None:
            if key is None:
                work = LimitKey(WORKFLOW, instance.summary.name)
                stage = Stage.WAITING if queued else Stage.RUNNING
                stage = stage if self._turns.is_under_way(instance_id) else Stage.ARMED
            else:
                work = LimitKey(ACTIVITY, instance.ledger.activities[key].name)
                stage = runs[key].stage if key in runs else Stage.ARMED
            if stage is Stage.WAITING and self._permits.has_lapsed_for(work):
                return of_scheduler
            if stage is Stage.ARMED:  # A reminder is to start it.
                return of_store or of_scheduler
            is_stored_next = stage is Stage.DELIVERING or (key is None and not queued)
            return of_store if is_stored_next else None

        around = Surroundings(
            has_worker=self._dispatcher.has_worker,
            can_run_activities=self._activities.can_run,
            receive_limit=min(
                limits, key=lambda limit: limit.size, default=sdks.PYTHON.receive_limit
            ),
            is_absent=lambda app_id: app_id != policy.app_id and self._peers.is_absent(app_id),
            turn_limit=self._permits.reached(LimitKey(WORKFLOW, instance.summary.name))
            if queued
            else None,
            activity_limit=activity_limit,
            is_running=is_running,
            full_window=min((w.most_activities for w in workers), default=0) if is_full else 0,
            slot_holders=holders,
            place=place,
            turn_place=next(iter(of_turns.values()), None),
            activity_places=places,
            now=clock.now(),
            outage=of_store or of_scheduler,
            outage_for=outage_for,
        )
        return explain(instance, around, policy)

    def _store_outage(self) -> Outage | None:
        cause = self._context.store.write_failure
        return Outage("store", cause) if cause else None

    def _scheduler_outage(self) -> Outage | None:
        no_lease = "None has renewed this sidecar's lease." if self._permits.lapsed else ""
        cause = self._jobs.outage or no_lease
        return Outage("scheduler", cause) if cause else None
