"""The events that a workflow sends, to another instance or to itself.

One for another instance goes through the outbox, and its receipt makes it arrive once. One for the
workflow itself is in its inbox as soon as the turn is committed.
"""

from collections.abc import Iterable
from copy import copy

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import origin_key
from perdure_sidecar.core.messages import copy_fields
from perdure_sidecar.core.names import check_event, check_name


def check(sender_id: str, action: pb.SendEventAction) -> None:
    check_name("instance ID", action.instance.instanceId)
    if not _is_unread_suggestion(sender_id, action):
        check_event(action.name)


def perform(draft: Draft, action: pb.WorkflowAction) -> None:
    raised = _raised(action.sendEvent)
    event = draft.event(action.id)
    event.router.sourceAppID = draft.policy.app_id
    event.eventSent.instanceId = action.sendEvent.instance.instanceId
    copy_fields(raised, event.eventSent, "name", "input")
    draft.record(event)
    copy_fields(event.eventSent, raised, "input")  # If it was offloaded, the two share the blob.
    if own := _route(draft, action, raised):
        draft.enqueue(own)


def before_continuing(
    draft: Draft, work: Iterable[pb.WorkflowAction], continuing: pb.CompleteWorkflowAction
) -> pb.CompleteWorkflowAction:
    """Sends the events of a turn that continues as new, whose other work is dropped.

    Those for the workflow itself join the carry-over of the action that is returned. That is how
    .NET 1.16 keeps unread events.
    """
    sends = [action for action in work if action.HasField("sendEvent")]
    continuing = copy(continuing) if sends else continuing
    for action in sends:
        if own := _route(draft, action, _raised(action.sendEvent)):
            continuing.carryoverEvents.append(own)
    return continuing


def _raised(action: pb.SendEventAction) -> pb.EventRaisedEvent:
    data = action.data if action.HasField("data") else None
    return pb.EventRaisedEvent(name=action.name, input=data)


def _route(
    draft: Draft, action: pb.WorkflowAction, raised: pb.EventRaisedEvent
) -> pb.HistoryEvent | None:
    """Queues an event for another instance. One for this instance is returned instead."""
    app_id, target_id = draft.policy.app_id, action.sendEvent.instance.instanceId
    if target_id != draft.id:
        command = st.Command(app_id=app_id, instance_id=target_id, event=raised)
        command.receipt = origin_key(app_id, draft.execution_id, action.id)
        command.sender.app_id, command.sender.instance_id = app_id, draft.id
        command.sender.execution_id, command.sender.action_id = draft.execution_id, action.id
        draft.send(command)
        return None
    if _is_unread_suggestion(draft.id, action.sendEvent):
        return None
    event = draft.event()
    event.eventRaised.CopyFrom(raised)
    return event


def _is_unread_suggestion(sender_id: str, action: pb.SendEventAction) -> bool:
    """.NET 1.16 hands back the suggestion to continue as new like any other unread event."""
    return (action.instance.instanceId, action.name) == (sender_id, SUGGESTION_EVENT)
