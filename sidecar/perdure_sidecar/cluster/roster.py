"""Who this sidecar's peers are, by the last placement table, and how to reach them."""

import asyncio
from collections import deque

from perdure.placement import Member, Table, shard_of
from perdure.transport import Identity, Refused, Transport, Unreachable

MAX_DEPARTED = 64


class Roster:
    """The app's other sidecars, by the last placement table. `Replica` keeps it up to date.

    The rest of `cluster/` calls peers and checks callers through it. A call to a peer that has left
    the table fails at once, and does not wait for its deadline.
    """

    def __init__(self, transport: Transport, identity: Identity, member_id: str) -> None:
        self.transport = transport
        self.identity = identity
        self.member_id = member_id
        self.table: Table | None = None
        self.peers: dict[str, Member] = {}
        self.departed = deque[str](maxlen=MAX_DEPARTED)
        """One that only lost its lease comes back under the same id."""
        self._calls: dict[asyncio.Timeout, str] = {}

    def owner_of(self, instance_id: str) -> Member | None:
        return self.table.owners[shard_of(instance_id)] if self.table else None

    def adopt(self, table: Table) -> None:
        self.table = table
        before = self.peers
        self.peers = {member.id: member for member in table.members if member.id != self.member_id}
        self.departed.extend(member_id for member_id in before if member_id not in self.peers)
        # A frozen peer answers nothing, and its successor is now known.
        for call, member_id in self._calls.items():
            if member_id not in self.peers and not call.expired():
                call.reschedule(asyncio.get_running_loop().time())

    async def call(
        self, member: Member, method: str, request: bytes, timeout: float, app_id: str = ""
    ) -> bytes:
        """To a sidecar of `app_id`, or of this app. Raises `TransportError`."""
        expect = Identity(self.identity.namespace, app_id or self.identity.app_id)
        call = asyncio.timeout(None)
        try:
            async with call:
                if expect == self.identity:
                    self._calls[call] = member.id
                return await self.transport.call(
                    member.address, method, request, expect=expect, timeout=timeout
                )
        except TimeoutError:
            raise Unreachable(f"the sidecar at {member.address} lost its lease") from None
        finally:
            self._calls.pop(call, None)

    def admit(self, caller: Identity | None, meant_for: str, *, any_app: bool = False) -> None:
        if caller and caller.namespace != self.identity.namespace:
            raise Refused("Calls across namespaces are refused. Run both apps in one namespace.")
        if caller and caller != self.identity and not any_app:
            raise Refused("Only the sidecars of this app may call it. Check the certificates.")
        if meant_for != self.member_id:
            raise Refused("the sidecar that had this address has stopped")
