"""The runtime, put together. It does no I/O except through what it is given."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

from perdure.clock import Clock
from perdure.instants import after, from_timestamp
from perdure.jobs import Jobs
from perdure.metrics import Registry
from perdure.placement import ALL_SHARDS
from perdure.randomness import new_id
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.names import check_target
from perdure_sidecar.core.owed import START
from perdure_sidecar.core.records import Status
from perdure_sidecar.payloads.pipeline import NoBlobStores, Pipeline
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.runtime.activities import Activities
from perdure_sidecar.runtime.activity_work import ActivityWork
from perdure_sidecar.runtime.admission import Admission
from perdure_sidecar.runtime.breakages import Breakages
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.courier import Courier
from perdure_sidecar.runtime.dispatch import Dispatcher, Token
from perdure_sidecar.runtime.effects import Effects
from perdure_sidecar.runtime.explaining import Explaining
from perdure_sidecar.runtime.folds import Folds
from perdure_sidecar.runtime.gathering import Gathering
from perdure_sidecar.runtime.janitors import Janitors
from perdure_sidecar.runtime.obstacles import Obstacles
from perdure_sidecar.runtime.orphans import Orphans
from perdure_sidecar.runtime.peers import Alone, Peers
from perdure_sidecar.runtime.permits import Permits
from perdure_sidecar.runtime.recovery import Recovery
from perdure_sidecar.runtime.reminders import Reminders
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.routing import Router
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.runtime.sweep import Sweep
from perdure_sidecar.runtime.telemetry import Telemetry
from perdure_sidecar.runtime.triggers import Triggers
from perdure_sidecar.runtime.turn_work import TurnWork
from perdure_sidecar.runtime.turns import Turns
from perdure_sidecar.runtime.waits import Waits
from perdure_sidecar.runtime.workers import Worker, WorkerProfile
from perdure_sidecar.runtime.workflows import Workflows
from perdure_sidecar.stores.protocol import Store, StoreUnavailable

log = logging.getLogger(__name__)

SAVING_SHARE = 0.25
"""Of a stop's grace: kept back for saving the outcomes that workers have already given."""


