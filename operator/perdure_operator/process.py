"""An operator replica as a process: the real API server, real ports, and signals."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import yaml
from aiohttp import web
from kubernetes.config import ConfigException
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from perdure.clock import SystemClock
from perdure.metrics import CONTENT_TYPE, Registry
from perdure.together import until_one_ends
from perdure.transport import CannotListen
from perdure_operator import inject
from perdure_operator.catalog import Catalog
from perdure_operator.delivery import Delivery
from perdure_operator.kube import COMPONENTS, CONFIGURATIONS, NAMESPACES, Kube, KubeError
from perdure_operator.pki import DamagedAuthority, Pki
from perdure_operator.reconcile import Reconciler
from perdure_operator.reconcile_feed import BadSelector, Feed
from perdure_operator.reconcile_watch import watch
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

STOP_DEADLINE = 10.0
_CLOSING_GRACE = 0.2
_RETRY_PERIOD = 2.0


class CannotRun(Exception):
    """Its text is a cause and a remedy."""


async def serve(settings: OperatorSettings) -> None:
    """Until SIGTERM or SIGINT. Raises `CannotRun`."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        log.info("the operator is stopping")
        stopping.set()
        loop.call_later(STOP_DEADLINE, _give_up)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    try:
        async with AsyncExitStack() as opened:
            replica = _Replica(await opened.enter_async_context(_connect(settings)), settings)
            host = settings.listen_address.strip("[]")
            for name, port, path, handler in (
                ("healthz", settings.healthz_port, "/healthz", replica.check),
                ("metrics", settings.metrics_port, "/{path:.*}", replica.scrape),
            ):
                listening = opened.enter_context(_listen(host, port, f"--{name}-port"))
                await _answer(opened, listening, path, handler)
            # The webhook's server would not say which flag to change.
            _listen(host, settings.webhook_port, "--webhook-port").close()
            await until_one_ends(replica.run(), stopping.wait())
    except (CannotListen, BadSelector, DamagedAuthority) as error:
        raise CannotRun(str(error)) from None


def _give_up() -> None:
    log.error("the operator did not stop within %g s", STOP_DEADLINE)
    os._exit(1)


def _connect(settings: OperatorSettings) -> Kube:
    try:
        return Kube(settings.kubeconfig)
    except (ConfigException, OSError, ssl.SSLError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a token.
        cause = "it is not YAML" if isinstance(error, yaml.YAMLError) else str(error).rstrip(".")
        source = settings.kubeconfig or "the pod's service account"
        raise CannotRun(
            f"Cannot use {source}: {cause}. Run in a pod, or give a working --kubeconfig."
        ) from None


class _Replica:
    def __init__(self, kube: Kube, settings: OperatorSettings) -> None:
        self._kube, self._settings = kube, settings
        clock, self._catalog, self._registry = SystemClock(), Catalog(), Registry()
        self._process_metrics = CollectorRegistry()
        ProcessCollector(registry=self._process_metrics)
        self._pki = Pki(kube, settings, clock)
        self._pki_trouble: str | None = "the certificate authority has not been read yet"
        self._feed = Feed(kube, self._catalog, settings.namespace_selector, clock, self._registry)
        self._delivery = Delivery(kube, self._catalog, self._pki, settings, clock)
        self._reconciler = Reconciler(
            kube,
            self._catalog,
            self._delivery.sidecars,
            lambda: bool(self._feed.has_status),
            settings,
            clock,
            self._registry,
        )
        self._feed.on_read = self._reconciler.wake
        self._admitting = asyncio.Event()

    async def run(self) -> None:
        await until_one_ends(
            self._feed.run(), self._watch(), self._reconciler.run(), self._serve_pods()
        )

    async def check(self, _: web.Request) -> web.Response:
        trouble = self._pki_trouble or self._feed.trouble
        if not trouble and not (self._admitting.is_set() and self._delivery.listening.is_set()):
            trouble = "the webhook and delivery ports are not both open"
        return web.Response(status=503 if trouble else 200, text=f"{trouble or 'ready'}\n")

    async def scrape(self, _: web.Request) -> web.Response:
        body = self._registry.render() + generate_latest(self._process_metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def _watch(self) -> None:
        await self._catalog.synced()
        selected_by = [NAMESPACES] if self._settings.namespace_selector else []
        await watch(self._kube, [CONFIGURATIONS, COMPONENTS, *selected_by], self._feed.hint)

    async def _serve_pods(self) -> None:
        while self._pki_trouble:
            try:
                await self._pki.start()
                self._pki_trouble = None
            except KubeError as error:
                trouble = f"cannot load the certificate authority: {error}"
                if trouble != self._pki_trouble:
                    log.warning("%s", trouble)
                self._pki_trouble = trouble
                await asyncio.sleep(_RETRY_PERIOD)
        await until_one_ends(
            self._follow_sidecars(),
            self._pki.run(),
            inject.serve(self._settings, self._pki),
            self._delivery.run(),
        )

    async def _follow_sidecars(self) -> None:
        await _until_open(self._settings.listen_address.strip("[]"), self._settings.webhook_port)
        self._admitting.set()
        await self._delivery.listening.wait()
        log.info("the operator is ready")
        while True:
            self._reconciler.wake()
            await self._delivery.changed()


async def _until_open(host: str, own_port: int) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    while True:
        with suppress(OSError):
            _, writer = await asyncio.open_connection(host, own_port)
            writer.close()
            return
        await asyncio.sleep(0.05)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise CannotListen(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flag} or --listen-address."
        ) from None


async def _answer(
    opened: AsyncExitStack,
    listening: socket.socket,
    path: str,
    handler: Callable[[web.Request], Awaitable[web.Response]],
) -> None:
    app = web.Application()
    app.router.add_get(path, handler)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_GRACE)
    await runner.setup()
    opened.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listening).start()
