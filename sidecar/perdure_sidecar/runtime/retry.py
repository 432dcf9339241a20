"""What loops that retry have in common: how long to wait, and how often to say so."""

import logging
from math import inf

from perdure.clock import Clock
from perdure_sidecar.core import schedule_ids
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.payloads.protocol import BlobUnavailable
from perdure_sidecar.stores.protocol import StoreUnavailable

log = logging.getLogger(__name__)

SOONEST = 0.5
LATEST = 30.0
WARN_AFTER_SECONDS = 10.0
"""A hand-over or a restart takes less than this, and needs no warning."""
INTERVAL = 30.0

_EXPECTED = (str, BlobUnavailable, StoreUnavailable, WorkflowError)


def retry_delay(failing_for: float) -> float:
    """How soon to ask a blob target again: within a quarter of the outage's length so far."""
    return min(LATEST, max(SOONEST, failing_for / 4))


class ThrottledLog:
    """Reports something that keeps failing, without a line for every retry.

    For each thing that fails, it logs at most one expected and one unexpected error in 30 seconds.
    The parts that retry in the background share it, as `context.log`.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._logged_at: dict[tuple[str, bool], float] = {}

    def report(
        self, what: str, error: BaseException | str, instance_id: str = "", since: float = -inf
    ) -> None:
        """`since` is the monotonic time of the first failure. A brief outage gets no warning.

        An error of a kind that the runtime does not expect is logged at once, with its traceback.
        """
        now, expected = self._clock.monotonic(), isinstance(error, _EXPECTED)
        if expected and now - since < WARN_AFTER_SECONDS:
            return
        if now - self._logged_at.get((what, expected), -inf) < INTERVAL:
            return
        self._logged_at = {key: at for key, at in self._logged_at.items() if now - at < INTERVAL}
        self._logged_at[what, expected] = now
        fields = {"instance_id": instance_id} if instance_id else {}
        if schedule_ids.is_row(instance_id):
            fields = {"schedule": schedule_ids.name_of(instance_id)}
        if isinstance(error, _EXPECTED):
            level = logging.ERROR if isinstance(error, StoreUnavailable) else logging.WARNING
            log.log(level, "%s: %s", what, error, extra=fields)
        else:
            log.error("%s", what, exc_info=error, extra=fields)
