"""Keeps relayed calls from taking the memory, the sockets or the time that workflows need."""

import asyncio
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from perdure_sidecar.api.errors import ApiError

MAX_CALLS = 4096
"""Calls and streams that may be open at once."""
MAX_HELD_BYTES = 128 << 20
"""While this much of gRPC requests waits for daprd, large requests and new streams are refused."""
_FILES_PER_CALL = 4
"""An HTTP call takes two sockets, and half of the process's files are kept for everything else."""
_PASSES_PER_STEP = 4
"""Passes of the event loop that other work gets between two steps of the relay."""
_CALLS_PER_PAUSE = 16
_PAUSE_TICK_SECONDS = 0.001
_MAX_PAUSE_TICKS = 50


class Capacity:
    """The share of the sidecar that relayed calls may use. The gRPC and HTTP relays share one.

    It refuses a call past the limit at once, since a call that waited might be the very one that an
    open call is waiting for.
    """

    def __init__(self) -> None:
        self.max_calls = min(
            MAX_CALLS, _allow_files(MAX_CALLS * _FILES_PER_CALL) // _FILES_PER_CALL
        )
        self.open_calls = 0
        self._held = 0
        self._arrived = 0
        self._stepping = asyncio.Lock()

    @contextmanager
    def call(self) -> Iterator[None]:
        if self.open_calls >= self.max_calls:
            raise _full(f"{self.max_calls} calls to daprd are open, which is the limit.")
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1

    async def step(self) -> None:
        """Relayed calls start, and streams move on, one at a time with room for workflows between.

        This takes microseconds in a sidecar that has nothing else to do.
        """
        async with self._stepping:
            await _let_others_run()

    async def start_grpc_call(self) -> None:
        """A step that sometimes pauses until the server has accepted the calls that are queued.

        grpcio accepts calls in order, so a flood that queued there would hold up the
        workers' calls. The pause makes it queue here instead.
        """
        self._arrived += 1
        number = self._arrived
        async with self._stepping:
            await _let_others_run()
            for _ in range(0 if number % _CALLS_PER_PAUSE else _MAX_PAUSE_TICKS):
                before = self._arrived
                await asyncio.sleep(_PAUSE_TICK_SECONDS)
                await _let_others_run()
                if self._arrived == before:
                    break

    def check_room(self) -> None:
        if self._held >= MAX_HELD_BYTES:
            raise _full(f"{MAX_HELD_BYTES >> 20} MiB of requests are waiting for daprd.")

    @contextmanager
    def holding(self, message: bytes) -> Iterator[None]:
        self._held += len(message)
        try:
            yield
        finally:
            self._held -= len(message)


async def _let_others_run() -> None:
    for _ in range(_PASSES_PER_STEP):
        await asyncio.sleep(0)


def _full(cause: str) -> ApiError:
    return ApiError(
        429, "ERR_RELAY_FULL", f"{cause} Check that daprd is answering, and try again later."
    )


def _allow_files(wanted: int) -> int:
    """Raises this process's limit on open files, as Go does for daprd. Returns the limit."""
    soft, hard = (
        wanted if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < wanted:
        with suppress(ValueError, OSError):
            limits = min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            return limits[0]
    return soft
