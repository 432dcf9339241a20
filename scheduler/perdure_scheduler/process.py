"""A scheduler as a process: real etcd, real ports, and signals."""

import asyncio
import gc
import logging
import os
import signal
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from perdure.clock import SystemClock
from perdure.metrics import CONTENT_TYPE, Registry
from perdure.transport import SCHEDULER, CannotListen
from perdure.transport.addresses import where_to_listen
from perdure.transport.grpc import GrpcTransport, TlsFiles
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
from perdure_scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

_CLOSING_GRACE = 0.2


@dataclass(frozen=True, slots=True)
class Options:
    replica_id: str
    replica_count: int
    etcd_endpoints: list[str]
    etcd_tls: EtcdTlsFiles | None
    host: str
    port: int
    healthz_port: int
    metrics_port: int
    tls: TlsFiles | None
    insecure: bool


async def serve(options: Options) -> None:
    """Until SIGTERM or SIGINT. Raises `CannotListen`, `BadCertificate` or `NewerFormat`."""
    # A full collection visits every stored job, which makes timers late: keep them rare.
    gc.set_threshold(20_000, 10, 100)
    async with AsyncExitStack() as opened:
        kv = EtcdKeyValue(options.etcd_endpoints, options.etcd_tls)
        opened.push_async_callback(kv.close)
        registry = Registry()
        scheduler = Scheduler(
            options.replica_id, options.replica_count, kv, SystemClock(), Random(), registry
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, scheduler.stop)

        transport = GrpcTransport(options.tls, identity=SCHEDULER, insecure=options.insecure)
        opened.push_async_callback(transport.close)
        host, _ = where_to_listen(
            f"{options.host}:{options.port}", may_expose=bool(options.tls) or options.insecure
        )
        # gRPC does not say why a bind failed, so this goes ahead of it.
        _listen(host, options.port, "--port").close()
        server = await transport.serve(f"{host}:{options.port}", scheduler.handlers)
        ports = {}
        for name, port, app in (
            ("healthz", options.healthz_port, _health_application(scheduler)),
            ("metrics", options.metrics_port, _metrics_application(registry)),
        ):
            listening = opened.enter_context(_listen(host, port, f"--{name}-port"))
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_GRACE)
            await runner.setup()
            opened.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listening).start()
            ports[f"{name}_port"] = listening.getsockname()[1]

        log.info("the scheduler is listening", extra={"address": server.address, **ports})
        await scheduler.run()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise CannotListen(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flag} or --listen-address."
        ) from None


def _health_application(scheduler: Scheduler) -> web.Application:
    async def check(_: web.Request) -> web.Response:
        trouble = scheduler.trouble
        return web.Response(status=503 if trouble else 200, text=f"{trouble or 'ready'}\n")

    app = web.Application()
    app.router.add_get("/healthz", check)
    return app


def _metrics_application(registry: Registry) -> web.Application:
    process = CollectorRegistry()
    ProcessCollector(registry=process)

    async def scrape(_: web.Request) -> web.Response:
        body = registry.render() + generate_latest(process)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/{path:.*}", scrape)
    return app
