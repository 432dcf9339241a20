"""What a leader knows while it leads, and the one task that stores its decisions."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from math import inf

from perdure.clock import Clock
from perdure.metrics import Counter
from perdure.placement import PlacementSettings, Table
from perdure.together import wait_at_most
from perdure.transport import Identity, Refused
from perdure_scheduler.kv.protocol import MAX_OPERATIONS, MAX_REQUEST_BYTES, Delete, Put
from perdure_scheduler.limits.accounts import PermitAllocator
from perdure_scheduler.placement import records
from perdure_scheduler.placement.app import App
from perdure_scheduler.placement.leadership import Leadership
from perdure_scheduler.placement.records import Record

log = logging.getLogger(__name__)

_BATCH_RECORDS = MAX_OPERATIONS - 2
_BATCH_BYTES = MAX_REQUEST_BYTES // 2
"""A batch may exceed this by one record, which always fits in the other half of a request."""


class Term:
    """One scheduler's time as placement leader: every app's state, and the loop that stores it.

    A table is sent to sidecars only after it has been stored. `PlacementService` creates a term
    when it wins an election, and discards it when leadership ends.
    """

    def __init__(
        self,
        leadership: Leadership,
        clock: Clock,
        settings: PlacementSettings,
        table_changes: Counter,
        *,
        incarnation: str,
        stored: Sequence[Record],
        unreadable: Mapping[bytes, str],
        settled: bool,
        connected_since: float,
        name: str,
        scheduler_replicas: int,
    ) -> None:
        self.clock = clock
        self.settings = settings
        self._leadership = leadership
        self._table_changes = table_changes
        self._incarnation = incarnation
        self._unreadable = unreadable
        """The keys of the records that could not be read, each with the reason."""
        self._settled = settled
        self._over = False
        self._apps: dict[Identity, App] = {}
        self._watchers: dict[Identity, dict[asyncio.Event, None]] = {}
        self._due = asyncio.Event()

        now = clock.monotonic()
        self._grace_until = -inf if settled else now + settings.time_to_report
        # Sidecars obey the last leader's messages until those are a lease old.
        binding_from = max(now + settings.lease, self._grace_until)
        self._allocator = PermitAllocator(name, scheduler_replicas, binding_from)
        # The last leader may have renewed any lease just before this one was elected.
        expiry = max(now + settings.lease, connected_since + settings.time_to_report)
        for record in stored:
            self.app(record.app).restore(record, expiry)

    @property
    def leading(self) -> bool:
        return not self._over and self._leadership.valid

    def app(self, identity: Identity) -> App:
        """Raises `Refused` for an app whose record is unreadable, so nothing overwrites it."""
        if identity not in self._apps:
            self._check_readable(identity)
            self._apps[identity] = App(identity, self.settings, self._grace_until)
        return self._apps[identity]

    def apps(self) -> list[App]:
        return list(self._apps.values())

    def table_of(self, identity: Identity) -> Table | None:
        """Raises `Refused` while it cannot tell an absent app from one that has yet to report."""
        self._check_readable(identity)
        app = self._apps.get(identity)
        if app and app.record:
            return app.record.table
        if self.clock.monotonic() < self._grace_until or (app and app.members):
            raise Refused("The app's sidecars are still reporting in.")
        return None

    def _check_readable(self, identity: Identity) -> None:
        if reason := self._unreadable.get(records.key_of(identity)):
            raise Refused(reason)

    def divide_limits(self, app: App) -> None:
        if self._allocator.rebalance(app.accounts, app.active, self.clock.monotonic()):
            self.notify(app.identity)

    def watch(self, identity: Identity, woken: asyncio.Event) -> None:
        self._watchers.setdefault(identity, {})[woken] = None

    def unwatch(self, identity: Identity, woken: asyncio.Event) -> None:
        del self._watchers[identity][woken]
        if not self._watchers[identity]:
            del self._watchers[identity]

    def notify(self, identity: Identity) -> None:
        for woken in self._watchers.get(identity, ()):
            woken.set()

    def replan(self) -> None:
        self._due.set()

    def end(self) -> None:
        self._over = True
        for identity in self._watchers:
            self.notify(identity)

    async def run(self) -> None:
        while True:
            self._due.clear()
            # A leader that was frozen would take every lease for lapsed.
            if self.leading:
                await self._store_plans()
                await self._settle()
            await wait_at_most(self.settings.check_period, self._due.wait())

    async def _store_plans(self) -> None:
        now, size = self.clock.monotonic(), 0
        plans: list[tuple[App, Record | None]] = []
        changes: list[Put | Delete] = []
        for app in list(self._apps.values()):
            if len(plans) == _BATCH_RECORDS or size > _BATCH_BYTES:
                self.replan()
                break
            self._expire(app, now)
            if record := app.plan(now, self._incarnation, self._leadership.revision):
                put = Put(records.key_of(app.identity), records.encode(record))
                size += len(put.key) + len(put.value)
                changes.append(put)
                plans.append((app, record))
            elif not app.members and app.record:
                changes.append(Delete(records.key_of(app.identity)))
                plans.append((app, None))
            elif not app.members and app.identity not in self._watchers:
                del self._apps[app.identity]
        if changes:
            await self._leadership.write(changes)
        for app, record in plans:
            app.stored(record)
            self.notify(app.identity)
            if record:
                self._table_changes.add()
                fields = {"version": record.table.version, "members": len(record.table.members)}
                log.info("placement changed", extra={"app": str(app.identity), **fields})

    def _expire(self, app: App, now: float) -> None:
        for member in app.expire(now):
            fields = {"app": str(app.identity), "address": member.address}
            log.warning("a sidecar lost its lease", extra=fields)
            self.notify(app.identity)

    async def _settle(self) -> None:
        """Tells later leaders that every sidecar with a lease is in a record."""
        if self._settled or self.clock.monotonic() < self._grace_until:
            return
        if all(app.record or not app.members for app in self._apps.values()):
            await self._leadership.write([Put(records.SETTLED_KEY, records.SETTLED)])
            self._settled = True
