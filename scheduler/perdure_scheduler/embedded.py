"""The job engine inside a sidecar. Jobs live in memory, and the sweep refills them on a restart."""

from collections.abc import Sequence
from heapq import nsmallest

from perdure.clock import Clock
from perdure.jobs import Job, JobKey, JobListener
from perdure.placement import SHARD_COUNT, shard_of
from perdure_scheduler.engine import Engine, Lane


class EmbeddedJobs:
    def __init__(self, clock: Clock) -> None:
        self._engine = Engine(clock)
        self._lanes = [Lane() for _ in range(SHARD_COUNT)]
        self._listener: JobListener | None = None
        self._shards: frozenset[int] = frozenset()

    async def run(self, listener: JobListener) -> None:
        self._listener = listener
        self.serve(self._shards)
        await self._engine.run()

    def serve(self, shards: frozenset[int]) -> None:
        self._shards = shards
        receiver = None if self._listener is None else self._listener.triggered
        for shard, lane in enumerate(self._lanes):
            self._engine.route(lane, receiver if shard in shards else None)

    async def write(self, puts: Sequence[Job], deletes: Sequence[JobKey]) -> None:
        for job in puts:
            self._engine.put(self._lanes[shard_of(job.key.instance_id)], job)
        for key in deletes:
            self._engine.remove(self._lanes[shard_of(key.instance_id)], key)

    async def held(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        """In order of shard and key, so that a page reads only the lanes that it spans."""
        first = shard_of(after.instance_id) if after else 0
        shards = range(first, SHARD_COUNT) if instance_id is None else [shard_of(instance_id)]
        page: list[Job] = []
        for shard in shards:
            slots = self._lanes[shard].slots
            passed = after if shard == first else None
            keys = (
                key
                for key in slots
                if instance_id in (None, key.instance_id) and (passed is None or key > passed)
            )
            page += (slots[key].job for key in nsmallest(limit - len(page), keys))
        return page

    def stored(self) -> list[Job]:
        return [slot.job for lane in self._lanes for slot in lane.slots.values()]
