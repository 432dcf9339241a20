"""The health and metrics ports of a process."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import chain

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from perdure.metrics import CONTENT_TYPE, Registry
from perdure.transport import CannotListen
from perdure.transport.addresses import in_both_families

MAX_SCRAPES = 4
SCRAPE_TIMEOUT_SECONDS = 30.0
_CLOSING_GRACE = 0.2


def metrics_application(registry: Registry) -> web.Application:
    """It answers on every path, and a large answer lets the event loop run between its slices."""
    process = CollectorRegistry()
    ProcessCollector(registry=process)
    scrapes = asyncio.Semaphore(MAX_SCRAPES)

    async def send(request: web.Request, response: web.StreamResponse) -> None:
        slices = registry.render()
        first = next(slices)  # While an error can still be answered with status 500.
        await response.prepare(request)
        if request.method == "HEAD":
            return
        for text in chain([first], slices):
            await response.write(text)
            await asyncio.sleep(0)
        await response.write_eof(generate_latest(process))

    async def scrape(request: web.Request) -> web.StreamResponse:
        if scrapes.locked():
            text = f"{MAX_SCRAPES} scrapes are in progress. Try again when one has ended.\n"
            return web.Response(status=503, text=text, headers={"Retry-After": "1"})
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        try:
            async with scrapes, asyncio.timeout(SCRAPE_TIMEOUT_SECONDS):
                await send(request, response)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()  # So that a part cannot pass for the whole.
        return response

    app = web.Application()
    app.router.add_get("/{path:.*}", scrape)
    return app


def health_application(trouble: Callable[[], str | None]) -> web.Application:
    """`trouble` says why the process is not ready, if it is not."""

    async def check(_: web.Request) -> web.Response:
        why = trouble()
        return web.Response(status=503 if why else 200, text=f"{why or 'ready'}\n")

    app = web.Application()
    app.router.add_get("/healthz", check)
    return app


async def serve_until_closed(
    opened: AsyncExitStack, app: web.Application, host: str, port: int, flag: str
) -> int:
    """Returns the port in use. Raises `CannotListen`."""
    listening = opened.enter_context(listen(host, port, flag))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_GRACE)
    await runner.setup()
    opened.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listening).start()
    return int(listening.getsockname()[1])


def listen(host: str, port: int, flag: str) -> socket.socket:
    address = in_both_families(host.strip("[]"))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise CannotListen(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flag} or --listen-address."
        ) from None
