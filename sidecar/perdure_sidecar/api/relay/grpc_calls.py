"""Relays gRPC calls. Each is two streams of bytes, so no method's shape has to be known."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from perdure_sidecar.api.errors import ApiError, daprd_away
from perdure_sidecar.api.grpc_server import METADATA_LIMITS, Context, Handler
from perdure_sidecar.api.relay.capacity import Capacity

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    **METADATA_LIMITS,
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
        """`amend` may change each reply."""
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, method, amend))

    async def ask(self, method: str, metadata: dict[str, str], timeout: float) -> bytes:
        """Makes a call of the sidecar's own, with an empty request. Raises `grpc.RpcError`."""
        call: Any = self._channel.unary_unary(method)
        reply: bytes = await call(b"", metadata=tuple(metadata.items()), timeout=timeout)
        return reply

    async def close(self) -> None:
        await self._channel.close()

    async def _serve(
        self, method: str, amend: Callable[[bytes], bytes] | None, _: object, context: Context
    ) -> None:
        outcome = "relayed"
        try:
            with self._capacity.call():
                await self._capacity.step()
                await self._capacity.room()
                await self._relay(method, amend, context)
        except ApiError as error:
            outcome = "unavailable" if error.grpc_code is StatusCode.UNAVAILABLE else "refused"
            context.set_code(error.grpc_code)
            context.set_details(str(error))
        finally:
            self._count(outcome)

    async def _relay(
        self, method: str, amend: Callable[[bytes], bytes] | None, context: Context
    ) -> None:
        call: Any = self._channel.stream_stream(method)(
            metadata=context.invocation_metadata(), timeout=context.time_remaining()
        )
        requests = asyncio.create_task(self._pass_requests(context, call))
        try:
            await self._pass_replies(call, context, amend)
            code, trailers = await call.code(), await call.trailing_metadata()
            if requests.done():
                requests.result()
        finally:
            requests.cancel()
            call.cancel()
        if code is StatusCode.UNAVAILABLE and not self._connected():
            raise daprd_away(self._address)
        context.set_trailing_metadata(tuple(trailers))
        context.set_code(code)
        context.set_details(await call.details())

    async def _pass_requests(self, context: Context, call: Any) -> None:
        # These say that one side has ended the call, and its status then says why.
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            first = True
            while isinstance(message := await context.read(), bytes):
                await self._capacity.sending(len(message), call.write(message))
                del message  # It may be large, and the next may be long in coming.
                if not first:
                    await self._capacity.step()
                first = False
            await call.done_writing()

    async def _pass_replies(
        self, call: Any, context: Context, amend: Callable[[bytes], bytes] | None
    ) -> None:
        with suppress(grpc.RpcError, grpc.aio.BaseError):
            if headers := tuple(await call.initial_metadata()):
                await context.send_initial_metadata(headers)
            first = True
            while isinstance(message := await call.read(), bytes):
                await context.write(amend(message) if amend else message)
                del message
                if not first:
                    await self._capacity.step()
                first = False

    def _connected(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.READY
