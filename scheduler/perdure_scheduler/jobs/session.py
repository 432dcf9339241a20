"""A replica's work under one lease. It ends by raising a `KeyValueError`."""

import asyncio
from contextlib import suppress

from perdure.together import until_one_ends
from perdure_scheduler.jobs import layout
from perdure_scheduler.jobs.compaction import SpaceReclaimer, compact_periodically
from perdure_scheduler.jobs.store import JobStore
from perdure_scheduler.jobs.streams import ReplicaContext
from perdure_scheduler.jobs.watcher import JobWatcher
from perdure_scheduler.kv.incarnation import INCARNATION_KEY, incarnation
from perdure_scheduler.kv.protocol import (
    HistoryLost,
    KeyValue,
    LeaseExpired,
    Put,
    StorageFull,
    Transaction,
    Unavailable,
    ValueIs,
)


class Session:
    """A replica's membership under one etcd lease, with the loops that depend on that lease.

    If one loop fails, they all end and the replica forgets its jobs. `JobService` then calls
    `leave` and starts a new session.
    """

    def __init__(
        self,
        replica_id: str,
        replica_count: int,
        kv: KeyValue,
        replica: ReplicaContext,
        space: SpaceReclaimer,
    ) -> None:
        self._replica_id = replica_id
        self._replica_count = replica_count
        self._kv = kv
        self._replica = replica
        self._settings = replica.settings
        self._space = space
        self._lease = 0
        self.store: JobStore | None = None

    async def run(self) -> None:
        kv, replica, settings = self._kv, self._replica, self._settings
        while True:
            try:
                store_name = await incarnation(kv, replica.rng)
                self._lease = await kv.grant(settings.lease_ttl)
                break
            except StorageFull as error:
                await self._recover_space(error)
        self.store = JobStore(kv, store_name, self._lease, settings)
        me = layout.replica_key(self._replica_id, self._lease)
        heartbeat = Transaction(
            [ValueIs(INCARNATION_KEY, store_name)], [Put(me, layout.MARK, self._lease)]
        )
        await self._write(heartbeat)
        watcher = JobWatcher(kv, replica.jobs, replica.metrics, settings, me, self._replica_count)
        await until_one_ends(
            self._keep_lease(),
            watcher.watch(),
            watcher.load(),
            self.store.run(),
            compact_periodically(kv, replica.clock, settings, lambda: watcher.leads),
            self._keep_checking_health(heartbeat, watcher),
        )

    async def leave(self) -> None:
        # In this order, so that the next owner does not fire what has been answered.
        if self.store:
            with suppress(Unavailable):
                await self.store.flush()
        if self._lease:
            await self._kv.revoke(self._lease)

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._settings.heartbeat_interval)
            try:
                async with asyncio.timeout(
                    self._settings.lease_ttl - self._settings.heartbeat_interval
                ):
                    await self._renew()
            except TimeoutError:
                raise LeaseExpired("etcd was out of reach for the length of a lease.") from None

    async def _renew(self) -> None:
        while True:
            try:
                return await self._kv.keep_alive(self._lease)
            except Unavailable:
                await asyncio.sleep(self._settings.retry_delay)

    async def _keep_checking_health(self, heartbeat: Transaction, watcher: JobWatcher) -> None:
        await watcher.first_load.wait()
        while True:
            await self._check_health(heartbeat, watcher)

    async def _check_health(self, heartbeat: Transaction, watcher: JobWatcher) -> None:
        """Writes a key and waits to see it come back: the path that every job takes."""
        replica, settings = self._replica, self._settings
        try:
            revision = await self._write(heartbeat)
            written_at = replica.clock.monotonic()
            async with asyncio.timeout(settings.watch_timeout):
                await watcher.wait_for_revision(revision)
        except TimeoutError:
            raise HistoryLost("The watch on etcd has stopped reporting changes.") from None
        except StorageFull as error:
            await self._recover_space(error)
        except Unavailable as error:
            replica.health.fail(str(error))
            await asyncio.sleep(settings.retry_delay)
        else:
            replica.health.confirm(written_at + settings.ready_for)
            await asyncio.sleep(settings.heartbeat_interval)

    async def _write(self, heartbeat: Transaction) -> int:
        outcome = await self._kv.commit(heartbeat)
        if not outcome.succeeded:
            raise HistoryLost("etcd was wiped.")
        return outcome.revision

    async def _recover_space(self, error: StorageFull) -> None:
        self._replica.health.fail(str(error))
        cured = await self._space.reclaim()
        await asyncio.sleep(
            self._settings.retry_delay if cured else self._settings.compact_interval
        )
