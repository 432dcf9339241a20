"""Gives out the slots of one `maxRunning`, oldest workflow first.

Two rules keep the limit, however many sidecars believe that they do this. A workflow is told to
start only after its slot is committed, under the fence of the row that lists the holders. A slot is
freed only once its workflow's end has been committed, which nothing can undo.

Reports from the instances' owners make it prompt. They can be lost, so it also reads the store.
"""

import asyncio
from collections import deque
from typing import TypeAlias

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import slots, starts
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import NoSuchInstance, Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.policy import MaxRunning
from perdure_sidecar.core.records import Section, Summary
from perdure_sidecar.core.restore import intact_header, restore
from perdure_sidecar.core.starts import Ticket
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import live_rows, read_snapshot
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.stores.protocol import Conflict

ADMITS_AT_ONCE = 64
ROWS_PER_INTERVAL = 100_000
"""A listing of more rows than this is repeated less often, in proportion."""
ENDS_REMEMBERED = 64
"""For the estimate of how long a workflow will wait."""

Reports: TypeAlias = dict[Ticket, "st.Slots.Standing.ValueType"]


class SlotAllocator:
    """Admits the workflows under one `maxRunning`, and never more of them than it allows.

    `Slots` runs one on the sidecar that owns the limit's row. It keeps the holders and the head of
    the queue in memory, and reads both again after any failure.
    """

    def __init__(self, context: Context, router: Router, limit: MaxRunning) -> None:
        self._context = context
        self._router = router
        self.limit = limit
        self._id = slots.row_id(limit.glob)
        self._row: Instance | None = None
        self.holders: dict[Ticket, None] = {}
        self.queue = slots.Queue()
        self._reports: Reports = {}
        self._must_read = True
        self._rows_read = 0
        self._woken = asyncio.Event()
        self._admitting: dict[Ticket, None] = {}
        self._sends = asyncio.Semaphore(ADMITS_AT_ONCE)
        self._ends: deque[float] = deque(maxlen=ENDS_REMEMBERED)
        self._stopped = False
        self._resting = False
        self._task = context.tasks.spawn_critical(self._run(), "maxRunning")

    @property
    def is_busy(self) -> bool:
        return not self._resting or self._woken.is_set() or bool(self._admitting)

    def stop(self) -> None:
        self._stopped = True
        self._task.cancel()

    def read_again(self) -> None:
        self._must_read = True
        self._woken.set()

    def report(self, ticket: Ticket, standing: "st.Slots.Standing.ValueType") -> None:
        if len(self._reports) < slots.WINDOW:
            self._reports[ticket] = standing
        else:
            self._must_read = True
        self._woken.set()

    def place_of(self, ticket: Ticket) -> st.Place:
        ahead = self.queue.ahead_of(ticket)
        place = st.Place(running=len(self.holders), ahead=ahead, has_slot=ticket in self.holders)
        place.or_more = ahead == len(self.queue.oldest) and self.queue.behind > 0
        if len(self._ends) > 1:
            elapsed = self._context.clock.monotonic() - self._ends[0]
            place.seconds = (ahead + 1) * elapsed / len(self._ends)
        return place

    async def _run(self) -> None:
        context, backoff = self._context, self._context.backoff()
        loop, timer = asyncio.get_running_loop(), None
        while True:
            self._woken.clear()
            try:
                must_read, self._must_read = self._must_read, False
                await self._allocate(*(await self._read() if must_read else ([], [], [])))
            except Exception as error:
                if not isinstance(error, Conflict):
                    context.log.report("cannot start workflows under maxRunning", error)
                self._must_read = True
                await asyncio.sleep(backoff.next())
                continue
            backoff.reset()
            if must_read:
                if timer:
                    timer.cancel()
                intervals = max(1, self._rows_read / ROWS_PER_INTERVAL)
                delay = intervals * context.settings.periods.sweep_interval
                timer = loop.call_later(delay, self.read_again)
            self._resting = True
            await self._woken.wait()
            self._resting = False

    async def _read(self) -> tuple[list[Ticket], list[Ticket], list[Ticket]]:
        """Returns those that run without a slot, those that hold one and have ended, and those
        that hold one and have yet to be told."""
        store = self._context.store
        snapshot = await store.load(self._id, tuple(Section))
        self._row = restore(snapshot) if snapshot else None
        self.holders = dict.fromkeys(slots.holders_of(self._row))
        unseen, unlisted, untold = dict(self.holders), dict[Ticket, None](), []
        oldest, waiting = deque[Ticket](maxlen=slots.WINDOW), 0
        self._rows_read = 0
        async for page in live_rows(store, self.limit.glob):
            self._rows_read += len(page)
            for row in page:
                if (header := intact_header(row)) is None or not self._covers(row, header):
                    continue
                ticket, standing = Ticket.of(row, header), starts.standing(header)
                if ticket in self.holders:
                    unseen.pop(ticket, None)
                    if header.queued:
                        untold.append(ticket)
                elif standing == st.Slots.RUNNING:  # It began before the limit was set.
                    unlisted[ticket] = None
                elif standing == st.Slots.WAITING:
                    oldest.append(ticket)
                    waiting += 1
        self.queue = slots.Queue(oldest, waiting)
        # One that continued as new during the listing may have been missed by it.
        gone = [ticket for ticket in unseen if await self._has_gone(ticket)]
        return list(unlisted), gone, untold

    def _covers(self, row: Summary, header: st.Header) -> bool:
        limit = starts.limit_of(self._context.settings.policy, row.name, header)
        return limit is not None and limit.glob == self.limit.glob

    async def _has_gone(self, ticket: Ticket) -> bool:
        snapshot = await read_snapshot(self._context.store, ticket.instance_id, ())
        if snapshot is None:
            return True
        row, header = snapshot.summary, intact_header(snapshot.summary)
        if header is None:
            return False  # It may be running, and goes on once its row is repaired.
        is_same = Ticket.of(row, header) == ticket and self._covers(row, header)
        return not is_same or starts.standing(header) == st.Slots.ENDED

    async def _allocate(
        self, unlisted: list[Ticket], gone: list[Ticket], untold: list[Ticket]
    ) -> None:
        self.holders |= dict.fromkeys(unlisted)
        reports, self._reports = self._reports | dict.fromkeys(gone, st.Slots.ENDED), {}
        freed = []
        for ticket, standing in reports.items():
            if ticket in self.holders:
                if standing == st.Slots.ENDED:
                    del self.holders[ticket]
                    freed.append(ticket)
                    self._ends.append(self._context.clock.monotonic())
            elif standing == st.Slots.WAITING:
                self.queue.add(ticket)
            else:
                self.queue.discard(ticket)
        granted = self.queue.take(self.limit.limit - len(self.holders))
        self.holders |= dict.fromkeys(granted)
        taken = [ticket for ticket in (*unlisted, *granted) if ticket in self.holders]
        if taken or freed:
            await self._commit(taken, freed)
        for ticket in (*reversed(untold), *granted):
            if ticket not in self._admitting:
                self._admitting[ticket] = None
                self._context.tasks.spawn(self._admit(ticket), "admit", self.read_again)
        if self.queue.behind and not self.queue.oldest:
            self.read_again()

    async def _commit(self, taken: list[Ticket], freed: list[Ticket]) -> None:
        context = self._context
        now, policy = context.clock.now(), context.settings.policy
        draft = Draft(self._id, self._row, now=now, policy=policy, new_id=context.new_id)
        slots.record(draft, taken, freed)
        row, write = draft.seal()
        if row or write.expected:
            await context.store.commit(write)
        self._row = row

    async def _admit(self, ticket: Ticket) -> None:
        context, backoff = self._context, self._context.backoff()
        command = st.Command(app_id=context.settings.policy.app_id, instance_id=ticket.instance_id)
        command.admit.created_at = ticket.created_at
        try:
            while ticket in self.holders and not self._stopped:
                try:
                    async with self._sends:
                        reply = await self._router.send(command, timeout=0)
                except Exception as error:
                    if not isinstance(error, Unavailable):
                        context.log.report("cannot start a workflow", error, ticket.instance_id)
                    await asyncio.sleep(backoff.next())
                    continue
                if reply.error == NoSuchInstance.__name__:
                    self.report(ticket, st.Slots.ENDED)
                return
        finally:
            del self._admitting[ticket]
