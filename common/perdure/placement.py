"""Placement as a sidecar sees it: which replica of an app drives which instances.

Ownership makes things fast. It is never what makes them safe: the state store's fence does that.
"""

import zlib
from dataclasses import dataclass
from typing import Protocol

from perdure.limits import PermitHolder

SHARD_COUNT = 256
"""Stored with every instance, so neither this nor `shard_of` can ever change."""

ALL_SHARDS = frozenset(range(SHARD_COUNT))


def shard_of(instance_id: str) -> int:
    return zlib.crc32(instance_id.encode()) % SHARD_COUNT


@dataclass(frozen=True, slots=True)
class Member:
    """One sidecar process, as placement tables name it and other sidecars reach it."""

    id: str
    """Fresh for every process: a restarted sidecar is a new member."""
    address: str
    """Where the app's other sidecars reach this one."""


@dataclass(frozen=True, slots=True)
class Table:
    """Which sidecar of an app owns each shard, at one version.

    The placement leader publishes it, and sidecars route each instance's requests by it.
    """

    incarnation: str
    """Changes when the scheduler's storage is wiped. Versions compare only within one."""
    version: int
    members: tuple[Member, ...]
    """Every live sidecar of the app, including those that own no shard."""
    owners: tuple[Member | None, ...]
    """By shard. None only when every member is leaving."""

    def shards_of(self, member_id: str) -> frozenset[int]:
        return frozenset(
            shard for shard, owner in enumerate(self.owners) if owner and owner.id == member_id
        )


@dataclass(frozen=True, slots=True)
class PlacementSettings:
    """Placement's intervals and timeouts, in seconds.

    Leases are safe only if sidecars and schedulers use the same values.
    """

    lease: float = 5.0
    heartbeat_period: float = 0.5
    lease_margin: float = 0.5
    """How long before its lease can lapse a sidecar reports that it has lost contact."""
    silence_limit: float = 3.0
    """A sidecar opens a new stream to a scheduler that has said nothing for this long."""
    standby_period: float = 1.0
    longest_retry_delay: float = 0.5
    longest_reconnect_delay: float = 2.0
    """The retry delay, and the transport's own back-off."""
    prepare_deadline: float = 3.0
    """A member that takes longer to acknowledge a table is not renewed until it does."""
    worker_memory: float = 10.0
    leave_deadline: float = 1.0
    leader_lease: int = 2
    """The shortest that etcd grants."""
    leader_renewal_period: float = 0.5
    check_period: float = 0.25
    """How often the leader looks for lapsed leases, and the others for a vacancy."""

    @property
    def time_to_report(self) -> float:
        """Also outlasts every lease that a leader can grant before it learns of a wipe."""
        return self.lease + max(self.longest_reconnect_delay, self.leader_lease)


class PlacementListener(Protocol):
    """The part of a sidecar that `Membership.run` tells of new tables and of its lease.

    A table is always prepared before it is activated, so a shard's old owner lets go before its new
    owner starts.
    """

    async def prepare(self, table: Table) -> None:
        """Gives up the shards that `table` takes away. Returning acknowledges the table.

        Calls never overlap, and tables arrive in order, though some may be skipped.
        """

    def activate(self, table: Table) -> None:
        """Every live sidecar has acknowledged this table, the last one prepared."""

    def contact_lost(self) -> None:
        """No scheduler has renewed the lease lately. Called before the lease can have lapsed."""

    def contact_restored(self) -> None:
        """The lease is held again. If it had lapsed, a newer table has been prepared."""


class MembershipRefused(Exception):
    """The placement leader will not let this sidecar join its app, and a retry would not help.

    `Membership.run` raises it, with a message that gives the cause and the remedy.
    """


class Membership(Protocol):
    """A sidecar's registration with placement, through which it gets shards and permits.

    The sidecar's `Replica` runs it, and `RemoteMembership` implements it on the scheduler service.
    """

    async def run(
        self, member: Member, listener: PlacementListener, permits: PermitHolder | None = None
    ) -> None:
        """Holds the lease, reconnecting as needed, until cancelled or `MembershipRefused`.

        Each heartbeat carries the usage of `permits`, which is given the permits that come back.
        """

    def report_workers(self, connected: bool) -> None:
        """Shards go to the sidecars that have a worker, when any has."""

    def report(self) -> None:
        """Sends a heartbeat now."""

    async def look_up(self, app_id: str) -> Table | None:
        """Another app's table, or None if it has no sidecar. Raises `TransportError`."""

    def drain(self) -> None:
        """Asks for a table that gives this sidecar no shard. It stays a member meanwhile."""

    async def leave(self) -> None:
        """Ends the lease at once if a scheduler can be reached. Bounded, and never raises."""
