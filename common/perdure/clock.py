"""Time as an injected dependency, so that a whole cluster can run on a virtual clock.

Instants are whole microseconds since the Unix epoch and durations are seconds. Code sleeps
through the event loop, which a simulation replaces, and reads the time only from a `Clock`.
"""

import time
from typing import Protocol

from perdure.instants import Instant


class Clock(Protocol):
    """The source of time for every part of a sidecar or scheduler, so that tests can replace it."""

    def now(self) -> Instant:
        """Wall time. It can jump, and it differs between hosts."""

    def monotonic(self) -> float:
        """Seconds from an arbitrary origin, for measuring durations within one process."""


class SystemClock:
    """The `Clock` that real processes use: the operating system's wall and monotonic time."""

    def now(self) -> Instant:
        return time.time_ns() // 1000

    monotonic = staticmethod(time.monotonic)
