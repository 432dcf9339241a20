"""An operator replica as a process: the real API server, real ports, and signals."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack, suppress

import yaml
from kubernetes.aio.config import ConfigException

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.status_ports import health_application, listen, metrics_application, serve_until_closed
from perdure.together import until_one_ends
from perdure.transport import CannotListen
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.service import Delivery
from perdure_operator.inject import webhook
from perdure_operator.kube import COMPONENTS, CONFIGURATIONS, NAMESPACES, Kube, KubeError, connect
from perdure_operator.pki.keeper import DamagedAuthority, Pki
from perdure_operator.reconcile.feed import BadSelector, Feed
from perdure_operator.reconcile.reconciler import Reconciler
from perdure_operator.reconcile.watch import watch
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

STOP_DEADLINE = 10.0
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
            replica = _Replica(await _connect(settings, opened), settings)
            host = settings.listen_address.strip("[]")
            for flag, port, app in (
                ("--healthz-port", settings.healthz_port, health_application(replica.trouble)),
                ("--metrics-port", settings.metrics_port, metrics_application(replica.registry)),
            ):
                await serve_until_closed(opened, app, host, port, flag)
            # The webhook's server would not say which flag to change.
            listen(host, settings.webhook_port, "--webhook-port").close()
            await until_one_ends(replica.run(), stopping.wait())
    except (CannotListen, BadSelector, DamagedAuthority) as error:
        raise CannotRun(str(error)) from None


def _give_up() -> None:
    log.error("the operator did not stop within %g s", STOP_DEADLINE)
    os._exit(1)


async def _connect(settings: OperatorSettings, opened: AsyncExitStack) -> Kube:
    try:
        return await opened.enter_async_context(connect(settings.kubeconfig))
    except (ConfigException, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a token. An empty file gives a TypeError.
        is_malformed = isinstance(error, yaml.YAMLError | TypeError)
        cause = "it is not a kubeconfig in YAML" if is_malformed else str(error).rstrip(".")
        source = settings.kubeconfig or "the pod's service account"
        raise CannotRun(
            f"Cannot use {source}: {cause}. Run in a pod, or give a working --kubeconfig."
        ) from None


class _Replica:
    def __init__(self, kube: Kube, settings: OperatorSettings) -> None:
        self._kube, self._settings = kube, settings
        clock, self._catalog, self.registry = SystemClock(), Catalog(), Registry()
        self._pki = Pki(kube, settings, clock)
        self._pki_trouble: str | None = "the certificate authority has not been read yet"
        self._feed = Feed(kube, self._catalog, settings.namespace_selector, clock, self.registry)
        self._delivery = Delivery(kube, self._catalog, self._pki, settings, clock)
        self._reconciler = Reconciler(
            kube,
            self._catalog,
            self._delivery.sidecars,
            lambda: bool(self._feed.has_status),
            settings,
            clock,
            self.registry,
        )
        self._feed.on_read = self._reconciler.wake
        self._admitting = asyncio.Event()

    async def run(self) -> None:
        await until_one_ends(
            self._feed.run(), self._watch(), self._reconciler.run(), self._serve_pods()
        )

    def trouble(self) -> str | None:
        is_open = self._admitting.is_set() and self._delivery.listening.is_set()
        closed = None if is_open else "the webhook and delivery ports are not both open"
        return self._pki_trouble or self._feed.trouble or closed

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
            webhook.serve(self._settings, self._pki),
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
