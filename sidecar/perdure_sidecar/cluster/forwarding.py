"""Any sidecar takes any call, and passes it to the one that can act on it."""

import asyncio

from perdure.placement import Member
from perdure.transport import Handlers, Identity, Refused, TransportError, UnknownMethod
from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.directory import Directory
from perdure_sidecar.cluster.gate import AccessGate, Caller
from perdure_sidecar.cluster.roster import Roster
from perdure_sidecar.core.envelopes import refs_in
from perdure_sidecar.core.errors import Unavailable, Unsupported, WorkflowError
from perdure_sidecar.core.receipts import raise_refusal, refusal_reply
from perdure_sidecar.core.schedule_ids import described
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.peers import OwnerUnreachable
from perdure_sidecar.runtime.router import is_local

FORWARD = "sidecar.Forward"
FORWARD_2 = "sidecar.Forward2"
FORWARD_SCHEDULES = "sidecar.ForwardSchedules"
RELAY = "sidecar.Relay"

METHODS = {
    **dict.fromkeys(("hand_over", "retry", "resolve"), FORWARD_2),
    **dict.fromkeys(("event_or_start", "admit", "slots"), FORWARD_2),
    **dict.fromkeys(("schedule", "schedule_index"), FORWARD_SCHEDULES),
}
"""The first release would acknowledge and drop these commands. A sidecar advertises that it knows
them by serving their method, so an older one refuses the call."""

FORWARD_TIMEOUT = 10.0
RELAY_TIMEOUT = 2.0
RELAY_RETRIES = 60

OPEN_TO_OTHER_APPS = (
    *("start", "event", "terminate", "suspend", "resume", "purge", "rerun"),
    *("wait", "read", "tree", "explain", "activity", "notice", "stall_report"),
    *("retry", "resolve"),
)
"""A new kind of command is closed to other apps until it is listed here."""


