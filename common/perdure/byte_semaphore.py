"""Bounds the bytes that concurrent tasks hold in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ByteSemaphore:
    """A semaphore that counts bytes. `OutboxSender` and the HTTP server bound their memory with it.

    Waiters are served in order, so a large one is never starved.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        """First come, first served. One that is larger than the whole budget goes alone."""
        async with self._queue:
            while self._held and self._held + size > self._size:
                self._freed.clear()
                await self._freed.wait()
            self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()
