"""The signals that `perdure run` acts on."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_DUPLICATE_SECONDS = 0.5
"""A second signal within this time is ignored, because wrappers such as `timeout` send two."""


def watch_signals(stop: Callable[[int], None], pass_on: Callable[[int], None]) -> None:
    """The signals that ask for a stop go to `stop`, and those meant for the apps to `pass_on`."""
    duplicates_until = 0.0

    def on_stop(number: int) -> None:
        nonlocal duplicates_until
        if time.monotonic() >= duplicates_until:
            duplicates_until = time.monotonic() + _DUPLICATE_SECONDS
            stop(number)

    loop = asyncio.get_running_loop()
    for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(number, on_stop if number in _STOP_SIGNALS else pass_on, number)


def was_typed(number: int) -> bool:
    """Whether the terminal has sent this signal to our whole process group."""
    if number in (signal.SIGINT, signal.SIGQUIT):
        with suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
    return False
