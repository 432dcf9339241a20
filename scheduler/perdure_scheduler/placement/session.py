"""One sidecar's stream to the leader."""

import asyncio
from math import isfinite

from perdure.placement import Member, MembershipRefused, Table
from perdure.placement_wire import decode_table, encode_table
from perdure.together import until_one_ends
from perdure.transport import Identity, Refused, Stream
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.placement.app import JoinRequest, MemberState
from perdure_scheduler.placement.term import Term

MAX_NAME_BYTES = 300
_MAX_VERSION = 2**62


def app_of(request: pb.Hello | pb.Leave | pb.LookUp, caller: Identity | None) -> Identity:
    """Raises `MembershipRefused`."""
    _check_name("namespace", request.namespace)
    _check_name("app id", request.app_id)
    claimed = Identity(request.namespace, request.app_id)
    if caller is not None and caller != claimed:
        raise MembershipRefused(
            f"This sidecar says that it is {claimed}, but its certificate is that of {caller}. "
            "Give it the right certificate, or correct its app id and namespace."
        )
    return claimed


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise MembershipRefused(
            f"A sidecar's {what} must be 1 to {MAX_NAME_BYTES} bytes long. Correct it."
        )


def _join_request(hello: pb.Hello, now: float) -> JoinRequest:
    _check_name("member id", hello.member.id)
    _check_name("address", hello.member.address)
    _check_name("state store identity", hello.store)
    if hello.table.version > _MAX_VERSION:
        raise Refused("The table's version is out of range.")
    try:
        table = decode_table(hello.table) if hello.HasField("table") else None
    except ValueError as error:
        raise Refused(f"The table is malformed: {error}.") from None
    return JoinRequest(Member(hello.member.id, hello.member.address), hello.store, table, now)


def _preferences(heartbeat: pb.Heartbeat | None) -> tuple[bool, bool] | None:
    return (heartbeat.had_worker, heartbeat.draining) if heartbeat else None


class Session:
    """The leader's end of one sidecar's placement stream, which `PlacementService` runs.

    It answers heartbeats with the lease, the table and the permits, and sends nothing once this
    scheduler has stopped leading.
    """

    def __init__(self, term: Term, stream: Stream, hello: pb.Hello, caller: Identity | None):
        self._term = term
        self._stream = stream
        self._identity = app_of(hello, caller)
        self._join_request = _join_request(hello, term.clock.monotonic())
        self._app = term.app(self._identity)
        self._state: MemberState | None = None
        self._answer: pb.Update | None = None
        """The answer to the latest heartbeat."""
        self._sent: Table | None = None
        self._woken = asyncio.Event()

    async def run(self) -> None:
        """Returns when the term or the membership has ended. Raises `MembershipRefused`."""
        self._term.watch(self._identity, self._woken)
        try:
            await until_one_ends(self._receive_heartbeats(), self._send_updates())
        finally:
            self._term.unwatch(self._identity, self._woken)

    @property
    def _current(self) -> bool:
        return self._term.leading and (self._state is None or self._app.is_member(self._state))

    async def _receive_heartbeats(self) -> None:
        while True:
            async with asyncio.timeout(self._term.settings.lease):
                heartbeat = pb.Heartbeat.FromString(await self._stream.receive())
            if not isfinite(heartbeat.sent_at):
                raise Refused("A heartbeat's time must be a number.")
            if not self._current:
                return
            lease = self._term.settings.lease if self._record_heartbeat(heartbeat) else 0
            self._answer = pb.Update(sent_at=heartbeat.sent_at, lease=lease)
            self._woken.set()

    def _record_heartbeat(self, heartbeat: pb.Heartbeat) -> bool:
        app, now = self._app, self._term.clock.monotonic()
        known = self._state is not None
        self._state = state = self._state or app.admit(self._join_request, heartbeat, now)
        if state is None:
            return False
        if not known or _preferences(state.latest) != _preferences(heartbeat):
            self._term.replan()
        was_active = app.active
        renewed = app.record_heartbeat(state, heartbeat, now)
        # One sidecar's heartbeat divides a limit among all, so those with no limit skip this.
        if state.account.uses or state.account.permits or not known:
            self._term.divide_limits(app)
        if app.active and not was_active:
            self._term.notify(self._identity)
        return renewed

    async def _send_updates(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if not self._current:
                return
            if self._answer is None:
                continue
            message = pb.FromScheduler(update=self._answer)
            if not (self._state and self._app.may_hold_lease(self._state)):
                message.update.lease = 0
            if self._state and self._state.account.sent:
                message.update.allowances.CopyFrom(self._state.account.sent)
            if self._state and (table := self._app.table_for(self._state)):
                message.update.active = self._app.active
                if table is not self._sent:
                    message.update.table.CopyFrom(encode_table(table))
                    self._sent = table
            await self._stream.send(message.SerializeToString())
