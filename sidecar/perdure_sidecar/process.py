"""One sidecar, put together: its manifests, its servers, its store and its engine."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from perdure.clock import Clock, SystemClock
from perdure.jobs import Jobs
from perdure.manifests import App, Configuration, ManifestError
from perdure.manifests.checks.access_policies import FoundPolicies
from perdure.memory import warning_about
from perdure.metrics import Registry
from perdure.placement import MembershipRefused
from perdure.pre_stop import SOCKET_NAME
from perdure.randomness import Backoff
from perdure.status_ports import metrics_application
from perdure.tasks import Tasks
from perdure.together import until_one_ends
from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar import tracing
from perdure_sidecar.access_policies import AccessPolicies, PolicyFileWatch
from perdure_sidecar.allocator import return_large_blocks
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.dapr_grpc import dapr_handlers
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.router import Router
from perdure_sidecar.api.grpc.servers import create_server
from perdure_sidecar.api.http import HttpApi
from perdure_sidecar.api.listeners import CannotListen, Listeners
from perdure_sidecar.api.long_polls import LongPolls
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.relay.daprd import Daprd
from perdure_sidecar.api.shutdown import ShutdownApi
from perdure_sidecar.api.taskhub import TaskHub
from perdure_sidecar.api.taskhub_schedules import TaskHubSchedules
from perdure_sidecar.api.workflows import WorkflowApi
from perdure_sidecar.components import ComponentFiles, ComponentSource, ComponentWatch
from perdure_sidecar.core.instance import CommitWatcher
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.options import (
    BadOption,
    Options,
    api_token,
    settings_for,
    signer_for,
    with_workflow_settings,
)
from perdure_sidecar.payloads.opening import ComponentBlobStores, protect
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.pod.drain import PodDrain
from perdure_sidecar.reloading import ConfigurationWatch
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.skipping.clock import clock_for
from perdure_sidecar.stopping import Stop
from perdure_sidecar.stores.checking import CheckedStore
from perdure_sidecar.stores.opening import open_component, open_store
from perdure_sidecar.stores.protocol import Store, StoreUnavailable, StoreUnusable

if TYPE_CHECKING:
    from perdure_sidecar.signing.store import SignedStore

log = logging.getLogger(__name__)

T = TypeVar("T")

START_UP_FAILURES = (BadOption, CannotListen, ManifestError, MembershipRefused, StoreUnusable)
"""Their messages tell an operator all there is to know."""

STORE_TIMEOUT_SECONDS = 30.0
"""Seconds. A database that starts along with the sidecar gets this long to come up."""
_CLOSING_TIME = 1.5
"""Seconds of a stop's grace that are kept for closing the servers and the store."""


Changes: TypeAlias = Callable[[Callable[[Configuration], None]], Coroutine[Any, Any, None]]
"""Hands each changed Configuration to a callback, until it is cancelled."""
PolicyChanges: TypeAlias = Callable[[Callable[[FoundPolicies], None]], Coroutine[Any, Any, None]]
"""The same, for the app's WorkflowAccessPolicies."""
Prepare: TypeAlias = Callable[[Store, BlobStores, Policy], Coroutine[Any, Any, None]]
"""Work on the open store that has to end before any workflow runs. A stop cancels it."""


