"""One app's members, their leases and its table. It does no I/O, and is told the time."""

from dataclasses import dataclass, field
from math import inf

from perdure.placement import Member, MembershipRefused, PlacementSettings, Table
from perdure.transport import Identity
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.limits.accounts import Account
from perdure_scheduler.placement.assignment import NO_OWNERS, Candidate, assign
from perdure_scheduler.placement.records import Record

MAX_MEMBERS = 1000


@dataclass(frozen=True, slots=True)
class Applicant:
    """A sidecar as it introduced itself on one stream."""

    member: Member
    store: str
    table: Table | None
    arrived: float


@dataclass(eq=False, slots=True)
class Seat:
    member: Member
    expiry: float
    since: int | None = None
    """The version since which it has been in every table. None until one is planned for it."""
    latest: pb.Heartbeat | None = None
    heard_at: float = -inf
    owes_since: float = inf
    """Since when it has had a table to prepare and shown no progress."""
    reported: Applicant | None = None
    """Set while it knows a later table than etcd does."""
    rejoined: bool = False
    """A table that has this seat in it has been active."""
    vouched: bool = False
    """Its lease outlasted a wipe, which shows that it was never left out."""
    account: Account = field(default_factory=Account)


@dataclass(eq=False)
class App:
    identity: Identity
    settings: PlacementSettings
    blind_until: float
    """Until then, sidecars of which etcd knows nothing may still hold leases."""
    record: Record | None = None
    """As stored. Nothing is published before that."""
    active: bool = False
    seats: dict[str, Seat] = field(default_factory=dict)
    _store: str = ""
    _planned_for: list[Candidate] = field(default_factory=list)

    def restore(self, record: Record, expiry: float) -> None:
        self.record, self._store = record, record.store
        for member, since in zip(record.table.members, record.since, strict=True):
            self.seats[member.id] = Seat(member, expiry, since)

    def admit(self, applicant: Applicant, beat: pb.Heartbeat, now: float) -> Seat | None:
        """None means not yet. Raises `MembershipRefused`."""
        if self.seats and applicant.store != self._store:
            if not self._outranks_members(applicant, beat):
                self._refuse_if_outlived(applicant)
                return None
            self.seats.clear()
        seat = self.seats.get(applicant.member.id)
        if seat is None:
            if beat.preparing:
                return None  # It would hold up the others again.
            if len(self.seats) >= MAX_MEMBERS:
                raise MembershipRefused(
                    f"The app {self.identity} has {MAX_MEMBERS:,} sidecars, which is the most "
                    "that one app may have. Run fewer replicas."
                )
            seat = Seat(applicant.member, now + self.settings.lease)
            seat.vouched = beat.holds_lease and self.record is None and now < self.blind_until
            self.seats[applicant.member.id], self._store = seat, applicant.store
        if applicant.table:
            self._compare(seat, applicant, applicant.table)
        return seat

    @property
    def accounts(self) -> list[Account]:
        return [seat.account for seat in self.seats.values()]

    def seated(self, seat: Seat) -> bool:
        return self.seats.get(seat.member.id) is seat

    def hear(self, seat: Seat, beat: pb.Heartbeat, now: float) -> bool:
        """Returns whether the seat was renewed."""
        prepared = self._prepared(seat)
        # A heartbeat on an abandoned stream can arrive after a later one.
        if seat.latest is None or beat.sent_at >= seat.latest.sent_at:
            seat.latest = beat
            seat.account.hear(beat.usage)
        seat.heard_at = now
        if table := self.table_for(seat):
            if self._prepared(seat) == table.version:
                seat.owes_since = inf
                self.active = self.active or self._all_prepared(table)
            elif self._prepared(seat) > prepared or seat.owes_since == inf:
                seat.owes_since = now
        if now - seat.owes_since > self.settings.prepare_deadline:
            return False
        seat.expiry = max(seat.expiry, now + self.settings.lease)
        return True

    def may_hold_lease(self, seat: Seat) -> bool:
        """One that was left out goes on driving its old shards, which others were given.

        That overlap is over only once a table that has it again has become active.
        """
        table, beat = self.table_for(seat), seat.latest
        if table and beat and seat.since:
            same_history = beat.activated_incarnation == table.incarnation
            seat.rejoined |= self.active or (same_history and beat.activated_version >= seat.since)
            return seat.vouched or seat.rejoined
        return seat.vouched

    def table_for(self, seat: Seat) -> Table | None:
        if self.record and seat.since is not None and seat.since <= self.record.table.version:
            return self.record.table
        return None

    def expire(self, now: float) -> list[Member]:
        lapsed = [seat.member for seat in self.seats.values() if seat.expiry <= now]
        for member in lapsed:
            del self.seats[member.id]
        return lapsed

    def plan(self, now: float, incarnation: str, revision: int) -> Record | None:
        """The next record, if one is due. Store it and call `stored` before planning again.

        An app's first version follows etcd's `revision`, which no earlier table of the app has
        reached, so that no version is used twice although an empty app's record is deleted.
        """
        seats = sorted(self.seats.values(), key=lambda seat: seat.member.id)
        candidates = [
            Candidate(seat.member, seat.latest.had_worker, seat.latest.draining)
            for seat in seats
            if seat.latest
        ]
        unplaced = any(seat.since is None for seat in seats)
        if not seats or len(candidates) < len(seats):
            return None
        if candidates == self._planned_for and not unplaced:
            return None
        reported = self._latest_reported()
        if self._awaits_reports(reported, now):
            return None

        self._planned_for = candidates
        stored = self.record.table if self.record else None
        before = reported or stored
        members = tuple(seat.member for seat in seats)
        owners = assign(before.owners if before else NO_OWNERS, candidates)
        if stored and not unplaced and (members, owners) == (stored.members, stored.owners):
            return None

        incarnation = stored.incarnation if stored else incarnation
        version = (stored.version if stored else revision) + 1
        for seat in seats:
            known = seat.reported.table if seat.reported else None
            if known and known.incarnation == incarnation:
                version = max(version, known.version + 2)  # The gap tells it of missed tables.
        for seat in seats:
            seat.since, seat.reported = seat.since or version, None
        since = tuple(seat.since or version for seat in seats)
        table = Table(incarnation, version, members, owners)
        return Record(self.identity, self._store, table, since)

    def stored(self, record: Record | None) -> None:
        self.record, self.active = record, False

    def _prepared(self, seat: Seat) -> int:
        beat = seat.latest
        if beat and self.record and beat.prepared_incarnation == self.record.table.incarnation:
            return beat.prepared_version
        return 0

    def _all_prepared(self, table: Table) -> bool:
        seats = (self.seats.get(member.id) for member in table.members)
        return all(
            seat and self.table_for(seat) and self._prepared(seat) == table.version
            for seat in seats
        )

    def _compare(self, seat: Seat, applicant: Applicant, known: Table) -> None:
        """A sidecar whose table is not from this history needs a new one, written under the fence.

        Either etcd was wiped or restored, or this leader has been deposed and does not know it.
        """
        stored = self.record.table if self.record else None
        if stored and known.incarnation != stored.incarnation:
            seat.since, seat.rejoined = None, False
        elif stored is None or (known.version >= stored.version and known != stored):
            seat.since, seat.rejoined, seat.reported = None, False, applicant

    def _latest_reported(self) -> Table | None:
        tables = [
            (seat.vouched, seat.reported.table)
            for seat in self.seats.values()
            if seat.reported and seat.reported.table
        ]
        return max(tables, key=lambda each: (each[0], each[1].version))[1] if tables else None

    def _awaits_reports(self, reported: Table | None, now: float) -> bool:
        if self.record is None and now < self.blind_until:
            return True
        if reported is None or all(member.id in self.seats for member in reported.members):
            return False
        first = min(seat.reported.arrived for seat in self.seats.values() if seat.reported)
        return now < first + self.settings.time_to_report

    def _outranks_members(self, applicant: Applicant, beat: pb.Heartbeat) -> bool:
        """After a wipe, a newcomer that was quick to report must not shut out the old members."""
        seats = self.seats.values()
        if self.record or any(seat.since or seat.vouched for seat in seats):
            return False
        return beat.holds_lease or (
            applicant.table is not None and not any(seat.reported for seat in seats)
        )

    def _refuse_if_outlived(self, applicant: Applicant) -> None:
        # The last heartbeat of a sidecar that was killed may arrive after its successor's first.
        proof = applicant.arrived + 2 * self.settings.heartbeat_period
        for seat in self.seats.values():
            if seat.heard_at > proof and (seat.since or seat.vouched):
                raise MembershipRefused(
                    f"The sidecar at {applicant.member.address} uses a different state store from "
                    f"the one at {seat.member.address}, which already runs the app "
                    f"{self.identity}. Replicas must share one state store: give them all the "
                    "same PostgreSQL or Redis component, or give this one another app id."
                )
