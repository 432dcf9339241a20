"""Warns of a delivery that keeps failing, without a line for every retry."""

import logging

from perdure.clock import Clock

log = logging.getLogger(__name__)

WARN_AFTER_SECONDS = 10.0
"""Seconds. A hand-over or a restart takes less, and needs no warning."""
INTERVAL = 30.0


class Complaints:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._made_at = -INTERVAL

    def note(self, what: str, error: object, instance_id: str, failing_since: float) -> None:
        now = self._clock.monotonic()
        if now - failing_since >= WARN_AFTER_SECONDS and now - self._made_at >= INTERVAL:
            self._made_at = now
            log.warning("%s: %s", what, error, extra={"instance_id": instance_id})
