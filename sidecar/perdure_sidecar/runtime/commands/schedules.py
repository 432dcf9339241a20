"""What clients can ask of schedules."""

import asyncio
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from perdure.instants import Instant, after
from perdure.wire import schedules_pb2 as sc
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import intake, receipts, schedule_ids, schedule_index, schedules
from perdure_sidecar.core.errors import (
    InvalidRequest,
    TooLarge,
    Unavailable,
    Unsupported,
    WorkflowError,
)
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.records import Section
from perdure_sidecar.core.restore import restore
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.reconcile.schedules import report_damage
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.stores.protocol import StoreUnavailable

UPCOMING = 5
READS_AT_ONCE = 16
MAX_PAGE_BYTES = 2 << 20
"""Half of what a gRPC client receives by default."""
LAST_RUN_TIMEOUT_SECONDS = 2.0
TRIGGER_TIMEOUT_SECONDS = 5.0


class Schedule(NamedTuple):
    """A schedule as `ScheduleClient` read it. A damaged one has only a name in its definition."""

    definition: sc.Definition
    progress: sc.Progress
    state: Literal["ACTIVE", "PAUSED", "COMPLETED", "FAILED"]
    problem: str = ""
    upcoming: Sequence[Instant] = ()
    undelivered: Sequence[str] = ()
    """The IDs of the runs whose starts have yet to be answered."""
    last_run: pb.WorkflowState | None = None
    """None if it has been purged, or cannot be read now."""