async def serve(
    options: Options,
    environ: Mapping[str, str],
    embedded_jobs: Callable[[Clock], Jobs],
    stopper: Stop,
    on_ready: Callable[[Mapping[str, int]], None],
) -> None:
    """Gets the manifests, from files or from the operator, and runs a sidecar on them."""
    stop = asyncio.wrap_future(stopper)
    async with AsyncExitStack() as stack:
        changes: Changes
        components: ComponentSource
        policy_changes: PolicyChanges
        prepare: Prepare | None = None
        if options.pod:
            from perdure_sidecar.pod.link import OperatorLink  # Standalone starts without it.

            link = OperatorLink(options, options.pod, environ, Random())
            stack.push_async_callback(link.close)
            started = link.start()
            await _first_of(started, stop)
            if stop.done():
                return
            app, changes, components = started.result(), link.follow, link
            policy_changes = link.policies.follow
            if options.pod.import_from_dapr:
                from perdure_sidecar.pod.switch_over import switch_over

                prepare = partial(switch_over, link.pods_without_perdure, app.state_store)
        else:
            changes = ConfigurationWatch(options, environ).run
            components = component_files = ComponentFiles(options, environ)
            policy_files = PolicyFileWatch(options, environ)
            app = component_files.load(at_start=True)
            policy_changes = partial(policy_files.run, app.access_policies)
        for note in app.notes:
            log.info("%s", note)
        for warning in (*app.warnings, *(() if options.daprd else app.daprd_only)):
            log.warning("%s", warning)
        if too_small := warning_about(options.memory_limit):
            log.warning("%s", too_small)
        sidecar = Sidecar(
            options, app, changes, components, policy_changes, environ, embedded_jobs, stopper
        )
        await sidecar.run(stop, on_ready, prepare)


