"""Bounds the bytes of the large messages that are arriving or being served at one time."""

import asyncio

from perdure_sidecar.api.grpc.calls import CallFailed
from perdure_sidecar.api.grpc_codes import Code

BUDGET_BYTES = 16 << 20
MAX_WAITING = 1024
"""Each message that waits holds the part of it that HTTP/2 lets a sender send unasked."""


class Budget:
    """Admits the large messages of one kind of traffic, oldest first. `Requests` asks it.

    A message that is larger than the whole budget is admitted alone. One that waits stays with its
    sender, held back by flow control.
    """

    def __init__(self, *, may_refuse: bool) -> None:
        self._may_refuse = may_refuse
        self._held = 0
        self._waiting: dict[asyncio.Future[None], int] = {}

    async def reserve(self, size: int, longest_wait: float | None = None) -> None:
        """After `longest_wait` seconds, the message is admitted although there is no room."""
        if self._may_refuse and len(self._waiting) >= MAX_WAITING:
            raise CallFailed(
                Code.RESOURCE_EXHAUSTED,
                f"{MAX_WAITING} large requests are waiting to be read. Send fewer at once.",
            )
        loop, timer = asyncio.get_running_loop(), None
        admitted = loop.create_future()
        self._waiting[admitted] = size
        self._admit()
        if longest_wait is not None and not admitted.done():
            timer = loop.call_later(longest_wait, self._admit_anyway, admitted)
        try:
            await admitted
        except asyncio.CancelledError:
            self._waiting.pop(admitted, None)
            self.release(0 if admitted.cancelled() else size)
            raise
        finally:
            if timer:
                timer.cancel()

    def release(self, size: int) -> None:
        self._held -= size
        self._admit()

    def _admit_anyway(self, admitted: asyncio.Future[None]) -> None:
        if not admitted.done():
            self._held += self._waiting.pop(admitted)
            admitted.set_result(None)

    def _admit(self) -> None:
        while self._waiting:
            admitted, size = next(iter(self._waiting.items()))
            if not admitted.cancelled():
                if self._held and self._held + size > BUDGET_BYTES:
                    return
                self._held += size
                admitted.set_result(None)
            del self._waiting[admitted]
