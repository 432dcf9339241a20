"""Relays gRPC calls as bytes. A method whose shape is not known is taken for two streams."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc

from perdure_sidecar.api.errors import ApiError, daprd_away
from perdure_sidecar.api.grpc.calls import Call, CallClosed, CallFailed
from perdure_sidecar.api.grpc.grpcio_server import RECEIVING_OPTIONS
from perdure_sidecar.api.grpc.methods import Method, Traffic
from perdure_sidecar.api.grpc_codes import Code
from perdure_sidecar.api.relay.capacity import Capacity

SERVICE = "/dapr.proto.runtime.v1.Dapr/"

_UNARY = frozenset(
    SERVICE + name
    for name in (
        *("GetState", "GetBulkState", "SaveState", "DeleteState", "ExecuteStateTransaction"),
        *("PublishEvent", "BulkPublishEvent", "BulkPublishEventAlpha1", "InvokeService"),
        *("InvokeBinding", "InvokeActor", "GetActorState", "ExecuteActorStateTransaction"),
        *("GetSecret", "GetConfiguration", "TryLockAlpha1", "UnlockAlpha1", "GetMetadata"),
    )
)
"""The calls that apps make most. Relaying one as a unary call takes about half of the CPU."""
_SMALL_REQUEST_BYTES = 16 << 10
_ENDED = (grpc.RpcError, grpc.aio.BaseError, CallClosed)
"""These say that one side has ended a call. Its status then says why."""
_READY = grpc.ChannelConnectivity.READY
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    **RECEIVING_OPTIONS,
    # daprd is beside the sidecar, and the app should be served as soon as it is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.enable_http_proxy": 0,
    "grpc.service_config_disable_resolution": 1,
    # Whether a call is safe to repeat is for the app to say.
    "grpc.enable_retries": 0,
}


class GrpcRelay:
    """Makes the gRPC server's handlers for the methods that daprd serves.

    Metadata, messages, half-close, the deadline and cancellation reach daprd, and its headers,
    messages, status and trailers reach the app. A call holds at most one message each way.
    """

    def __init__(self, address: str, capacity: Capacity, count: Callable[[str], None]) -> None:
        """`count` is told how each call ended: relayed, unavailable or refused."""
        self._address = address
        self._capacity = capacity
        self._count = count
        self._channel = grpc.aio.insecure_channel(
            f"dns:///{address}", list(_CHANNEL_OPTIONS.items())
        )

    def handler(self, method: str, amend: Callable[[bytes], bytes] | None = None) -> Method:
        """`amend` may change the reply of a unary method."""
        if method in _UNARY:
            return Method(partial(self._relay_unary, method, amend), Traffic.RELAYED)
        streams = partial(self._relay_streams, method)
        return Method(streams, Traffic.RELAYED, streams_requests=True, streams_replies=True)

    async def ask(self, method: str, metadata: dict[str, str], timeout: float) -> bytes:
        """Makes a call of the sidecar's own, with an empty request. Raises `grpc.RpcError`."""
        call: Any = self._channel.unary_unary(method)
        reply: bytes = await call(b"", metadata=tuple(metadata.items()), timeout=timeout)
        return reply

    async def connected(self) -> None:
        await self._channel.channel_ready()

    async def close(self) -> None:
        await self._channel.close()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        outcome = "relayed"
        try:
            with self._capacity.call():
                yield
        except ApiError as error:
            outcome = "unavailable" if error.grpc_code is Code.UNAVAILABLE else "refused"
            raise
        finally:
            self._count(outcome)

    async def _relay_unary(
        self, method: str, amend: Callable[[bytes], bytes] | None, request: bytes, app: Call
    ) -> bytes | None:
        with self._counted():
            if len(request) > _SMALL_REQUEST_BYTES:
                self._capacity.check_room()
            invoke: Any = self._channel.unary_unary(method)
            reply = None
            with self._capacity.holding(request):
                await self._capacity.start_grpc_call()
                daprd = invoke(request, **_settings_of(app))
                with suppress(grpc.RpcError):
                    reply = await daprd
            await _pass_headers(daprd, app)
            await self._pass_status(daprd, app)
            return amend(reply) if amend and reply is not None else reply

    async def _relay_streams(self, method: str, _: bytes, app: Call) -> None:
        with self._counted():
            await self._capacity.start_grpc_call()
            self._capacity.check_room()
            daprd: Any = self._channel.stream_stream(method)(**_settings_of(app))
            try:
                async with asyncio.TaskGroup() as group:
                    requests = group.create_task(self._pass_requests(app, daprd))
                    await self._pass_replies(daprd, app)
                    await self._pass_status(daprd, app)
                    requests.cancel()
            except ExceptionGroup as failure:
                raise failure.exceptions[0] from None
            finally:
                daprd.cancel()

    async def _pass_requests(self, app: Call, daprd: Any) -> None:
        with suppress(*_ENDED):
            await daprd.wait_for_connection()
            first = True
            while (message := await app.read()) is not None:
                # Many calls may start before any of their requests has arrived.
                if first and len(message) > _SMALL_REQUEST_BYTES:
                    self._capacity.check_room()
                with self._capacity.holding(message):
                    # If daprd has just ended the call, the public `write` replaces its status.
                    await daprd._cython_call.send_serialized_message(message)  # noqa: SLF001
                del message  # It may be large, and the next may be long in coming.
                if not first:
                    await self._capacity.step()
                first = False
            await daprd.done_writing()

    async def _pass_replies(self, daprd: Any, app: Call) -> None:
        with suppress(grpc.RpcError, grpc.aio.BaseError):
            await _pass_headers(daprd, app)
            first = True
            while isinstance(message := await daprd.read(), bytes):
                await app.write(message)
                del message
                if not first:
                    await self._capacity.step()
                first = False

    async def _pass_status(self, daprd: Any, app: Call) -> None:
        code = Code[(await daprd.code()).name]
        if code is Code.UNAVAILABLE and self._channel.get_state() is not _READY:
            raise daprd_away(self._address)
        app.trailers = tuple(await daprd.trailing_metadata())
        if code is not Code.OK:
            raise CallFailed(code, await daprd.details())


def _settings_of(app: Call) -> dict[str, Any]:
    return {"metadata": app.metadata(), "timeout": app.time_remaining()}


async def _pass_headers(daprd: Any, app: Call) -> None:
    if headers := tuple(await daprd.initial_metadata()):
        await app.send_headers(headers)
