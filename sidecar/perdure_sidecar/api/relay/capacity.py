"""Keeps relayed calls from taking the memory, the sockets or the time that workflows need."""

import asyncio
import resource
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress

from perdure_sidecar.api.errors import ApiError

MAX_CALLS = 4096
"""Calls and streams that may be open at once."""
MAX_UNSENT_BYTES = 64 << 20
"""Once gRPC messages of this size in all are waiting for daprd to read them, no more are taken."""
UNSENT_TIMEOUT_SECONDS = 10.0
_FILES_PER_CALL = 4
"""An HTTP call takes two sockets, and half of the process's files are kept for everything else."""
_PASSES_PER_STEP = 4
"""gRPC accepts a call in about two passes of the event loop. Relaying has to be slower than that,
or a flood would queue in the server, ahead of the workers' calls, and not here."""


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
        self._unsent = 0
        self._sent = asyncio.Event()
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
            for _ in range(_PASSES_PER_STEP):
                await asyncio.sleep(0)

    async def room(self) -> None:
        """Waits until another message may be taken from the app."""
        if self._unsent < MAX_UNSENT_BYTES:
            return
        try:
            async with asyncio.timeout(UNSENT_TIMEOUT_SECONDS):
                while self._unsent >= MAX_UNSENT_BYTES:
                    self._sent.clear()
                    await self._sent.wait()
        except TimeoutError:
            raise _full(f"{self._unsent} bytes are waiting for daprd to read them.") from None

    async def sending(self, size: int, write: Awaitable[object]) -> None:
        self._unsent += size
        try:
            await write
        finally:
            self._unsent -= size
            self._sent.set()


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
