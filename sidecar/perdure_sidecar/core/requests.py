"""A turn as it is sent to a worker."""

from collections.abc import Sequence

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.sdks import Traits
from perdure_sidecar.core.turn import Turn, new_events


def request_parts(instance: Instance, turn: Turn, cached: int, traits: Traits) -> list[bytes]:
    """The turn's `WorkflowRequest`, as serialized parts to be concatenated.

    `cached` is how many events of this execution the worker already has.
    """
    request = st.RawWorkflowRequest()
    request.instanceId, request.executionId.value = instance.id, turn.execution_id
    request.newEvents.extend(new_events(instance, turn))
    if Detail.PROPAGATED in instance.details:
        request.propagatedHistory = instance.details[Detail.PROPAGATED]
    if cached:
        request.cachedHistory.eventCount = cached
    return [*instance.history.since(cached), request.SerializeToString()]


def work_item(parts: Sequence[bytes], token: str) -> bytes:
    """Wraps the parts in a `WorkItem` by hand, since protobuf would copy them three more times."""
    head, length = (
        bytearray([pb.WorkItem.WORKFLOWREQUEST_FIELD_NUMBER << 3 | 2]),
        sum(map(len, parts)),
    )
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return b"".join((head, *parts, pb.WorkItem(completionToken=token).SerializeToString()))
