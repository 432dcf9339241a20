"""Calls that wait for as long as their callers like, until the sidecar has to end them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure_sidecar.core.errors import Unavailable

MAX_OPEN = 50_000
"""The JS SDK abandons a wait without cancelling it. Past this many, the oldest is ended."""

_STOPPING = "The sidecar is stopping. The workflow is safe: wait again once it is back."
_TOO_MANY = "Too many waits are open on this sidecar, and this was the oldest. Wait again."


class LongPolls:
    """Tracks the open calls that wait for a workflow to start or to finish.

    `TaskHub` wraps each such call in `open`. The oldest is ended when too many are open, and all
    are ended when the sidecar stops, each with an error that SDKs retry.
    """

    def __init__(self) -> None:
        self._open: dict[asyncio.Timeout, None] = {}
        self._closed = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Interrupts its block with `Unavailable`, which SDKs retry."""
        if self._closed:
            raise Unavailable(_STOPPING)
        if len(self._open) >= MAX_OPEN:
            self._end(next(iter(self._open)))
        poll = asyncio.timeout(None)
        try:
            async with poll:
                self._open[poll] = None
                yield
        except TimeoutError:
            if not poll.expired():
                raise
            raise Unavailable(_STOPPING if self._closed else _TOO_MANY) from None
        finally:
            self._open.pop(poll, None)

    def close(self) -> None:
        self._closed = True
        for poll in list(self._open):
            self._end(poll)

    def _end(self, poll: asyncio.Timeout) -> None:
        del self._open[poll]
        poll.reschedule(asyncio.get_running_loop().time())
