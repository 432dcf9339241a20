"""The health and metrics ports of a process."""

import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from perdure.metrics import CONTENT_TYPE, Registry
from perdure.transport import CannotListen

_CLOSING_GRACE = 0.2


def metrics_application(registry: Registry) -> web.Application:
    """It answers on every path."""
    process = CollectorRegistry()
    ProcessCollector(registry=process)

    async def scrape(_: web.Request) -> web.Response:
        body = registry.render() + generate_latest(process)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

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
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise CannotListen(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flag} or --listen-address."
        ) from None
