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
class JoinRequest:
    """What a sidecar said about itself when it opened a stream, as passed to `App.admit`."""

    member: Member
    store: str
    table: Table | None
    arrived: float


@dataclass(eq=False, slots=True)
class MemberState:
    """The leader's record of one member of an app: its lease, last heartbeat and permits.

    It outlasts the member's streams. `App` removes it when the lease expires, and
    `PlacementService` when the member leaves.
    """

    member: Member
    expiry: float
    since: int | None = None
    """The version since which it has been in every table. None until one is planned for it."""
    latest: pb.Heartbeat | None = None
    heartbeat_at: float = -inf
    preparing_since: float = inf
    """Since when it has had a table to prepare and shown no progress."""
    reported: JoinRequest | None = None
    """Set while it knows a later table than etcd does."""
    rejoined: bool = False
    """A table that lists this member has been active."""
    kept_lease: bool = False
    """Its lease outlasted a wipe, which shows that it was never left out."""
    account: Account = field(default_factory=Account)


@dataclass(eq=False)
class App:
    """The placement leader's state for one app: its members, their leases and its shard table.

    It never lets two members that hold leases drive the same shard. Each `Session` gives it
    heartbeats, and the `Term` asks it for the next table to store.
    """

    identity: Identity
    settings: PlacementSettings
    grace_until: float
    """Until then, sidecars of which etcd knows nothing may still hold leases."""
    record: Record | None = None
    """What etcd holds. No table is published before it has been stored."""
    active: bool = False
    members: dict[str, MemberState] = field(default_factory=dict)
    _store: str = ""
    _planned_for: list[Candidate] = field(default_factory=list)

    def restore(self, record: Record, expiry: float) -> None:
        self.record, self._store = record, record.store
        for member, since in zip(record.table.members, record.since, strict=True):
            self.members[member.id] = MemberState(member, expiry, since)

    def admit(
        self, request: JoinRequest, heartbeat: pb.Heartbeat, now: float
    ) -> MemberState | None:
        """Returns None if the sidecar has to wait. Raises `MembershipRefused`."""
        if self.members and request.store != self._store:
            if not self._replaces_members(request, heartbeat):
                self._refuse_if_members_alive(request)
                return None
            self.members.clear()
        state = self.members.get(request.member.id)
        if state is None:
            if heartbeat.preparing:
                return None  # It would hold up the others again.
            if len(self.members) >= MAX_MEMBERS:
                raise MembershipRefused(
                    f"The app {self.identity} has {MAX_MEMBERS:,} sidecars, which is the most "
                    "that one app may have. Run fewer replicas."
                )
            state = MemberState(request.member, now + self.settings.lease)
            state.kept_lease = (
                heartbeat.holds_lease and self.record is None and now < self.grace_until
            )
            self.members[request.member.id], self._store = state, request.store
        if request.table:
            self._compare(state, request, request.table)
        return state

    @property
    def accounts(self) -> list[Account]:
        return [state.account for state in self.members.values()]

    def is_member(self, state: MemberState) -> bool:
        return self.members.get(state.member.id) is state

    def record_heartbeat(self, state: MemberState, heartbeat: pb.Heartbeat, now: float) -> bool:
        """Returns whether the member's lease was renewed."""
        prepared = self._prepared(state)
        # A heartbeat on an abandoned stream can arrive after a later one.
        if state.latest is None or heartbeat.sent_at >= state.latest.sent_at:
            state.latest = heartbeat
            state.account.record_usage(heartbeat.usage)
        state.heartbeat_at = now
        if table := self.table_for(state):
            if self._prepared(state) == table.version:
                state.preparing_since = inf
                self.active = self.active or self._all_prepared(table)
            elif self._prepared(state) > prepared or state.preparing_since == inf:
                state.preparing_since = now
        if now - state.preparing_since > self.settings.prepare_deadline:
            return False
        state.expiry = max(state.expiry, now + self.settings.lease)
        return True

    def may_hold_lease(self, state: MemberState) -> bool:
        """One that was left out goes on driving its old shards, which others were given.

        That overlap is over only once a table that has it again has become active.
        """
        table, heartbeat = self.table_for(state), state.latest
        if table and heartbeat and state.since:
            same_history = heartbeat.activated_incarnation == table.incarnation
            state.rejoined |= self.active or (
                same_history and heartbeat.activated_version >= state.since
            )
            return state.kept_lease or state.rejoined
        return state.kept_lease

    def table_for(self, state: MemberState) -> Table | None:
        if self.record and state.since is not None and state.since <= self.record.table.version:
            return self.record.table
        return None

    def expire(self, now: float) -> list[Member]:
        lapsed = [state.member for state in self.members.values() if state.expiry <= now]
        for member in lapsed:
            del self.members[member.id]
        return lapsed

    def plan(self, now: float, incarnation: str, revision: int) -> Record | None:
        """The next record, if one is due. Store it and call `stored` before planning again.

        An app's first version follows etcd's `revision`, which no earlier table of the app has
        reached, so that no version is used twice although an empty app's record is deleted.
        """
        states = sorted(self.members.values(), key=lambda state: state.member.id)
        candidates = [
            Candidate(state.member, state.latest.had_worker, state.latest.draining)
            for state in states
            if state.latest
        ]
        unplaced = any(state.since is None for state in states)
        if not states or len(candidates) < len(states):
            return None
        if candidates == self._planned_for and not unplaced:
            return None
        reported = self._latest_reported()
        if self._awaits_reports(reported, now):
            return None

        self._planned_for = candidates
        stored = self.record.table if self.record else None
        before = reported or stored
        members = tuple(state.member for state in states)
        owners = assign(before.owners if before else NO_OWNERS, candidates)
        if stored and not unplaced and (members, owners) == (stored.members, stored.owners):
            return None

        incarnation = stored.incarnation if stored else incarnation
        version = (stored.version if stored else revision) + 1
        for state in states:
            known = state.reported.table if state.reported else None
            if known and known.incarnation == incarnation:
                version = max(version, known.version + 2)  # The gap tells it of missed tables.
        for state in states:
            state.since, state.reported = state.since or version, None
        since = tuple(state.since or version for state in states)
        table = Table(incarnation, version, members, owners)
        return Record(self.identity, self._store, table, since)

    def stored(self, record: Record | None) -> None:
        self.record, self.active = record, False

    def _prepared(self, state: MemberState) -> int:
        heartbeat = state.latest
        if (
            heartbeat
            and self.record
            and heartbeat.prepared_incarnation == self.record.table.incarnation
        ):
            return heartbeat.prepared_version
        return 0

    def _all_prepared(self, table: Table) -> bool:
        states = (self.members.get(member.id) for member in table.members)
        return all(
            state and self.table_for(state) and self._prepared(state) == table.version
            for state in states
        )

    def _compare(self, state: MemberState, request: JoinRequest, known: Table) -> None:
        """A sidecar whose table is not from this history needs a new one, written under the fence.

        Either etcd was wiped or restored, or this leader was replaced and does not know it.
        """
        stored = self.record.table if self.record else None
        if stored and known.incarnation != stored.incarnation:
            state.since, state.rejoined = None, False
        elif stored is None or (known.version >= stored.version and known != stored):
            state.since, state.rejoined, state.reported = None, False, request

    def _latest_reported(self) -> Table | None:
        tables = [
            (state.kept_lease, state.reported.table)
            for state in self.members.values()
            if state.reported and state.reported.table
        ]
        return max(tables, key=lambda each: (each[0], each[1].version))[1] if tables else None

    def _awaits_reports(self, reported: Table | None, now: float) -> bool:
        if self.record is None and now < self.grace_until:
            return True
        if reported is None or all(member.id in self.members for member in reported.members):
            return False
        first = min(state.reported.arrived for state in self.members.values() if state.reported)
        return now < first + self.settings.time_to_report

    def _replaces_members(self, request: JoinRequest, heartbeat: pb.Heartbeat) -> bool:
        """After a wipe, a newcomer that was quick to report must not shut out the old members."""
        states = self.members.values()
        if self.record or any(state.since or state.kept_lease for state in states):
            return False
        return heartbeat.holds_lease or (
            request.table is not None and not any(state.reported for state in states)
        )

    def _refuse_if_members_alive(self, request: JoinRequest) -> None:
        # The last heartbeat of a sidecar that was killed may arrive after its successor's first.
        proof = request.arrived + 2 * self.settings.heartbeat_period
        for state in self.members.values():
            if state.heartbeat_at > proof and (state.since or state.kept_lease):
                raise MembershipRefused(
                    f"The sidecar at {request.member.address} uses a different state store from "
                    f"the one at {state.member.address}, which already runs the app "
                    f"{self.identity}. Replicas must share one state store: give them all the "
                    "same PostgreSQL or Redis component, or give this one another app id."
                )
