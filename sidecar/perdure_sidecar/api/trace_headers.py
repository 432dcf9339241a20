"""The caller's trace, from the W3C headers of an HTTP or gRPC call."""

from collections.abc import Mapping

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.grpc.calls import Call
from perdure_sidecar.core import spans


def trace_in(headers: Mapping[str, str] | Mapping[str, str | bytes]) -> pb.TraceContext | None:
    caller = spans.parse(str(headers.get("traceparent", "")), str(headers.get("tracestate", "")))
    return caller.on_wire() if caller else None


def trace_of_call(call: Call) -> pb.TraceContext | None:
    if not (parent := call.header("traceparent")):
        return None
    return trace_in({"traceparent": parent, "tracestate": call.header("tracestate")})
