"""Keeps the jobs in memory equal to what etcd holds in the partitions that this replica owns.

The watch never waits for a partition to load. From the revision at which a partition is taken,
its changes are applied as they come, and the load fills in only the jobs that they left alone.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from perdure_scheduler.jobs import layout
from perdure_scheduler.jobs.metrics import JobMetrics
from perdure_scheduler.jobs.owned import OwnedJobs
from perdure_scheduler.jobs.partitions import assign
from perdure_scheduler.kv.protocol import Change, KeyValue, Unavailable, pages
from perdure_scheduler.settings import SchedulerSettings

log = logging.getLogger(__name__)

_CHANGES_PER_PASS = 500


@dataclass
class _Partition:
    number: int
    taken_at: int
    loaded: bool = False
    warned: bool = False
    loaded_up_to: bytes = b""
    changed_while_loading: set[bytes] = field(default_factory=set)


class JobWatcher:
    """Watches etcd to learn which partitions this replica owns, and which jobs they hold.

    It applies every change to `OwnedJobs` in etcd's order, or raises `HistoryLost` if it has missed
    one. A `Session` creates one, and runs `watch` and `load` side by side.
    """

    def __init__(
        self,
        kv: KeyValue,
        jobs: OwnedJobs,
        metrics: JobMetrics,
        settings: SchedulerSettings,
        replica_key: bytes,
        replica_count: int,
    ) -> None:
        self._kv = kv
        self._jobs = jobs
        self._metrics = metrics
        self._settings = settings
        self._me = replica_key
        self._replica_count = replica_count
        self._replicas: set[bytes] = set()
        self._owned: dict[bytes, _Partition] = {}
        self._advanced = asyncio.Event()
        self._must_load = asyncio.Event()
        self.first_load = asyncio.Event()
        self.revision = 0

    @property
    def leads(self) -> bool:
        """Whether this is the one replica that compacts etcd."""
        return layout.partition_prefix(0) in self._owned

    async def wait_for_revision(self, revision: int) -> None:
        while self.revision < revision:
            self._advanced.clear()
            await self._advanced.wait()

    async def watch(self) -> None:
        """Raises `HistoryLost` when it has missed changes. Gives up every partition as it ends."""
        try:
            async for page in pages(self._kv, layout.REPLICAS):
                self._replicas.update(entry.key for entry in page.entries)
                self.revision = page.revision
            self._rebalance(self.revision)
            while True:
                try:
                    async with aclosing(self._kv.watch(layout.WATCHED, self.revision)) as watch:
                        async for changes in watch:
                            await self._apply(changes)
                except Unavailable:
                    await asyncio.sleep(self._settings.retry_delay)
        finally:
            self._own([], self.revision)

    async def load(self) -> None:
        while True:
            await self._must_load.wait()
            self._must_load.clear()
            while waiting := [p for p in self._owned.values() if not p.loaded]:
                try:
                    await self._load_page(waiting[0])
                except Unavailable as error:
                    if not waiting[0].warned:
                        log.warning("could not load a partition", extra={"reason": str(error)})
                    waiting[0].warned = True
                    await asyncio.sleep(self._settings.retry_delay)
            self.first_load.set()

    async def _load_page(self, partition: _Partition) -> None:
        prefix = layout.partition_prefix(partition.number)
        page = await self._kv.range(prefix, after=partition.loaded_up_to)
        if self._owned.get(prefix) is not partition:
            return
        for key, value, revision in page.entries:
            if revision <= partition.taken_at and key not in partition.changed_while_loading:
                self._apply_job(key, value, revision)
            partition.loaded_up_to = key
        if not page.more:
            partition.loaded = True
            partition.changed_while_loading.clear()

    async def _apply(self, changes: Sequence[Change]) -> None:
        for count, (key, value, revision) in enumerate(changes, 1):
            if partition := self._owned.get(layout.partition_prefix_of(key)):
                if not partition.loaded:
                    partition.changed_while_loading.add(key)
                self._apply_job(key, value, revision)
            elif key.startswith(layout.REPLICAS) and (value is None) == (key in self._replicas):
                self._replicas ^= {key}
                self._rebalance(revision)
            if count % _CHANGES_PER_PASS == 0:
                await asyncio.sleep(0)
        self.revision = changes[-1].revision
        self._advanced.set()

    def _apply_job(self, stored_key: bytes, value: bytes | None, revision: int) -> None:
        try:
            app, key = layout.parse_job_key(stored_key)
            if value is None:
                self._jobs.remove(app, key)
            else:
                self._jobs.put(app, layout.decode_job(key, value), revision)
        except ValueError as error:
            fields = {"key": repr(stored_key[:200]), "reason": str(error)}
            log.error("a job in etcd cannot be read, so it is kept and not fired", extra=fields)

    def _rebalance(self, revision: int) -> None:
        owners = assign(self._replicas)
        self._own(sorted(number for number in owners if owners[number] == self._me), revision)
        self._must_load.set()
        live = len(self._replicas)
        log.info("partitions assigned", extra={"owned": len(self._owned), "replicas": live})
        # A replica that was killed and restarted is here twice until its old lease ends.
        if len({key.rpartition(b"/")[0] for key in self._replicas}) > self._replica_count:
            log.warning("more schedulers are running than --replica-count says")

    def _own(self, numbers: Sequence[int], revision: int) -> None:
        for prefix, partition in list(self._owned.items()):
            if partition.number not in numbers:
                del self._owned[prefix]
                self._jobs.drop(partition.number)
        for number in numbers:
            self._owned.setdefault(layout.partition_prefix(number), _Partition(number, revision))
        self._metrics.partitions.set(len(self._owned))
