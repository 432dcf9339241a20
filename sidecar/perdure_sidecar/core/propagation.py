"""History propagation: the part of a caller's history that an activity or a child asked for."""

from collections.abc import Mapping, Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail


def propagated_history(
    scope: "pb.HistoryPropagationScope.ValueType",
    events: Sequence[bytes],
    details: Mapping[int, bytes],
    *,
    app_id: str,
    instance_id: str,
    name: str,
) -> pb.PropagatedHistory:
    """Builds the history to pass on. `events` ends with the scheduling event."""
    history = pb.PropagatedHistory()
    if scope == pb.HISTORY_PROPAGATION_SCOPE_LINEAGE:
        history.ParseFromString(details.get(Detail.PROPAGATED, b""))
    history.scope = scope
    history.chunks.add(rawEvents=events, appId=app_id, instanceId=instance_id, workflowName=name)
    return history
