"""One sidecar's stream to the leader."""

import asyncio
from math import isfinite

from perdure.placement import Member, MembershipRefused, Table
from perdure.placement_wire import decode_table, encode_table
from perdure.together import until_one_ends
from perdure.transport import Identity, Refused, Stream
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.placement.app import Applicant, Seat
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


def _applicant(hello: pb.Hello, now: float) -> Applicant:
    _check_name("member id", hello.member.id)
    _check_name("address", hello.member.address)
    _check_name("state store identity", hello.store)
    if hello.table.version > _MAX_VERSION:
        raise Refused("The table's version is out of range.")
    try:
        table = decode_table(hello.table) if hello.HasField("table") else None
    except ValueError as error:
        raise Refused(f"The table is malformed: {error}.") from None
    return Applicant(Member(hello.member.id, hello.member.address), hello.store, table, now)


def _wishes(beat: pb.Heartbeat | None) -> tuple[bool, bool] | None:
    return (beat.had_worker, beat.draining) if beat else None


class Session:
    def __init__(self, term: Term, stream: Stream, hello: pb.Hello, caller: Identity | None):
        self._term = term
        self._stream = stream
        self._identity = app_of(hello, caller)
        self._applicant = _applicant(hello, term.clock.monotonic())
        self._app = term.app(self._identity)
        self._seat: Seat | None = None
        self._answer: pb.Update | None = None
        """To the latest heartbeat."""
        self._sent: Table | None = None
        self._woken = asyncio.Event()

    async def run(self) -> None:
        """Returns when the term or the seat has ended. Raises `MembershipRefused`."""
        self._term.watch(self._identity, self._woken)
        try:
            await until_one_ends(self._listen(), self._tell())
        finally:
            self._term.unwatch(self._identity, self._woken)

    @property
    def _current(self) -> bool:
        return self._term.in_charge and (self._seat is None or self._app.seated(self._seat))

    async def _listen(self) -> None:
        while True:
            async with asyncio.timeout(self._term.settings.lease):
                beat = pb.Heartbeat.FromString(await self._stream.receive())
            if not isfinite(beat.sent_at):
                raise Refused("A heartbeat's time must be a number.")
            if not self._current:
                return
            lease = self._term.settings.lease if self._hear(beat) else 0
            self._answer = pb.Update(sent_at=beat.sent_at, lease=lease)
            self._woken.set()

    def _hear(self, beat: pb.Heartbeat) -> bool:
        app, now = self._app, self._term.clock.monotonic()
        known = self._seat is not None
        self._seat = seat = self._seat or app.admit(self._applicant, beat, now)
        if seat is None:
            return False
        if not known or _wishes(seat.latest) != _wishes(beat):
            self._term.replan()
        was_active = app.active
        renewed = app.hear(seat, beat, now)
        # Whoever has or obeys a limit has it divided among all, so the rest can be passed over.
        if seat.account.uses or seat.account.permits or not known:
            self._term.divide_limits(app)
        if app.active and not was_active:
            self._term.announce(self._identity)
        return renewed

    async def _tell(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if not self._current:
                return
            if self._answer is None:
                continue
            message = pb.FromScheduler(update=self._answer)
            if not (self._seat and self._app.may_hold_lease(self._seat)):
                message.update.lease = 0
            if self._seat and self._seat.account.sent:
                message.update.allowances.CopyFrom(self._seat.account.sent)
            if self._seat and (table := self._app.table_for(self._seat)):
                message.update.active = self._app.active
                if table is not self._sent:
                    message.update.table.CopyFrom(encode_table(table))
                    self._sent = table
            await self._stream.send(message.SerializeToString())
