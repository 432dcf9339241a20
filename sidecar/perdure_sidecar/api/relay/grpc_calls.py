"""Relays gRPC calls as bytes. A method whose shape is not known is taken for two streams."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from perdure_sidecar.api.errors import ApiError, daprd_away
from perdure_sidecar.api.grpc_server import RELAY_OPTIONS, Context, Handler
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
_ENDED = (grpc.RpcError, grpc.aio.BaseError)
"""These say that one side has ended a call. Its status then says why."""
_READY = grpc.ChannelConnectivity.READY
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    **RELAY_OPTIONS,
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

    def handler(self, method: str, amend: Callable[[bytes], bytes] | None = None) -> Handler:
        """`amend` may change the reply of a unary method."""
        if method in _UNARY:
            unary = partial(self._relay_unary, method, amend)
            return grpc.stream_unary_rpc_method_handler(partial(self._serve, unary))
        streams = partial(self._relay_streams, method)
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, streams))

    async def ask(self, method: str, metadata: dict[str, str], timeout: float) -> bytes:
        """Makes a call of the sidecar's own, with an empty request. Raises `grpc.RpcError`."""
        call: Any = self._channel.unary_unary(method)
        reply: bytes = await call(b"", metadata=tuple(metadata.items()), timeout=timeout)
        return reply

    async def connected(self) -> None:
        await self._channel.channel_ready()

    async def close(self) -> None:
        await self._channel.close()

    async def _serve(
        self, relay: Callable[[Context], Awaitable[bytes | None]], _: object, context: Context
    ) -> bytes | None:
        outcome = "relayed"
        try:
            with self._capacity.call():
                await self._capacity.start_grpc_call()
                return await relay(context)
        except ApiError as error:
            outcome = "unavailable" if error.grpc_code is StatusCode.UNAVAILABLE else "refused"
            context.set_code(error.grpc_code)
            context.set_details(str(error))
            return None
        finally:
            self._count(outcome)

    async def _relay_unary(
        self, method: str, amend: Callable[[bytes], bytes] | None, context: Context
    ) -> bytes | None:
        request, reply = await context.read(), None
        if not isinstance(request, bytes):
            raise ApiError(400, "ERR_MALFORMED_REQUEST", "The call has no request. Send one.")
        if len(request) > _SMALL_REQUEST_BYTES:
            self._capacity.check_room()
        invoke: Any = self._channel.unary_unary(method)
        with self._capacity.holding(request):
            call = invoke(request, **_settings_of(context))
            with suppress(grpc.RpcError):
                reply = await call
        with suppress(grpc.aio.BaseError):
            await _pass_headers(call, context)
        await self._pass_status(call, context)
        return amend(reply) if amend and reply is not None else reply

    async def _relay_streams(self, method: str, context: Context) -> None:
        self._capacity.check_room()
        call: Any = self._channel.stream_stream(method)(**_settings_of(context))
        try:
            async with asyncio.TaskGroup() as group:
                requests = group.create_task(self._pass_requests(context, call))
                await self._pass_replies(call, context)
                await self._pass_status(call, context)
                requests.cancel()
        except ExceptionGroup as failure:
            raise failure.exceptions[0] from None
        finally:
            call.cancel()

    async def _pass_requests(self, context: Context, call: Any) -> None:
        with suppress(*_ENDED):
            await call.wait_for_connection()
            first = True
            while isinstance(message := await context.read(), bytes):
                # Many calls may start before any of their requests has arrived.
                if first and len(message) > _SMALL_REQUEST_BYTES:
                    self._capacity.check_room()
                with self._capacity.holding(message):
                    # If daprd has just ended the call, `call.write` replaces its status.
                    await call._cython_call.send_serialized_message(message)  # noqa: SLF001
                del message  # It may be large, and the next may be long in coming.
                if not first:
                    await self._capacity.step()
                first = False
            await call.done_writing()

    async def _pass_replies(self, call: Any, context: Context) -> None:
        with suppress(*_ENDED):
            await _pass_headers(call, context)
            first = True
            while isinstance(message := await call.read(), bytes):
                await context.write(message)
                del message
                if not first:
                    await self._capacity.step()
                first = False

    async def _pass_status(self, call: Any, context: Context) -> None:
        code = await call.code()
        if code is StatusCode.UNAVAILABLE and self._channel.get_state() is not _READY:
            raise daprd_away(self._address)
        context.set_trailing_metadata(tuple(await call.trailing_metadata()))
        context.set_code(code)
        context.set_details(await call.details())


def _settings_of(context: Context) -> dict[str, Any]:
    return {"metadata": context.invocation_metadata(), "timeout": context.time_remaining()}


async def _pass_headers(call: Any, context: Context) -> None:
    if headers := tuple(await call.initial_metadata()):
        await context.send_initial_metadata(headers)
