"""The owner's side of delegating activities: a stream to each peer, and what was sent on it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError

from perdure.placement import Member
from perdure.randomness import Backoff
from perdure.together import until_one_ends
from perdure.transport import Stream, TransportError
from perdure.wire import peers_pb2 as wire
from perdure_sidecar.cluster.delegated_tokens import DelegatedTokens
from perdure_sidecar.cluster.hosting import HOST, Ref, from_wire, ref_of, to_wire
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.core.records import MAX_NAME_BYTES
from perdure_sidecar.runtime.activities.hosts import ActivityPort
from perdure_sidecar.runtime.activities.state import Run, Stage
from perdure_sidecar.runtime.context import Context

log = logging.getLogger(__name__)

LONGEST_RECONNECT_DELAY = 1.0


class _Link:
    def __init__(
        self,
        context: Context,
        activities: ActivityPort,
        roster: Roster,
        hosts_changed: Callable[[bool], None],
        follow: Callable[[Member, wire.HostReport], bool],
        host: Member,
    ) -> None:
        self._context = context
        self._activities = activities
        self._hosts_changed = hosts_changed
        self._roster = roster
        self._follow = follow
        self.host = host
        self.has_reported = False
        self.runs: dict[Ref, Run] = {}
        self.report = wire.HostReport()
        self._unsent: deque[Run] = deque()
        self.tokens = DelegatedTokens()
        self._sent = 0
        self._has_unsent = asyncio.Event()
        self.task = context.tasks.spawn_critical(self._keep_connected(), "hosting link")

    def has_room(self, name: str) -> bool:
        room = self.report.room
        return min(room, self.report.room_by_name.get(name, room)) > self._unreported

    def may_have(self, name: str) -> bool:
        """Whether it has a worker that is not known to lack the activity."""
        reports, name = self.report.worker_reports, name[:MAX_NAME_BYTES]
        return not reports or any(name not in worker.lacks_activities for worker in reports)

    @property
    def load(self) -> float:
        return (self.report.activities + self._unreported) / max(1, self.report.workers)

    @property
    def _unreported(self) -> int:
        return self._sent - self.report.received + len(self._unsent)

    def offer(self, run: Run) -> None:
        self.runs[ref_of(run)] = run
        self._unsent.append(run)
        self.tokens.unoffered.append((run.work.reserved or run.work.rate) if run.work else None)
        self._has_unsent.set()

    async def _keep_connected(self) -> None:
        roster, backoff = self._roster, self._context.backoff(LONGEST_RECONNECT_DELAY)
        while True:
            self._unsent.clear()
            self.tokens.settle_all()
            self._sent = 0
            greeting = wire.Greeting(
                owner_id=roster.member_id,
                host_id=self.host.id,
                outstanding=map(to_wire, self.runs),
            )
            try:
                async with roster.transport.stream(
                    self.host.address, HOST, expect=roster.identity
                ) as stream:
                    await stream.send(greeting.SerializeToString())
                    await until_one_ends(self._send_offers(stream), self._listen(stream, backoff))
            except (TransportError, DecodeError) as error:
                log.debug("no link to the sidecar at %s: %s", self.host.address, error)
            self.report, self.has_reported = wire.HostReport(), False
            self._follow(self.host, self.report)
            await asyncio.sleep(backoff.next())

    async def _listen(self, stream: Stream, backoff: Backoff) -> None:
        while True:
            self._take(wire.HostReport.FromString(await stream.receive()))
            backoff.reset()

    async def _send_offers(self, stream: Stream) -> None:
        while await self._has_unsent.wait():
            while self._unsent:
                run = self._unsent[0]
                request = await self._activities.request(run)
                self._unsent.popleft()
                bucket = self.tokens.unoffered.popleft()
                if bucket and request is None:
                    bucket.refund()
                elif bucket:
                    self.tokens.offered(self._sent, ref_of(run), bucket)
                if request is not None:
                    self._sent += 1
                    past = run.past if run.past.ByteSize() else None
                    offer = wire.Offer(past=past, has_token=bucket is not None)
                    await stream.send(request.SerializeToString() + offer.SerializeToString())
                # After a failed read, its next attempt may already have been offered here.
                elif self.runs.get(ref_of(run)) is run and run not in self._unsent:
                    del self.runs[ref_of(run)]
            self._has_unsent.clear()

    def _take(self, report: wire.HostReport) -> None:
        could_run, self.report = self._activities.can_run, report
        self.has_reported, joined = True, self._follow(self.host, report)
        self.tokens.settle(report)
        for ref in report.declined:
            if run := self._take_back(from_wire(ref)):
                self._activities.requeue(run)
        for ref in report.lost:
            if run := self._take_back(from_wire(ref)):
                self._activities.attempt_failed(run)
        self._hosts_changed(joined or (self._activities.can_run and not could_run))

    def _take_back(self, ref: Ref) -> Run | None:
        run = self.runs.pop(ref, None)
        return run if run and run.stage is Stage.REMOTE else None


class Delegating:
    """Sends activities to the least loaded replica that has room. `Replica` owns it.

    A broken stream changes nothing about where an activity runs. It comes back only when its host
    says that it does not have it, or when that host has lost its lease.
    """

    def __init__(
        self,
        context: Context,
        activities: ActivityPort,
        roster: Roster,
        hosts_changed: Callable[[bool], None],
        follow: Callable[[Member, wire.HostReport], bool],
    ) -> None:
        self._context = context
        self._activities = activities
        self._new_link = partial(_Link, context, activities, roster, hosts_changed, follow)
        self._follow = follow
        self._roster = roster
        self._links: dict[str, _Link] = {}

    @property
    def has_worker(self) -> bool:
        return any(link.report.workers for link in self._links.values())

    @property
    def has_heard_from_all(self) -> bool:
        links = self._links
        return all(i in links and links[i].has_reported for i in self._roster.peers)

    def delegate(self, run: Run, load: float, *, needs_code: bool) -> bool:
        roomy = (
            link
            for link in self._links.values()
            if link.has_room(run.name) and link.load < load
            if not needs_code or link.may_have(run.name)
        )
        link = min(roomy, key=lambda link: link.load, default=None)
        if link:
            link.offer(run)
        return link is not None

    def is_with(self, run: Run, member_id: str) -> bool:
        link = self._links.get(member_id)
        is_there = link is not None and link.runs.get(ref_of(run)) is run
        return is_there and run.stage is Stage.REMOTE

    def run_ended(self, run: Run) -> None:
        for link in self._links.values():
            link.runs.pop(ref_of(run), None)

    def follow_roster(self) -> None:
        peers = self._roster.peers
        for member_id in [i for i in self._links if i not in peers]:
            link = self._links.pop(member_id)
            link.task.cancel()
            link.tokens.settle_all()
            self._follow(link.host, wire.HostReport())
            for run in link.runs.values():
                if run.stage is Stage.REMOTE:
                    self._context.metrics.drives.add("janitor_redispatched")
                    self._activities.restart(run)
        for member_id, member in peers.items():
            if member_id not in self._links:
                self._links[member_id] = self._new_link(member)
