"""A thread that owns one SQLite connection and runs jobs on it in order."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

MAX_JOBS_PER_HANDOVER = 32

_Job: TypeAlias = tuple[Callable[[], Any], asyncio.Future[Any]]
_Result: TypeAlias = tuple[asyncio.Future[Any], Any, Exception | None]


class JobThread:
    """Unlike an executor's, it is a daemon, so a disk that hangs cannot keep the process alive.

    It also wakes the event loop once for all the jobs that were waiting together.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """A job whose future is cancelled before it starts does not run."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((job, future))
        return future

    def finish(self, last_job: Callable[[], None]) -> asyncio.Future[None]:
        future = self.run(last_job)
        self._jobs.put(None)
        return future

    def _serve(self) -> None:
        while self._serve_waiting_jobs():
            pass

    def _serve_waiting_jobs(self) -> bool:
        results: list[_Result] = []
        while item := self._jobs.get():
            job, future = item
            try:
                results.append((future, None if future.cancelled() else job(), None))
            except Exception as error:
                results.append((future, None, error))
            if self._jobs.empty() or len(results) == MAX_JOBS_PER_HANDOVER:
                break
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(_deliver, results)
        return item is not None


def _deliver(results: list[_Result]) -> None:
    for future, value, error in results:
        if future.done():
            continue
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