class Forwarding:
    """Sends commands and workers' answers to other sidecars, and takes theirs. `Replica` owns it.

    It performs a command only if this sidecar owns the instance, and lets another app send only
    what a client of this app could, or ask for work in its own name. An access policy narrows that.
    """

    def __init__(
        self,
        context: Context,
        engine: Engine,
        roster: Roster,
        directory: Directory,
        handlers: Handlers,
    ) -> None:
        self._directory = directory
        self._context = context
        self._engine = engine
        self._roster = roster
        self._gate = AccessGate(context, engine)
        for method in dict.fromkeys((FORWARD, *METHODS.values())):
            handlers.add_unary(method, self._take_command)
        handlers.add_unary(RELAY, self._take_answer)

    async def forward(self, command: st.Command) -> st.Reply:
        roster = self._roster
        if command.app_id != roster.identity.app_id:
            owner = await self._directory.owner(command.app_id, command.instance_id)
            try:
                return await self._call(owner, command)
            except OwnerUnreachable:
                self._directory.suspect(command.app_id)
                raise
        if roster.table is None:
            raise OwnerUnreachable("no scheduler has answered this sidecar yet")
        match roster.owner_of(command.instance_id):
            case None:  # Every replica is stopping. The fence makes it safe to write anyway.
                return await self._engine.perform(command)
            case owner if owner.id == roster.member_id:
                raise OwnerUnreachable("the instance is being handed over")
            case owner:
                return await self._call(owner, command)

    async def require(self, kind: str) -> None:
        """Sends each replica a read, which any can serve, by the method that carries this kind."""
        roster = self._roster
        if roster.table is None:
            raise Unavailable("No scheduler has answered this sidecar yet. Try again.")
        read = st.Command(app_id=roster.identity.app_id, instance_id="-", read=st.Read())
        for peer in list(roster.peers.values()):
            request = self._request(peer, read)
            try:
                await roster.call(peer, METHODS[kind], request, FORWARD_TIMEOUT)
            except UnknownMethod as error:
                raise Unsupported(
                    f"The sidecar at {peer.address} is of an older release, which has no {kind}. "
                    "Upgrade every sidecar of the app."
                ) from error
            except TransportError as error:
                raise Unavailable(
                    f"The sidecar at {peer.address} cannot be asked whether it knows a {kind}: "
                    f"{error}. Try again."
                ) from error

    def _request(self, to: Member, command: st.Command) -> bytes:
        own = self._roster.identity.app_id
        return wire.Forward(member_id=to.id, command=command, sender_app_id=own).SerializeToString()

    async def _call(self, owner: Member, command: st.Command) -> st.Reply:
        request = self._request(owner, command)
        timeout = FORWARD_TIMEOUT + command.wait.seconds
        kind = str(command.WhichOneof("kind"))
        method = METHODS.get(kind, FORWARD)
        try:
            raw = await self._roster.call(owner, method, request, timeout, command.app_id)
        except TransportError as error:
            if isinstance(error, UnknownMethod) and method != FORWARD:
                raise Unsupported(
                    f"The sidecar that owns {described(command.instance_id)} is of an older "
                    f"release, which has no {kind}. Upgrade every sidecar of the app."
                ) from error
            raise OwnerUnreachable(str(error)) from error
        answer = wire.Forwarded.FromString(raw)
        if answer.raised:
            raise_refusal(answer.reply)
        return answer.reply

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        relay = wire.Relay(member_id=member_id)
        if isinstance(answer, pb.WorkflowResponse):
            relay.turn.CopyFrom(answer)
        else:
            relay.activity.CopyFrom(answer)
        if await self._try_relay(relay):
            return True
        # It holds a slot for this until it hears, even while it is cut off and in no table.
        if member_id in self._roster.peers or member_id in self._roster.departed:
            self._context.tasks.spawn_critical(self._keep_relaying(relay), "relay")
        return False

    async def _try_relay(self, relay: wire.Relay) -> bool:
        giver = self._roster.peers.get(relay.member_id)
        if giver is None:
            return False
        try:
            await self._roster.call(giver, RELAY, relay.SerializeToString(), RELAY_TIMEOUT)
        except Exception as error:  # A worker sends an answer once, so its call must not fail.
            if not isinstance(error, TransportError):
                self._context.log.report("cannot pass on a worker's answer", error)
            return False
        return True

    async def _keep_relaying(self, relay: wire.Relay) -> None:
        backoff = self._context.backoff()
        for _ in range(RELAY_RETRIES):
            await asyncio.sleep(backoff.next())
            if await self._try_relay(relay):
                return

    async def _take_command(self, raw: bytes, caller: Identity | None) -> bytes:
        request = wire.Forward.FromString(raw)
        self._roster.admit(caller, request.member_id, any_app=True)
        if caller and caller != self._roster.identity:
            check_open_to(caller.app_id, request.command)
        self._check_owner(request.command)
        context, command = self._context, request.command
        sender = caller.app_id if caller else request.sender_app_id
        try:
            if sender == self._roster.identity.app_id or not (
                context.settings.access or context.signer
            ):
                reply = await self._engine.perform(command)
            else:
                reply = await self._gate.perform(command, Caller(sender, bool(caller)))
            answer = wire.Forwarded(reply=reply)
        except WorkflowError as error:
            self._check_owner(request.command)
            answer = wire.Forwarded(reply=refusal_reply(error), raised=True)
        return answer.SerializeToString()

    def _check_owner(self, command: st.Command) -> None:
        if not is_local(self._context, command):
            raise Refused("the instance is being handed over")

    async def _take_answer(self, raw: bytes, caller: Identity | None) -> bytes:
        relay = wire.Relay.FromString(raw)
        self._roster.admit(caller, relay.member_id)
        if relay.HasField("turn"):
            await self._engine.turn_answered(relay.turn, peer="")
        else:
            await self._engine.activity_answered(relay.activity, peer="")
        return b""


def check_open_to(app_id: str, command: st.Command) -> None:
    """Another app may do what a client may, and ask for work in its own name."""
    named = (
        command.start.origin.app_id,
        command.terminate.only_from.app_id,
        command.activity.caller,
        command.sender.app_id,
    )
    # An envelope would make this app read, and later delete, the blob that it names.
    is_open = command.WhichOneof("kind") in OPEN_TO_OTHER_APPS and not refs_in(command)
    if not is_open or command.start.history or any(name not in ("", app_id) for name in named):
        raise Refused(f"App {app_id!r} may not send this command to another app.")
