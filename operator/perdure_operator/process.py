"""Runs one operator replica: connects its parts, opens its ports and supervises its loops."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import yaml
from kubernetes.aio.config import ConfigException

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.status_ports import health_application, listen, metrics_application, serve_until_closed
from perdure.tasks import Tasks, supervise
from perdure.transport import CannotListen
from perdure_operator.access.feed import PolicyFeed
from perdure_operator.access.reconciler import PolicyReconciler
from perdure_operator.catalog import Catalog
from perdure_operator.deleted_namespaces import DeletedNamespaces
from perdure_operator.delivery.service import Delivery
from perdure_operator.grants import SecretGrants
from perdure_operator.inject import webhook
from perdure_operator.kube import COMPONENTS, CONFIGURATIONS, NAMESPACES, Kube, KubeError, connect
from perdure_operator.pki.keeper import Pki
from perdure_operator.pki.replacement import Replacement
from perdure_operator.pki.schedulers import Schedulers
from perdure_operator.pki.stored import DamagedAuthority
from perdure_operator.reconcile.feed import BadSelector, Feed
from perdure_operator.reconcile.reconciler import Reconciler
from perdure_operator.reconcile.uninjected import UninjectedPods
from perdure_operator.reconcile.watch import watch
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

STOP_TIMEOUT_SECONDS = 10.0
_RETRY_PERIOD = 2.0


class CannotRun(Exception):
    """The operator cannot run with its flags, credentials, ports or certificate authority.

    `serve` raises it with a cause and a remedy, which the command prints without a traceback.
    """


async def serve(settings: OperatorSettings) -> None:
    """Runs until SIGTERM or SIGINT. Raises `CannotRun`, or `CriticalTaskFailed` if a loop fails."""
    try:
        await supervise(_serve(settings))
    except (CannotListen, BadSelector, DamagedAuthority) as error:
        raise CannotRun(str(error)) from None


async def _serve(settings: OperatorSettings) -> None:
    async with AsyncExitStack() as opened:
        replica = _Replica(await _connect(settings, opened), settings)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, replica.stop)
        host = settings.listen_address.strip("[]")
        for flag, port, app in (
            ("--healthz-port", settings.healthz_port, health_application(replica.why_not_ready)),
            ("--metrics-port", settings.metrics_port, metrics_application(replica.registry)),
        ):
            await serve_until_closed(opened, app, host, port, flag)
        # The webhook opens its port only once it has a certificate, which may take long.
        listen(host, settings.webhook_port, "--webhook-port").close()
        await replica.run()


def _give_up() -> None:
    log.error("the operator did not stop within %g s", STOP_TIMEOUT_SECONDS)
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
        clock, self.registry = SystemClock(), Registry()
        self._catalog = Catalog(settings.beside_dapr)
        self._pki = Pki(kube, settings, clock)
        self._pki_problem: str | None = "the certificate authority has not been read yet"
        self._feed = Feed(kube, self._catalog, settings.namespace_selector, clock, self.registry)
        self._delivery = Delivery(kube, self._catalog, self._pki, settings, clock)
        self._uninjected = UninjectedPods(
            kube, self._catalog, settings.beside_dapr, clock, self.registry
        )
        self._grants = SecretGrants(kube, self._catalog, settings.namespace)
        self._reconciler = Reconciler(
            kube,
            self._catalog,
            self._delivery.sidecars,
            lambda: bool(self._feed.has_status),
            settings,
            clock,
            self.registry,
            self._uninjected.using,
        )
        self._replacement = Replacement(
            kube, self._pki, self._catalog, self._delivery.installed, settings, clock, self.registry
        )
        self._deleted = DeletedNamespaces(
            kube, Schedulers(self._pki, settings), settings.namespace, clock
        )
        self._policy_feed = PolicyFeed(kube, self._catalog)
        self._policy_reconciler = PolicyReconciler(
            kube, self._catalog, self._policy_feed, self._delivery, settings, clock
        )
        self._policy_feed.on_read = self._policy_reconciler.wake
        self._feed.on_read = self._reconciler.wake
        self._admitting = asyncio.Event()
        self._tasks = Tasks()
        self._stopped: asyncio.Future[Exception | None] = asyncio.Future()

    async def run(self) -> None:
        self._spawn(self._feed.run, "resource feed")
        self._spawn(self._watch, "watches")
        self._spawn(self._policy_feed.run, "access policy feed")
        self._spawn(self._policy_reconciler.run, "access policy reconciler")
        self._spawn(self._reconciler.run, "reconciler")
        self._spawn(lambda: self._uninjected.run(self._reconciler.wake), "pods without a sidecar")
        if self._settings.namespace_selector:
            self._spawn(self._grants.run, "Secret grants")
        self._spawn(self._start_serving_pods, "start-up")
        try:
            if error := await self._stopped:
                raise error
        finally:
            log.info("the operator is stopping")
            asyncio.get_running_loop().call_later(STOP_TIMEOUT_SECONDS, _give_up)
            await self._tasks.close()

    def stop(self, error: Exception | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(error)

    def _spawn(self, work: Callable[[], Awaitable[None]], name: str) -> None:
        """Any failure stops the process. One that names its own remedy needs no traceback."""

        async def run() -> None:
            try:
                await work()
            except (CannotRun, CannotListen, BadSelector, DamagedAuthority) as error:
                self.stop(error)

        self._tasks.spawn_critical(run(), name)

    def why_not_ready(self) -> str | None:
        is_open = self._admitting.is_set() and self._delivery.listening.is_set()
        closed = None if is_open else "the webhook and delivery ports are not both open"
        unread = self._feed.why_not_ready or self._policy_feed.why_not_ready
        if self._settings.namespace_selector and not self._grants.tried:
            closed = closed or "it has not been granted its namespaces' Secrets yet"
        return self._pki_problem or unread or closed

    async def _watch(self) -> None:
        await self._catalog.synced()
        selected_by = [NAMESPACES] if self._settings.namespace_selector else []
        await watch(self._kube, [CONFIGURATIONS, COMPONENTS, *selected_by], self._feed.hint)

    async def _start_serving_pods(self) -> None:
        while self._pki_problem:
            try:
                await self._pki.start()
                self._pki_problem = None
            except KubeError as error:
                problem = f"cannot load the certificate authority: {error}"
                if problem != self._pki_problem:
                    log.warning("%s", problem)
                self._pki_problem = problem
                await asyncio.sleep(_RETRY_PERIOD)
            except OSError as error:
                raise CannotRun(
                    f"Cannot write to {self._settings.work_dir}: {error.strerror}. "
                    "Give --work-dir a directory that the operator may write to."
                ) from None
        self._spawn(self._pki.keep_server_certificate, "certificate renewal")
        self._spawn(self._pki.keep_secrets, "Secret renewal")
        self._spawn(lambda: webhook.serve(self._settings, self._pki, self._admitting), "webhook")
        await self._policy_feed.synced.wait()  # Or a sidecar would start with its app open.
        self._spawn(self._delivery.run, "delivery")
        self._spawn(self._replacement.run, "authority replacement")
        self._spawn(self._deleted.run, "deleted namespaces")
        self._spawn(self._follow_sidecars, "connected sidecars")

    async def _follow_sidecars(self) -> None:
        await self._admitting.wait()
        await self._delivery.listening.wait()
        log.info("the operator is ready")
        while True:
            self._reconciler.wake()
            self._policy_reconciler.wake()
            await self._delivery.changed()
