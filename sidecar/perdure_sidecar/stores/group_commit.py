"""Puts the writes that arrive while the store is busy into its next transaction."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from perdure.tasks import Tasks
from perdure.together import wait_at_most
from perdure_sidecar.core.records import Write
from perdure_sidecar.stores.protocol import StoreUnavailable

log = logging.getLogger(__name__)

MAX_BATCH_WRITES = 256
MAX_BATCH_BYTES = 4 << 20
"""A single write that is larger gets a batch of its own."""
MAX_WAITING_WRITES = 100_000
ENTRY_OVERHEAD_BYTES = 512
"""What an entry weighs apart from its data, so that a batch's entry count is bounded too."""
CLOSE_GRACE = 2.0
"""Seconds for which `close` lets accepted writes finish."""

CLOSED = "The state store is closed because the sidecar is stopping. Try again on a running one."

Outcomes: TypeAlias = Sequence[Exception | None]
"""For each write of a batch, what its caller is to raise."""

T = TypeVar("T")


class _Waiting(NamedTuple, Generic[T]):
    encoded: T
    instance_id: str
    weight: int
    deadline: float
    outcome: asyncio.Future[None]


class GroupCommit(Generic[T]):
    """Combines the writes that wait at the same time into one transaction.

    Every durable store commits through one. Up to `concurrency` batches are in flight, and no batch
    names an instance twice. A write waits at most `timeout` for its batch to start, and `apply`
    must bound its own time. Every caller gets an answer, whatever `apply` raises.
    """

    def __init__(
        self,
        encode: Callable[[Write], T],
        apply: Callable[[Sequence[T]], Awaitable[Outcomes]],
        *,
        timeout: float,
        concurrency: int = 1,
    ) -> None:
        self._encode = encode
        self._apply = apply
        self._timeout = timeout
        self._free_slots = concurrency
        self._flush_starting = False
        self._waiting: deque[_Waiting[T]] = deque()
        self._tasks = Tasks()
        self._concurrency = concurrency
        self._drained = asyncio.Event()
        self._drained.set()
        self._closed = False

    async def commit(self, write: Write) -> None:
        if self._closed:
            raise StoreUnavailable(CLOSED)
        if len(self._waiting) >= MAX_WAITING_WRITES:
            raise _behind()
        weight = ENTRY_OVERHEAD_BYTES * (1 + len(write.put) + len(write.remove))
        for _, _, data in write.put:
            weight += len(data)
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[None] = loop.create_future()
        deadline = loop.time() + self._timeout
        # It is encoded in its caller's task, so a write that cannot be encoded fails alone.
        self._waiting.append(
            _Waiting(self._encode(write), write.instance_id, weight, deadline, outcome)
        )
        if self._free_slots and not self._flush_starting:
            self._free_slots -= 1
            self._flush_starting = True
            self._drained.clear()
            self._tasks.spawn_critical(self._flush(), "group commit")
        await outcome

    async def close(self) -> None:
        self._closed = True
        try:
            await wait_at_most(CLOSE_GRACE, self._drained.wait())
        finally:
            while self._waiting:
                _settle(self._waiting.popleft().outcome, StoreUnavailable(CLOSED))
            await self._tasks.close()

    async def _flush(self) -> None:
        self._flush_starting = False
        try:
            while batch := self._next_batch():
                await self._run_batch(batch)
        finally:
            self._free_slots += 1
            if self._free_slots == self._concurrency:
                self._drained.set()

    async def _run_batch(self, batch: Sequence[_Waiting[T]]) -> None:
        try:
            outcomes = await self._apply([waiting.encoded for waiting in batch])
            for waiting, outcome in zip(batch, outcomes, strict=True):
                _settle(waiting.outcome, outcome)
        except (Exception, asyncio.CancelledError) as error:
            # The batch may have been committed, which only `StoreUnavailable` tells its callers.
            cancelled = (task := asyncio.current_task()) and task.cancelling()
            kind = StoreUnavailable
            if isinstance(error, StoreUnavailable):
                kind, message = type(error), str(error)
            elif cancelled:
                message = CLOSED
            else:
                log.exception("a write to the state store failed unexpectedly")
                message = "A write to the state store failed unexpectedly. See the sidecar's log."
            for waiting in batch:
                _settle(waiting.outcome, kind(message))
            if cancelled:
                raise

    def _next_batch(self) -> list[_Waiting[T]]:
        now = asyncio.get_running_loop().time()
        batch: dict[str, _Waiting[T]] = {}
        repeats: list[_Waiting[T]] = []
        weight = 0
        while self._waiting and len(batch) + len(repeats) < MAX_BATCH_WRITES:
            if batch and weight + self._waiting[0].weight > MAX_BATCH_BYTES:
                break
            waiting = self._waiting.popleft()
            if waiting.outcome.cancelled():
                continue
            if waiting.deadline < now:
                waiting.outcome.set_exception(_behind())
            elif waiting.instance_id in batch:
                repeats.append(waiting)
            else:
                batch[waiting.instance_id] = waiting
                weight += waiting.weight
        self._waiting.extendleft(reversed(repeats))
        return list(batch.values())


def _settle(outcome: asyncio.Future[None], error: Exception | None) -> None:
    if outcome.done():
        return
    if error is None:
        outcome.set_result(None)
    else:
        outcome.set_exception(error)


def _behind() -> StoreUnavailable:
    return StoreUnavailable(
        "The state store is not keeping up with writes. Check its health and its disk."
    )
