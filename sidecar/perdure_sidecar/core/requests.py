"""A turn as it is sent to a worker."""

from collections.abc import Sequence, Set
from functools import lru_cache

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import retries
from perdure_sidecar.core.exports import Export
from perdure_sidecar.core.history import parse_chunks
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.sdks import Traits
from perdure_sidecar.core.turn import Turn, new_events

_TURN = pb.WorkItem.WORKFLOWREQUEST_FIELD_NUMBER


def request_parts(instance: Instance, turn: Turn, cached: int, traits: Traits) -> list[bytes]:
    """The turn's `WorkflowRequest`, as serialized parts to be concatenated.

    `cached` is how many events of this execution the worker already has.
    """
    request = st.RawWorkflowRequest()
    request.instanceId, request.executionId.value = instance.id, turn.execution_id
    request.newEvents.extend(new_events(instance, turn))
    if Detail.PROPAGATED in instance.details:
        request.propagatedHistory = instance.details[Detail.PROPAGATED]
    past, ledger = instance.history.since(cached), instance.ledger
    if ledger.optional_events and (hidden := ledger.optional_events.keys() & traits.not_sent):
        shown = _without(hidden, parse_chunks(past))
        past = [pb.WorkflowRequest(pastEvents=shown).SerializeToString()]
        # The worker counts only the events that it was given.
        cached = instance.history.length - sum(map(ledger.optional_events.__getitem__, hidden))
        cached -= len(shown)
    if cached:
        request.cachedHistory.eventCount = cached
    parts = [*past, request.SerializeToString()]
    return [_with_sdk_ids(parts)] if ledger.highest_action_id >= retries.FIRST_ID else parts


def history_for(
    traits: Traits, history: pb.GetInstanceHistoryResponse
) -> pb.GetInstanceHistoryResponse:
    """The history as an SDK may fetch it, since a worker that has lost its copy replays that."""
    if not traits.repeats_sent_events:
        return history
    return pb.GetInstanceHistoryResponse(events=_without({"eventSent"}, history.events))


def past_events(events: Sequence[pb.HistoryEvent], traits: Traits) -> list[bytes]:
    """Each event as a part of a request. The part is empty if the SDK is not sent that event."""
    parts = []
    for event in events:
        request = pb.WorkflowRequest(pastEvents=_without(traits.not_sent, [event]))
        for shown in request.pastEvents:
            retries.show_sdk_id(shown)
        parts.append(request.SerializeToString())
    return parts


def replay_parts(export: Export, past: Sequence[bytes], length: int) -> list[bytes]:
    """A turn with nothing new, which replays the first `length` of an export's `past_events`."""
    request = pb.WorkflowRequest(instanceId=export.instance_id, propagatedHistory=export.propagated)
    request.executionId.value = export.execution_id
    started = request.newEvents.add(eventId=-1, timestamp=export.events[length - 1].timestamp)
    started.workflowStarted.SetInParent()
    return [*past[:length], request.SerializeToString()]


def _without(kinds: Set[str], events: Sequence[pb.HistoryEvent]) -> list[pb.HistoryEvent]:
    return [event for event in events if event.WhichOneof("eventType") not in kinds]


def _with_sdk_ids(parts: Sequence[bytes]) -> bytes:
    request = pb.WorkflowRequest.FromString(b"".join(parts))
    for event in (*request.pastEvents, *request.newEvents):
        retries.show_sdk_id(event)
    return request.SerializeToString()


def work_item(parts: Sequence[bytes], token: str, field: int = _TURN) -> bytes:
    """Wraps the parts in a `WorkItem` by hand, since protobuf would copy them three more times."""
    raw_token = token.encode()
    ending = _head(pb.WorkItem.COMPLETIONTOKEN_FIELD_NUMBER, len(raw_token))
    return b"".join((_head(field, sum(map(len, parts))), *parts, ending, raw_token))


def activity_item(request: bytes, token: str) -> bytes:
    return work_item((request,), token, pb.WorkItem.ACTIVITYREQUEST_FIELD_NUMBER)


@lru_cache(maxsize=1024)
def _head(field: int, length: int) -> bytes:
    """The tag and the length that go before a field of text or bytes."""
    head = bytearray()
    for number in (field << 3 | 2, length):
        while number > 0x7F:
            head.append(number & 0x7F | 0x80)
            number >>= 7
        head.append(number)
    return bytes(head)
