"""The daprd beside a sidecar: the relays to it, and what the sidecar itself asks of it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from perdure.metrics import Registry
from perdure.together import wait_at_most
from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.access import TOKEN_HEADER
from perdure_sidecar.api.relay.capacity import Capacity
from perdure_sidecar.api.relay.grpc_calls import SERVICE, GrpcRelay
from perdure_sidecar.api.relay.http_calls import HttpRelay

log = logging.getLogger(__name__)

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
        self._warning = ""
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
                self._check(await self._ask("GetMetadata", _UNTRACED, _CHECK_TIMEOUT_SECONDS))
            except grpc.aio.AioRpcError as error:
                self._report(self._problem_of(error))
            except DecodeError:
                self._report(f"What answers at {self._address} is not a daprd. Check the address.")
            await asyncio.sleep(_CHECK_PERIOD_SECONDS)

    def with_workflows(self, workflows: Callable[[], api.MetadataWorkflows], reply: bytes) -> bytes:
        """daprd's metadata, with this sidecar's workers. Fields that Perdure does not know stay."""
        metadata = self._check(reply)
        metadata.workflows.CopyFrom(workflows())
        return metadata.SerializeToString()

    async def shut_down(self, *, force: bool) -> None:
        try:
            await self._ask(
                "Shutdown", {FORCE_HEADER: str(force).lower()}, _SHUTDOWN_TIMEOUT_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            log.warning("daprd did not take the request to shut down: %s", error.code().name)

    async def close(self) -> None:
        await asyncio.gather(self.grpc.close(), self.http.close())

    async def _ask(self, method: str, metadata: dict[str, str], timeout: float) -> bytes:
        return await self.grpc.ask(SERVICE + method, self._credentials | metadata, timeout)

    def _check(self, reply: bytes) -> api.GetMetadataResponse:
        metadata = api.GetMetadataResponse.FromString(reply)
        if metadata.id != self._app_id:
            self._report(
                f"The daprd at {self._address} serves the app {metadata.id!r}, so state and "
                "messages go under that name. Give both the same --app-id."
            )
        elif metadata.workflows.connected_workers:
            self._report(
                f"A workflow worker has connected to daprd at {self._address}, and not to Perdure. "
                "daprd may now run workflows that Perdure also runs. Point the worker at this "
                "sidecar's gRPC port."
            )
        else:
            self._report("")
        return metadata

    def _problem_of(self, error: grpc.aio.AioRpcError) -> str:
        if error.code() in _ABSENT:
            return (
                f"daprd does not answer at {self._address}. Workflows go on, and other calls fail "
                "until it does. Start it, or correct --daprd-grpc-address."
            )
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            return "daprd refuses this sidecar's API token. Give both the same DAPR_API_TOKEN."
        return ""  # spec.api may rule out metadata.

    def _report(self, warning: str) -> None:
        if warning and warning != self._warning:
            log.warning("%s", warning)
        elif self._warning and not warning:
            log.info("the last warning about daprd no longer holds")
        self._warning = warning
