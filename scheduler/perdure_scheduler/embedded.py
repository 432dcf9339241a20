"""The job engine inside a sidecar. Jobs live in memory, and the sweep refills them on a restart."""

from collections.abc import Sequence
from heapq import nsmallest

from perdure.clock import Clock
from perdure.jobs import Job, JobKey, JobListener
from perdure.placement import SHARD_COUNT, shard_of
from perdure_scheduler.engine import Engine, JobGroup


class EmbeddedJobs:
    """`Jobs` for a sidecar that has no scheduler, kept in that sidecar's memory.

    A write takes effect at once and cannot fail. A restart loses every job, and the sidecar's sweep
    then writes them again from the state store.
    """

    connected_addresses = ()
    outage = ""

    def __init__(self, clock: Clock) -> None:
        self._engine = Engine(clock)
        self._groups = [JobGroup() for _ in range(SHARD_COUNT)]
        self._listener: JobListener | None = None
        self._shards: frozenset[int] = frozenset()

    async def run(self, listener: JobListener) -> None:
        self._listener = listener
        self.serve(self._shards)
        await self._engine.run()

    def serve(self, shards: frozenset[int]) -> None:
        self._shards = shards
        receiver = None if self._listener is None else self._listener.triggered
        for shard, group in enumerate(self._groups):
            self._engine.route(group, receiver if shard in shards else None)

    async def write(self, puts: Sequence[Job], deletes: Sequence[JobKey]) -> None:
        for job in puts:
            self._engine.put(self._groups[shard_of(job.key.instance_id)], job)
        for key in deletes:
            self._engine.remove(self._groups[shard_of(key.instance_id)], key)

    async def held(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        """In order of shard and key, so that a page reads only the groups that it spans."""
        first = shard_of(after.instance_id) if after else 0
        shards = range(first, SHARD_COUNT) if instance_id is None else [shard_of(instance_id)]
        page: list[Job] = []
        for shard in shards:
            entries = self._groups[shard].entries
            position = after if shard == first else None
            keys = (
                key
                for key in entries
                if instance_id in (None, key.instance_id) and (position is None or key > position)
            )
            page += (entries[key].job for key in nsmallest(limit - len(page), keys))
        return page
