"""The trace context that an execution carries, and hands to the work that it asks for."""

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import Policy


def join_trace(started: pb.ExecutionStartedEvent, execution_id: str, policy: Policy) -> None:
    """Called on the start event of every execution, before it is stored."""


def context_of_action(
    started: pb.ExecutionStartedEvent, execution_id: str, action_id: int, policy: Policy
) -> pb.TraceContext | None:
    """For an activity or a child."""
    return started.parentTraceContext if started.HasField("parentTraceContext") else None
