"""Keeps etcd's size bounded. Left to its defaults, etcd keeps every revision until it is full."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from perdure.clock import Clock
from perdure_scheduler.kv.incarnation import INCARNATION_KEY
from perdure_scheduler.kv.protocol import HistoryLost, KeyValue, Unavailable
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


async def reclaim_space(kv: KeyValue) -> bool:
    """For an etcd that is over its quota: discards all history. Returns whether that sufficed."""
    with suppress(Unavailable, HistoryLost):
        await kv.compact(await _current_revision(kv))
        if await kv.defragment():
            log.warning("etcd was over its quota, and has been compacted and defragmented")
            return True
    return False


async def _current_revision(kv: KeyValue) -> int:
    return (await kv.range(INCARNATION_KEY, limit=1)).revision
