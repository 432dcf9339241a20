"""Serves an operator's retry and resolve, and finds the activities that hold slots."""

from contextlib import suppress
from dataclasses import dataclass
from heapq import nlargest

from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import receipts, repairs
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import InvalidRequest, NoSuchInstance, WorkflowError
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.work import ActivityWork
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.router import Router

MAX_HOLDERS = 5


@dataclass(eq=False, repr=False)
class Repairs:
    """Commits a retry or a resolve, and then starts or stops the work that it concerns.

    `LocalHandler` calls it at the instance's owner. A slot can be held on any replica, and after
    its workflow has gone, so every replica is asked to free it.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _activities: ActivityDriver
    _reconciler: Reconciler
    _router: Router
    _peers: Peers

    async def retry(self, command: st.Command) -> st.Reply:
        def decide(draft: Draft) -> st.Reply:
            if known := receipts.earlier_reply(draft, command):
                return known
            try:
                repairs.retry(draft)
            except (InvalidRequest, NoSuchInstance) as refusal:
                return receipts.refusal_reply(refusal)
            receipts.remember(draft, command, st.Reply())
            return st.Reply()

        reply = await self._cache.change(command.instance_id, decide)
        if not reply.error:
            await self._reconciler.retry(command.instance_id)
        return reply

    async def resolve(self, command: st.Command) -> st.Reply:
        def decide(draft: Draft) -> st.Reply | st.Command:
            if known := receipts.earlier_reply(draft, command):
                return known
            try:
                done = repairs.resolve(draft, command.resolve)
            except (InvalidRequest, NoSuchInstance) as refusal:
                return receipts.refusal_reply(refusal)
            receipts.remember(draft, command, st.Reply())
            return done

        decided = await self._cache.change(command.instance_id, decide)
        if isinstance(decided, st.Reply):
            return st.Reply() if decided.error and await self._release(command) else decided
        if decided.app_id == command.app_id:
            key = TaskKey(decided.resolve.execution_id, decided.resolve.task_id)
            self._activities.resolved(command.instance_id, key)
            await self._release(decided)
        else:
            with suppress(WorkflowError):  # The outcome stands, even if that app runs it later.
                await self._router.send(decided, timeout=0)
        return st.Reply()

    async def holders(self, query: wire.SlotQuery) -> list[wire.SlotHolders.Holder]:
        """The activities that have held a slot for longest, on any replica that answers."""
        found = [*self.own_holders(query).holders, *await self._peers.slot_holders(query)]
        return nlargest(MAX_HOLDERS, found, key=lambda holder: holder.seconds)

    def own_holders(self, query: wire.SlotQuery) -> wire.SlotHolders:
        held = [
            work
            for work in self._dispatcher.out()
            if isinstance(work, ActivityWork) and work.counted and _matches(work, query)
        ][:MAX_HOLDERS]
        found, now = wire.SlotHolders(), self._context.clock.monotonic()
        for work in held:
            execution_id, task_id = work.run.key
            task = wire.TaskRef(
                instance_id=work.instance_id, execution_id=execution_id, task_id=task_id
            )
            found.holders.add(task=task, name=work.name, seconds=now - work.assigned_at)
            if query.HasField("release"):
                self._activities.abandon(work)
        return found

    async def _release(self, command: st.Command) -> bool:
        task = wire.TaskRef(
            instance_id=command.instance_id,
            execution_id=command.resolve.execution_id,
            task_id=command.resolve.task_id,
        )
        return bool(await self.holders(wire.SlotQuery(release=task)))


def _matches(work: ActivityWork, query: wire.SlotQuery) -> bool:
    if not query.HasField("release"):
        return query.name in ("", work.name)
    wanted, key = query.release, work.run.key
    same_task = (wanted.instance_id, wanted.task_id) == (work.instance_id, key.task_id)
    return same_task and wanted.execution_id in ("", key.execution_id)
