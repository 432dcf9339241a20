"""The runtime, put together. It does no I/O except through what it is given."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Protocol, TypeVar

from perdure.clock import Clock
from perdure.jobs import Jobs
from perdure.limits import PermitHolder
from perdure.metrics import Registry
from perdure.placement import ALL_SHARDS
from perdure.randomness import new_id
from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import intake
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import CommitWatcher, Instance
from perdure_sidecar.core.names import check_target
from perdure_sidecar.core.records import Status
from perdure_sidecar.payloads.pipeline import Pipeline
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.hosts import ActivityHosts, ActivityPort, NoHosts
from perdure_sidecar.runtime.activities.missing import MissingActivities
from perdure_sidecar.runtime.commands.client import WorkflowClient
from perdure_sidecar.runtime.commands.completions import Completions
from perdure_sidecar.runtime.commands.explain import Explainer
from perdure_sidecar.runtime.commands.handler import LocalHandler
from perdure_sidecar.runtime.commands.inspection import Inspector
from perdure_sidecar.runtime.commands.repairs import Repairs
from perdure_sidecar.runtime.commands.schedules import ScheduleClient
from perdure_sidecar.runtime.commands.usage import Usage
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.admission import Admission
from perdure_sidecar.runtime.dispatch.batching import CompletionBatcher
from perdure_sidecar.runtime.dispatch.deafness import check_workers
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.pauses import PauseWatch
from perdure_sidecar.runtime.dispatch.permits import Permits
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.workers import Worker, WorkerProfile
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.long_polls import Waits
from perdure_sidecar.runtime.instances.stall_reports import StallReporter
from perdure_sidecar.runtime.metrics import Metrics
from perdure_sidecar.runtime.outbox.sender import OutboxSender
from perdure_sidecar.runtime.peers import Alone, Peers
from perdure_sidecar.runtime.reconcile import tampered
from perdure_sidecar.runtime.reconcile.blob_gc import BlobCollector
from perdure_sidecar.runtime.reconcile.effects import Effects
from perdure_sidecar.runtime.reconcile.last_reminder import leave_reminders
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.reconcile.sweep import Sweep
from perdure_sidecar.runtime.reconcile.triggers import Triggers
from perdure_sidecar.runtime.reminders.alarms import AlarmReminders
from perdure_sidecar.runtime.reminders.janitors import Janitors
from perdure_sidecar.runtime.reminders.writer import ReminderWriter
from perdure_sidecar.runtime.retry import ThrottledLog
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.runtime.skipping.clock import SkippingClock
from perdure_sidecar.runtime.skipping.outlook import Outlook
from perdure_sidecar.runtime.skipping.skipper import Commits, TimeSkipper
from perdure_sidecar.runtime.slots.service import Slots
from perdure_sidecar.runtime.turns.driver import TurnDriver
from perdure_sidecar.runtime.turns.folds import Folds
from perdure_sidecar.stores.breaker import CircuitBreaker
from perdure_sidecar.stores.protocol import Store, StoreUnavailable

if TYPE_CHECKING:
    from perdure_sidecar.signing.store import SignedStore

T = TypeVar("T")

SAVING_SHARE = 0.25
"""The share of a stop's grace that is kept for saving outcomes that workers have already given."""


class Cluster(Peers, ActivityHosts, Protocol):
    """All that an `Engine` asks of the other sidecars. `Replica` implements it.

    The engine does not call it while it is being constructed, so a replica can pass itself.
    """


