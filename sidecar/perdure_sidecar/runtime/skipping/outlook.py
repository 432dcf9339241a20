"""What is under way in a sidecar, and what it will have to do next."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import retention
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import intact_header
from perdure_sidecar.runtime.commands.trees import read_tree
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.reads import pages
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.runtime.slots.service import Slots


@dataclass(eq=False, repr=False)
class Outlook:
    """Tells `TimeSkipper` whether the clock may jump, and where to.

    It reads the store and not the reminders, since only near alarms have one. The store also shows
    work that is between two queues, as an activity is while it waits to be delivered again.
    """

    _context: Context
    _cache: InstanceCache
    _dispatcher: Dispatcher
    _reconciler: Reconciler
    _slots: Slots
    _router: Router

    @property
    def is_busy(self) -> bool:
        """Whether anything in memory is queued or running."""
        dispatcher = self._dispatcher
        queued = dispatcher.turns.waiting or dispatcher.activities.waiting
        return bool(queued or dispatcher.unanswered or self._cache.is_busy or self._slots.is_busy)

    async def with_work(self) -> str | None:
        """The ID of an instance that has a turn or an activity to run, if any has."""
        context = self._context
        async for page in pages(partial(context.store.needing_worker, context.shards)):
            for row in page:
                header = intact_header(row)
                if header is None or row.status == Status.STALLED:
                    continue
                if not header.queued or header.owes_activities:
                    return row.instance_id
        return None

    async def fire_due(self) -> bool:
        """Acts on the alarms that are due. Returns whether a message is yet to be delivered."""
        app_id, is_sending = self._context.settings.policy.app_id, False
        async for row in self._due(self._context.clock.now()):
            if instance := await self._read(row.instance_id):
                await self._reconciler.check_alarm(instance, rearm=False)
                # A sidecar on its own reaches no other app, so such a message would stay for ever.
                own = any(message.app_id == app_id for message in instance.outbox.values())
                is_sending |= own and not instance.stalled
        return is_sending

    async def next_alarm(self, since: Instant, until: Instant) -> Instant | None:
        """The earliest alarm of any workflow or schedule that is between these times."""
        found = []
        async for row in self._due(until):
            if row.due_at is not None and row.due_at > since:
                found.append(row.due_at)
                break
            # While it has messages to send, the index shows their time and not its alarm's.
            if (instance := await self._read(row.instance_id)) and instance.owed.alarm:
                found.append(instance.owed.alarm.at)
        return min((at for at in found if since < at <= until), default=None)

    async def timer_in_tree(self, instance_id: str, latest: Instant) -> Instant | None:
        """When some timer or scheduled start of the workflow, or of a descendant, is due."""
        if (at := _timer_of(await self._read(instance_id), latest)) is not None:
            return at
        context = self._context
        command = st.Command(instance_id=instance_id, tree=st.Tree(skip_unreachable=True))
        for relative in await read_tree(context, command, partial(self._router.send, timeout=0)):
            if relative.live and relative.app_id == context.settings.policy.app_id:
                at = _timer_of(await self._read(relative.instance_id), latest)
                if at is not None:
                    return at
        return None

    async def purge_expired(self) -> None:
        """No reminder does it, since the clock never reaches an expiry."""
        now = self._context.clock.now() + retention.shift(self._context.settings.policy)
        async for row in self._due(now):
            if (header := intact_header(row)) and 0 < header.expires_at <= now:
                await self._reconciler.elapse(row.instance_id)

    async def _due(self, until: Instant) -> AsyncIterator[Summary]:
        async for page in pages(partial(self._context.store.due, self._context.shards, until)):
            for row in page:
                yield row

    async def _read(self, instance_id: str) -> Instance | None:
        with suppress(Unsupported):  # The sweep reports it, and it must not hold up the others.
            return await self._cache.read(instance_id)
        return None


def _timer_of(instance: Instance | None, latest: Instant) -> Instant | None:
    """A suspended or stalled workflow has none, since no timer would bring it nearer to its end."""
    if instance is None or instance.summary.status not in (Status.RUNNING, Status.PENDING):
        return None
    if instance.header.HasField("start_at"):
        at = instance.header.start_at
    elif first := instance.ledger.first_timer():
        at = first[0].fire_at
    else:
        return None
    return at if at <= latest else None
