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


def watch_for_stop(deadline: float) -> Future[None]:
    """The future is resolved by the first signal, and the process ends within `deadline` of that.

    Call it before any other thread starts: threads inherit the blocking of these signals.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    requested: Future[None] = Future()
    requested.set_running_or_notify_cancel()  # From here on, no waiter can cancel it.

    def watch() -> None:
        signal.sigwait(_SIGNALS)
        try:
            # The kernel's timer covers the case that no Python thread can run at all.
            signal.setitimer(signal.ITIMER_REAL, deadline + 1)
            overdue = threading.Timer(deadline - _LOG_TIMEOUT, _exit, ["the stop ran out of time"])
            overdue.daemon = True
            overdue.start()
        except Exception:  # No other thread takes these signals, so nothing else would end it.
            log.exception("exiting at once, because the deadline for stopping cannot be set")
            os._exit(1)
        requested.set_result(None)
        signal.sigwait(_SIGNALS)
        _exit("a second signal arrived")

    _start(watch)
    return requested


def _exit(cause: str) -> None:
    message = "exiting at once: %s. Unfinished work resumes at the next start"
    _start(lambda: log.warning(message, cause)).join(_LOG_TIMEOUT)
    os._exit(0)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="stop watchdog", daemon=True)
    thread.start()
    return thread
