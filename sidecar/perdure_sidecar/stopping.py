"""Turns SIGTERM and SIGINT into a stop that ends on time, whatever else is stuck.

Python runs signal handlers on the main thread, which is the one that may be stuck, so a thread of
its own waits for them. Cutting a stop short is safe: what was acknowledged is already stored.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LOG_TIMEOUT = 0.2
"""Seconds for the last log line, whose stream may be the very thing that blocks."""


class Stop(Future[None]):
    """A future that is resolved when the process should stop, by a signal or by the shutdown API.

    The process ends within `deadline` seconds of that. `watch_for_stop` makes one.
    """

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # From here on, no waiter can cancel it.
        self._deadline = deadline
        self._first = threading.Lock()
        self.api_called: Future[None] = Future()
        """Resolved if the shutdown API asks for the stop, which `perdure run` needs to know."""

    def request(self) -> None:
        """Any thread may call it, any number of times."""
        if not self._first.acquire(blocking=False):
            return
        try:
            # The kernel's timer covers the case that no Python thread can run at all.
            signal.setitimer(signal.ITIMER_REAL, self._deadline + 1)
            exit_after(self._deadline - _LOG_TIMEOUT, "the stop ran out of time")
        except Exception:  # No other thread takes the signals, so nothing else would end it.
            log.exception("exiting at once, because the deadline for stopping cannot be set")
            os._exit(1)
        self.set_result(None)


def watch_for_stop(deadline: float) -> Stop:
    """The first signal requests the stop, and a second one ends the process at once.

    Call it before any other thread starts: threads inherit the blocking of these signals.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    stop = Stop(deadline)

    def watch() -> None:
        signal.sigwait(_SIGNALS)
        stop.request()
        signal.sigwait(_SIGNALS)
        _exit("a second signal arrived")

    _start(watch)
    return stop


def stop_with_stdin(stop: Stop) -> None:
    """The pipe closes however the process that started this one ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        stop.request()

    _start(watch)


def exit_after(seconds: float, cause: str) -> None:
    timer = threading.Timer(seconds, _exit, [cause])
    timer.daemon = True
    timer.start()


def _exit(cause: str) -> None:
    message = "exiting at once: %s. Unfinished work resumes at the next start"
    _start(lambda: log.warning(message, cause)).join(_LOG_TIMEOUT)
    os._exit(0)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="stop watchdog", daemon=True)
    thread.start()
    return thread
