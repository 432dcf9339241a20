"""Turns handlers into methods that either server can serve, and their errors into statuses."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn, TypeVar

from google.protobuf.message import DecodeError, Message

from perdure_sidecar.api.errors import INTERNAL_ERROR, ApiError, codes_of
from perdure_sidecar.api.grpc.calls import Call, CallFailed
from perdure_sidecar.api.grpc_codes import Code
from perdure_sidecar.core.errors import WorkflowError

log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Message)

_MAX_DETAILS_BYTES = 2000
"""Escaping can triple the text, and clients discard a status whose headers exceed 8 KiB."""


class Traffic(Enum):
    """What a method receives. Each kind has its own limits, so that none holds up another."""

    REQUEST = auto()
    ANSWER = auto()
    RELAYED = auto()


@dataclass(frozen=True, slots=True)
class Method:
    """How to serve one gRPC method. `Router` finds it for a server."""

    serve: Callable[[bytes, Call], Awaitable[bytes | None] | None]
    """Its result is the last reply, if there is one. Only an answer's handler may return None in
    place of an awaitable, which sends an empty reply at once."""
    traffic: Traffic = Traffic.REQUEST
    streams_requests: bool = False
    """If so, `serve` is given no request and reads them from the call."""
    streams_replies: bool = False


def unary(
    request_type: type[Request], serve: Callable[[Request, Call], Awaitable[Message | None]]
) -> Method:
    """`serve` returns None for a reply in which no field is set."""
    return Method(lambda data, call: _serialized(serve(_parse(request_type, data), call)))


def answer(
    request_type: type[Request], take: Callable[[Request, Call], Awaitable[None] | None]
) -> Method:
    """A worker's answer, which is most of the traffic. `take` usually has nothing to wait for."""

    def serve(data: bytes, call: Call) -> Awaitable[bytes] | None:
        rest = take(_parse(request_type, data), call)
        return None if rest is None else _serialized(rest)

    return Method(serve, Traffic.ANSWER)


def streaming(
    request_type: type[Request], serve: Callable[[Request, Call], Awaitable[None]]
) -> Method:
    """`serve` writes serialized messages to its call."""
    return Method(lambda data, call: serve(_parse(request_type, data), call), streams_replies=True)


def refusing(code: Code, details: str) -> Method:
    """Fits a method of any shape, and does not read the request."""

    def refuse(_data: bytes, _call: Call) -> NoReturn:
        raise CallFailed(code, details)

    return Method(refuse, streams_requests=True, streams_replies=True)


def status_of(error: Exception, path: str) -> tuple[Code, str]:
    """What the caller is told about an error. One that nobody expected is logged, and not shown."""
    if isinstance(error, CallFailed):
        return error.code, error.details
    if isinstance(error, WorkflowError):
        code = codes_of(error).task_hub
    elif isinstance(error, ApiError):
        code = error.grpc_code
    else:
        log.error("a gRPC call failed unexpectedly", exc_info=error, extra={"method": path[:200]})
        return Code.INTERNAL, INTERNAL_ERROR
    return code, str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def _parse(request_type: type[Request], data: bytes) -> Request:
    try:
        request = request_type.FromString(data)
    except DecodeError:
        name = request_type.__name__
        details = f"The request is not a valid {name}. Check that all of its text is UTF-8."
        raise CallFailed(Code.INVALID_ARGUMENT, details) from None
    request.DiscardUnknownFields()  # One of them could be the mark of an envelope.
    return request


async def _serialized(serving: Awaitable[Message | None]) -> bytes:
    reply = await serving
    return b"" if reply is None else reply.SerializeToString()
