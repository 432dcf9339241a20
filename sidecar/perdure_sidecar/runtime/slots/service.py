"""Connects the commits of this sidecar's instances with the allocators, wherever those run."""

import asyncio
from contextlib import suppress

from perdure.instants import seconds_between
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import slots, starts
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.policy import MaxRunning
from perdure_sidecar.core.starts import Ticket
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.runtime.slots.allocator import SlotAllocator

MAX_REPORTS = 2000
"""In one command. Past it, the allocator is asked to read the store instead."""


class Slots:
    """Runs a `SlotAllocator` for each `maxRunning` whose row this sidecar owns, and reports to all.

    `Engine` tells it of commits, edits and changes of ownership, and `LocalHandler` gives it the
    reports of other sidecars. A report that is lost delays a start until the allocator next reads
    the store, and never lets too many run.
    """

    def __init__(self, context: Context, router: Router) -> None:
        self._context = context
        self._router = router
        self._allocators: dict[str, SlotAllocator] = {}
        self._unsent: dict[str, st.Slots] = {}
        context.metrics.before_scrape(self._measure)

    @property
    def is_busy(self) -> bool:
        """Whether a queued workflow may be about to start."""
        return bool(self._unsent) or any(each.is_busy for each in self._allocators.values())

    def allocator_of(self, glob: str) -> SlotAllocator | None:
        """None if another sidecar runs it."""
        return self._allocators.get(slots.row_id(glob))

    def reconsider(self, *, read_again: bool) -> None:
        """After an edit, or a takeover from a sidecar that may have died with reports unsent."""
        context = self._context
        limits: dict[str, MaxRunning] = {}
        for entry in context.settings.policy.workflow_policies:
            if entry.max_running:
                limits.setdefault(slots.row_id(entry.max_running.glob), entry.max_running)
        for row_id in [i for i in self._allocators if i not in limits or not context.owns(i)]:
            self._allocators.pop(row_id).stop()
        for row_id, limit in limits.items():
            if row_id not in self._allocators and context.owns(row_id):
                self._allocators[row_id] = SlotAllocator(context, self._router, limit)
                continue
            if row_id in self._allocators:
                self._allocators[row_id].limit = limit
            if read_again:
                self._next_command(row_id).read_again = True

    def committed(self, before: Instance | None, after: Instance | None) -> None:
        state = after if after and after.live else before
        was = starts.standing(before.header) if before else st.Slots.ENDED
        now = starts.standing(after.header) if after else st.Slots.ENDED
        if state is None or now in (was, st.Slots.RUNNING):
            return
        policy = self._context.settings.policy
        if limit := starts.limit_of(policy, state.summary.name, state.header):
            unsent = self._next_command(slots.row_id(limit.glob))
            if len(unsent.reports) < MAX_REPORTS:
                ticket = Ticket.of(state.summary, state.header)
                unsent.reports.add(**ticket._asdict(), standing=now)
            else:
                unsent.read_again = True

    def take(self, row_id: str, command: st.Slots) -> st.Reply:
        """With no allocator yet, there is nothing to do: one begins by reading the store."""
        reply = st.Reply()
        if allocator := self._allocators.get(row_id):
            for report in command.reports:
                allocator.report(Ticket(report.created_at, report.instance_id), report.standing)
            if command.read_again:
                allocator.read_again()
            if command.HasField("asks"):
                ticket = Ticket(command.asks.created_at, command.asks.instance_id)
                reply.place.CopyFrom(allocator.place_of(ticket))
        return reply

    async def place_of(self, instance: Instance) -> st.Place | None:
        """Where a queued instance stands, if its allocator answers."""
        policy = self._context.settings.policy
        limit = starts.limit_of(policy, instance.summary.name, instance.header)
        if limit and instance.header.queued:
            asks = st.Slots.Report(**Ticket.of(instance.summary, instance.header)._asdict())
            command = self._command(slots.row_id(limit.glob), st.Slots(asks=asks))
            with suppress(WorkflowError):
                reply = await self._router.send(command, timeout=0)
                return reply.place if reply.HasField("place") else None
        return None

    def _command(self, row_id: str, body: st.Slots) -> st.Command:
        app_id = self._context.settings.policy.app_id
        return st.Command(app_id=app_id, instance_id=row_id, slots=body)

    def _next_command(self, row_id: str) -> st.Slots:
        if row_id not in self._unsent:
            self._unsent[row_id] = st.Slots()
            self._context.tasks.spawn(self._send(row_id), "slot reports")
        return self._unsent[row_id]

    async def _send(self, row_id: str) -> None:
        backoff = self._context.backoff()
        try:
            while (body := self._unsent[row_id]).ByteSize():
                self._unsent[row_id] = st.Slots()
                try:
                    await self._router.send(self._command(row_id, body))
                except WorkflowError as error:
                    self._context.log.report("cannot report to a maxRunning", error)
                    self._unsent[row_id] = st.Slots(read_again=True)
                    await asyncio.sleep(backoff.next())
        finally:
            del self._unsent[row_id]

    def _measure(self) -> None:
        metrics, now = self._context.metrics, self._context.clock.now()
        gauges = metrics.of_max_running
        for gauge in gauges:
            gauge.clear()
        for allocator in self._allocators.values():
            queue, (glob, limit) = allocator.queue, allocator.limit
            waited = seconds_between(queue.oldest[0].created_at, now) if queue.oldest else 0
            values = limit, len(allocator.holders), len(queue), max(0, waited)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.set(value, glob)
