"""Watches the cluster with kopf, and says which resource has changed.

kopf has a thread and an event loop to itself, because it takes over the signals of the main
thread and, when it stops, cancels every task in its loop. It is given only event handlers and no
peering, so it writes nothing (no finalizer, no annotation) and no replica is paused.

Watches that fail, as they do on a resource nested too deeply for kopf to parse, are reported and
started again. Until they work, changes arrive with the feed's periodic list.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf
from kubernetes.aio.dynamic import Resource

from perdure_operator.kube import REQUEST_TIMEOUT_SECONDS, Kube

log = logging.getLogger(__name__)

WATCH_PERIOD = 30.0
"""No watch is kept for longer, since one that has hung looks like one with no changes."""
_LOGIN_PERIOD = timedelta(minutes=5)
_RESTART_DELAY = 2.0
_STOP_TIMEOUT_SECONDS = 2.0

Hint = Callable[[Resource, str, str], None]


async def watch(kube: Kube, kinds: Sequence[Resource], hint: Hint) -> None:
    """Runs until cancelled, and raises if kopf's thread dies. The kinds must exist by now."""
    loop, stop, stopped = asyncio.get_running_loop(), threading.Event(), asyncio.Event()

    def in_main_loop(callback: Callable[..., None], *arguments: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(callback, *arguments)

    def run() -> None:
        try:
            while not stop.is_set():
                registry = _registry(kube, kinds, lambda *where: in_main_loop(hint, *where))
                try:
                    asyncio.run(_operate(registry, stop))
                except Exception as error:
                    log.warning("the watches failed, and will start again: %r", error)
                stop.wait(_RESTART_DELAY)
        except BaseException:
            log.exception("the watches' thread failed")
        in_main_loop(stopped.set)

    logging.getLogger("kopf._core.reactor.running").addFilter(_is_not_about_signals)
    threading.Thread(target=run, name="kopf", daemon=True).start()
    try:
        await stopped.wait()
        raise RuntimeError("The watches' thread has ended.")
    finally:
        stop.set()
        try:
            await asyncio.wait_for(stopped.wait(), _STOP_TIMEOUT_SECONDS)
        except TimeoutError:
            log.debug("left the watches running")


def _is_not_about_signals(record: logging.LogRecord) -> bool:
    return "OS signals are ignored" not in record.getMessage()


async def _operate(registry: kopf.OperatorRegistry, stop: threading.Event) -> None:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need the right to watch CRDs.
    settings.process.ultimate_exiting_timeout = None
    settings.networking.request_timeout = REQUEST_TIMEOUT_SECONDS
    settings.watching.client_timeout = WATCH_PERIOD
    # Given no identity, kopf looks up the user's name, and a container's user may have none.
    identity: Any = "perdure-operator"
    operating = asyncio.create_task(
        kopf.operator(
            registry=registry,
            settings=settings,
            identity=identity,
            standalone=True,
            clusterwide=True,
        )
    )
    # kopf's own stop flag is awaited in a further thread, which would outlive a failure.
    while not (stop.is_set() or operating.done()):
        await asyncio.wait([operating], timeout=0.25)
    operating.cancel()
    await asyncio.wait([operating])
    if not stop.is_set():
        operating.result()


def _registry(kube: Kube, kinds: Sequence[Resource], hint: Hint) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.ConnectionInfo:
        access = kube.configuration
        header = await access.get_api_key_with_prefix("BearerToken")  # Renews it if it is due.
        scheme, _space, token = (header or "").partition(" ")
        return kopf.ConnectionInfo(
            server=access.host,
            ca_path=access.ssl_ca_cert,
            insecure=not access.verify_ssl,
            scheme=scheme.capitalize() or None,
            token=token or None,
            certificate_path=access.cert_file,
            private_key_path=access.key_file,
            proxy_url=access.proxy,
            expiration=datetime.now(UTC) + _LOGIN_PERIOD,
        )

    def follow(kind: Resource) -> None:
        @kopf.on.event(kind.group_version, kind.name, id=kind.name, registry=registry)
        async def changed(namespace: str | None, name: str | None, **_: Any) -> None:
            hint(kind, namespace or "", name or "")

    for kind in kinds:
        follow(kind)
    return registry
