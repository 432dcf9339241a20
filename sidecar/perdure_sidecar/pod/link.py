"""Keeps a call to the operator open, for a certificate and the app's manifests."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import grpc

from perdure import delivery
from perdure.manifests import App, Configuration, ManifestError, ResolvedComponent, delivered
from perdure.manifests.checks import daprd
from perdure.randomness import Backoff
from perdure.tasks import Tasks
from perdure.wire import operator_pb2 as wire
from perdure_sidecar.options import BadOption, Options, PodOptions
from perdure_sidecar.pod.access_policies import DeliveredPolicies
from perdure_sidecar.pod.credentials import PodCredentials
from perdure_sidecar.pod.durability import require_durable, require_durable_target

log = logging.getLogger(__name__)

OPERATOR_TIMEOUT_SECONDS = 60.0
"""Seconds that a start waits for an operator. Once it runs, a sidecar waits for ever."""

_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
)
_MAX_RETRY_DELAY = 3.0
_DELAY_WHEN_REFUSED = 10.0


class _Refused(Exception):
    """Calling again will not help until somebody acts."""


class _Interrupted(Exception):
    """Calling again may help."""


class OperatorLink:
    """A sidecar's connection to the operator, which brings its certificate and manifests.

    Once the sidecar has started, it reconnects for ever, renews the certificate at half its
    lifetime, and keeps the last good Configuration when a change is invalid. The sidecar's process
    starts it under `supervise`, and stops if its loop dies.
    """

    def __init__(
        self, options: Options, pod: PodOptions, environ: Mapping[str, str], rng: Random
    ) -> None:
        self._options = options
        self._pod = pod
        self._beside_daprd = options.daprd is not None
        self._environ = environ
        self._credentials = PodCredentials(pod.tls, environ)
        self._backoff = Backoff(rng, shortest=0.2, longest=_MAX_RETRY_DELAY)
        self._tasks = Tasks()
        self._started: asyncio.Future[App] = asyncio.get_running_loop().create_future()
        self._running: wire.Running | None = None
        self._manifests = wire.Manifests()
        """The last manifests that had no problem."""
        self._latest = wire.Manifests()
        """The last that held Components, which may have come with a problem."""
        self._call_again = False
        self._configuration = Configuration()
        self._changed = asyncio.Event()
        self.policies = DeliveredPolicies()
        self._last_error = ""
        """Why the last call failed, so that a repeat is not logged."""

    def start(self) -> asyncio.Future[App]:
        """The future is done once the certificate files are written, or with why not to start."""
        self._tasks.spawn_critical(self._keep_calling(), "operator link")
        self._tasks.spawn_critical(self._time_out_start(), "operator timeout")
        return self._started

    async def follow(self, apply: Callable[[Configuration], None]) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                apply(self._configuration)
            except Exception:
                log.exception("the changed Configuration was not applied. Edit it, or restart")

    def stamp(self) -> object:
        return self._latest

    def load(self) -> App:
        return self._build(self._latest)

    def needs_restart_for(self, components: Sequence[str]) -> None:
        """The operator learns it from a new call, which begins at the next heartbeat."""
        assert self._running is not None
        self._running.changed_components[:] = components
        self._call_again = True

    async def pods_without_perdure(self) -> wire.Pods | None:
        """The app's pods in which Dapr may run workflows, or None if the operator did not answer.

        Raises `BadOption` if the operator refuses, or is too old to know.
        """
        try:
            async with self._channel() as channel:
                pods: wire.Pods = await channel.unary_unary(
                    f"/{delivery.SERVICE}/{delivery.PODS_METHOD}",
                    request_serializer=wire.FollowRequest.SerializeToString,
                    response_deserializer=wire.Pods.FromString,
                )(self._request(), timeout=delivery.SILENCE_LIMIT)
                return pods
        except _Refused as refusal:
            raise BadOption(str(refusal)) from None
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise BadOption(
                    "The operator is too old to tell when Dapr's pods have gone, so nothing was "
                    "imported. Upgrade Perdure's Helm release."
                ) from None
            if error.code() in _REFUSALS:
                raise BadOption(f"The operator refused this sidecar. {error.details()}") from None
            return None

    async def close(self) -> None:
        await self._tasks.close()

    async def _time_out_start(self) -> None:
        await asyncio.wait([self._started], timeout=OPERATOR_TIMEOUT_SECONDS)
        self._fail_start(
            BadOption(
                f"The operator at {self._pod.operator} did not serve this pod within "
                f"{OPERATOR_TIMEOUT_SECONDS:g} s: {self._last_error or 'no answer'}. Check that "
                "its pods are ready, and that no NetworkPolicy is in the way."
            )
        )

    def _fail_start(self, error: Exception) -> None:
        if not self._started.done():
            self._started.set_exception(error)

    async def _keep_calling(self) -> None:
        while self._running is not None or not self._started.done():
            try:
                await self._call()
            except _Refused as refusal:
                self._fail_start(BadOption(str(refusal)))
                if self._running is not None:
                    self._log_once(logging.ERROR, "cannot renew the certificate", str(refusal))
                    await asyncio.sleep(_DELAY_WHEN_REFUSED)
            except (_Interrupted, OSError) as error:
                self._log_once(logging.WARNING, "waiting for the operator", str(error))
                await asyncio.sleep(self._backoff.next())
            except Exception as error:
                # Whatever went wrong, the certificate still has to be renewed.
                self._fail_start(error)
                if self._running is not None:
                    log.exception("the link to the operator failed")
                    await asyncio.sleep(_DELAY_WHEN_REFUSED)

    def _log_once(self, level: int, state: str, error: str) -> None:
        if error != self._last_error:
            log.log(level, "%s: %s", state, error)
        self._last_error = error

    async def _call(self) -> None:
        """Returns when it is time to renew the certificate, or to confirm that it is installed."""
        request, self._call_again = self._request(), False
        # A channel for each call, so that the Service can pick another replica.
        async with self._channel() as channel:
            call: Any = channel.unary_stream(
                f"/{delivery.SERVICE}/{delivery.METHOD}",
                request_serializer=wire.FollowRequest.SerializeToString,
                response_deserializer=wire.Update.FromString,
            )(request)
            certificate = (await _next(call)).certificate
            if not certificate.chain:
                raise _Interrupted("it sent no certificate")
            self._credentials.install(certificate)
            renew_at = asyncio.get_running_loop().time() + certificate.lifetime_seconds / 2
            self._receive((await _next(call)).manifests)
            log.info("the operator issued a certificate", extra={"operator": self._pod.operator})
            self._last_error = ""
            self._backoff.reset()
            if certificate.confirm:
                return
            try:
                async with asyncio.timeout_at(renew_at):
                    while not self._call_again:
                        if (update := await _next(call)).HasField("manifests"):
                            self._receive(update.manifests)
            except TimeoutError:
                return

    def _request(self) -> wire.FollowRequest:
        path = self._pod.token_file
        try:
            token = path.read_text(errors="replace").strip()  # The kubelet keeps replacing it.
        except OSError as error:
            raise _Refused(
                f"Cannot read the pod's token at {path}: {error.strerror}. Let the operator add "
                'the sidecar, by annotating the pod dapr.io/enabled: "true".'
            ) from None
        return wire.FollowRequest(
            token=token,
            namespace=self._options.namespace,
            app_id=self._options.app_id,
            configuration=self._pod.configuration,
            public_key=self._credentials.public_key,
            running=self._running,
            installed=self._credentials.generation,
            imports_from_dapr=self._pod.import_from_dapr,
            enforces_access_policies=True,
        )

    def _channel(self) -> grpc.aio.Channel:
        options: list[tuple[str, int | str]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.service_config_disable_resolution", 1),
            (
                "grpc.max_receive_message_length",
                delivery.MAX_UPDATE_BYTES + delivery.MAX_POLICY_BYTES,
            ),
        ]
        tls = grpc.ssl_channel_credentials(self._credentials.roots)
        return grpc.aio.secure_channel(f"dns:///{self._pod.operator}", tls, options)

    def _receive(self, manifests: wire.Manifests) -> None:
        self.policies.receive(manifests)
        if self._running is not None:
            self._receive_change(manifests)
        elif manifests.problem:
            raise _Refused(manifests.problem)
        elif not self._started.done():
            app, self._latest = self._build(manifests), manifests
            app = replace(app, access_policies=self.policies.take())
            self._manifests, self._configuration = manifests, app.configuration
            self._running = wire.Running(gates=app.configuration.enabled_features())
            self._started.set_result(app)

    def _build(self, manifests: wire.Manifests) -> App:
        app_id, namespace = self._options.app_id, self._options.namespace
        app = delivered.build_app(
            json.loads(manifests.configuration or "null"),
            [json.loads(component) for component in manifests.components],
            {(secret.name, secret.key): secret.value for secret in manifests.secrets},
            app_id=app_id,
            namespace=namespace,
            environ=self._environ,
            beside_daprd=self._beside_daprd,
        )
        unmarked = manifests.unmarked_stores
        require_durable(app.state_store, unmarked, app_id=app_id, namespace=namespace)
        if offload := app.configuration.offload:
            target = app.blob_stores[offload.component]
            assert isinstance(target, ResolvedComponent)
            require_durable_target(target)
        unsent = map(daprd.warning, manifests.other_components)
        return replace(app, daprd_only=[*app.daprd_only, *unsent])

    def _receive_change(self, manifests: wire.Manifests) -> None:
        if manifests.components or not manifests.problem:
            self._latest = manifests
        if manifests.problem:
            log.error("the last good Configuration stays: %s", manifests.problem)
            return
        last, self._manifests = self._manifests, manifests
        if manifests.configuration == last.configuration:
            return
        try:
            self._configuration = delivered.read_configuration(
                json.loads(manifests.configuration), self._beside_daprd
            )
        except ManifestError as error:
            log.error("the last good Configuration stays: %s", error)
        else:
            self._changed.set()


async def _next(call: Any) -> wire.Update:
    try:
        async with asyncio.timeout(delivery.SILENCE_LIMIT):
            update = await call.read()
    except TimeoutError:
        raise _Interrupted(f"it was silent for {delivery.SILENCE_LIMIT:g} s") from None
    except grpc.aio.AioRpcError as error:
        if error.code() in _REFUSALS:
            raise _Refused(f"The operator refused this sidecar. {error.details()}") from None
        raise _Interrupted(error.details() or error.code().name) from None
    if not isinstance(update, wire.Update):
        raise _Interrupted("it ended the call")
    return update
