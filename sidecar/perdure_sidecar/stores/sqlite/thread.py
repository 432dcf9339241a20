"""A thread that owns one SQLite connection and runs jobs on it in order."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

MAX_JOBS_PER_HANDOVER = 32
YIELD_EVERY = 0.003
YIELD_FOR = 0.00002
"""Seconds."""

_Job: TypeAlias = tuple[Callable[[], Any], asyncio.Future[Any]]
_Result: TypeAlias = tuple[asyncio.Future[Any], Any, Exception | None]


class JobThread:
    """Runs `SqliteStore`'s jobs for one connection in order, off the event loop.

    A job's exception goes to that job's caller, and the thread goes on. It is a daemon thread, so a
    disk that hangs cannot keep the process alive. It wakes the event loop once for all the jobs
    that were waiting together.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._unanswered = 0
        self._progressed = False
        self._yield_timer: asyncio.TimerHandle | None = None
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """A job whose future is cancelled before it starts does not run."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((job, future))
        self._unanswered += 1
        if self._yield_timer is None:
            self._yield_timer = self._loop.call_later(YIELD_EVERY, self._yield_gil)
        return future

    def finish(self, last_job: Callable[[], None]) -> asyncio.Future[None]:
        future = self.run(last_job)
        self._jobs.put(None)
        return future

    def _yield_gil(self) -> None:
        """Releases the GIL for long enough that the thread can wake and take it.

        A loop that never idles drops the GIL at each poll and has it back before the thread has
        woken. Each drop also restarts the thread's 5 ms wait to demand it, so it would starve.
        """
        if self._unanswered and not self._progressed:
            time.sleep(YIELD_FOR)
        self._progressed = False
        self._yield_timer = (
            self._loop.call_later(YIELD_EVERY, self._yield_gil) if self._unanswered else None
        )

    def _deliver(self, results: list[_Result]) -> None:
        self._unanswered -= len(results)
        self._progressed = True
        for future, value, error in results:
            if future.done():
                continue
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

    def _serve(self) -> None:
        while self._serve_waiting_jobs():
            pass

    def _serve_waiting_jobs(self) -> bool:
        results: list[_Result] = []
        while item := self._jobs.get():
            job, future = item
            try:
                results.append((future, None if future.cancelled() else job(), None))
            except BaseException as error:
                results.append((future, None, _raisable(error)))
            if self._jobs.empty() or len(results) == MAX_JOBS_PER_HANDOVER:
                break
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._deliver, results)
        return item is not None


def _raisable(error: BaseException) -> Exception:
    """A future refuses `StopIteration`, and `SystemExit` would end the event loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    failure = RuntimeError(f"An SQLite job raised {type(error).__name__}.")
    failure.__cause__ = error
    return failure