@dataclass(eq=False, repr=False)
class ScheduleClient:
    """What a client can ask of this app's schedules. `api/` gets it from `Engine.schedules`.

    A change goes to the owner of the schedule's row, and returns once it is durable. Reads go to
    the store. A refusal is raised as a `WorkflowError`.
    """

    _context: Context
    _router: Router
    _peers: Peers

    async def create(self, definition: sc.Definition, overwrite: bool) -> None:
        context, spec = self._context, definition.spec
        spec.ClearField("status")
        intake.admit(spec)
        schedules.check(definition, context.settings.policy, context.clock.now())
        await self._peers.require("schedule")
        change = sc.Change(create=sc.Change.Create(definition=definition, overwrite=overwrite))
        command = self._command(spec.name, change)
        # It must expire before its name can leave the index again, so the time counts from now.
        command.receipt = context.new_id()
        command.expires_at = after(context.clock.now(), receipts.COMMAND_LIFETIME)
        await self._add_to_index(spec.name)
        await self._send(command)

    async def delete(self, name: str) -> None:
        await self._send(self._command(name, sc.Change(delete=sc.Change.Empty())))

    async def pause(self, name: str) -> None:
        await self._send(self._command(name, sc.Change(pause=sc.Change.Empty())))

    async def resume(self, name: str) -> None:
        await self._send(self._command(name, sc.Change(resume=sc.Change.Empty())))

    async def trigger(self, name: str) -> str:
        """Starts a run now. It waits a moment for the run to exist, as callers go on to read it."""
        command = self._command(name, sc.Change(trigger=sc.Change.Empty()))
        run_id, backoff = (await self._send(command)).run_id, self._context.backoff(0.25)
        with suppress(TimeoutError, Unavailable):  # The run starts whatever happens to the wait.
            async with asyncio.timeout(TRIGGER_TIMEOUT_SECONDS):
                while run_id in _undelivered(await self._load(command.instance_id)):  # noqa: ASYNC110
                    await asyncio.sleep(backoff.next())
        return run_id

    async def get(self, name: str) -> Schedule:
        schedule_ids.check_name(name)
        if (schedule := await self._read(name)) is None:
            raise schedules.not_found(name)
        return schedule

    async def page(self, size: int, token: str | None) -> tuple[list[Schedule], str | None]:
        """In order of name. A page also ends once it is large, and a `size` of 0 sets no limit."""
        try:
            schedule_ids.check_name(token or "-")
        except InvalidRequest:
            raise InvalidRequest(
                "The continuation token is not one that this sidecar gave. List again without it."
            ) from None
        names = sorted((await self._index()).schedule_names)
        page, taken = list[Schedule](), 0
        for first in range(bisect_right(names, token or ""), len(names), READS_AT_ONCE):
            found = await asyncio.gather(*map(self._read, names[first : first + READS_AT_ONCE]))
            for schedule in filter(None, found):
                taken += schedule.definition.ByteSize()
                taken += schedule.last_run.ByteSize() if schedule.last_run else 0
                if page and (len(page) == size or taken > MAX_PAGE_BYTES):
                    return page, page[-1].definition.spec.name
                page.append(schedule)
        return page, None

    def _command(self, name: str, change: sc.Change) -> st.Command:
        schedule_ids.check_name(name)
        app_id = self._context.settings.policy.app_id
        return st.Command(app_id=app_id, instance_id=schedule_ids.row_id(name), schedule=change)

    async def _send(self, command: st.Command) -> st.Reply:
        reply = await self._router.send(command)
        receipts.raise_refusal(reply)
        return reply

    async def _add_to_index(self, name: str) -> None:
        command = st.Command(
            app_id=self._context.settings.policy.app_id,
            instance_id=schedule_ids.INDEX_ID,
            schedule_index=sc.IndexChange(add=name),
        )
        try:
            await self._send(command)
        except TooLarge:
            command.schedule_index.remove.update(await self._stale_names())
            await self._send(command)

    async def _stale_names(self) -> dict[str, Instant]:
        settled = schedule_index.settled(await self._index(), self._context.clock.now())
        names, stale = list(settled), {}
        for first in range(0, len(names), READS_AT_ONCE):
            some = names[first : first + READS_AT_ONCE]
            for name, exists in zip(
                some, await asyncio.gather(*map(self._exists, some)), strict=True
            ):
                if not exists:
                    stale[name] = settled[name]
        return stale

    async def _exists(self, name: str) -> bool:
        try:
            return _holds_schedule(await self._load(schedule_ids.row_id(name)))
        except Unsupported:
            return True

    async def _index(self) -> st.Header:
        row = await self._load(schedule_ids.INDEX_ID)
        if row and row.damage:
            raise schedule_index.damaged(row.header)
        return row.header if row else st.Header()

    async def _load(self, row_id: str) -> Instance | None:
        try:
            snapshot = await self._context.store.load(row_id, tuple(Section))
        except StoreUnavailable as error:
            raise Unavailable(str(error)) from error
        return restore(snapshot) if snapshot else None

    async def _read(self, name: str) -> Schedule | None:
        unread = sc.Definition(spec=pb.WorkflowSchedule(name=name))
        try:
            row = await self._load(schedule_ids.row_id(name))
        except Unsupported:
            problem = f"A newer release stored schedule {name!r}. Upgrade this sidecar."
            return Schedule(unread, sc.Progress(), "FAILED", problem)
        if row is None or not _holds_schedule(row):
            return None
        progress = row.header.schedule
        if row.damage:
            report_damage(self._context, row)
            return Schedule(unread, progress, "FAILED", schedules.damage_of(name, row.damage))
        definition = sc.Definition.FromString(row.details[Detail.SCHEDULE])
        try:
            upcoming = list(islice(schedules.upcoming(definition, progress), UPCOMING))
        except InvalidRequest as error:
            return Schedule(definition, progress, "FAILED", str(error))
        return Schedule(
            definition,
            progress,
            "ACTIVE" if upcoming else "PAUSED" if progress.HasField("next_at") else "COMPLETED",
            progress.problem,
            upcoming,
            _undelivered(row),
            await self._state_of(progress.last_run),
        )

    async def _state_of(self, run: sc.Run) -> pb.WorkflowState | None:
        if not run.instance_id:
            return None
        command = st.Command(app_id=run.app_id, instance_id=run.instance_id)
        command.read.payloads = True
        with suppress(TimeoutError, WorkflowError):
            async with asyncio.timeout(LAST_RUN_TIMEOUT_SECONDS):
                reply = await self._router.send(command, timeout=0)
            if reply.HasField("state"):
                reply.state.ClearField("input")
                return reply.state
        return None


def _holds_schedule(row: Instance | None) -> bool:
    """One whose header cannot be read may hold one."""
    return row is not None and (row.header.HasField("schedule") or row.header.guessed)


def _undelivered(row: Instance | None) -> list[str]:
    return [message.instance_id for message in row.outbox.values()] if row else []
