"""The jobs that this replica fires, by app and shard, and the stream that each shard goes to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from perdure.clock import Clock
from perdure.jobs import Job, JobKey
from perdure.placement import SHARD_COUNT, shard_of
from perdure.transport import Identity
from perdure_scheduler.engine import Engine, JobGroup, Receiver, ScheduledJob
from perdure_scheduler.jobs.metrics import TYPE, JobMetrics
from perdure_scheduler.jobs.partitions import partition_of


@dataclass
class _App:
    groups: list[JobGroup] = field(default_factory=lambda: [JobGroup() for _ in range(SHARD_COUNT)])
    declarations: dict[Receiver, frozenset[int]] = field(default_factory=dict)
    """The most recent is last."""


class OwnedJobs:
    """The in-memory copy of the jobs in this replica's partitions, and the engine that fires them.

    `JobWatcher` fills it from etcd, and each `SidecarStream` declares the shards that it serves. A
    job goes to the stream that declared its shard most recently.
    """

    def __init__(
        self, clock: Clock, metrics: JobMetrics, finished: Callable[[Identity, JobKey, int], None]
    ) -> None:
        """`finished` is called with each job that has ended, and the revision that wrote it."""
        self._finished = finished
        self._apps: dict[Identity, _App] = {}
        self._app_of: dict[JobGroup, Identity] = {}
        self.engine = Engine(clock, finished=self._finish, parked=lambda: metrics.parked.add(TYPE))

    def put(self, app: Identity, job: Job, revision: int) -> None:
        self.engine.put(self._open(app).groups[shard_of(job.key.instance_id)], job, revision)

    def remove(self, app: Identity, key: JobKey) -> None:
        if known := self._apps.get(app):
            self.engine.remove(known.groups[shard_of(key.instance_id)], key)

    def drop(self, partition: int) -> None:
        for known in self._apps.values():
            for shard, group in enumerate(known.groups):
                if partition_of(shard) == partition:
                    self.engine.clear(group)

    def declare(self, app: Identity, receiver: Receiver, shards: frozenset[int]) -> None:
        """Replaces what this receiver declared before. With no shards, forgets the receiver."""
        known = self._open(app)
        known.declarations.pop(receiver, None)
        if shards:
            known.declarations[receiver] = shards
        latest = {shard: to for to, declared in known.declarations.items() for shard in declared}
        for shard, group in enumerate(known.groups):
            self.engine.route(group, latest.get(shard))
        if not latest and not any(group.entries for group in known.groups):
            for group in self._apps.pop(app).groups:
                del self._app_of[group]

    def parked(self) -> Iterator[tuple[Identity, int]]:
        """The apps that have due jobs which no sidecar serves, and how many each has."""
        for app, known in self._apps.items():
            if count := sum(len(group.parked) for group in known.groups):
                yield app, count

    def _open(self, app: Identity) -> _App:
        known = self._apps.get(app)
        if known is None:
            known = self._apps[app] = _App()
            self._app_of.update(dict.fromkeys(known.groups, app))
        return known

    def _finish(self, entry: ScheduledJob) -> None:
        self._finished(self._app_of[entry.group], entry.job.key, entry.revision)
