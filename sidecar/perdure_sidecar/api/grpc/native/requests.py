"""Puts a call's messages together from its DATA frames, within the limits."""

import asyncio
from io import BytesIO

from perdure.byte_semaphore import ByteSemaphore
from perdure_sidecar.api.grpc.calls import CallFailed
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import Method, Traffic
from perdure_sidecar.api.grpc.native import wire
from perdure_sidecar.api.grpc.native.link import Link
from perdure_sidecar.api.grpc_codes import Code

SMALL_BYTES = 60 << 10
"""Such a message fits in the window that a stream starts with, so it arrives unasked."""
BUDGET_BYTES = 16 << 20
"""For the larger messages of one kind of traffic. One that waits stays with its sender."""
MAX_WAITING = 1024
"""Each message that waits holds the part of it that HTTP/2 lets a sender send unasked."""
ARRIVAL_TIMEOUT_SECONDS = 30.0
"""A sender that pauses this long inside a message loses its call, and its part of the budget."""
SHARE_OF_DEADLINE = 1 / 3
"""A worker's answer waits for room for at most this share of its deadline. The Python SDK does not
send an answer again once that has passed, and its activity would never end."""

_ONE_REQUEST_WINDOW = 4 << 20
_STREAM_WINDOW = 256 << 10


class Requests:
    """The messages of a call that streams them, or whose request is not one small, whole message.

    The caller may send more only as `read` takes what has come. A message that is too large is
    refused on its first five bytes, and a large one first waits for room in the budget.
    """

    def __init__(
        self,
        link: Link,
        stream_id: int,
        method: Method,
        encoding: bytes,
        *,
        limits: MessageLimits,
        budget: ByteSemaphore,
        time_remaining: float | None,
    ) -> None:
        self._link = link
        self._stream_id = stream_id
        self._method = method
        self._encoding = encoding
        self._limits = limits
        self._budget = budget
        self._admit_by: float | None = None
        if time_remaining is not None and method.traffic is Traffic.ANSWER:
            self._admit_by = link.loop.time() + time_remaining * SHARE_OF_DEADLINE
        self._unread = bytearray()
        self._ended = False
        self._reserved = 0
        self.is_read = False
        """Whether `read_only_one` has returned."""
        self._arrived: asyncio.Future[None] | None = None

    def add(self, data: bytes, ended: bool) -> None:
        self._unread += data
        self._ended = ended
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    async def read(self) -> bytes | None:
        """A large message keeps its part of the budget until `release`."""
        if not await self._has_more():
            return None
        compressed, size = wire.PREFIX.unpack(await self._take(wire.PREFIX.size))
        traffic = self._method.traffic
        self._limits.check(traffic, size)
        if size > SMALL_BYTES:
            await self._reserve(size)
            streams = self._method.streams_requests
            if not self._ended:
                self._link.widen(
                    self._stream_id, _STREAM_WINDOW if streams else _ONE_REQUEST_WINDOW
                )
        message = await self._take(size)
        return await self._decompress(message) if compressed else message

    async def read_only_one(self) -> bytes:
        message = await self.read()
        if message is None:
            raise CallFailed(Code.INVALID_ARGUMENT, "The call has no request. Send one.")
        if await self._has_more(ARRIVAL_TIMEOUT_SECONDS):
            raise CallFailed(Code.INVALID_ARGUMENT, "The call has several requests. Send one.")
        self.is_read = True
        return message

    def release(self) -> None:
        if self._reserved:
            self._budget.release(self._reserved)
            self._reserved = 0

    def discard(self) -> None:
        """The bytes that nobody will read still count against the connection's window."""
        self._link.acknowledge(self._stream_id, len(self._unread))
        self._unread.clear()

    async def _reserve(self, size: int) -> None:
        self.release()
        # A worker sends an answer only once, so one is never refused for want of room.
        if self._method.traffic is not Traffic.ANSWER and self._budget.waiting >= MAX_WAITING:
            raise CallFailed(
                Code.RESOURCE_EXHAUSTED,
                f"{MAX_WAITING} large requests are waiting to be read. Send fewer at once.",
            )
        by = self._admit_by
        await self._budget.acquire(size, None if by is None else by - self._link.loop.time())
        self._reserved = size

    async def _decompress(self, message: bytes) -> bytes:
        plain = wire.decompress(message, self._encoding, SMALL_BYTES + 1)
        if len(plain) > SMALL_BYTES:  # Its size is not known, so it counts as the largest.
            largest = self._limits.largest(self._method.traffic)
            await self._reserve(largest)
            plain = await asyncio.to_thread(wire.decompress, message, self._encoding, largest + 1)
            self._limits.check(self._method.traffic, len(plain))
        return plain

    async def _take(self, size: int) -> bytes:
        taken = BytesIO()  # Unlike joined parts, its value is not a second copy.
        while missing := size - taken.tell():
            if not await self._has_more(ARRIVAL_TIMEOUT_SECONDS):
                details = "The call ended inside a message. Send the whole request."
                raise CallFailed(Code.INVALID_ARGUMENT, details)
            count = taken.write(self._unread[:missing])
            del self._unread[:count]
            self._link.acknowledge(self._stream_id, count)
        return taken.getvalue()

    async def _has_more(self, timeout: float | None = None) -> bool:
        while not self._unread and not self._ended:
            self._arrived = self._link.loop.create_future()
            try:
                async with asyncio.timeout(timeout):
                    await self._arrived
            except TimeoutError:
                details = f"The rest of the request did not come for {timeout:g} s. Send it again."
                raise CallFailed(Code.UNAVAILABLE, details) from None
        return bool(self._unread)
