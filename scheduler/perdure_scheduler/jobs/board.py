"""The jobs that this replica fires, by app and shard, and the stream that each shard goes to."""

from collections.abc import Callable
from dataclasses import dataclass, field

from perdure.clock import Clock
from perdure.jobs import Job, JobKey
from perdure.placement import SHARD_COUNT, shard_of
from perdure.transport import Identity
from perdure_scheduler.engine import Engine, Lane, Receiver, Slot
from perdure_scheduler.jobs.metrics import TYPE, JobMetrics
from perdure_scheduler.jobs.partitions import partition_of


@dataclass
class _App:
    lanes: list[Lane] = field(default_factory=lambda: [Lane() for _ in range(SHARD_COUNT)])
    declarations: dict[Receiver, frozenset[int]] = field(default_factory=dict)
    """The most recent is last."""


class Board:
    def __init__(
        self, clock: Clock, metrics: JobMetrics, finished: Callable[[Identity, JobKey, int], None]
    ) -> None:
        """`finished` is given each job that has run its course, and the revision that wrote it."""
        self._finished = finished
        self._apps: dict[Identity, _App] = {}
        self._app_of: dict[Lane, Identity] = {}
        self.engine = Engine(clock, finished=self._finish, parked=lambda: metrics.parked.add(TYPE))

    def put(self, app: Identity, job: Job, revision: int) -> None:
        self.engine.put(self._open(app).lanes[shard_of(job.key.instance_id)], job, revision)

    def remove(self, app: Identity, key: JobKey) -> None:
        if known := self._apps.get(app):
            self.engine.remove(known.lanes[shard_of(key.instance_id)], key)

    def drop(self, partition: int) -> None:
        for known in self._apps.values():
            for shard, lane in enumerate(known.lanes):
                if partition_of(shard) == partition:
                    self.engine.clear(lane)

    def declare(self, app: Identity, receiver: Receiver, shards: frozenset[int]) -> None:
        """Replaces what this receiver declared before. With no shards, forgets the receiver."""
        known = self._open(app)
        known.declarations.pop(receiver, None)
        if shards:
            known.declarations[receiver] = shards
        latest = {shard: to for to, declared in known.declarations.items() for shard in declared}
        for shard, lane in enumerate(known.lanes):
            self.engine.route(lane, latest.get(shard))
        if not latest and not any(lane.slots for lane in known.lanes):
            for lane in self._apps.pop(app).lanes:
                del self._app_of[lane]

    def _open(self, app: Identity) -> _App:
        known = self._apps.get(app)
        if known is None:
            known = self._apps[app] = _App()
            self._app_of.update(dict.fromkeys(known.lanes, app))
        return known

    def _finish(self, slot: Slot) -> None:
        self._finished(self._app_of[slot.lane], slot.job.key, slot.revision)
