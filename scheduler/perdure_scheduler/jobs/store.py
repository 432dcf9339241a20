"""Every write of a job to etcd, batched within stock etcd's limits.

Each is conditional, so a replica that was frozen and wakes up can damage nothing. A sidecar's
write needs its fence, which ends with the replica's lease or when the sidecar gives up on it.
A finished job is deleted only at the revision that fired, in the store that it was read from.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from perdure.jobs import Job, JobKey
from perdure.transport import Identity
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.incarnation import INCARNATION_KEY
from perdure_scheduler.kv.protocol import (
    MAX_OPERATIONS,
    MAX_REQUEST_BYTES,
    Delete,
    KeyValue,
    Operation,
    Put,
    RevisionIs,
    Transaction,
    Unavailable,
    ValueIs,
)
from perdure_scheduler.settings import SchedulerSettings

_BATCH_OPERATIONS = MAX_OPERATIONS - 1
"""One is left for a nested transaction."""
_BATCH_BYTES = MAX_REQUEST_BYTES * 2 // 3


class FenceClosed(Exception):
    """A write named a fence that has been closed, so some or all of it was not stored.

    `SidecarStream` reports it to the sidecar, which opens a new fence and writes again.
    """


class JobStore:
    """Writes and deletes jobs and fences in etcd for one `Session`.

    `SidecarStream` awaits a sidecar's writes. Deletions of finished jobs are queued and sent in
    batches, and if one is lost its job only fires again.
    """

    def __init__(
        self, kv: KeyValue, incarnation: bytes, lease: int, settings: SchedulerSettings
    ) -> None:
        self._kv = kv
        self._same_store = ValueIs(INCARNATION_KEY, incarnation)
        self._lease = lease
        self._settings = settings
        self._deletions: deque[Operation] = deque()
        self._have_deletions = asyncio.Event()

    async def open_fence(self, app: Identity, fence: str, replaces: str) -> None:
        operations: list[Operation] = [Put(layout.fence_key(app, fence), layout.MARK, self._lease)]
        if replaces:
            operations.append(Delete(layout.fence_key(app, replaces)))
        await self._kv.commit(Transaction((), operations))

    async def write(
        self, app: Identity, fence: str, puts: Sequence[Job], deletes: Sequence[JobKey]
    ) -> None:
        fenced = [ValueIs(layout.fence_key(app, fence), layout.MARK)]
        operations: list[Operation] = [
            *(Put(layout.job_key(app, job.key), layout.encode_job(job)) for job in puts),
            *(Delete(layout.job_key(app, key)) for key in deletes),
        ]
        commits = [self._kv.commit(Transaction(fenced, batch)) for batch in _batches(operations)]
        for outcome in await asyncio.gather(*commits):
            if not outcome.succeeded:
                raise FenceClosed("The write's fence has been closed.")

    def close_fence_soon(self, app: Identity, fence: str) -> None:
        self._deletions.append(Delete(layout.fence_key(app, fence)))
        self._have_deletions.set()

    def delete_soon(self, app: Identity, key: JobKey, revision: int) -> None:
        stored = layout.job_key(app, key)
        self._deletions.append(Transaction([RevisionIs(stored, revision)], [Delete(stored)]))
        self._have_deletions.set()

    async def run(self) -> None:
        while True:
            await self._have_deletions.wait()
            await asyncio.sleep(self._settings.acknowledge_delay)
            try:
                await self.flush()
            except Unavailable:
                await asyncio.sleep(self._settings.retry_delay)

    async def flush(self) -> None:
        while self._deletions:
            batch = next(_batches(islice(self._deletions, _BATCH_OPERATIONS)))
            await self._kv.commit(Transaction([self._same_store], batch))
            for _ in batch:
                self._deletions.popleft()
        self._have_deletions.clear()


def _batches(operations: Iterable[Operation]) -> Iterator[list[Operation]]:
    batch: list[Operation] = []
    size = 0
    for operation in operations:
        cost = _size(operation)
        if batch and (len(batch) == _BATCH_OPERATIONS or size + cost > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(operation)
        size += cost
    if batch:
        yield batch


def _size(operation: Operation) -> int:
    if isinstance(operation, Transaction):
        return 2 * len(operation.conditions[0].key)
    return len(operation.key) + (len(operation.value) if isinstance(operation, Put) else 0)
