"""Slows workers down while their large answers arrive faster than they can be stored."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure.byte_semaphore import ByteSemaphore
from perdure.clock import Clock
from perdure.together import wait_at_most

LARGE_BYTES = 64 << 10
MAX_UNSTORED_BYTES = 24 << 20
"""This is above what can wait to be folded, since that needs the workers."""
MAX_COMMITTING_BYTES = 4 << 20
"""Of turns' answers. A commit holds several copies of what it stores."""
REPLY_TIMEOUT_SECONDS = 5.0
"""Well within the 30 s after which the Python SDK gives an answer up."""


class LargeAnswers:
    """Counts the bytes of the large answers that are in memory and not yet committed.

    An answer is always taken on receipt. While too many are here, `Completions` only delays the
    reply to a large one, which keeps the gRPC server from reading more of them.
    """

    def __init__(self, clock: Clock, memory_share: float = 1.0) -> None:
        self._most = MAX_UNSTORED_BYTES * memory_share
        self._clock = clock
        self._moved_at = 0.0
        self._size = 0
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._committing = ByteSemaphore(int(MAX_COMMITTING_BYTES * memory_share))

    def add(self, size: int) -> None:
        """A negative size is that of an answer which has been dealt with."""
        if size < 0 or self._has_room.is_set():
            self._moved_at = self._clock.monotonic()
        self._size += size
        (self._has_room.set if self._size <= self._most else self._has_room.clear)()

    async def room(self) -> None:
        await asyncio.sleep(0)  # The answer that was just taken is counted by then.
        # While nothing is being stored, the answers behind this one would wait until they are lost.
        left = self._moved_at + REPLY_TIMEOUT_SECONDS - self._clock.monotonic()
        await wait_at_most(left, self._has_room.wait())

    @asynccontextmanager
    async def committing(self, size: int) -> AsyncIterator[None]:
        self.add(size)
        try:
            async with self._committing.holding(size):
                yield
        finally:
            self.add(-size)
