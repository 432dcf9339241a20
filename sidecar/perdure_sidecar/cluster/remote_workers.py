"""Lets an instance's owner use another replica's worker for a turn that its own cannot take."""

import asyncio
from dataclasses import dataclass

from perdure.placement import Member
from perdure.transport import Handlers, Identity, TransportError
from perdure.wire import peers_pb2 as wire
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.missing_names import MissingNames
from perdure_sidecar.runtime.dispatch.workers import Worker
from perdure_sidecar.runtime.engine import Engine

TURN = "sidecar.Turn"
SLOTS = "sidecar.Slots"

TURN_TIMEOUT_SECONDS = 600.0
SLOTS_TIMEOUT_SECONDS = 2.0


@dataclass(slots=True)
class _Known:
    host: Member
    worker: Worker
    calls: dict[asyncio.Task[None], None]


class RemoteWorkers:
    """Mirrors the workers that other replicas report, and serves this sidecar's to them.

    `Replica` owns it, and `Delegating` passes it each report. A remote turn carries the whole
    history, and only the owner commits its answer.
    """

    def __init__(
        self, context: Context, engine: Engine, roster: Roster, handlers: Handlers
    ) -> None:
        self._context = context
        self._engine = engine
        self._roster = roster
        self._known: dict[str, dict[str, _Known]] = {}
        handlers.add_unary(TURN, self._take_turn)
        handlers.add_unary(SLOTS, self._take_query)

    def follow(self, host: Member, report: wire.HostReport) -> bool:
        """Brings one replica's workers up to date. Returns whether any of them is new."""
        before, known, joined = self._known.pop(host.id, {}), {}, False
        for each in report.worker_reports:
            joined |= each.id not in before
            known[each.id] = before.pop(each.id) if each.id in before else self._connect(host, each)
            worker = known[each.id].worker
            worker.deaf_since = 0.0 if each.deaf else None
            worker.missing_workflows = MissingNames(each.lacks_workflows)
            worker.missing_activities = MissingNames(each.lacks_activities)
        if known:
            self._known[host.id] = known
        for gone in before.values():
            gone.worker.close()
            for call in gone.calls:
                call.cancel()
        return joined

    async def slot_holders(self, query: wire.SlotQuery) -> list[wire.SlotHolders.Holder]:
        async def ask(member: Member) -> list[wire.SlotHolders.Holder]:
            query.member_id = member.id
            try:
                raw = await self._roster.call(
                    member, SLOTS, query.SerializeToString(), SLOTS_TIMEOUT_SECONDS
                )
            except TransportError:
                return []
            return list(wire.SlotHolders.FromString(raw).holders)

        answers = await asyncio.gather(*map(ask, self._roster.peers.values()))
        return [holder for holders in answers for holder in holders]

    def _connect(self, host: Member, report: wire.WorkerReport) -> _Known:
        known = _Known(host, self._engine.connect_remote_worker(report.id, report.user_agent), {})
        self._context.tasks.spawn_critical(self._send_items(known), "remote worker")
        return known

    async def _send_items(self, known: _Known) -> None:
        while item := await known.worker.next_item():
            call = self._context.tasks.spawn(self._ask(known, item), "remote turn")
            known.calls[call] = None
            call.add_done_callback(known.calls.pop)

    async def _ask(self, known: _Known, item: bytes) -> None:
        host, token = known.host, pb.WorkItem.FromString(item).completionToken
        if (work := known.worker.assigned.get(token)) is None:
            return
        request = wire.RemoteTurn(
            member_id=host.id,
            worker_id=known.worker.id,
            name=work.name,
            instance_id=work.instance_id,
            item=item,
        )
        answer = wire.RemoteAnswer()
        try:
            raw = await self._roster.call(
                host, TURN, request.SerializeToString(), TURN_TIMEOUT_SECONDS
            )
            answer.ParseFromString(raw)
        except TransportError as error:
            self._context.log.report("cannot send a turn to another replica", str(error))
        finally:
            if not answer.HasField("response"):
                known.worker.drop(work)
        if answer.HasField("response"):
            answer.response.completionToken = token
            await self._engine.turn_answered(answer.response, peer="")

    async def _take_turn(self, raw: bytes, caller: Identity | None) -> bytes:
        request = wire.RemoteTurn.FromString(raw)
        self._roster.admit(caller, request.member_id)
        return (await self._engine.host_turn(request)).SerializeToString()

    async def _take_query(self, raw: bytes, caller: Identity | None) -> bytes:
        query = wire.SlotQuery.FromString(raw)
        self._roster.admit(caller, query.member_id)
        return self._engine.slot_holders(query).SerializeToString()
