"""Bounds the bytes that concurrent tasks hold in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ByteSemaphore:
    """A semaphore that counts bytes. The servers and the outbox bound their memory with it.

    Waiters are served in order, so a large one is never starved. One that is larger than the whole
    budget goes alone.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held = 0
        self._waiting: dict[asyncio.Future[None], int] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        await self.acquire(size)
        try:
            yield
        finally:
            self.release(size)

    async def acquire(self, size: int, longest_wait: float | None = None) -> None:
        """After `longest_wait` seconds, it succeeds although there is no room."""
        if not self._waiting and self._has_room(size):
            self._held += size
            return
        loop, timer = asyncio.get_running_loop(), None
        admitted = loop.create_future()
        self._waiting[admitted] = size
        if longest_wait is not None:
            timer = loop.call_later(longest_wait, self._admit_anyway, admitted)
        try:
            await admitted
        except asyncio.CancelledError:
            self._waiting.pop(admitted, None)
            self.release(0 if admitted.cancelled() else size)
            raise
        finally:
            if timer:
                timer.cancel()

    def release(self, size: int) -> None:
        self._held -= size
        while self._waiting:
            admitted, wanted = next(iter(self._waiting.items()))
            if not admitted.cancelled():
                if not self._has_room(wanted):
                    return
                self._held += wanted
                admitted.set_result(None)
            del self._waiting[admitted]

    def _has_room(self, size: int) -> bool:
        return not self._held or self._held + size <= self._size

    def _admit_anyway(self, admitted: asyncio.Future[None]) -> None:
        if not admitted.done():
            self._held += self._waiting.pop(admitted)
            admitted.set_result(None)
