"""Waiting on conditions."""

import time

TIMEOUT_SECONDS = 60
"""Seconds. Generous, because only a failing test waits this long."""


def eventually(check, *, timeout=TIMEOUT_SECONDS):
    """Returns the first true value of `check()`, which may also say "not yet" by asserting."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        last_try = time.monotonic() > deadline
        try:
            if value := check():
                return value
        except AssertionError:
            if last_try:
                raise
        if last_try:
            code = getattr(check, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(check)
            raise AssertionError(f"The condition at {where} was still false after {timeout} s.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
