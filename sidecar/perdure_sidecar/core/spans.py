"""The trace context that an execution carries, and passes to its activities and children.

Trace and span ids are hashes of what they identify, and the start event stores the sampling
decision. Any sidecar therefore computes the same trace, at any later time.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import Policy

_TRACE_PARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)
_TRACE_STATE = re.compile(r"[ -~]{1,512}")


class SpanRef(NamedTuple):
    """Identifies a span as W3C trace context does, with the ids in hexadecimal.

    The core stores it in history events, and the tracing package exports spans under it.
    """

    trace_id: str
    span_id: str
    sampled: bool
    state: str = ""

    def of_action(self, action_id: int) -> "SpanRef":
        return self._replace(span_id=_hashed(8, self.trace_id, self.span_id, str(action_id)))

    def on_wire(self) -> pb.TraceContext:
        context = pb.TraceContext(
            traceParent=f"00-{self.trace_id}-{self.span_id}-{self.sampled:02x}"
        )
        if self.state:
            context.traceState.value = self.state
        return context


def parse(trace_parent: str, trace_state: str = "") -> SpanRef | None:
    """Parses the W3C headers. A malformed one counts as absent, as that standard requires."""
    found = _TRACE_PARENT.fullmatch(trace_parent.strip())
    if not found or (found["version"] == "00" and found["more"]):
        return None
    state = trace_state if _TRACE_STATE.fullmatch(trace_state) else ""
    return SpanRef(found["trace"], found["span"], bool(int(found["flags"], 16) & 1), state)


def caller_of(started: pb.ExecutionStartedEvent) -> SpanRef | None:
    """The span that started the execution. At the root of a trace, it is the execution's own."""
    context = started.parentTraceContext
    header = context.traceParent
    if context.spanID and "-" not in header:
        # The Go client sends the two ids in separate fields, and only for a sampled span.
        header = f"00-{header}-{context.spanID}-01"
    return parse(header, context.traceState.value)


def span_of(started: pb.ExecutionStartedEvent) -> SpanRef | None:
    """The execution's span, or None if the execution began while tracing was off."""
    caller = caller_of(started) if started.workflowSpanID.value else None
    return caller._replace(span_id=started.workflowSpanID.value) if caller else None


def creation_of(started: pb.ExecutionStartedEvent) -> SpanRef | None:
    """The span of the client's call that started the execution, if a client did.

    It lies between the caller's span and the execution's, whose id is then a hash of this one's.
    """
    span, own_id = span_of(started), _creation_id(started)
    return span._replace(span_id=own_id) if span and span.span_id == _hashed(8, own_id) else None


def join_trace(
    started: pb.ExecutionStartedEvent, execution_id: str, policy: Policy, *, by_client: bool = False
) -> None:
    """Gives an execution its span. It is called on every start event, before that is stored."""
    if not policy.trace_sampling:
        started.ClearField("workflowSpanID")  # A rerun arrives with its source's span id.
        return
    identity = (policy.app_id, started.workflowInstance.instanceId, execution_id)
    span_id = _hashed(8, _creation_id(started)) if by_client else _hashed(8, *identity)
    started.workflowSpanID.value = span_id
    if (caller := caller_of(started)) is None:
        trace_id = _hashed(16, *identity)
        caller = SpanRef(trace_id, span_id, int(trace_id[16:], 16) < policy.trace_sampling * 2**64)
    started.parentTraceContext.CopyFrom(caller.on_wire())


def context_of_action(
    started: pb.ExecutionStartedEvent, action_id: int, policy: Policy
) -> pb.TraceContext | None:
    """The trace context for an activity or a child.

    An unsampled context is passed on too, or the receiver would make its own sampling decision.
    """
    if policy.trace_sampling and (span := span_of(started)):
        return span.of_action(action_id).on_wire()
    return started.parentTraceContext if started.HasField("parentTraceContext") else None


def _creation_id(started: pb.ExecutionStartedEvent) -> str:
    instance = started.workflowInstance
    return _hashed(8, "create", instance.instanceId, instance.executionId.value)


def _hashed(size: int, *parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=size).hexdigest()