class Engine:
    """On its own it drives every shard. Given `peers`, it drives those it is told to."""

    def __init__(
        self,
        settings: Settings,
        *,
        store: Store,
        jobs: Jobs,
        clock: Clock,
        rng: Random,
        registry: Registry,
        blob_stores: BlobStores | None = None,
        peers: Peers | None = None,
    ) -> None:
        self.context = context = Context(
            _on_store(settings, store),
            store,
            clock,
            rng,
            Telemetry(registry, settings),
            Pipeline(blob_stores or NoBlobStores(), clock, registry),
            Breakages(clock),
            member_id=new_id(rng),
        )
        self.jobs = jobs
        shared = peers is not None
        self._peers = peers = peers or Alone(settings.policy.app_id)
        self._serving = False
        self.begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        self.residents = residents = Residents(context)
        self._reminders = reminders = Reminders(context, jobs)
        self._janitors = janitors = Janitors(context, reminders)
        self._folds = folds = Folds(context)
        self.dispatcher = dispatcher = Dispatcher(context)
        self._gathering = Gathering(lambda: dispatcher.unanswered if self._serving else 0)
        self.permits = Permits(context, dispatcher, shared=shared)
        self._waits = waits = Waits(context, residents, lambda: dispatcher.has_worker)
        self._admission = admission = Admission(clock, dispatcher)
        self._turns = turns = Turns(context, residents, dispatcher, folds, admission)
        obstacles = Obstacles(context, residents)
        self.activities = activities = Activities(
            context, residents, dispatcher, reminders, obstacles, peers
        )
        self.router = router = Router(
            context, residents, turns, activities, waits, obstacles, peers
        )
        courier = Courier(context, residents, router, obstacles, peers)
        effects = Effects(
            context, dispatcher, turns, activities, courier, reminders, janitors, waits
        )
        self._recovery = recovery = Recovery(
            context,
            residents,
            dispatcher,
            turns,
            folds,
            activities,
            courier,
            effects,
            waits,
            router,
        )
        self.sweep = Sweep(context, residents, dispatcher, activities, reminders, recovery)
        self._triggers = Triggers(context, residents, turns, activities, janitors, recovery)
        self._workflows = Workflows(context, router, admission, settings.policy.app_id)

        # The arrows that point back at parts built later.
        residents.observer = effects
        activities.send = obstacles.send = router.send
        router.explain = Explaining(
            context, dispatcher, self.permits, turns, activities, peers
        ).explain
        effects.doubted = router.nudged = recovery.doubt
        dispatcher.workers_changed = self._workers_changed
        self._triggers.reconnected = self._scheduler_returned
        self._workflows.seen_pending = self._redrive_if_overdue

    @property
    def ready(self) -> bool:
        return self._serving

    @property
    def connected_workers(self) -> int:
        return len(self.dispatcher.workers)

    async def start(self) -> None:
        """For a sidecar on its own."""
        self.begin()
        self.drive(ALL_SHARDS)

    def begin(self) -> None:
        tasks, periods = self.context.tasks, self.context.settings.periods
        tasks.spawn(self.jobs.run(self._triggers), "triggers")
        tasks.spawn(_every(periods.reaper_scan_interval, self._tidy), "reaper")
        tasks.spawn(_every(periods.health_ping_interval, self._ping), "health pings")
        tasks.spawn(self._count_stored(), "gauges")
        offload = self.context.settings.policy.offload
        if offload and offload.sweep_interval:
            orphans = Orphans(self.context, offload)
            tasks.spawn(orphans.sweep_every(offload.sweep_interval), "blob sweeper")
        self._reminders.start()
        self.sweep.start()
        self._serving = True
        self.begun.set_result(None)

    async def stop(self, grace: float) -> None:
        await self.drain(grace)
        await self.close()

    async def drain(self, grace: float) -> None:
        """Hands out nothing new, and gives what is out `grace` to be answered and saved."""
        deadline = asyncio.get_running_loop().time() + grace
        self._serving = False
        self.dispatcher.pause()
        self._gathering.flush()
        self._workers_changed(False)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline - min(1.0, grace * SAVING_SHARE)):
                await self.dispatcher.drained()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.activities.delivered()

    async def close(self) -> None:
        self._serving = False
        self.dispatcher.pause()
        for worker in self.dispatcher.workers:
            worker.end()
        self._reminders.abandon()
        self.drive(frozenset())
        await self.context.tasks.close()

    def reconfigure(self, settings: Settings) -> None:
        """Limits, retention and the choice of path take effect at once."""
        self.context.settings = _on_store(settings, self.context.store)
        self.permits.configure()

    def drive(self, shards: frozenset[int]) -> None:
        """Makes these the shards that this sidecar drives."""
        before, self.context.shards = self.context.shards, shards
        self.jobs.serve(shards)
        if before - shards:
            self._turns.abandon_unowned()
            self.activities.drop_unowned()
            self._janitors.forget_unowned()
            self.residents.forget_unowned()
            self._waits.release_hopeless()
        if shards - before:
            self.sweep.shards_taken(shards - before)

    def workflows(self, app_id: str = "", namespace: str = "") -> Workflows:
        check_target(self.context.settings.policy, app_id, namespace)
        if app_id in ("", self._workflows.app_id):
            return self._workflows
        return Workflows(self.context, self.router, self._admission, app_id)

    def connect_worker(self, profile: WorkerProfile) -> Worker:
        if not self._serving:
            raise Unavailable("The sidecar is starting or stopping. Try again.")
        return self.dispatcher.connect(profile)

    async def turn_answered(self, response: pb.WorkflowResponse, peer: str) -> None:
        work = self.dispatcher.answered(response.completionToken, peer, (response.instanceId, None))
        if isinstance(work, TurnWork):
            self._gathering.turn_took(self.context.clock.monotonic() - work.queued_at)
            self._gathering.add(partial(work.answered, response))
        elif not await self._relay("workflow", response):
            self._turns.answered_late(response, peer)

    async def activity_answered(self, response: pb.ActivityResponse, peer: str) -> None:
        key = response.instanceId, response.taskId
        work = self.dispatcher.answered(response.completionToken, peer, key)
        if isinstance(work, ActivityWork):
            self._gathering.add(partial(self._take_outcome, work, response))
        elif not await self._relay("activity", response):
            token = Token.parse(response.completionToken)
            if token and token.execution_id:
                self.activities.answered(token.execution_id, response)

    def _take_outcome(self, work: ActivityWork, response: pb.ActivityResponse) -> None:
        work.count("failed" if response.HasField("failureDetails") else "success")
        response.taskId = work.run.key.task_id
        self.activities.answered(work.run.key.execution_id, response)

    async def _relay(self, kind: str, answer: pb.WorkflowResponse | pb.ActivityResponse) -> bool:
        """Behind a load balancer, a worker may answer a sidecar other than the one that asked."""
        token = Token.parse(answer.completionToken)
        if token is None or token.member_id == self.context.member_id:
            return False
        if relayed := await self._peers.relay(token.member_id, answer):
            self.context.telemetry.routes.add(kind, "complete_actor")
        return relayed

    def _workers_changed(self, joined: bool) -> None:
        if joined:
            self.sweep.worker_arrived()
        elif not self.dispatcher.has_worker:
            self._folds.refuse_all()
            self._waits.release_hopeless()
        self._peers.workers_changed()

    def _scheduler_returned(self) -> None:
        self._janitors.rearm_all()
        self.sweep.everything(self.context.shards)

    def _redrive_if_overdue(self, state: pb.WorkflowState) -> None:
        context, instance_id = self.context, state.instanceId
        due = max(map(from_timestamp, (state.lastUpdatedTimestamp, state.scheduledStartTimestamp)))
        if (
            after(due, context.settings.periods.start_backstop) < context.clock.now()
            and context.owns(instance_id)
            and self.dispatcher.has_worker
            and not self._recovery.is_driven(instance_id)
        ):
            context.telemetry.wakes.add("pending_start_redriven")
            self._reminders.arm_now(instance_id, START, state.executionId.value, due)

    async def _count_stored(self) -> None:
        """Gauges have to show instances that are not in memory, as when there is no worker."""
        context = self.context
        while True:
            await asyncio.sleep(context.settings.periods.reaper_scan_interval)
            with suppress(StoreUnavailable):
                stalled = await context.store.counts(Status.STALLED)
                for name, reason in pb.StalledReason.items():
                    context.telemetry.stalled.set(stalled.get((Status.STALLED, reason), 0), name)
                unloaded = 0 if self.activities.can_run else await self.sweep.count_needing_worker()
                self.permits.unloaded_backlog = unloaded

    def _tidy(self) -> None:
        self.residents.unload_idle()
        self._turns.unanswered.resend_overdue()
        self._turns.unanswered.forget_lost()

    def _ping(self) -> None:
        for worker in self.dispatcher.workers:
            worker.ping()


def _on_store(settings: Settings, store: Store) -> Settings:
    return replace(settings, policy=replace(settings.policy, store_id=store.identity))


async def _every(seconds: float, act: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(seconds)
        act()
