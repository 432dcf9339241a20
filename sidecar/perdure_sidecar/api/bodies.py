"""Reads the bodies of HTTP requests, within a limit on each and a limit on their total."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from perdure.byte_semaphore import ByteSemaphore
from perdure_sidecar.api.errors import ApiError

SMALL_BODY_BYTES = 64 << 10
"""A connection buffers about this much anyway, so such a body never waits."""
MAX_HELD_BYTES = 8 << 20
"""A body is copied several times before it is committed."""
MAX_WAITING = 128
READ_TIMEOUT_SECONDS = 30.0
"""From when a large body's turn comes, so that a sender that stops cannot keep its room."""


class Bodies:
    """Reads request bodies for `HttpApi` and `ManagementApi`, and refuses with `ApiError`.

    Large bodies wait, first come first served, until those before them have been answered.
    """

    def __init__(self, max_body_size: int) -> None:
        self._max_body_size = max(max_body_size, 0)
        self._room = ByteSemaphore(MAX_HELD_BYTES)

    @asynccontextmanager
    async def of(self, request: web.Request) -> AsyncIterator[bytes]:
        """The body counts towards the total until the block ends."""
        self._check(request.content_length or 0)
        async with AsyncExitStack() as held:
            yield await self._read(request, held)

    async def _read(self, request: web.Request, held: AsyncExitStack) -> bytes:
        body = bytearray()
        try:
            if await self._read_until(request, body, SMALL_BODY_BYTES):
                await self._wait_for_room(request, held)
                async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                    await self._read_until(request, body, None)
        except TimeoutError:
            message = f"The body took over {READ_TIMEOUT_SECONDS:g} s to arrive. Send it again."
            raise ApiError(408, "ERR_BODY_READ", message) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            message = "The body is cut short or wrongly encoded. Send the request again."
            raise ApiError(400, "ERR_BODY_READ", message) from None
        return bytes(body)

    async def _read_until(self, request: web.Request, body: bytearray, most: int | None) -> bool:
        """Returns whether it stopped because the body has more than `most` bytes."""
        while chunk := await request.content.read(SMALL_BODY_BYTES):
            body += chunk
            self._check(len(body))
            if most is not None and len(body) > most:
                return True
        return False

    async def _wait_for_room(self, request: web.Request, held: AsyncExitStack) -> None:
        if self._room.waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} large bodies are waiting to be read. Try again shortly."
            raise ApiError(503, "ERR_BODY_READ", message)
        size = None if "Content-Encoding" in request.headers else request.content_length
        room = self._room.holding(size or self._max_body_size or MAX_HELD_BYTES)
        await held.enter_async_context(room)

    def _check(self, size: int) -> None:
        if 0 < self._max_body_size < size:
            raise ApiError(
                413,
                "ERR_BODY_READ",
                f"The body is larger than the limit of {self._max_body_size} bytes. Send a "
                "reference to the data, or raise --max-body-size.",
            )
