"""Asks the app's other replicas about their workers and queues, and answers them."""

import asyncio

from perdure.placement import Member
from perdure.transport import Handlers, Identity, TransportError, UnknownMethod
from perdure.wire.peers_pb2 import ReplicaUse, UseQuery
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.runtime.engine import Engine

USE = "sidecar.Use"
USE_TIMEOUT_SECONDS = 2.0

_TOO_OLD = "It is of an older release, which does not report this. Upgrade it."
_NO_TABLE = "No scheduler has told this sidecar of the app's other replicas. Check the schedulers."


class Uses:
    """Carries `Usage`'s questions between the replicas of an app. `Replica` owns it.

    It asks all replicas at once. One that does not answer in time is reported with the cause.
    """

    def __init__(self, engine: Engine, roster: Roster, handlers: Handlers) -> None:
        self._engine = engine
        self._roster = roster
        handlers.add_unary(USE, self._take_query)

    async def with_others(self, own: ReplicaUse, behind: str) -> list[ReplicaUse]:
        roster = self._roster
        if roster.table is None:
            return [own, ReplicaUse(problem=_NO_TABLE)]
        own.address = next(
            (m.address for m in roster.table.members if m.id == roster.member_id), ""
        )
        return [own, *await asyncio.gather(*(self._ask(m, behind) for m in roster.peers.values()))]

    async def _ask(self, member: Member, behind: str) -> ReplicaUse:
        query = UseQuery(member_id=member.id, behind=behind).SerializeToString()
        use = ReplicaUse()
        try:
            use.ParseFromString(await self._roster.call(member, USE, query, USE_TIMEOUT_SECONDS))
        except UnknownMethod:
            use.problem = _TOO_OLD
        except TransportError as error:
            use.problem = f"It did not answer: {str(error).rstrip('.')}. Check its log."
        use.address = member.address
        return use

    async def _take_query(self, raw: bytes, caller: Identity | None) -> bytes:
        query = UseQuery.FromString(raw)
        self._roster.admit(caller, query.member_id)
        return self._engine.usage().own(query.behind).SerializeToString()
