"""A sidecar's lease and placement tables, from whichever scheduler is in charge.

It keeps a stream to every scheduler, so a new leader finds it already there and an old one cannot
hold on to it. `perdure_scheduler.placement` describes the protocol.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from random import Random

from google.protobuf.message import DecodeError

from perdure.clock import Clock
from perdure.limits import PermitHolder
from perdure.placement import (
    Member,
    MembershipRefused,
    PlacementListener,
    PlacementSettings,
    Table,
)
from perdure.placement_wire import ATTEND, LEAVE, LOOK_UP, decode_table, encode_table
from perdure.randomness import Backoff
from perdure.together import until_one_ends, wait_at_most
from perdure.transport import (
    SCHEDULER,
    Stream,
    Transport,
    TransportError,
    UnknownMethod,
    Unreachable,
)
from perdure.wire import placement_pb2 as pb

log = logging.getLogger(__name__)

_LEASES_BETWEEN_WARNINGS = 3
_FOREIGN = "not a Perdure scheduler"


class RemoteMembership:
    """The `Membership` that `Replica` runs against the scheduler service.

    It prepares tables one at a time and in order, and reports lost contact before its lease can
    have lapsed at the scheduler.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        *,
        namespace: str,
        app_id: str,
        store_identity: str,
        transport: Transport,
        clock: Clock,
        rng: Random,
        settings: PlacementSettings | None = None,
    ) -> None:
        """`addresses` must name every scheduler."""
        self._hello = pb.Hello(namespace=namespace, app_id=app_id, store=store_identity)
        self._transport = transport
        self._clock = clock
        self._rng = rng
        self._settings = settings or PlacementSettings()
        self._news = {address: asyncio.Event() for address in addresses}
        """Each asks for a heartbeat ahead of time."""
        self._status = dict.fromkeys(addresses, "not tried yet")
        self._worker_until = -inf
        self._draining = False
        self._left = asyncio.Event()
        self._received: Table | None = None
        self._prepared: Table | None = None
        self._activated: Table | None = None
        self._table_arrived = asyncio.Event()
        self._contact_until = -inf
        self._first_renewal = asyncio.Event()
        self._lost = False
        self._leader: str | None = None

    @property
    def holds_lease(self) -> bool:
        """While it does, every table that becomes active has this member in it."""
        return not self._left.is_set() and self._clock.monotonic() < self._contact_until

    async def run(
        self, member: Member, listener: PlacementListener, permits: PermitHolder | None = None
    ) -> None:
        self._hello.member.id, self._hello.member.address = member.id, member.address
        await until_one_ends(
            self._left.wait(),
            *(self._attend(address, listener, permits) for address in self._news),
            self._prepare_tables(listener),
            self._watch_lease(listener),
            self._explain_waiting(),
        )
        await asyncio.Event().wait()

    def report_workers(self, connected: bool) -> None:
        if connected and self._worker_until != inf:
            self._worker_until = inf
            self.report()
        elif not connected and self._worker_until == inf:
            self._worker_until = self._clock.monotonic() + self._settings.worker_memory

    async def look_up(self, app_id: str) -> Table | None:
        hello = self._hello
        request = pb.LookUp(namespace=hello.namespace, app_id=hello.app_id, wanted_app_id=app_id)
        if self._leader is None:
            raise Unreachable("no scheduler is in charge of placement")
        reply = await self._transport.call(
            self._leader,
            LOOK_UP,
            request.SerializeToString(),
            expect=SCHEDULER,
            timeout=self._settings.silence_limit,
        )
        found = pb.LookedUp.FromString(reply)
        return decode_table(found.table) if found.HasField("table") else None

    def drain(self) -> None:
        self._draining = True
        self.report()

    async def leave(self) -> None:
        self._left.set()
        calls = [asyncio.create_task(self._say_goodbye(address)) for address in self._news]
        try:
            unanswered = calls
            while unanswered and not any(call.done() and call.result() for call in calls):
                await asyncio.wait(unanswered, return_when=asyncio.FIRST_COMPLETED)
                unanswered = [call for call in calls if not call.done()]
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    async def _say_goodbye(self, address: str) -> bool:
        hello, deadline = self._hello, self._settings.leave_deadline
        leave = pb.Leave(namespace=hello.namespace, app_id=hello.app_id, member_id=hello.member.id)
        with suppress(TransportError, DecodeError):
            reply = await self._transport.call(
                address, LEAVE, leave.SerializeToString(), expect=SCHEDULER, timeout=deadline
            )
            return pb.Left.FromString(reply).done
        return False

    # ---- One scheduler

    async def _attend(
        self, address: str, listener: PlacementListener, permits: PermitHolder | None
    ) -> None:
        longest = self._settings.longest_retry_delay
        backoff = Backoff(self._rng, longest / 10, longest)
        while True:
            try:
                async with self._transport.stream(address, ATTEND, expect=SCHEDULER) as stream:
                    while not (await self._next(stream)).invitation:
                        self._status[address] = "not in charge of placement"
                    self._status[address] = "in charge, and has yet to place this sidecar"
                    await until_one_ends(
                        self._follow(address, stream, listener, permits, backoff),
                        self._send_heartbeats(stream, self._news[address], permits),
                    )
            except UnknownMethod:
                self._status[address] = _FOREIGN
                self._refuse_foreign_schedulers()
            except (TransportError, DecodeError) as error:
                self._status[address] = str(error)
            except TimeoutError:
                self._status[address] = "silent"
            await asyncio.sleep(backoff.next())

    def _refuse_foreign_schedulers(self) -> None:
        """Only at the start. Later, such an answer may come from a proxy or a reused address."""
        if not self._first_renewal.is_set() and set(self._status.values()) == {_FOREIGN}:
            raise MembershipRefused(
                f"What answers at {', '.join(self._status)} is not a Perdure scheduler. It is "
                "probably Dapr's, which only daprd can use. Leave out --scheduler-host-address to "
                "run alone, or give it the address of `perdure scheduler`. `perdure run` takes "
                "Dapr's as --daprd-scheduler-host-address."
            )

    async def _next(self, stream: Stream) -> pb.FromScheduler:
        async with asyncio.timeout(self._settings.silence_limit):
            message = pb.FromScheduler.FromString(await stream.receive())
        if message.HasField("refusal"):
            raise MembershipRefused(message.refusal)
        return message

    async def _send_heartbeats(
        self, stream: Stream, news: asyncio.Event, permits: PermitHolder | None
    ) -> None:
        hello = pb.Hello(table=encode_table(self._received) if self._received else None)
        hello.MergeFrom(self._hello)
        with suppress(TransportError):
            await stream.send(hello.SerializeToString())
            while True:
                news.clear()
                await stream.send(self._heartbeat(permits).SerializeToString())
                await wait_at_most(self._settings.heartbeat_period, news.wait())
        # The receiving side ends the stream, once it has read any refusal.
        await asyncio.Event().wait()

    def _heartbeat(self, permits: PermitHolder | None) -> pb.Heartbeat:
        now, prepared, activated = self._clock.monotonic(), self._prepared, self._activated
        return pb.Heartbeat(
            sent_at=now,
            had_worker=now < self._worker_until,
            draining=self._draining,
            prepared_incarnation=prepared.incarnation if prepared else "",
            prepared_version=prepared.version if prepared else 0,
            preparing=prepared is not self._received,
            holds_lease=self.holds_lease,
            activated_incarnation=activated.incarnation if activated else "",
            activated_version=activated.version if activated else 0,
            usage=permits.usage() if permits else None,
        )

    def report(self) -> None:
        for news in self._news.values():
            news.set()

    async def _follow(
        self,
        address: str,
        stream: Stream,
        listener: PlacementListener,
        permits: PermitHolder | None,
        backoff: Backoff,
    ) -> None:
        settings, offered = self._settings, None
        while True:
            update = (await self._next(stream)).update
            if self._clock.monotonic() >= update.sent_at + settings.lease - settings.lease_margin:
                raise TimeoutError  # Whoever sent it may have been deposed since.
            if update.HasField("table"):
                offered = decode_table(update.table)
                self._take(offered)
            if update.lease:
                backoff.reset()
                self._leader, until = address, update.sent_at + update.lease - settings.lease_margin
                self._renew(until, listener)
                if permits and update.HasField("allowances"):
                    permits.allow(update.allowances, until)
            if update.active and offered:
                self._activate(offered, listener)

    # ---- Tables

    def _take(self, table: Table) -> None:
        last = self._received
        if last is None or table.incarnation != last.incarnation or table.version > last.version:
            self._received = table
            self._table_arrived.set()

    async def _prepare_tables(self, listener: PlacementListener) -> None:
        backoff = Backoff(self._rng, longest=self._settings.longest_reconnect_delay)
        while True:
            await self._table_arrived.wait()
            table = self._received
            if table is None or table is self._prepared:
                self._table_arrived.clear()
                continue
            try:
                await listener.prepare(table)
            except Exception:
                log.exception("could not prepare a placement table; trying again")
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()
                self._prepared = table
                self.report()

    def _activate(self, offered: Table, listener: PlacementListener) -> None:
        table = self._prepared
        if table is self._received and table is not self._activated and table == offered:
            self._activated = table
            listener.activate(offered)

    # ---- The lease

    def _renew(self, until: float, listener: PlacementListener) -> None:
        # After a pause, this can run before the timer that is already due.
        self._check_lease(listener)
        self._contact_until = max(self._contact_until, until)
        self._first_renewal.set()
        if self._lost and self.holds_lease:
            self._lost = False
            listener.contact_restored()

    def _check_lease(self, listener: PlacementListener) -> None:
        overdue = self._clock.monotonic() >= self._contact_until
        if overdue and self._first_renewal.is_set() and not self._lost:
            self._lost = True
            listener.contact_lost()

    async def _watch_lease(self, listener: PlacementListener) -> None:
        await self._first_renewal.wait()
        # A sleep can end a little early, and a shorter one than this may not wait at all.
        shortest = self._settings.lease_margin / 10
        while True:
            self._check_lease(listener)
            await asyncio.sleep(max(self._contact_until - self._clock.monotonic(), shortest))

    async def _explain_waiting(self) -> None:
        while True:
            await asyncio.sleep(_LEASES_BETWEEN_WARNINGS * self._settings.lease)
            if not self.holds_lease:
                log.warning(
                    "this sidecar has no placement lease: check that --scheduler-host-address "
                    "names every scheduler, that they reach etcd, and that all or none use TLS",
                    extra={"schedulers": dict(self._status)},
                )
