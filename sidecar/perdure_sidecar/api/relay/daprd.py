"""The daprd beside a sidecar: the relays to it, and what the sidecar itself asks of it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from perdure.metrics import Registry
from perdure.together import wait_at_most
from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.access import TOKEN_HEADER
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.relay.capacity import Capacity
from perdure_sidecar.api.relay.grpc_calls import SERVICE, GrpcRelay
from perdure_sidecar.api.relay.http_calls import HttpRelay

log = logging.getLogger(__name__)

Protocol: TypeAlias = Literal["grpc", "http"]

FORCE_HEADER = "dapr-force-shutdown"
_START_TIMEOUT_SECONDS = 3.0
_POD_START_TIMEOUT_SECONDS = 60.0
"""In a pod, the two always start together, and daprd first waits for Dapr's control plane."""
_CHECK_PERIOD_SECONDS = 3.0
_CHECK_TIMEOUT_SECONDS = 10.0
_SHUTDOWN_TIMEOUT_SECONDS = 1.0
_UNTRACED = {"traceparent": f"00-{'1' * 32}-{'1' * 16}-00"}
"""A parent that is not sampled keeps the checks out of daprd's traces."""
_ABSENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


@dataclass(frozen=True, slots=True)
class DaprdAddresses:
    """Where the daprd beside a sidecar listens, each as HOST:PORT. The command line builds it."""

    grpc: str
    http: str


class Daprd:
    """The daprd that serves an app's other building blocks. The sidecar's servers relay through it.

    It may start after the sidecar, and stop at any time. Workflows wait for it only once, for a
    limited time at the sidecar's start.
    """

    def __init__(
        self, addresses: DaprdAddresses, app_id: str, token: str, registry: Registry
    ) -> None:
        self._address = addresses.grpc
        self._app_id = app_id
        self._credentials = {TOKEN_HEADER: token} if token else {}
        self._warnings: tuple[str, ...] = ()
        self.started = asyncio.Event()
        """Workers wait for this, so that the first activities do not fail for want of a daprd."""
        capacity = Capacity()
        calls = registry.counter(
            "perdure_relay_call_count",
            "Calls that this sidecar took for daprd and that have ended, by protocol and by "
            "outcome: relayed, unavailable (daprd was away) or refused (the relay was full).",
            *("protocol", "outcome"),
        )
        open_calls = registry.gauge(
            "perdure_relay_open_calls",
            "Calls and streams that this sidecar is relaying to daprd at present.",
        )
        registry.before_scrape(lambda: open_calls.set(capacity.open_calls))
        self.grpc = GrpcRelay(addresses.grpc, capacity, partial(calls.add, "grpc"))
        self.http = HttpRelay(addresses.http, capacity, partial(calls.add, "http"))

    async def watch(self, *, in_pod: bool) -> None:
        """Warns when daprd is away or is set up wrongly, and says when that has passed."""
        start_timeout = _POD_START_TIMEOUT_SECONDS if in_pod else _START_TIMEOUT_SECONDS
        await wait_at_most(start_timeout, self.grpc.connected())
        self.started.set()
        while True:
            try:
                reply = await self._ask("GetMetadata", _UNTRACED, _CHECK_TIMEOUT_SECONDS)
                self._check(api.GetMetadataResponse.FromString(reply))
            except grpc.aio.AioRpcError as error:
                if problem := self._problem_of(error):
                    self._report(problem)
                else:
                    await self._check_over_http()
            except DecodeError:
                self._report(f"What answers at {self._address} is not a daprd. Check the address.")
            await asyncio.sleep(_CHECK_PERIOD_SECONDS)

    def with_workflows(self, ours: Callable[[], api.GetMetadataResponse], reply: bytes) -> bytes:
        """daprd's metadata, with this sidecar's workers. Fields that Perdure does not know stay."""
        metadata = api.GetMetadataResponse.FromString(reply)
        self._check(metadata)
        own = ours()
        for field, _ in own.ListFields():
            metadata.ClearField(field.name)  # type: ignore[arg-type]
        metadata.MergeFrom(own)
        return metadata.SerializeToString()

    async def shut_down(self, protocol: Protocol, *, force: bool) -> None:
        """Give it the protocol that the app used, since `spec.api` may rule out the other."""
        headers = self._credentials | ({FORCE_HEADER: "true"} if force else {})
        try:
            if protocol == "http":
                await self.http.ask("POST", "/v1.0/shutdown", headers, _SHUTDOWN_TIMEOUT_SECONDS)
            else:
                await self._ask("Shutdown", headers, _SHUTDOWN_TIMEOUT_SECONDS)
        except (grpc.aio.AioRpcError, ApiError) as error:
            cause = error if isinstance(error, ApiError) else error.code().name
            log.warning("daprd did not take the request to shut down: %s", cause)

    async def close(self) -> None:
        await asyncio.gather(self.grpc.close(), self.http.close())

    async def _ask(self, method: str, metadata: dict[str, str], timeout: float) -> bytes:
        return await self.grpc.ask(SERVICE + method, self._credentials | metadata, timeout)

    async def _check_over_http(self) -> None:
        """`spec.api` has separate rules for each protocol, so it may allow only this one."""
        headers, metadata = self._credentials | _UNTRACED, api.GetMetadataResponse()
        try:
            reply = await self.http.ask("GET", "/v1.0/metadata", headers, _CHECK_TIMEOUT_SECONDS)
            self._check(json_format.Parse(reply, metadata, ignore_unknown_fields=True))
        except (ApiError, ValueError, json_format.ParseError):
            self._report(
                "daprd does not give its metadata, so the sidecar cannot tell whether a workflow "
                "worker has reached it. Allow the metadata API in spec.api."
            )

    def _check(self, metadata: api.GetMetadataResponse) -> None:
        warnings = []
        if metadata.id != self._app_id:
            warnings.append(
                f"The daprd at {self._address} serves the app {metadata.id!r}, so state and "
                "messages go under that name. Give both the same --app-id."
            )
        if metadata.workflows.connected_workers:
            warnings.append(
                f"A workflow worker has connected to daprd at {self._address}, and not to Perdure. "
                "daprd may now run workflows that Perdure also runs. Point the worker at this "
                "sidecar's gRPC port."
            )
        self._report(*warnings)

    def _problem_of(self, error: grpc.aio.AioRpcError) -> str:
        if error.code() in _ABSENT:
            return (
                f"daprd does not answer at {self._address}. Workflows go on, and other calls fail "
                "until it does. Start it, or correct --daprd-grpc-address."
            )
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            return "daprd refuses this sidecar's API token. Give both the same DAPR_API_TOKEN."
        return ""

    def _report(self, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%s", warning)
        if self._warnings and not warnings:
            log.info("the last warning about daprd no longer holds")
        self._warnings = warnings
