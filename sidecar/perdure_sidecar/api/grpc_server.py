"""The gRPC server: its settings, and the way from a method's path to its handler.

A workflow costs about thirteen calls, so there are no interceptors: the token is checked while
the handler is looked up, and one wrapper parses the request and maps errors.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from perdure_sidecar.api.access import BAD_TOKEN, TOKEN_HEADER, Access
from perdure_sidecar.api.errors import INTERNAL_ERROR, ONLY_WORKFLOWS, ApiError, codes_of
from perdure_sidecar.api.listeners import MAX_HEADER_BYTES
from perdure_sidecar.core.errors import WorkflowError

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
Request = TypeVar("Request", bound=Message)

TASK_HUB = "/TaskHubSidecarService/"
RELAY_OPTIONS = {
    # daprd takes more metadata than gRPC for Python does by default.
    "grpc.max_metadata_size": MAX_HEADER_BYTES,
    "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
    # Left to itself, gRPC reads ahead by 10 MiB or so for each stream whose reader is slow.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 << 10,
}
"""For both of the connections that a relayed call crosses."""

_LARGEST_OPTION = 2**31 - 1
_LEAST_RECEIVE_LIMIT = 128 << 20
_ENVELOPE_BYTES = 1 << 20
_MAX_DETAILS_BYTES = 2000
"""Escaping can triple the text, and clients discard a status whose headers exceed 8 KiB."""


def create_server(
    handlers: Mapping[str, Handler],
    access: Access,
    max_body_size: int,
    relay: Callable[[str], Handler] | None = None,
) -> grpc.aio.Server:
    """`relay` gives the handler of a method that is not Perdure's."""
    options = {
        "grpc.max_receive_message_length": receive_limit(max_body_size),
        "grpc.max_send_message_length": -1,
        # Otherwise a second sidecar could bind the same port and take half of the connections.
        "grpc.so_reuseport": 0,
        # The Python SDK pings while idle, which gRPC's defaults punish with a disconnect.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        "grpc.http2.max_ping_strikes": 0,
        # A worker that vanished without closing its connection must give its items back.
        "grpc.keepalive_time_ms": 10_000,
        "grpc.keepalive_timeout_ms": 5_000,
        "grpc.http2.ping_timeout_ms": 5_000,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.max_connection_idle_ms": 180_000,
        # By default gRPC sheds calls once 1,000 are queued, and workers send a result only once.
        "grpc.server.max_pending_requests": 100_000,
        "grpc.server.max_pending_requests_hard_limit": 200_000,
    }
    if relay:
        options |= RELAY_OPTIONS
    router = _Router(handlers, access, relay)
    return grpc.aio.server(handlers=[router], options=list(options.items()))


def receive_limit(max_body_size: int) -> int:
    """Well above the body limit, so that the engine can say what was too large, and of whom."""
    if max_body_size <= 0:
        return -1
    return min(max(max_body_size + _ENVELOPE_BYTES, _LEAST_RECEIVE_LIMIT), _LARGEST_OPTION)


def unary(
    request_type: type[Request], serve: Callable[[Request, Context], Awaitable[Message | None]]
) -> Handler:
    """`serve` returns None for a reply in which no field is set."""
    return grpc.unary_unary_rpc_method_handler(_guarded(request_type, serve))


def streaming(
    request_type: type[Request], serve: Callable[[Request, Context], Awaitable[None]]
) -> Handler:
    """`serve` writes serialized messages to its context."""
    return grpc.unary_stream_rpc_method_handler(_guarded(request_type, serve))


def refusing(code: StatusCode, details: str) -> Handler:
    """Fits a method of any shape, and does not read the request."""

    async def refuse(_: object, context: Context) -> None:
        await _abort(context, code, details)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _guarded(
    request_type: type[Request], serve: Callable[[Request, Context], Awaitable[Message | None]]
) -> Callable[[bytes, Context], Awaitable[bytes]]:
    parse = request_type.FromString
    name = request_type.__name__

    async def handle(data: bytes, context: Context) -> bytes:
        try:
            request = parse(data)
        except DecodeError:
            details = f"The request is not a valid {name}. Check that all of its text is UTF-8."
            await _abort(context, StatusCode.INVALID_ARGUMENT, details)
        request.DiscardUnknownFields()  # One of them could be the mark of an envelope.
        try:
            reply = await serve(request, context)
            return b"" if reply is None else reply.SerializeToString()
        except WorkflowError as error:
            await _abort(context, codes_of(error).task_hub, str(error))
        except ApiError as error:
            await _abort(context, error.grpc_code, str(error))
        except Exception:
            log.exception("a gRPC call failed unexpectedly", extra={"request": name})
            await _abort(context, StatusCode.INTERNAL, INTERNAL_ERROR)

    return handle


async def _abort(context: Context, code: StatusCode, details: str) -> NoReturn:
    await context.abort(code, details.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore"))


class _Router(grpc.GenericRpcHandler):
    def __init__(
        self,
        handlers: Mapping[str, Handler],
        access: Access,
        relay: Callable[[str], Handler] | None,
    ) -> None:
        self._handlers = handlers
        self._relay = relay
        self._access = access
        self._unauthenticated = refusing(StatusCode.UNAUTHENTICATED, BAD_TOKEN)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Handler:
        if self._access.token:
            presented = dict(handler_call_details.invocation_metadata).get(TOKEN_HEADER)
            if not isinstance(presented, str) or not self._access.accepts(presented):
                return self._unauthenticated
        method = handler_call_details.method
        if handler := self._handlers.get(method):
            return handler
        if method.startswith(TASK_HUB):  # daprd would answer from workflows of its own.
            advice = "Perdure does not have this workflow call."
        elif self._relay:
            return self._relay(method)
        else:
            advice = ONLY_WORKFLOWS
        return refusing(StatusCode.UNIMPLEMENTED, f"{method[:200]} is not served. {advice}")
