"""Owners for background tasks, so that none of them fails unnoticed."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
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

    Every failure is logged. Unlike in a `TaskGroup`, one task's failure leaves
    the others running, because they serve unrelated workflows. Any part that starts background
    work owns one of these.
    """

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], Callable[[], None] | None] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._running)

    def spawn(
        self, work: Coroutine[Any, Any, T], name: str, on_failure: Callable[[], None] | None = None
    ) -> asyncio.Task[T]:
        """Starts work on one item. If it fails, `on_failure` or another part must take that up."""
        task = asyncio.get_running_loop().create_task(work, name=name)
        self._running[task] = on_failure
        task.add_done_callback(self._ended)
        if self._closed:
            task.cancel()
        return task

    def spawn_critical(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Starts a loop that nothing would restart. If it fails, `supervise` stops the process."""
        return self.spawn(work, name, partial(_stop_process, name))

    async def close(self) -> None:
        self._closed = True
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(list(self._running))

    def _ended(self, task: asyncio.Task[Any]) -> None:
        on_failure = self._running.pop(task)
        # A task that nobody cancelled is cancelled all the same if it awaits a cancelled future.
        error = None if task.cancelled() else task.exception()
        if error or (task.cancelled() and not task.cancelling()):
            log.error("background task %r failed", task.get_name(), exc_info=error)
            if on_failure:
                on_failure()


def _stop_process(name: str) -> None:
    failure = _FAILURE.get(None)
    if failure is not None and not failure.done():
        failure.set_exception(
            CriticalTaskFailed(
                f"The background task {name!r} failed, so this process has stopped. "
                "Nothing that was acknowledged is lost. Start it again, and report the error above."
            )
        )
