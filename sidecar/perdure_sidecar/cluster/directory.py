"""Where the other apps of this namespace run, as the scheduler last said."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from perdure.placement import Member, Membership, Table, shard_of
from perdure.transport import TransportError
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.peers import AppAbsent, OwnerUnreachable

MAX_APPS = 1000
SHORTEST_LOOKUP_INTERVAL = 0.25
"""Seconds. A table is kept until it proves wrong, so calls go on while the schedulers are down."""


@dataclass(slots=True)
class _Entry:
    table: Table | None = None
    absent: bool = False
    suspect: bool = True
    asked_at: float = -inf
    lookup: asyncio.Task[None] | None = None


class Directory:
    """Finds the sidecar of another app that owns an instance. `Forwarding` asks it.

    It keeps each app's placement table until a call by it fails, so calls between apps go on while
    the schedulers are down.
    """

    def __init__(self, context: Context, membership: Membership) -> None:
        self._membership = membership
        self._context = context
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    async def owner(self, app_id: str, instance_id: str) -> Member:
        entry = self._entry(app_id)
        if entry.suspect and (lookup := self._refresh(app_id, entry)):
            await asyncio.wait([lookup])
        if entry.absent:
            raise AppAbsent(
                f"No sidecar of app {app_id!r} is running in namespace "
                f"{self._context.settings.policy.namespace!r}. Start it, or correct the app ID."
            )
        owner = entry.table.owners[shard_of(instance_id)] if entry.table else None
        if owner is None:
            entry.suspect = True
            raise OwnerUnreachable(f"no scheduler has said where app {app_id!r} runs")
        return owner

    def suspect(self, app_id: str) -> None:
        self._entry(app_id).suspect = True

    def is_absent(self, app_id: str) -> bool:
        entry = self._entry(app_id)
        if entry.absent:
            self._refresh(app_id, entry)
        return entry.absent

    def _entry(self, app_id: str) -> _Entry:
        entry = self._entries.setdefault(app_id, _Entry())
        self._entries.move_to_end(app_id)
        if len(self._entries) > MAX_APPS:
            self._entries.popitem(last=False)
        return entry

    def _refresh(self, app_id: str, entry: _Entry) -> asyncio.Task[None] | None:
        rested = self._context.clock.monotonic() - entry.asked_at >= SHORTEST_LOOKUP_INTERVAL
        if entry.lookup is None and rested:
            entry.lookup = self._context.tasks.spawn(self._look_up(app_id, entry), "lookup")
        return entry.lookup

    async def _look_up(self, app_id: str, entry: _Entry) -> None:
        try:
            entry.table = await self._membership.look_up(app_id)
            entry.absent = entry.suspect = entry.table is None
        except TransportError:
            entry.suspect = entry.table is None
        finally:
            entry.lookup, entry.asked_at = None, self._context.clock.monotonic()