class Sidecar:
    """One sidecar process, from opening its ports to closing its store. `serve` runs it.

    It answers health checks while it waits for the store, and reports ready only once the engine
    serves. On a stop, the engine ends first and the store last.
    """

    def __init__(
        self,
        options: Options,
        app: App,
        changes: Changes,
        components: ComponentSource,
        policy_changes: PolicyChanges,
        environ: Mapping[str, str],
        embedded_jobs: Callable[[Clock], Jobs],
        stopper: Stop,
    ) -> None:
        self._options = options
        self._embedded_jobs = embedded_jobs
        self._changes = changes
        self._components = components
        self._policy_changes = policy_changes
        self._app = app
        self._environ = environ
        self._settings = settings_for(options, app.configuration, environ)
        self._access = Access(app.configuration.api, api_token(environ))
        labels = {"app_id": options.app_id, "namespace": options.namespace}
        self._registry = Registry(labels, app.configuration.metrics.relabel)
        self._clock = SystemClock()
        self._signer = signer_for(options, app.configuration, self._clock)
        self._policies = AccessPolicies(options, app.access_policies, signs=bool(self._signer))
        self._settings = replace(self._settings, access=self._policies.access)
        self._signed_store: SignedStore | None = None
        self._rng = Random()
        self._engine: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()
        self._backend = Backend(self._engine)
        self._polls = LongPolls()
        self._listeners = Listeners()
        self._daprd = None
        if options.daprd:
            self._daprd = Daprd(options.daprd, options.app_id, self._access.token, self._registry)
        self._shutdown = ShutdownApi(stopper, self._daprd)
        self._drain = None
        if (pod := options.pod) and pod.drain_seconds:
            self._drain = PodDrain(pod.drain_seconds, pod.tls.cert.with_name(SOCKET_NAME))

    async def run(
        self,
        stop: asyncio.Future[None],
        on_ready: Callable[[Mapping[str, int]], None],
        prepare: Prepare | None,
    ) -> None:
        """Serves until `stop` is done. `on_ready` is given the ports in use."""
        options = self._options
        async with AsyncExitStack() as stack:
            # Servers close before the store does, although they open first.
            stores = await stack.enter_async_context(AsyncExitStack())
            if self._daprd:
                stack.push_async_callback(self._daprd.close)
            stack.push_async_callback(self._listeners.close)
            stack.push_async_callback(self._shutdown.drained)
            stack.callback(self._polls.close)
            ports = await self._listen()
            if (opened := await self._when_available(self._open_store, stop)) is None:
                return
            stores.push_async_callback(opened.close)
            checked = CheckedStore(self._signed(opened), self._clock, self._registry)
            store = protect(checked, self._app.state_store)
            if (
                clock := await self._when_available(partial(self._open_clock, store), stop)
            ) is None:
                return
            blob_stores = await self._open_blob_stores(stores)
            # It runs until the stores close, since an import or a stop can outlast a password.
            renewals = Tasks()
            stores.push_async_callback(renewals.close)
            watch = ComponentWatch(self._components, self._app, opened, blob_stores)
            renewals.spawn_critical(watch.run(), "components")
            if prepare:
                await until_one_ends(
                    prepare(store, blob_stores, self._settings.policy), _first_of(stop)
                )
                if stop.done():
                    return
            watcher = tracing.start(
                self._app.configuration,
                self._environ,
                stores,
                app_id=options.app_id,
                namespace=options.namespace,
            )
            engine, refusal = await self._start_engine(store, clock, blob_stores, watcher, stack)
            self._engine.set_result(engine)
            reloading = self._changes(partial(self._reconfigure, engine))
            tasks = Tasks()
            stack.push_async_callback(tasks.close)
            tasks.spawn_critical(reloading, "configuration")
            tasks.spawn_critical(self._policy_changes(partial(self._protect, engine)), "policies")
            if self._daprd:
                tasks.spawn_critical(self._daprd.watch(in_pod=bool(options.pod)), "daprd")
            await _first_of(engine.begun(), stop, refusal)
            if stop.done():
                return
            return_large_blocks()
            gc.freeze()  # What start-up built lives for ever, so the collector need not walk it.
            log.info("sidecar is ready", extra={**ports, "fast_path": self._settings.fast_path})
            on_ready(ports)

            await _first_of(stop, refusal)
            if options.shutdown_block:
                log.info("asked to stop; serving for %g s more", options.shutdown_block)
                await asyncio.sleep(options.shutdown_block)
            log.info("sidecar is stopping")
        log.info("sidecar has stopped")

    async def _start_engine(
        self,
        store: Store,
        clock: Clock,
        blob_stores: BlobStores,
        watcher: CommitWatcher | None,
        stack: AsyncExitStack,
    ) -> tuple[Engine, asyncio.Future[None]]:
        """Alone, or as one replica of a cluster. The future fails if the cluster refuses it."""
        options, rng, registry = self._options, self._rng, self._registry
        grace = max(options.shutdown_grace - _CLOSING_TIME, options.shutdown_grace / 2)
        if options.cluster:
            from perdure_sidecar.joining import join_cluster  # A lone sidecar starts without it.

            replica = await join_cluster(
                options.cluster,
                self._settings,
                stack,
                grace=grace,
                store=store,
                blob_stores=blob_stores,
                watcher=watcher,
                signed_store=self._signed_store,
                clock=clock,
                rng=rng,
                registry=registry,
            )
            if self._drain:
                await self._drain.listen(replica.finish_work, stack)
            return replica.engine, replica.refusal
        engine = Engine(
            self._settings,
            store=store,
            blob_stores=blob_stores,
            watcher=watcher,
            signed_store=self._signed_store,
            jobs=self._embedded_jobs(clock),
            clock=clock,
            rng=rng,
            registry=registry,
        )
        await engine.start()
        stack.push_async_callback(engine.stop, grace)
        return engine, asyncio.get_running_loop().create_future()

    def _reconfigure(self, engine: Engine, changed: Configuration) -> None:
        """Only `spec.workflow` is taken. Gates and offload are read once, at the start."""
        running = self._app.configuration
        spec = running.spec.model_copy(update={"workflow": changed.spec.workflow})
        if spec != changed.spec:
            log.warning("the Configuration changed outside spec.workflow: restart to apply that")
        if spec.workflow.payload_offload != running.spec.workflow.payload_offload:
            log.warning("payloadOffload changed: restart to apply that")
        configuration = running.model_copy(update={"spec": spec})
        self._settings = with_workflow_settings(self._settings, configuration)
        engine.reconfigure(self._settings)
        log.info("applied the changed Configuration", extra={"fast_path": configuration.fast_path})

    def _protect(self, engine: Engine, found: FoundPolicies) -> None:
        self._policies.update(found)
        if self._policies.access != self._settings.access:
            self._settings = replace(self._settings, access=self._policies.access)
            engine.reconfigure(self._settings)

    async def _listen(self) -> dict[str, int]:
        options, backend, access = self._options, self._backend, self._access
        configuration, listeners = self._app.configuration, self._listeners
        shutdown, daprd = self._shutdown.request, self._daprd
        components = [
            api.RegisteredComponents(name=info.name, type=info.type, version=info.version)
            for info in self._app.components
        ]
        workflows = WorkflowApi(backend, self._rng)
        metadata = MetadataApi(
            backend,
            options.app_id,
            configuration.enabled_features(),
            components,
            self._policies.names,
        )
        handlers = {
            **TaskHub(backend, self._polls, daprd).handlers(),
            **TaskHubSchedules(backend).handlers(),
            **dapr_handlers(workflows, metadata, access, shutdown, daprd),
        }
        policy = self._settings.policy
        largest = policy.max_request_size
        setting = "payloadOffload.maxDispatchSize" if policy.offload else "--max-body-size"
        router = Router(handlers, access, daprd.grpc.handler if daprd else None)
        limits = MessageLimits(largest, setting, self._settings.memory_share)
        grpc_server = create_server(options.grpc_server, router, limits)
        http = HttpApi(
            backend, workflows, metadata, access, largest, shutdown, daprd.http if daprd else None
        )

        ports = {
            "grpc_port": await listeners.serve_grpc(grpc_server, options.grpc),
            "http_port": await listeners.serve_http(
                http.application(), options.http, relaying=bool(daprd)
            ),
        }
        if options.public:
            # In a pod, every namespace can reach this port.
            hooks = [self._drain.route()] if self._drain else []
            public = http.public_application(hooks, with_metadata=options.pod is None)
            ports["public_port"] = await listeners.serve_http(
                public, options.public, read_only=True
            )
        if options.metrics and configuration.metrics.enabled:
            metrics = metrics_application(self._registry)
            ports["metrics_port"] = await listeners.serve_http(metrics, options.metrics)
        return ports

    async def _open_blob_stores(self, stack: AsyncExitStack) -> ComponentBlobStores:
        options = self._options
        blob_stores = ComponentBlobStores(
            self._app,
            data_dir=options.data_dir,
            namespace=options.namespace,
            app_id=options.app_id,
            clock=self._clock,
        )
        stack.push_async_callback(blob_stores.close)
        if offload := self._app.configuration.offload:
            await blob_stores.check(offload)
        return blob_stores

    async def _open_store(self) -> Store:
        options, component = self._options, self._app.state_store
        opener = partial(open_component, component) if component else partial(open_store, None, {})
        return await opener(
            data_dir=options.data_dir, namespace=options.namespace, app_id=options.app_id
        )

    def _signed(self, store: Store) -> Store:
        if self._signer is None:
            return store
        from perdure_sidecar.signing.store import SignedStore  # It loads `cryptography`.

        self._signed_store = SignedStore(
            *(store, self._signer, self._clock, self._registry),
            memory_bytes=self._settings.cache_bytes // 2,
            allows_unsigned=lambda: self._settings.allow_unsigned,
        )
        return self._signed_store

    async def _open_clock(self, store: Store) -> Clock:
        return await clock_for(store, self._clock, skip_time=self._options.skip_time)

    async def _when_available(
        self, use_store: Callable[[], Awaitable[T]], stop: asyncio.Future[None]
    ) -> T | None:
        """None if the sidecar is stopped first."""
        give_up_at = self._clock.monotonic() + STORE_TIMEOUT_SECONDS
        backoff = Backoff(self._rng, shortest=0.2)
        while not stop.done():
            try:
                return await use_store()
            except StoreUnavailable as error:
                if self._clock.monotonic() >= give_up_at:
                    raise StoreUnusable(
                        f"The state store was still unavailable after {STORE_TIMEOUT_SECONDS:g} s. "
                        f"{error}"
                    ) from None
                log.warning("waiting for the state store: %s", error)
            await asyncio.wait([stop], timeout=backoff.next())
        return None


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    for future in done:
        future.result()
