"""Serves each sidecar a certificate, and then its manifests as they change."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import grpc

from perdure import delivery
from perdure.clock import Clock
from perdure.manifests import delivered
from perdure.manifests.problems import listed, quoted
from perdure.together import wait_at_most
from perdure.transport import CannotListen
from perdure.transport.grpc.server import reloading_credentials
from perdure.wire import operator_pb2 as wire
from perdure_operator import events
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.access_policies import Target, policies_for
from perdure_operator.delivery.identity import (
    Caller,
    Refusal,
    identify,
    is_unchanged,
    public_key_of,
)
from perdure_operator.delivery.manifests import View, manifests_for
from perdure_operator.delivery.predecessors import pods_without_perdure, post_waiting
from perdure_operator.delivery.secrets import Secrets, digest_now
from perdure_operator.kube import Kube, KubeError
from perdure_operator.pki.keeper import Pki
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

MAX_STREAMS = 10_000
MAX_STREAMS_PER_POD = 2
"""A pod has its current stream, and perhaps one whose end has not been noticed yet."""
MAX_GATES = 64
MAX_CHANGED_COMPONENTS = 8
SECRET_POLL_PERIOD = 5.0
"""Seconds between reads of the Secrets in use. A watch would need the right to read them all."""
_MAX_LOOKUPS = 16
"""How many callers may be looked up in the Kubernetes API at once."""
_LOOKUP_TIMEOUT_SECONDS = 10.0
"""The limit for one lookup, and for one write to a stream."""
_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 64 << 10),
    # Heartbeats fit in the socket's buffer, so only pings notice that a node has vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 30_000),
    ("grpc.server_handshake_timeout_ms", 10_000),
)


@dataclass(frozen=True, slots=True)
class RunningSidecar:
    """A sidecar that is connected to this replica. The reconciler counts these in a status."""

    pod: str
    gates: frozenset[str]
    """The feature gates that were on when it started."""
    components_changed: bool = False
    """Whether a Component has changed in a way that only its restart applies."""


@dataclass(slots=True, eq=False)
class _Stream:
    caller: Caller
    gates: frozenset[str] | None
    """None until the sidecar has been sent manifests that it can start with."""
    installed: str | None
    """The generation of the certificate that the sidecar had when it called, if it can say."""
    changed_components: Sequence[str] = ()
    enforces_policies: bool = False
    superseded: bool = False
    secrets: dict[str, bytes] = field(default_factory=dict)
    """The digest of each Secret that its last manifests were made from, by name."""
    secrets_changed: bool = False


class Delivery:
    """The gRPC service that gives each sidecar its certificate and its manifests.

    It serves only a pod that its token identifies, and sends only that app's manifests, again
    whenever they change. A stream ends when its certificate expires, so the pod has to authenticate
    again. Sidecars call it through `OperatorLink`, and the reconciler asks it which of them are
    connected.
    """

    def __init__(
        self, kube: Kube, catalog: Catalog, pki: Pki, settings: OperatorSettings, clock: Clock
    ) -> None:
        self._kube = kube
        self._catalog = catalog
        self._pki = pki
        self._settings = settings
        self._clock = clock
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)
        self._streams: dict[str, dict[str, list[_Stream]]] = {}
        """By namespace and pod, oldest first."""
        self._by_configuration: dict[str, dict[str, list[RunningSidecar]]] = {}
        """By namespace, until a sidecar changes. A scrape asks about every Configuration."""
        self._changed = asyncio.Event()
        self.listening = asyncio.Event()

    async def run(self) -> None:
        """Runs until cancelled. Call it once the PKI has started. Raises `CannotListen`."""
        await self._catalog.synced()
        follow = grpc.unary_stream_rpc_method_handler(
            self._follow, wire.FollowRequest.FromString, wire.Update.SerializeToString
        )
        list_pods = grpc.unary_unary_rpc_method_handler(
            self._list_pods, wire.FollowRequest.FromString, wire.Pods.SerializeToString
        )
        methods = {delivery.METHOD: follow, delivery.PODS_METHOD: list_pods}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(delivery.SERVICE, methods)],
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=MAX_STREAMS,
        )
        host, port = self._settings.listen_address.strip("[]"), self._settings.delivery_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # A sidecar has no certificate yet when it calls, so its token identifies it.
        credentials = reloading_credentials(
            self._pki.server_certificate, authenticate_clients=False
        )
        try:
            server.add_secure_port(address, credentials)
        except RuntimeError:
            raise CannotListen(
                f"Cannot listen on {address}. Change --delivery-port or --listen-address."
            ) from None
        try:
            await server.start()
            self.listening.set()
            while True:
                await asyncio.sleep(SECRET_POLL_PERIOD)
                await self._poll_secrets()
        finally:
            self.listening.clear()
            await server.stop(None)

    def sidecars(self, namespace: str, configuration_name: str) -> list[RunningSidecar]:
        """The sidecars on this replica that use the Configuration, sorted by pod."""
        if namespace not in self._by_configuration:
            found = self._by_configuration[namespace] = {}
            for pod, (*_, stream) in sorted(self._streams.get(namespace, {}).items()):
                if stream.gates is not None:
                    running = RunningSidecar(pod, stream.gates, bool(stream.changed_components))
                    found.setdefault(stream.caller.configuration, []).append(running)
        return list(self._by_configuration[namespace].get(configuration_name, ()))

    def policy_targets(self, namespace: str) -> list[Target]:
        """The running sidecars on this replica, sorted by pod."""
        return [
            Target(pod, stream.caller.identity.app_id, stream.enforces_policies)
            for pod, (*_, stream) in sorted(self._streams.get(namespace, {}).items())
            if stream.gates is not None
        ]

    def installed(self) -> dict[str, str | None]:
        """For `Replacement`: what each sidecar on this replica has installed, by its pod's UID."""
        latest = (streams[-1] for pods in self._streams.values() for streams in pods.values())
        return {stream.caller.pod_uid: stream.installed for stream in latest}

    def changed(self) -> Coroutine[Any, Any, object]:
        """Waits for a sidecar to connect or leave after this call, even if it is awaited later."""
        return self._changed.wait()

    def _notify(self) -> None:
        self._by_configuration.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    async def _poll_secrets(self) -> None:
        readers: dict[tuple[str, str], list[_Stream]] = {}
        for namespace, pods in self._streams.items():
            for *_, stream in pods.values():
                for name in stream.secrets:
                    readers.setdefault((namespace, name), []).append(stream)
        for (namespace, name), streams in readers.items():
            try:
                digest = await digest_now(name, namespace, self._kube)
            except KubeError as error:
                log.warning("cannot check a Secret for changes: %s", error)
                if not error.status:  # The API is probably down, so the rest would fail too.
                    return
            else:
                for stream in streams:
                    stream.secrets_changed |= stream.secrets.get(name, digest) != digest

    async def _follow(self, request: wire.FollowRequest, context: Any) -> None:
        async with _failures_as_statuses(context):
            await self._serve(request, context)

    async def _list_pods(self, request: wire.FollowRequest, context: Any) -> wire.Pods:
        async with (
            _failures_as_statuses(context),
            asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS),
            self._lookups,
        ):
            caller = await identify(request, self._kube, self._catalog)
            pods = await pods_without_perdure(caller, self._kube)
            if pods.count:
                await post_waiting(caller, pods, events.timestamp(self._clock), self._kube)
            return pods

    async def _serve(self, request: wire.FollowRequest, context: Any) -> None:
        public_key = public_key_of(request)
        async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS), self._lookups:
            caller = await identify(request, self._kube, self._catalog)
        lifetime = self._settings.certificate_lifetime
        certificate = wire.Certificate(
            chain=self._pki.issue(caller.identity, public_key, lifetime),
            trust_bundle=self._pki.trust_bundle,
            lifetime_seconds=lifetime.total_seconds(),
            retired_roots=self._pki.retired_roots,
            generation=self._pki.generation,
            confirm=self._pki.is_being_replaced and request.installed != self._pki.generation,
        )
        log.info("issued a certificate", extra={"app": str(caller.identity), "pod": caller.pod})
        gates = frozenset(request.running.gates[:MAX_GATES])
        installed = request.installed if request.HasField("installed") else None
        stream = _Stream(caller, gates if request.HasField("running") else None, installed)
        stream.enforces_policies = request.enforces_access_policies
        stream.changed_components = request.running.changed_components[:MAX_CHANGED_COMPONENTS]
        with self._registered(stream):
            await _send(context, wire.Update(certificate=certificate))
            await self._send_updates(stream, certificate, context)

    async def _post_restart_needed(self, caller: Caller, components: Sequence[str]) -> None:
        """A pod that names no Configuration appears in no status."""
        names = listed(map(quoted, components))
        message = f"Restart this pod to apply the change to the Component {names}."
        notice = events.Notice("Warning", "RestartNeeded", message)
        now = events.timestamp(self._clock)
        await events.post(self._kube, caller.reference, notice, notice, now)

    async def _send_updates(
        self, stream: _Stream, certificate: wire.Certificate, context: Any
    ) -> None:
        """Returns when the caller has to authenticate again."""
        caller, namespace = stream.caller, stream.caller.identity.namespace
        now = self._clock.monotonic
        expiry, heartbeat_due = now() + certificate.lifetime_seconds, now()
        seen = sent = None
        while (
            now() < expiry
            and not stream.superseded
            and self._catalog.serves(namespace)
            and self._pki.generation == certificate.generation
        ):
            view = View.of(caller, self._catalog)
            policies = policies_for(caller, self._catalog) if stream.enforces_policies else None
            if (view, policies) != seen or stream.secrets_changed:
                async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS), self._lookups:
                    # The pod may have gone, or lost its annotations, since its call began.
                    if seen is not None and not await is_unchanged(caller, self._kube):
                        return
                    manifests, gates = await self._manifests(stream, view)
                if policies is not None:
                    manifests.access_policies.SetInParent()
                    manifests.access_policies.MergeFrom(policies)
                if manifests != sent:
                    await _send(context, wire.Update(manifests=manifests))
                seen, sent = (view, policies), manifests
                # With a problem, a restarted sidecar would not start again.
                if stream.changed_components and not manifests.problem:
                    await self._post_restart_needed(caller, stream.changed_components)
                if stream.gates is None and not manifests.problem:
                    stream.gates = gates
                    self._notify()
            elif now() >= heartbeat_due:
                await _send(context, wire.Update())
                heartbeat_due = now() + delivery.HEARTBEAT_PERIOD
            else:
                # Nothing has been awaited since the view was taken, so no change is missed.
                await wait_at_most(
                    min(heartbeat_due, expiry) - now(), self._catalog.changed(namespace)
                )

    async def _manifests(
        self, stream: _Stream, view: View
    ) -> tuple[wire.Manifests, frozenset[str]]:
        caller, namespace = stream.caller, stream.caller.identity.namespace
        secrets, stream.secrets_changed = Secrets(self._kube, namespace), False
        manifests, gates = await manifests_for(caller, view, secrets)
        if stream.gates is not None:
            manifests.problem = manifests.problem or view.unusable
        good = self._catalog.configuration(namespace, caller.configuration)
        if manifests.problem and good and stream.gates is not None:
            earlier = replace(view, configuration=delivered.essentials(good))
            problem = manifests.problem
            manifests, _ = await manifests_for(caller, earlier, secrets)
            manifests.problem = problem
        stream.secrets = secrets.digests
        return manifests, gates

    @contextmanager
    def _registered(self, stream: _Stream) -> Iterator[None]:
        namespace, pod = stream.caller.identity.namespace, stream.caller.pod
        pods = self._streams.setdefault(namespace, {})
        streams = pods.setdefault(pod, [])
        streams.append(stream)
        for older in streams[:-MAX_STREAMS_PER_POD]:
            older.superseded = True
        self._notify()
        try:
            yield
        finally:
            streams.remove(stream)
            if not streams:
                del pods[pod]
            if not pods:
                del self._streams[namespace]
            self._notify()


@asynccontextmanager
async def _failures_as_statuses(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        log.warning("refused a sidecar: %s", refusal, extra={"peer": context.peer()})
        await context.abort(refusal.code, str(refusal))
    except (KubeError, TimeoutError) as error:
        log.warning("cannot serve a sidecar: %s", str(error) or "it took too long")
        await context.abort(
            grpc.StatusCode.UNAVAILABLE, "the operator got no answer from the Kubernetes API"
        )


async def _send(context: Any, update: wire.Update) -> None:
    async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
        await context.write(update)
