"""Keeps etcd's size bounded. Left to its defaults, etcd keeps every revision until it is full."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf

from perdure.clock import Clock
from perdure_scheduler.jobs import layout
from perdure_scheduler.jobs.metrics import JobMetrics
from perdure_scheduler.jobs.partitions import PARTITION_COUNT
from perdure_scheduler.kv.incarnation import INCARNATION_KEY
from perdure_scheduler.kv.protocol import KeyValue, KeyValueError, Unavailable
from perdure_scheduler.settings import SchedulerSettings

log = logging.getLogger(__name__)


async def compact_periodically(
    kv: KeyValue, clock: Clock, settings: SchedulerSettings, leads: Callable[[], bool]
) -> None:
    """Only the replica that leads compacts. All track revisions, so that any can take over."""
    noted: deque[tuple[float, int]] = deque()
    while True:
        try:
            revision = await _current_revision(kv)
            noted.append((clock.monotonic(), revision))
            aged = 0
            while noted and noted[0][0] <= clock.monotonic() - settings.history_kept:
                aged = noted.popleft()[1]
            if aged and leads():
                await kv.compact(aged)
        except Unavailable as error:
            log.warning("could not compact etcd", extra={"reason": str(error)})
        await asyncio.sleep(settings.compact_interval)


async def measure_periodically(kv: KeyValue, metrics: JobMetrics, interval: float) -> None:
    while True:
        with suppress(KeyValueError):  # The health check reports an outage.
            space = await kv.space()
            metrics.etcd_size.set(space.size)
            metrics.etcd_in_use.set(space.in_use)
        await asyncio.sleep(interval)


class SpaceReclaimer:
    """Brings an etcd that is over its quota back under it. A `Session` calls it.

    It discards history first. If that is not enough it discards every job, because a full etcd
    refuses the conditional deletes that would remove only the needless ones. No workflow is lost:
    once this replica is ready again, its sidecars write the jobs that they still need.
    """

    def __init__(
        self, kv: KeyValue, clock: Clock, metrics: JobMetrics, settings: SchedulerSettings
    ) -> None:
        self._kv = kv
        self._clock = clock
        self._metrics = metrics
        self._settings = settings
        self._cured_at = -inf

    async def reclaim(self) -> bool:
        """Returns whether etcd takes writes again."""
        self._metrics.etcd_full.add()
        # If it has filled again this soon, it was left with next to no room.
        relapsed = self._clock.monotonic() - self._cured_at < self._settings.history_kept
        try:
            if relapsed or not await self._discard_history():
                await self._discard_jobs()
                if not await self._discard_history():
                    return False
        except KeyValueError as error:
            log.warning("could not free space in etcd", extra={"reason": str(error)})
            return False
        log.warning("etcd was over its quota, and has been compacted and defragmented")
        self._cured_at = self._clock.monotonic()
        return True

    async def _discard_history(self) -> bool:
        await self._kv.compact(await _current_revision(self._kv))
        return await self._kv.defragment()

    async def _discard_jobs(self) -> None:
        prefixes = map(layout.partition_prefix, range(PARTITION_COUNT))
        if count := sum([await self._kv.delete_all(prefix) for prefix in prefixes]):
            log.warning(
                "etcd is full, so its jobs were deleted. Sidecars will write those still needed",
                extra={"jobs": count},
            )


async def _current_revision(kv: KeyValue) -> int:
    return (await kv.range(INCARNATION_KEY, limit=1)).revision
