"""The host's side of delegating: runs other sidecars' activities, and reports how full it is."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from perdure.together import until_one_ends
from perdure.transport import Handlers, Identity, Stream, TransportError
from perdure.wire import peers_pb2 as wire
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.activities.hosts import ActivityPort
from perdure_sidecar.runtime.activities.state import Run, Stage

HOST = "sidecar.Host"

REPORT_INTERVAL = 0.05

Ref: TypeAlias = tuple[str, TaskKey]


def ref_of(run: Run) -> Ref:
    return run.instance_id, run.key


def to_wire(ref: Ref) -> wire.TaskRef:
    return wire.TaskRef(instance_id=ref[0], execution_id=ref[1][0], task_id=ref[1][1])


def from_wire(ref: wire.TaskRef) -> Ref:
    return ref.instance_id, TaskKey(ref.execution_id, ref.task_id)


@dataclass(slots=True)
class _Session:
    hosted: dict[Ref, None] = field(default_factory=dict)
    unsent: list[Run] = field(default_factory=list)
    """The owner holds a token for each, until it hears that a worker has been sent it."""
    report: wire.HostReport = field(default_factory=wire.HostReport)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Hosting:
    """Serves the stream on which another replica delegates activities here. `Replica` owns it.

    It accepts an activity only from the instance's owner, and only if a worker has room at once.
    The owner is told of each one that was declined or lost.
    """

    def __init__(self, activities: ActivityPort, roster: Roster, handlers: Handlers) -> None:
        self._activities = activities
        self._roster = roster
        self._sessions: dict[str, _Session] = {}
        handlers.add_stream(HOST, self._serve)

    def load_changed(self) -> None:
        for session in self._sessions.values():
            session.changed.set()

    def run_ended(self, run: Run, resolved: bool) -> None:
        ref = ref_of(run)
        for session in self._sessions.values():
            if ref in session.hosted:
                del session.hosted[ref]
                if not resolved:
                    session.report.lost.append(to_wire(ref))
                    session.changed.set()

    async def _serve(self, stream: Stream, caller: Identity | None) -> None:
        greeting = wire.Greeting.FromString(await stream.receive())
        self._roster.admit(caller, greeting.host_id)
        owner_id, session = greeting.owner_id, _Session()
        self._sessions[owner_id] = session
        for ref in greeting.outstanding:
            if self._has(from_wire(ref)):
                session.hosted[from_wire(ref)] = None
            else:
                session.report.lost.append(ref)
        try:
            with suppress(TransportError):
                await until_one_ends(
                    self._report(stream, session), self._take_offers(stream, owner_id, session)
                )
        finally:
            if self._sessions.get(owner_id) is session:
                del self._sessions[owner_id]
            # The owner now counts their tokens as spent, so a later hand-over could pass the rate.
            for run in filter(self._is_unsent, session.unsent):
                self._activities.attempt_failed(run)

    def _is_unsent(self, run: Run) -> bool:
        is_running = run.stage is Stage.RUNNING and self._activities.is_current(run)
        return is_running and run.work is not None and not run.work.sent

    async def _take_offers(self, stream: Stream, owner_id: str, session: _Session) -> None:
        # Once a newer stream has been told what is here, an older one may add nothing.
        while (raw := await stream.receive()) and self._sessions.get(owner_id) is session:
            self._consider(owner_id, session, raw)

    def _has(self, ref: Ref) -> bool:
        run = self._activities.runs_of(ref[0]).get(ref[1])
        return run is not None and run.is_here

    def _consider(self, sender_id: str, session: _Session, raw: bytes) -> None:
        request, offer = pb.ActivityRequest.FromString(raw), wire.Offer.FromString(raw)
        instance = request.workflowInstance
        ref = instance.instanceId, TaskKey(instance.executionId.value, request.taskId)
        owner = self._roster.owner_of(instance.instanceId)
        # Claims were written when the owner changed. One taken from the old owner would have none.
        if owner and owner.id == sender_id and (run := self._activities.host(request, offer.past)):
            session.hosted[ref] = None
            if offer.has_token:
                session.unsent.append(run)
        else:
            session.report.declined.append(to_wire(ref))
        session.report.received += 1
        session.changed.set()

    async def _report(self, stream: Stream, session: _Session) -> None:
        while True:
            session.changed.clear()
            report = session.report
            session.report = wire.HostReport(received=report.received)
            self._activities.describe_load(report)
            if session.unsent:
                session.unsent = list(filter(self._is_unsent, session.unsent))
                report.unsent.extend(to_wire(ref_of(run)) for run in session.unsent)
                session.changed.set()
            await stream.send(report.SerializeToString())
            await asyncio.sleep(REPORT_INTERVAL)
            await session.changed.wait()
