"""Placement as one scheduler runs it: standing by, and leading when nobody else does."""

import asyncio
import logging
from contextlib import suppress
from random import Random
from typing import TypeVar

from google.protobuf.message import DecodeError

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.placement import MembershipRefused, PlacementSettings
from perdure.placement_wire import ATTEND, LEAVE, LOOK_UP, encode_table
from perdure.randomness import new_id
from perdure.together import until_one_ends, wait_at_most
from perdure.transport import Handlers, Identity, Refused, Stream
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.kv.incarnation import incarnation
from perdure_scheduler.kv.protocol import Entry, KeyValue, KeyValueError, Unavailable, get, pages
from perdure_scheduler.limits.accounts import Account
from perdure_scheduler.limits.gauges import LimitGauges
from perdure_scheduler.placement import records
from perdure_scheduler.placement.leadership import Leadership, LeadershipLost
from perdure_scheduler.placement.session import Session, app_of
from perdure_scheduler.placement.term import Term

log = logging.getLogger(__name__)

Call = TypeVar("Call", pb.Leave, pb.LookUp)

_MALFORMED = "The message is not one of placement's. Check that both ends run the same version."


class PlacementService:
    """Serves placement and global limits to sidecars, whenever this scheduler is the leader.

    It stands by while another scheduler leads, and runs for election when none does. `Scheduler`
    registers its handlers and runs it.
    """

    def __init__(
        self,
        scheduler_id: str,
        *,
        kv: KeyValue,
        clock: Clock,
        rng: Random,
        registry: Registry,
        settings: PlacementSettings | None = None,
        replica_count: int = 1,
    ) -> None:
        self._id = scheduler_id
        self._replicas = replica_count
        self._kv = kv
        self._clock = clock
        self._rng = rng
        self._settings = settings or PlacementSettings()
        self._term: Term | None = None
        self._elected = asyncio.Event()
        self._connected_since: float | None = None
        self._connected = registry.gauge(
            "dapr_scheduler_sidecars_connected",
            "Sidecars that have a placement stream open to this scheduler.",
        )
        self._leader = registry.gauge(
            "dapr_scheduler_placement_leader",
            "1 while this scheduler is the placement leader, and 0 otherwise.",
        )
        self._table_changes = registry.counter(
            "dapr_scheduler_placement_table_changes_total",
            "Placement tables that this scheduler has stored and sent to sidecars as leader.",
        )
        for metric in (self._connected, self._leader, self._table_changes):
            metric.add(amount=0)
        LimitGauges(registry, self.accounts)

    def register(self, handlers: Handlers) -> None:
        handlers.add_stream(ATTEND, self._serve_sidecar)
        handlers.add_unary(LEAVE, self._leave)
        handlers.add_unary(LOOK_UP, self._look_up)

    @property
    def ready(self) -> bool:
        """Whether it leads, or could lead if the leader failed."""
        return self._connected_since is not None

    @property
    def leading(self) -> bool:
        return self._term is not None and self._term.leading

    async def run(self) -> None:
        """Runs until it is cancelled, and then resigns so that another scheduler can lead."""
        while True:
            try:
                vacant = await get(self._kv, records.LEADER_KEY) is None
                if self._connected_since is None:
                    self._connected_since = self._clock.monotonic()
                if vacant:
                    await self._campaign(self._connected_since)
            except Unavailable:  # The job service reports an outage, and so does `ready`.
                self._connected_since = None
            except (LeadershipLost, KeyValueError) as ended:
                log.warning("no longer in charge of placement: %s", ended)
                self._connected_since = None
            await asyncio.sleep(self._settings.check_period)

    async def _campaign(self, connected_since: float) -> None:
        name = records.encode_leader(self._id, new_id(self._rng))
        leadership = Leadership(self._kv, self._clock, self._settings, name)
        try:
            if await leadership.win():
                await until_one_ends(leadership.hold(), self._lead(leadership, connected_since))
        finally:
            await leadership.resign()

    async def _lead(self, leadership: Leadership, connected_since: float) -> None:
        stored: list[records.Record] = []
        unreadable: dict[Entry, str] = {}
        async for page in pages(self._kv, records.APPS_PREFIX):
            for entry in page.entries:
                try:
                    stored.append(records.decode(entry))
                except records.UnreadableRecord as error:
                    unreadable[entry] = str(error)
        settled = await get(self._kv, records.SETTLED_KEY) is not None
        term = self._term = Term(
            leadership,
            self._clock,
            self._settings,
            self._table_changes,
            incarnation=(await incarnation(self._kv, self._rng)).decode(errors="replace"),
            stored=stored,
            unreadable={entry.key: reason for entry, reason in unreadable.items()},
            settled=settled,
            connected_since=connected_since,
            name=new_id(self._rng),
            scheduler_replicas=self._replicas,
        )
        log.info("in charge of placement", extra={"apps": len(stored)})
        self._leader.set(1)
        self._elected.set()
        try:
            await until_one_ends(term.run(), self._wait_for_repair(unreadable))
        finally:
            self._term = None
            self._elected.clear()
            self._leader.set(0)
            term.end()

    async def _wait_for_repair(self, unreadable: dict[Entry, str]) -> None:
        """Returns when one of these records has changed, so that a new term reads them again."""
        while True:
            for reason in unreadable.values():
                log.error("cannot place an app: %s", reason)
            # By then no sidecar of these apps still holds a lease from the previous leader.
            await asyncio.sleep(self._settings.time_to_report)
            with suppress(Unavailable):
                for entry in unreadable:
                    if await get(self._kv, entry.key) != entry:
                        return

    async def _serve_sidecar(self, stream: Stream, caller: Identity | None) -> None:
        self._connected.add()
        try:
            term = await self._stand_by(stream)
            await stream.send(pb.FromScheduler(invitation=True).SerializeToString())
            async with asyncio.timeout(self._settings.lease):
                hello = pb.Hello.FromString(await stream.receive())
            await Session(term, stream, hello, caller).run()
        except MembershipRefused as refusal:
            log.warning("refused a sidecar", extra={"reason": str(refusal)})
            await stream.send(pb.FromScheduler(refusal=str(refusal)).SerializeToString())
        except DecodeError:
            raise Refused(_MALFORMED) from None
        except TimeoutError:
            log.debug("ended the stream of a silent sidecar")
        finally:
            self._connected.add(amount=-1)

    async def _stand_by(self, stream: Stream) -> Term:
        while self._term is None:
            await stream.send(pb.FromScheduler(standby=True).SerializeToString())
            await wait_at_most(self._settings.standby_period, self._elected.wait())
        return self._term

    def accounts(self) -> list[tuple[Identity, list[Account]]]:
        """What each app's sidecars last reported. It is empty unless this scheduler leads."""
        return [(app.identity, app.accounts) for app in self._term.apps()] if self._term else []

    async def _look_up(self, request: bytes, caller: Identity | None) -> bytes:
        look_up, identity = _checked(pb.LookUp, request, caller)
        if self._term is None or not self.leading:
            raise Refused("This scheduler is not in charge of placement.")
        table = self._term.table_of(Identity(identity.namespace, look_up.wanted_app_id))
        return pb.LookedUp(table=encode_table(table) if table else None).SerializeToString()

    async def _leave(self, request: bytes, caller: Identity | None) -> bytes:
        leave, identity = _checked(pb.Leave, request, caller)
        if term := self._term:
            term.app(identity).members.pop(leave.member_id, None)
            term.replan()
        return pb.Left(done=self.leading).SerializeToString()


def _checked(kind: type[Call], raw: bytes, caller: Identity | None) -> tuple[Call, Identity]:
    try:
        request = kind.FromString(raw)
        return request, app_of(request, caller)
    except DecodeError:
        raise Refused(_MALFORMED) from None
    except MembershipRefused as refusal:
        raise Refused(str(refusal)) from None
