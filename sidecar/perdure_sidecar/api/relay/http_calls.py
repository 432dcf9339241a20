"""Relays HTTP requests, streaming both bodies and changing nothing that is not the connection's."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from perdure_sidecar.api.errors import ApiError, daprd_away
from perdure_sidecar.api.listeners import MAX_HEADER_BYTES
from perdure_sidecar.api.relay.capacity import Capacity

_OF_THE_CONNECTION = (
    *("Connection", "Keep-Alive", "Proxy-Connection", "TE", "Trailer", "Transfer-Encoding"),
    *("Upgrade", "Expect"),
)
_ADDED_TO_REQUESTS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_ADDED_TO_RESPONSES = ("Content-Type", "Server")


class HttpRelay:
    """Passes an HTTP request to daprd, and its response back. `HttpApi` chooses which requests.

    The path, the query, repeated headers and encoded bodies arrive as they were sent. A body that
    is cut short on one side is cut short on the other, and is never taken for a whole one.
    """

    def __init__(self, address: str, capacity: Capacity, count: Callable[[str], None]) -> None:
        """`count` is told how each call ended: relayed, unavailable or refused."""
        self._address = address
        self._capacity = capacity
        self._count = count
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_ADDED_TO_REQUESTS,
            auto_decompress=False,
            middlewares=[self._send_once],
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def serve(self, request: web.Request, timeout: float | None = None) -> web.StreamResponse:
        outcome = "relayed"
        try:
            with self._capacity.call():
                await self._capacity.step()
                async with self._exchange(request, _end_to_end(request.headers), timeout) as answer:
                    return await self._respond(request, answer)
        except ApiError as error:
            outcome = "unavailable" if error.status == 503 else "refused"
            raise
        finally:
            self._count(outcome)

    async def serve_amended(
        self, request: web.Request, fields: dict[str, object]
    ) -> web.StreamResponse:
        """Lays `fields` over the JSON object with which daprd answers."""
        headers = _end_to_end(request.headers)
        headers.popall("Accept-Encoding", None)
        async with self._exchange(request, headers, None) as answer:
            if answer.status != 200 or request.method == "HEAD":
                return await self._respond(request, answer)
            body = await answer.read()
        headers = _end_to_end(answer.headers)
        for name in ("Content-Length", "Content-Type"):
            headers.popall(name, None)
        with suppress(ValueError, TypeError):
            return web.json_response(json.loads(body) | fields, headers=headers)
        message = f"What answers at {self._address} is not a daprd. Check --daprd-http-address."
        raise ApiError(503, "ERR_DAPRD_UNAVAILABLE", message)

    async def ask(self, method: str, path: str, headers: dict[str, str], timeout: float) -> bytes:
        """Makes a call of the sidecar's own, with no body. Raises `ApiError`."""
        try:
            async with self._session.request(
                method,
                f"http://{self._address}{path}",
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout),
            ) as answer:
                if answer.status >= 300:
                    raise ApiError(answer.status, "ERR_DAPRD_REFUSED", f"HTTP {answer.status}")
                return await answer.read()
        except (aiohttp.ClientError, TimeoutError):
            raise daprd_away(self._address) from None

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _exchange(
        self, request: web.Request, headers: CIMultiDict[str], timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends the request, and gives daprd's response as soon as its head has arrived."""
        target = request.raw_path if request.raw_path.startswith("/") else request.path_qs
        try:
            async with self._session.request(
                request.method,
                URL(f"http://{self._address}{target}", encoded=True),
                headers=headers,
                data=self._chunks(request.content) if request.body_exists else None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=5),
            ) as answer:
                yield answer
        except (aiohttp.ClientError, TimeoutError):
            raise daprd_away(self._address) from None

    async def _respond(
        self, request: web.Request, answer: aiohttp.ClientResponse
    ) -> web.StreamResponse:
        response = _Relayed(answer)
        try:
            await response.prepare(request)
            async for chunk in self._chunks(answer.content):
                await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError, TimeoutError):
            # The status has gone out, so only a broken connection can tell the app.
            if request.transport:
                request.transport.close()
        return response

    async def _chunks(self, body: aiohttp.StreamReader) -> AsyncIterator[bytes]:
        async for chunk in body.iter_any():
            yield chunk
            if not body.at_eof():
                await self._capacity.step()

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp would repeat a PUT or a DELETE whose connection broke, and it may have run."""
        try:
            return await send(request)
        except aiohttp.ClientError:
            raise daprd_away(self._address) from None


class _Relayed(web.StreamResponse):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        headers = _end_to_end(answer.headers)
        super().__init__(status=answer.status, reason=answer.reason, headers=headers)
        self.absent = [name for name in _ADDED_TO_RESPONSES if name not in headers]


async def remove_added_headers(_: web.Request, response: web.StreamResponse) -> None:
    """For an application's `on_response_prepare`, which runs after aiohttp has added its own."""
    if isinstance(response, _Relayed):
        for name in response.absent:
            response.headers.popall(name, None)


def names_another_app(headers: Mapping[str, str]) -> bool:
    """Whether daprd would take a request that matches none of its routes for an invocation."""
    try:
        user = aiohttp.BasicAuth.decode(headers.get("Authorization", "")).login
    except ValueError:
        user = ""
    return "dapr-app-id" in headers or user.lower() == "dapr-app-id"


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    named = (name.strip() for line in headers.getall("Connection", ()) for name in line.split(","))
    for name in (*_OF_THE_CONNECTION, *named):
        kept.popall(name, None)
    return kept
