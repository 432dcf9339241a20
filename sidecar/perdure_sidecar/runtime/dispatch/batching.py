"""Under load, holds workers' answers for a moment and then processes them together.

One at a time, each answer runs through the whole runtime with cold CPU caches, and gets a disk sync
of its own. Together they cost about a quarter less.
"""

import asyncio
from collections.abc import Callable

LONGEST_WAIT = 0.08
MAX_BATCH = 64
LEAST_UNANSWERED = 12
"""With fewer items than this at the workers, they would soon be idle."""
_SMOOTHING = 0.1


class CompletionBatcher:
    """Delays the answers that `Completions` gives it, and then runs them in order of arrival.

    The delay is half of what a turn has lately taken, and at most 80 ms. There is none while the
    workers have little work.
    """

    def __init__(self, out: Callable[[], int]) -> None:
        self._out = out
        self._turn_time = 0.0
        self._batch: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def turn_took(self, seconds: float) -> None:
        self._turn_time += _SMOOTHING * (min(seconds, 2 * LONGEST_WAIT) - self._turn_time)

    def add(self, take: Callable[[], None]) -> None:
        self._batch.append(take)
        if self._out() < LEAST_UNANSWERED or len(self._batch) >= MAX_BATCH:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._turn_time / 2, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._batch, self._timer = self._batch, [], None
        for take in batch:
            take()
