"""Owners for background tasks, so that none of them fails unnoticed."""

import asyncio
import logging
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from perdure.together import until_one_ends

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAILURE: ContextVar[asyncio.Future[None]] = ContextVar("failure")


class CriticalTaskFailed(Exception):
    """A loop that the process cannot work without has ended with an error.

    `supervise` raises it, once the task's own traceback has been logged. The command that runs the
    process prints the message and exits with a non-zero status.
    """


async def supervise(main: Coroutine[Any, Any, object]) -> None:
    """Runs a process's main coroutine, and cancels it if a critical task started under it fails.

    A process that has lost a loop would still look healthy, so it is better restarted.
    """
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def watch() -> None:
        await failure

    token = _FAILURE.set(failure)
    try:
        await until_one_ends(watch(), main)
    finally:
        _FAILURE.reset(token)


class Tasks:
    """A set of background tasks, which it keeps until they end or `close` cancels them.

    Every failure is logged with its traceback. Unlike in a `TaskGroup`, one task's failure leaves
    the others running, because they serve unrelated workflows. Any part that starts background
    work owns one of these.
    """

    def __init__(self) -> None:
        # A dict, because a set would cancel in an order that no seed replays.
        self._running: dict[asyncio.Task[Any], None] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Starts work on one item, which something else will take up again if this task fails."""
        task = asyncio.get_running_loop().create_task(work, name=name)
        self._running[task] = None
        task.add_done_callback(self._ended)
        if self._closed:
            task.cancel()
        return task

    def spawn_critical(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Starts a loop that nothing would restart. If it fails, `supervise` stops the process."""
        task = self.spawn(work, name)
        task.add_done_callback(_stop_process_on_failure)
        return task

    async def close(self) -> None:
        self._closed = True
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(list(self._running))

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("background task %r failed", task.get_name(), exc_info=error)


def _stop_process_on_failure(task: asyncio.Task[Any]) -> None:
    # A task that nobody cancelled is cancelled all the same if it awaits a cancelled future.
    failed = not task.cancelling() if task.cancelled() else task.exception() is not None
    failure = _FAILURE.get(None)
    if failed and failure is not None and not failure.done():
        failure.set_exception(
            CriticalTaskFailed(
                f"The background task {task.get_name()!r} failed, so this process has stopped. "
                "Nothing that was acknowledged is lost. Start it again, and report the error above."
            )
        )
