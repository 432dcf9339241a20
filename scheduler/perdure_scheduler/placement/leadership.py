"""The right to decide placement, as a lease in etcd, and writes that are fenced by it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from perdure.clock import Clock
from perdure.placement import PlacementSettings
from perdure_scheduler.kv.protocol import (
    Delete,
    KeyValue,
    KeyValueError,
    Put,
    RevisionIs,
    Transaction,
    Unavailable,
    ValueIs,
    get,
)
from perdure_scheduler.placement.records import LEADER_KEY


class LeadershipLost(Exception):
    """This scheduler can no longer be sure that it is the placement leader.

    `Leadership` raises it, and `PlacementService` ends the term and stands by again.
    """


class Leadership:
    """One attempt to become the placement leader, and the etcd lease that is held if it succeeds.

    Its writes apply only while etcd still names this scheduler. `PlacementService` creates one for
    each election, and the `Term` writes through it.
    """

    def __init__(self, kv: KeyValue, clock: Clock, settings: PlacementSettings, name: bytes):
        self._kv = kv
        self._clock = clock
        self._settings = settings
        self._name = name
        self._lease = 0
        self._valid_until = 0.0
        self.revision = 0
        """The revision of this leader's last write."""

    @property
    def valid(self) -> bool:
        """Whether the lease surely holds, so that only a wipe could have let another be elected."""
        return self._clock.monotonic() < self._valid_until

    async def win(self) -> bool:
        asked = self._clock.monotonic()
        self._lease = await self._kv.grant(self._settings.leader_lease)
        claim = Put(LEADER_KEY, self._name, self._lease)
        won, self.revision = await self._kv.commit(
            Transaction([RevisionIs(LEADER_KEY, 0)], [claim])
        )
        self._valid_until = asked + self._settings.leader_lease
        return won

    async def hold(self) -> None:
        """Renews the lease until that fails, and raises `LeadershipLost` or `LeaseExpired`."""
        with suppress(TimeoutError):
            while self.valid:
                async with asyncio.timeout(self._valid_until - self._clock.monotonic()):
                    await asyncio.sleep(self._settings.leader_renewal_period)
                    asked = self._clock.monotonic()
                    with suppress(Unavailable):
                        await self._kv.keep_alive(self._lease)
                        await self._check_key()  # Deleting every key leaves the leases alive.
                        # A term whose lease once ran out has missed heartbeats, and must end.
                        if self.valid:
                            self._valid_until = asked + self._settings.leader_lease
        raise LeadershipLost("etcd did not renew the lease in time")

    async def write(self, changes: Sequence[Put | Delete]) -> None:
        """Applies `changes` exactly once, or raises as `hold` does. Calls must not overlap."""
        # Each write rewrites the leader's key, so that a copy which etcd gets late does nothing.
        transaction = Transaction(
            [ValueIs(LEADER_KEY, self._name), RevisionIs(LEADER_KEY, self.revision)],
            [Put(LEADER_KEY, self._name, self._lease), *changes],
        )
        while True:
            with suppress(Unavailable):
                applied, revision = await self._kv.commit(transaction)
                if not applied and (revision := await self._check_key()) <= self.revision:
                    raise LeadershipLost("etcd was restored from a backup")
                self.revision = revision
                return
            await asyncio.sleep(self._settings.check_period)

    async def resign(self) -> None:
        """Lets another lead at once. If etcd does not answer, the lease runs out by itself."""
        self._valid_until = 0.0
        if self._lease:
            with suppress(KeyValueError, TimeoutError):
                async with asyncio.timeout(self._settings.leave_deadline):
                    await self._kv.revoke(self._lease)

    async def _check_key(self) -> int:
        entry = await get(self._kv, LEADER_KEY)
        if entry is None or entry.value != self._name:
            raise LeadershipLost("etcd no longer names this scheduler")
        return entry.revision
