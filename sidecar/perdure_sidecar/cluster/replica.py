"""A sidecar as one replica of many: an engine that drives the shards that placement gives it."""

import asyncio
import logging
from contextlib import suppress
from random import Random
from typing import TYPE_CHECKING

from perdure.clock import Clock
from perdure.jobs import Jobs
from perdure.metrics import Registry
from perdure.placement import Member, Membership, MembershipRefused, Table, shard_of
from perdure.transport import Handlers, Identity, Server, Transport
from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.claims import OthersClaims, OwnClaims
from perdure_sidecar.cluster.delegating import Delegating
from perdure_sidecar.cluster.directory import Directory
from perdure_sidecar.cluster.forwarding import Forwarding
from perdure_sidecar.cluster.hosting import Hosting
from perdure_sidecar.cluster.remote_workers import RemoteWorkers
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.cluster.uses import Uses
from perdure_sidecar.core.instance import CommitWatcher
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.runtime.activities.state import Run
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.stores.protocol import Store

if TYPE_CHECKING:
    from perdure_sidecar.signing.store import SignedStore

log = logging.getLogger(__name__)

LEAVING_SHARE = 0.2
"""The share of a stop's grace that is kept for withdrawing claims and ending the lease."""


class Replica:
    """Runs an `Engine` as one of an app's replicas. `joining.py` builds and starts it.

    Placement calls it as its `PlacementListener`, and the engine as its `Cluster`. It gives up a
    shard, and claims that shard's running activities, before it acknowledges the table that moves
    it. Its engine becomes ready with the first table.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        store: Store,
        jobs: Jobs,
        transport: Transport,
        membership: Membership,
        clock: Clock,
        rng: Random,
        registry: Registry,
        blob_stores: BlobStores,
        watcher: CommitWatcher | None = None,
        signed_store: "SignedStore | None" = None,
    ) -> None:
        self.engine = engine = Engine(
            settings,
            store=store,
            jobs=jobs,
            clock=clock,
            rng=rng,
            registry=registry,
            blob_stores=blob_stores,
            watcher=watcher,
            cluster=self,
            signed_store=signed_store,
        )
        self._context = context = engine.context
        self._activities = activities = engine.activity_port()
        self._membership = membership
        connected = context.metrics.schedulers_connected
        context.metrics.before_scrape(lambda: connected.set(len(jobs.connected_addresses)))
        identity = Identity(settings.policy.namespace, settings.policy.app_id)
        self._roster = roster = Roster(transport, identity, context.member_id)
        self._handlers = handlers = Handlers()
        self._directory = Directory(context, membership)
        self._forwarding = Forwarding(context, engine, roster, self._directory, handlers)
        self._hosting = Hosting(activities, roster, handlers)
        self._remote_workers = remote = RemoteWorkers(context, engine, roster, handlers)
        self._uses = Uses(engine, roster, handlers)
        self._delegating = Delegating(
            context, activities, roster, engine.hosts_changed, remote.follow
        )
        self._own_claims = OwnClaims(context, activities)
        self._others_claims = OthersClaims(context, activities, engine.reload)
        self._server: Server | None = None
        self._active: Table | None = None
        self._stopping = False
        self._handed_over = asyncio.Event()
        self.refusal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Fails with `MembershipRefused` if it cannot be a replica and should stop."""

    async def start(self, listen_address: str, advertised_host: str) -> Member:
        """Raises `CannotListen`. Does not wait for a scheduler."""
        context = self._context
        self._server = await self._roster.transport.serve(listen_address, self._handlers)
        port = self._server.address.rpartition(":")[2]
        member = Member(context.member_id, f"{advertised_host}:{port}")
        context.tasks.spawn_critical(self._stay_a_member(member), "membership")
        context.tasks.spawn_critical(self._own_claims.keep_fresh(), "claim heartbeats")
        return member

    async def finish_work(self) -> None:
        """Ahead of a stop, gives its shards away and returns when its workers are idle."""
        self._membership.drain()
        await self.engine.finish_work()

    async def stop(self, grace: float) -> None:
        """Its shards move at once, while the activities that run here get the time to finish."""
        deadline, self._stopping = asyncio.get_running_loop().time() + grace, True
        leaving = min(1.0, grace * LEAVING_SHARE)
        self._membership.drain()
        await self.engine.drain(grace - leaving)
        owned = self._active and self._active.shards_of(self._context.member_id)
        if owned and not self._own_claims.cut_off:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline - leaving):
                    await self._handed_over.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._own_claims.withdraw_all()
                if self._server:  # Otherwise it never joined.
                    await self._membership.leave()
                if self._active and not any(self._active.owners) and not self._own_claims.cut_off:
                    async with asyncio.timeout(leaving):
                        await self.engine.leave_reminders()
        await self.engine.close()
        if self._server:
            await self._server.close()

    async def _stay_a_member(self, member: Member) -> None:
        try:
            await self._membership.run(member, self, self.engine.permit_holder())
        except MembershipRefused as error:
            self.refusal.set_exception(error)

    # ---- What placement tells it

    async def prepare(self, table: Table) -> None:
        engine, before = self.engine, self._roster.table
        self._roster.adopt(table)
        engine.drive(self._context.shards & table.shards_of(self._context.member_id))
        # After a table that it never saw, any shard may have been elsewhere in between.
        continuous = before is not None and _follows(before, table)

        def changes_owner(run: Run) -> bool:
            shard = shard_of(run.instance_id)
            return not (before and continuous and before.owners[shard] == table.owners[shard])

        await self._own_claims.claim(filter(changes_owner, self._activities))

    def activate(self, table: Table) -> None:
        engine, before, self._active = self.engine, self._active, table
        shards = table.shards_of(self._context.member_id)
        if before is None and not self._stopping:
            engine.begin()
        if before and not (_follows(before, table) and set(before.members) <= set(table.members)):
            self.engine.distrust_cache()
        engine.drive(shards)
        self._delegating.follow_roster()
        if self._stopping and not shards:
            self._handed_over.set()
        log.info("placement changed", extra={"shards": len(shards), "replicas": len(table.members)})

    def contact_lost(self) -> None:
        log.warning("no scheduler answers: work goes on by the last table, and timers wait")
        self._own_claims.cut_off = True
        self.engine.set_lease_held(False)
        claiming = self._own_claims.claim(self._activities)
        self._context.tasks.spawn(claiming, "claims")

    def contact_restored(self) -> None:
        log.info("a scheduler answers again")
        self._own_claims.cut_off = False
        self.engine.set_lease_held(True)
        self.engine.distrust_cache()

    # ---- What the engine asks of its peers

    @property
    def has_worker(self) -> bool:
        return self._delegating.has_worker

    async def forward(self, command: st.Command) -> st.Reply:
        return await self._forwarding.forward(command)

    async def require(self, kind: str) -> None:
        await self._forwarding.require(kind)

    def is_absent(self, app_id: str) -> bool:
        return self._directory.is_absent(app_id)

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        return await self._forwarding.relay(member_id, answer)

    @property
    def knows_every_worker(self) -> bool:
        return self._delegating.has_heard_from_all

    async def slot_holders(self, query: wire.SlotQuery) -> list[wire.SlotHolders.Holder]:
        return await self._remote_workers.slot_holders(query)

    async def with_other_uses(self, own: wire.ReplicaUse, behind: str) -> list[wire.ReplicaUse]:
        return await self._uses.with_others(own, behind)

    def delegate(self, run: Run, load: float, *, needs_code: bool) -> bool:
        return not self._stopping and self._delegating.delegate(run, load, needs_code=needs_code)

    def is_with(self, run: Run, member_id: str) -> bool:
        return self._delegating.is_with(run, member_id)

    async def wait_for_claims(self, run: Run) -> None:
        await self._others_claims.wait_for(run)

    def run_ended(self, run: Run, resolved: bool) -> None:
        self._own_claims.run_ended(run, resolved)
        self._hosting.run_ended(run, resolved)
        self._delegating.run_ended(run)

    def workers_changed(self) -> None:
        self._hosting.load_changed()
        self._membership.report_workers(self.engine.has_worker)

    def load_changed(self) -> None:
        self._hosting.load_changed()

    def report_usage(self) -> None:
        self._membership.report()


def _follows(before: Table, table: Table) -> bool:
    return before.incarnation == table.incarnation and table.version - before.version in (0, 1)
