"""Serves the pages and the proxy behind the guard, until a signal."""

import asyncio
import signal
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from perdure_cli.dashboard.apps import Apps
from perdure_cli.dashboard.guard import RESPONSE_HEADERS, Guard
from perdure_cli.dashboard.proxy import MAX_BODY_BYTES, TIMEOUT, Proxy, problem
from perdure_sidecar.api.listeners import Endpoint, Listeners, host_and_port

_PAGES = ("/", "/instance", "/overview", "/schedules", "/schedule", "/limits")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def serve(
    apps: Apps,
    endpoint: Endpoint,
    guard: Guard,
    announce: Callable[[str], None],
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    listeners = Listeners()
    async with aiohttp.ClientSession(
        timeout=TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        try:
            port = await listeners.serve_http(_app(Proxy(apps, session), guard), endpoint)
            [host] = endpoint.hosts
            announce(f"http://{host_and_port(_LOOPBACK_OF.get(host, host), port)}/")
            await stop.wait()
        finally:
            await listeners.close()


def _app(proxy: Proxy, guard: Guard) -> web.Application:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := guard.refusal(request.headers, api=request.path.startswith("/api/")):
            return problem(403, "ERR_FORBIDDEN", refusal)
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(RESPONSE_HEADERS)

    app = web.Application(middlewares=[guarded], client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(add_headers)
    app.add_routes(proxy.routes())
    # Each file gets a route of its own, so that no part of a request ever names a path on disk.
    for file in (files(__package__) / "static").iterdir():
        if content_type := _TYPES.get(PurePath(file.name).suffix):
            send = _sender(file.read_bytes(), content_type)
            for path in _PAGES if file.name == "index.html" else [f"/static/{file.name}"]:
                app.router.add_get(path, send)
    return app


def _sender(body: bytes, content_type: str) -> Handler:
    async def send(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return send
