"""A timeout for each of many short steps, at the price of one timer for all of them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf


class Steps:
    """The context manager that `watchdog` yields. Each `with` block on it is one timed step.

    `TaskHub` wraps every write to a worker's stream in it, to notice a worker that has stopped
    reading.
    """

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._seconds = seconds
        self._deadline = inf
        self.timer = self._loop.call_later(seconds, self._check)

    def __enter__(self) -> None:
        self._deadline = self._loop.time() + self._seconds

    def __exit__(self, *_: object) -> None:
        self._deadline = inf

    def _check(self) -> None:
        now = self._loop.time()
        if self._deadline <= now:
            self._timeout.reschedule(now)
        else:
            self.timer = self._loop.call_at(min(self._deadline, now + self._seconds), self._check)


@asynccontextmanager
async def watchdog(seconds: float) -> AsyncIterator[Steps]:
    """Raises `TimeoutError` if a step takes longer than this. Time between steps is free."""
    async with asyncio.timeout(None) as timeout:
        steps = Steps(timeout, seconds)
        try:
            yield steps
        finally:
            steps.timer.cancel()
