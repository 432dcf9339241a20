"""Keeps two runs of a run file's app apart, even while the processes of a killed one still stop."""

import asyncio
import fcntl
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from perdure_cli.run.plan import AppPlan


class AlreadyRunning(Exception):
    """Another `perdure run -f` is running the app. The supervisor prints this, and exits."""


async def lock_app(plan: AppPlan, held: ExitStack, say: Callable[[str], None]) -> int:
    """Returns a descriptor for the watchdog to hold. Raises `AlreadyRunning` or `OSError`.

    The supervisor alone holds one lock, which shows that a run is alive. The watchdog shares the
    other, which is therefore free only once the last process of a killed run has ended.
    """
    alive, lingering = (_open(plan, name, held) for name in ("run.lock", "processes.lock"))
    if not _lock(alive):
        raise AlreadyRunning(
            f"Another `perdure run -f` is running {plan.app_id!r} on {plan.flag('data-dir')}. "
            "Stop that one first."
        )
    if not _lock(lingering):
        say("Waiting for the processes of an earlier run to stop.")
        while not _lock(lingering):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return lingering


def _open(plan: AppPlan, name: str, held: ExitStack) -> int:
    directory = Path(plan.flag("data-dir"))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(directory / name, os.O_RDWR | os.O_CREAT, 0o600)
    held.callback(os.close, descriptor)
    return descriptor


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
