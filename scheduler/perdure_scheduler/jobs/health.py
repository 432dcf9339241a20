"""Whether this replica can store and deliver jobs. Readiness expires unless it is renewed."""

import logging
from collections.abc import Callable

from perdure.clock import Clock

log = logging.getLogger(__name__)


class Health:
    """The job service's readiness, which `/healthz` and every sidecar's stream report.

    The `Session` confirms it after each successful health check. A confirmation expires, so a
    replica whose checks hang becomes unready by itself.
    """

    def __init__(self, clock: Clock, changed: Callable[[], None]) -> None:
        self._clock = clock
        self._changed = changed
        self._trouble = "The scheduler is starting."
        self._good_until = 0.0
        self._recoveries = 0

    @property
    def trouble(self) -> str:
        """Why the replica is not ready, or an empty string if it is."""
        if not self._trouble and self._clock.monotonic() > self._good_until:
            return "etcd is slow to answer, or to report changes."
        return self._trouble

    @property
    def epoch(self) -> int:
        """0 when not ready. A sidecar that sees a new value refills its jobs."""
        return 0 if self.trouble else self._recoveries

    def confirm(self, good_until: float) -> None:
        was_unready = bool(self.trouble)
        self._trouble, self._good_until = "", good_until
        if was_unready and not self.trouble:
            self._recoveries += 1
            log.info("the scheduler is ready")
            self._changed()

    def fail(self, trouble: str, level: int = logging.WARNING) -> None:
        if trouble != self._trouble:
            log.log(level, "the scheduler is not ready", extra={"reason": trouble})
            self._trouble = trouble
            self._changed()
