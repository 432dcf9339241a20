"""The app-facing port on grpcio, for `--grpc-server grpcio` and for platforms with no other."""

import asyncio
import errno
import logging
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from perdure.grpc_options import NO_SHEDDING_BY_AGE
from perdure_sidecar.api.access import TOKEN_HEADER
from perdure_sidecar.api.grpc.calls import MAX_METADATA_BYTES, CallClosed, CallFailed, Metadata
from perdure_sidecar.api.grpc.limits import PING_AFTER_SECONDS, PING_TIMEOUT_SECONDS, MessageLimits
from perdure_sidecar.api.grpc.methods import Method, Traffic, status_of
from perdure_sidecar.api.grpc.router import Router
from perdure_sidecar.api.grpc_codes import Code

RECEIVING_OPTIONS = {
    # daprd takes more metadata than gRPC for Python does by default.
    "grpc.max_metadata_size": MAX_METADATA_BYTES,
    "grpc.absolute_max_metadata_size": MAX_METADATA_BYTES,
    # Left to itself, gRPC reads ahead by 10 MiB or so for each stream whose reader is slow.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 << 10,
}
"""For this server, and for the relay's connection to daprd."""

_OPTIONS = {
    **RECEIVING_OPTIONS,
    "grpc.max_send_message_length": -1,
    # Otherwise a second sidecar could bind the same port and take half of the connections.
    "grpc.so_reuseport": 0,
    # The Python SDK pings while idle, which gRPC's defaults punish with a disconnect.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": PING_AFTER_SECONDS * 1000,
    "grpc.keepalive_timeout_ms": PING_TIMEOUT_SECONDS * 1000,
    "grpc.http2.ping_timeout_ms": PING_TIMEOUT_SECONDS * 1000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_connection_idle_ms": 180_000,
    # By default gRPC sheds calls once 1,000 are queued, and workers send a result only once.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 200_000,
}
_LONGEST_TURN_SECONDS = 10.0
"""How long one request that is still arriving keeps the next from being read."""
_STATUS_CODES = {code: grpc.StatusCode[code.name] for code in Code}


class GrpcioServer(grpc.GenericRpcHandler):
    """A `GrpcServer` on `grpc.aio`.

    grpcio has one size limit for all methods, and tells a message's size only once it has all of
    it. To bound memory, this reads the requests of each kind of traffic one at a time.
    """

    def __init__(self, router: Router, limits: MessageLimits) -> None:
        self._router = router
        self._limits = limits
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)
        self._reading = {traffic: asyncio.Lock() for traffic in Traffic}
        options = _OPTIONS | {"grpc.max_receive_message_length": limits.largest(Traffic.ANSWER)}
        self._server = grpc.aio.server(
            handlers=[self], options=[*options.items(), NO_SHEDDING_BY_AGE]
        )

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        for listening in sockets:
            with listening:  # grpcio takes no sockets, so it binds the same address again.
                host, port = listening.getsockname()[:2]
            try:
                self._server.add_insecure_port(
                    f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                )
            except RuntimeError:
                raise OSError(errno.EADDRINUSE, host) from None
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        token = ""
        if self._router.needs_token:
            token = str(dict(handler_call_details.invocation_metadata).get(TOKEN_HEADER, ""))
        path = handler_call_details.method
        method = self._router.find(path, token)
        # Declared as a stream, a request is not received until the handler reads it.
        serve = partial(self._serve, path, method)
        if method.streams_replies:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)

    async def _serve(self, path: str, method: Method, _: object, context: Any) -> bytes | None:
        call = _Call(context)
        try:
            request = b"" if method.streams_requests else await self._only_request(method, call)
            serving = method.serve(request, call)
            del request
            reply = b"" if serving is None else await serving
        except Exception as error:
            code, details = status_of(error, path)
        else:
            if call.trailers:
                context.set_trailing_metadata(tuple(call.trailers))
            return reply
        await context.abort(_STATUS_CODES[code], details, tuple(call.trailers))
        return None

    async def _only_request(self, method: Method, call: "_Call") -> bytes:
        lock = self._reading[method.traffic]
        await lock.acquire()
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                lock.release()

        timer = asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, release)
        try:
            request = await call.read()
        finally:
            timer.cancel()
            release()
        if request is None:
            raise CallFailed(Code.INVALID_ARGUMENT, "The call has no request. Send one.")
        self._limits.check(method.traffic, len(request))
        return request


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """grpcio logs an error, with a traceback, if a caller leaves just as its reply is sent."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


class _Call:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.trailers: Metadata = ()

    def peer(self) -> str:
        return str(self._context.peer())

    def header(self, name: str) -> str:
        return str(dict(self.metadata()).get(name, ""))

    def metadata(self) -> Metadata:
        return tuple(self._context.invocation_metadata() or ())

    def time_remaining(self) -> float | None:
        remaining: float | None = self._context.time_remaining()
        return remaining

    async def read(self) -> bytes | None:
        try:
            message = await self._context.read()
        except grpc.aio.BaseError:
            raise CallClosed from None
        return message if isinstance(message, bytes) else None

    async def send_headers(self, metadata: Metadata = ()) -> None:
        try:
            await self._context.send_initial_metadata(tuple(metadata))
        except grpc.aio.BaseError:
            raise CallClosed from None

    async def write(self, message: bytes) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError:
            raise CallClosed from None
