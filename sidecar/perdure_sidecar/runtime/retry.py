"""What loops that retry have in common: how long to wait, and how often to say so."""

import logging
from math import inf

from perdure.clock import Clock

log = logging.getLogger(__name__)

SOONEST = 0.5
LATEST = 30.0
WARN_AFTER_SECONDS = 10.0
"""A hand-over or a restart takes less than this, and needs no warning."""
INTERVAL = 30.0


def retry_delay(failing_for: float) -> float:
    """How soon to ask a blob target again: within a quarter of the outage's length so far."""
    return min(LATEST, max(SOONEST, failing_for / 4))


class ThrottledLog:
    """Warns about something that keeps failing, without a line for every retry.

    It writes at most one line in 30 seconds, and none for a failure that has lasted less than 10.
    Each part that retries in the background has its own.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._warned_at = -inf

    def warn(self, what: str, error: object, instance_id: str, since: float = -inf) -> None:
        """`since` is the monotonic time of the first failure. Without it, that one is logged."""
        now = self._clock.monotonic()
        if now - since >= WARN_AFTER_SECONDS and now - self._warned_at >= INTERVAL:
            self._warned_at = now
            log.warning("%s: %s", what, error, extra={"instance_id": instance_id})
