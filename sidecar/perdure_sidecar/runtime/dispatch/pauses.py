"""Sends work again whose answer may have been given up on while this process did not run."""

import logging

from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.workers import Work

log = logging.getLogger(__name__)


class PauseWatch:
    """Notices that the process was stopped, or its event loop held, for a long time.

    Some workers send an answer once, with a deadline, and keep their stream if that passes. Nothing
    else would ever send such an activity again. `Engine` calls `check` every few seconds.
    """

    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._checked_at: float | None = None
        self._in_doubt: list[Work] = []

    def check(self) -> None:
        now, periods = self._context.clock.monotonic(), self._context.settings.periods
        before, self._checked_at = self._checked_at, now
        if before is not None and now - before >= periods.reaper_scan_interval + periods.long_pause:
            # Most answers are still in the sockets, and are read before the next check.
            self._in_doubt = [work for work in self._dispatcher.out() if work.sent]
            return
        in_doubt, self._in_doubt = self._in_doubt, []
        if unanswered := sum(self._resend(work) for work in in_doubt):
            log.warning(
                "the sidecar did not run for a long time, so work whose answer may be lost is sent "
                "again; check that it was not stopped, and that it has enough CPU",
                extra={"unanswered": unanswered},
            )

    def _resend(self, work: Work) -> bool:
        worker = work.worker
        if worker is None or worker.is_remote or not worker.traits.gives_up_on_answers:
            return False
        if work.given_up or work.token not in worker.assigned:
            return False
        self._dispatcher.take_back(work)
        return True