class Engine:
    """Builds, starts and stops the runtime, and is the only way into it.

    `api/` calls it for clients and workers, and `cluster/` for placement and other sidecars. On its
    own it owns every shard. In a `cluster` it owns those that `drive` gives it.

    Three things lead from lower layers back to higher ones: a commit starts more work, so does a
    worker's arrival, and a command that is sent may be for this sidecar. The engine passes itself
    down as `CommitObserver`, `WorkerListener` and `CommandHandler`, and delegates those calls.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        store: Store,
        jobs: Jobs,
        clock: Clock,
        rng: Random,
        registry: Registry,
        blob_stores: BlobStores,
        watcher: CommitWatcher | None = None,
        cluster: Cluster | None = None,
        signed_store: "SignedStore | None" = None,
    ) -> None:
        self._context = context = Context(
            _completed(settings, store, clock),
            CircuitBreaker(store, clock),
            clock,
            rng,
            Metrics(registry, settings),
            Pipeline(blob_stores, clock, registry, signed=signed_store is not None),
            ThrottledLog(clock),
            member_id=new_id(rng),
            signer=signed_store.signer if signed_store else None,
        )
        context.metrics.before_scrape(self._measure_store)
        self._jobs = jobs
        self._signed_store = signed_store
        self._peers = peers = cluster or Alone(settings.policy.app_id)
        self._serving = False
        self._begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._router = router = Router(context, peers, self)

        self._pool = pool = WorkerPool()
        self._permits = permits = Permits(context, pool, peers, shared=cluster is not None)
        self._dispatcher = dispatcher = Dispatcher(context, pool, permits, peers, self)
        self._batcher = CompletionBatcher(lambda: 0 if pool.paused else dispatcher.unanswered)
        self._admission = Admission(clock, dispatcher)
        if isinstance(clock, SkippingClock):
            watcher = commits = Commits(watcher)
        self._cache = cache = InstanceCache(context, self, watcher)
        self._waits = waits = Waits(context, cache, lambda: pool.has_worker)
        stalls = StallReporter(context, cache, router)
        self._reminders = reminders = ReminderWriter(context, jobs)
        self._alarms = alarms = AlarmReminders(context, reminders)
        self._janitors = janitors = Janitors(context, reminders)

        self._folds = folds = Folds(context)
        self._turns = turns = TurnDriver(
            context, cache, pool, dispatcher, folds, self._admission, peers
        )
        hosts = cluster or NoHosts()
        self._activities = activities = ActivityDriver(
            context, cache, pool, dispatcher, reminders, stalls, router, hosts
        )
        self._outbox = outbox = OutboxSender(context, cache, router, stalls, peers)
        self._slots = slots = Slots(context, router)

        self._reconciler = reconciler = Reconciler(
            context,
            cache,
            dispatcher,
            turns,
            folds,
            activities,
            outbox,
            reminders,
            alarms,
            janitors,
            waits,
            router,
        )
        self._effects = Effects(
            *(context, dispatcher, turns, activities, outbox, reminders),
            alarms,
            janitors,
            waits,
            reconciler,
            slots,
        )
        self._sweep = sweep = Sweep(
            context, cache, dispatcher, activities, reminders, alarms, reconciler
        )
        self._triggers = Triggers(context, cache, turns, activities, janitors, reconciler, sweep)

        self._repairs = repairs = Repairs(
            context, cache, dispatcher, activities, reconciler, router, peers
        )
        explainer = Explainer(
            context, dispatcher, permits, turns, activities, peers, repairs, slots, jobs
        )
        missing = MissingActivities(context, cache, pool, activities, hosts, peers, stalls)
        self._handler = LocalHandler(
            *(context, cache, router, turns, activities, waits, stalls, reconciler),
            *(explainer, missing, repairs, slots),
        )
        self._completions = Completions(
            context, dispatcher, self._batcher, turns, activities, peers
        )
        self._pauses = PauseWatch(context, dispatcher)
        self._inspector = Inspector(context, jobs, pool, permits)
        self._client = self._client_of(settings.policy.app_id)
        self._skipper: TimeSkipper | None = None
        if isinstance(clock, SkippingClock):
            outlook = Outlook(context, cache, dispatcher, reconciler, slots, router)
            self._skipper = TimeSkipper(context, clock, outlook, waits, commits, self._clock_jumped)

    # ---- Starting and stopping

    @property
    def ready(self) -> bool:
        return self._serving

    def begun(self) -> asyncio.Future[None]:
        """Resolves when it first becomes ready."""
        return self._begun

    async def start(self) -> None:
        """Starts a sidecar that runs on its own."""
        self.begin()
        self.drive(ALL_SHARDS)

    def begin(self) -> None:
        """Starts the background loops and begins to serve. It owns no shard until `drive`."""
        tasks, periods = self._context.tasks, self._context.settings.periods
        tasks.spawn_critical(self._jobs.run(self._triggers), "triggers")
        tasks.spawn_critical(_every(periods.reaper_scan_interval, self._tidy), "reaper")
        tasks.spawn_critical(_every(periods.health_ping_interval, self._ping), "health pings")
        tasks.spawn_critical(self._count_stored(), "gauges")
        tasks.spawn_critical(self._context.store.probe_forever(), "store probes")
        tasks.spawn_critical(self._context.store.try_writes_forever(), "retries on a full store")
        offload = self._context.settings.policy.offload
        if offload and offload.sweep_interval:
            collector = BlobCollector(self._context, offload)
            tasks.spawn_critical(collector.sweep_every(offload.sweep_interval), "blob sweeper")
        if store := self._signed_store:
            tasks.spawn_critical(tampered.verify_again_forever(self._context), "signatures")
            tasks.spawn_critical(tampered.resume_forever(store, self._reconciler), "resumptions")
        self._pauses.check()
        self._reminders.start()
        self._sweep.start()
        if self._skipper:
            self._skipper.start()
        self._serving = True
        self._begun.set_result(None)

    async def stop(self, grace: float) -> None:
        await self.drain(grace)
        await self.close()

    async def finish_work(self) -> None:
        """Hands out no new work, and returns when no worker has any. Clients are still served."""
        self._pause()
        await self._pool.until_idle()

    async def drain(self, grace: float) -> None:
        """Hands out no new work, and waits up to `grace` for what workers have to be saved."""
        deadline = asyncio.get_running_loop().time() + grace
        self._serving = False
        if self._skipper:
            self._skipper.stop()
        self._pause()
        self._pool.release_departed()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline - min(1.0, grace * SAVING_SHARE)):
                await self._dispatcher.drained()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._activities.delivered()

    def _pause(self) -> None:
        self._dispatcher.pause()
        self._batcher.flush()
        self.workers_changed(False)

    async def leave_reminders(self) -> None:
        """For an app's last replica, once it has drained. The caller sets a deadline."""
        with suppress(StoreUnavailable):
            await leave_reminders(self._context, self._reminders, self._alarms)

    async def close(self) -> None:
        self._serving = False
        self._dispatcher.pause()
        for worker in self._dispatcher.workers:
            worker.end()
        self._reminders.abandon()
        self.drive(frozenset())
        await self._context.tasks.close()

    def reconfigure(self, settings: Settings) -> None:
        """Limits, policies, retention and the choice of path take effect at once."""
        earlier = self._context.settings.policy.workflow_policies
        self._context.settings = _completed(settings, self._context.store, self._context.clock)
        self._dispatcher.reconfigure()
        if settings.policy.workflow_policies != earlier:
            self._slots.reconsider(read_again=True)
            self._sweep.policies_changed()

    # ---- For clients and workers, through `api/`

    def workflows(self, app_id: str = "", namespace: str = "") -> WorkflowClient:
        """The client for that app's workflows, by default this sidecar's own."""
        check_target(self._context.settings.policy, app_id, namespace)
        return self._client if app_id in ("", self._client.app_id) else self._client_of(app_id)

    def schedules(self) -> ScheduleClient:
        return ScheduleClient(self._context, self._router, self._peers)

    def inspector(self) -> Inspector:
        return self._inspector

    def usage(self) -> Usage:
        return Usage(self._context, self._pool, self._permits, self._slots, self._peers)

    def signed_store(self) -> "SignedStore | None":
        """The layer of the store that signs and verifies. None unless history is signed."""
        return self._signed_store

    def skipper(self) -> TimeSkipper | None:
        """None unless the sidecar skips time."""
        return self._skipper

    def connect_worker(self, profile: WorkerProfile) -> Worker:
        if not self._serving:
            raise Unavailable("The sidecar is starting or stopping. Try again.")
        intake.apply(intake.CAPABILITIES, profile.capabilities)
        return self._dispatcher.connect(profile)

    def take_answer(
        self, response: pb.WorkflowResponse | pb.ActivityResponse, peer: str
    ) -> Awaitable[None] | None:
        """Takes an answer for open work at once. For any other, it returns what to await."""
        if isinstance(response, pb.WorkflowResponse):
            return self._completions.turn_answered(response, peer)
        return self._completions.activity_answered(response, peer)

    async def turn_answered(self, response: pb.WorkflowResponse, peer: str) -> None:
        if rest := self._completions.turn_answered(response, peer):
            await rest

    async def activity_answered(self, response: pb.ActivityResponse, peer: str) -> None:
        if rest := self._completions.activity_answered(response, peer):
            await rest

    # ---- For `cluster/`

    @property
    def has_worker(self) -> bool:
        return self._dispatcher.has_worker

    @property
    def context(self) -> Context:
        return self._context

    def activity_port(self) -> ActivityPort:
        return self._activities

    def permit_holder(self) -> PermitHolder:
        return self._dispatcher

    def drive(self, shards: frozenset[int]) -> None:
        """Makes these the shards that this sidecar owns."""
        before, self._context.shards = self._context.shards, shards
        self._jobs.serve(shards)
        self._slots.reconsider(read_again=bool(shards - before))
        if before - shards:
            self._context.store.release_retries()  # Their new owner may be able to do them.
            self._turns.abandon_unowned()
            self._activities.drop_unowned()
            self._janitors.forget_unowned()
            self._cache.forget_unowned()
            self._waits.release_unservable()
        if shards - before:
            self._context.taken_at.update(dict.fromkeys(shards - before, self._context.clock.now()))
            self._sweep.everything(shards - before)

    def set_lease_held(self, held: bool) -> None:
        """Without its lease it may have lost its shards unawares, so every read asks the store."""
        self._cache.trusted = held

    def distrust_cache(self) -> None:
        """Reloads everything, as another sidecar may have written and been unable to say so."""
        self._cache.forget_all()
        self._sweep.everything(self._context.shards)

    async def reload(self, instance_id: str) -> None:
        """Reads the instance from the store, and then starts whatever it owes."""
        await self._cache.verified(instance_id)
        self.request_reconcile(instance_id)

    async def examine(self, instance_id: str, question: Callable[[Draft], T]) -> T:
        """Asks about an instance that it owns, after the changes that are already queued."""
        return await self._cache.change(instance_id, question)

    def connect_remote_worker(self, worker_id: str, user_agent: str) -> Worker:
        return self._dispatcher.connect_remote(worker_id, user_agent)

    async def host_turn(self, request: wire.RemoteTurn) -> wire.RemoteAnswer:
        return await self._dispatcher.host_turn(request).reply

    def slot_holders(self, query: wire.SlotQuery) -> wire.SlotHolders:
        return self._repairs.own_holders(query)

    def hosts_changed(self, new_worker: bool) -> None:
        """Another replica has reported its load, so waiting activities may now have room there."""
        if new_worker:
            self._sweep.worker_arrived()
        self._dispatcher.pump()

    # ---- For the lower layers

    async def perform(self, command: st.Command) -> st.Reply:
        return await self._handler.perform(command)

    def committed(self, instance_id: str, before: Instance | None, after: Instance | None) -> None:
        self._effects.committed(instance_id, before, after)

    def request_reconcile(self, instance_id: str) -> None:
        self._reconciler.request_reconcile(instance_id)

    def unloaded(self, instance: Instance) -> None:
        self._effects.unloaded(instance)

    def workers_changed(self, joined: bool) -> None:
        if joined:
            self._sweep.worker_arrived()
        elif not self._dispatcher.has_worker:
            self._folds.refuse_all()
            self._waits.release_unservable()
        self._peers.workers_changed()

    def _clock_jumped(self) -> None:
        context = self._context
        context.settings = _completed(context.settings, context.store, context.clock)
        self._sweep.clock_jumped()

    def _client_of(self, app_id: str) -> WorkflowClient:
        return WorkflowClient(
            self._context, self._router, self._admission, self._reconciler, app_id
        )

    async def _count_stored(self) -> None:
        """Gauges have to show instances that are not in memory, as when there is no worker."""
        context = self._context
        while True:
            await asyncio.sleep(context.settings.periods.reaper_scan_interval)
            with suppress(StoreUnavailable):
                stalled = await context.store.counts(Status.STALLED)
                for name, reason in pb.StalledReason.items():
                    context.metrics.stalled.set(stalled.get((Status.STALLED, reason), 0), name)
                unloaded = (
                    0 if self._activities.can_run else await self._sweep.count_needing_worker()
                )
                self._permits.unloaded_backlog = unloaded

    def _measure_store(self) -> None:
        store, metrics = self._context.store, self._context.metrics
        metrics.store_reachable.set(int(store.reachable))
        metrics.store_full.set(int(store.full))

    def _tidy(self) -> None:
        self._cache.unload_idle()
        self._permits.note_undelivered(self._outbox.undelivered())
        self._pauses.check()
        check_workers(self._context, self._pool, self._dispatcher)
        self._turns.redelivery.resend_overdue()
        self._turns.redelivery.forget_lost()

    def _ping(self) -> None:
        for worker in self._dispatcher.workers:
            worker.ping()


def _completed(settings: Settings, store: Store, clock: Clock) -> Settings:
    """Adds what the core has to know about the store and the clock."""
    skipped = clock.skipped if isinstance(clock, SkippingClock) else None
    policy = replace(settings.policy, store_id=store.identity, skipped=skipped)
    return replace(settings, policy=policy)


async def _every(seconds: float, act: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(seconds)
        act()
