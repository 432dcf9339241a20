"""Reads the actions with which a worker answers a turn."""

from collections.abc import Sequence
from copy import copy
from operator import attrgetter
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import executions, retries, sent_events
from perdure_sidecar.core.actions import EVENT_OF_ACTION
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.ledger import Action
from perdure_sidecar.core.messages import copy_fields, failure
from perdure_sidecar.core.records import TERMINAL

_ID = attrgetter("id")


class Answer(NamedTuple):
    """A worker's answer as `turn.finish` applies it. `read` leaves out what is done already."""

    work: list[pb.WorkflowAction]
    ending: pb.WorkflowAction | None
    """The first action that ends the execution."""


def read(draft: Draft, actions: Sequence[pb.WorkflowAction]) -> Answer | None:
    """What an answer asks for, or None if it asks again for a step that history already has.

    A workflow cannot await an event that it sends. One that can never be delivered therefore fails
    the workflow at that point, as an exception would.
    """
    work, ending = [], None
    for action in actions:
        kind = action.WhichOneof("workflowActionType")
        if kind == "sendEvent":
            try:
                sent_events.check(draft.id, action.sendEvent)
            except InvalidRequest as refusal:
                ending = _failing(action.id, f"The workflow cannot send an event. {refusal}")
                break
        if kind in EVENT_OF_ACTION:
            work.append(action)
        elif ending is None:
            ending = action
    new = _new_work(draft, work)
    return None if new is None else Answer(new, ending)


def outcome(action: pb.WorkflowAction) -> pb.ExecutionCompletedEvent:
    completion = action.completeWorkflow
    if int(completion.workflowStatus) not in TERMINAL:
        kind = action.WhichOneof("workflowActionType") or "unknown"
        return executions.failed(
            "UnsupportedWorkflowAction",
            f"The workflow returned a {kind} action that the sidecar cannot perform. To "
            "terminate another instance, use the workflow client from an activity.",
        )
    outcome = pb.ExecutionCompletedEvent()
    copy_fields(completion, outcome, "workflowStatus", "result", "failureDetails")
    return outcome


def _new_work(draft: Draft, work: list[pb.WorkflowAction]) -> list[pb.WorkflowAction] | None:
    """Two repeats are expected: an event that Java has sent, and an older Python SDK's retry."""
    if len(work) > 1 and len(set(map(_asked, work))) < len(work):
        return None
    # New actions nearly always have higher ids than any so far, and then history need not be read.
    if not work or min(map(_ID, work)) > draft.ledger.highest_action_id:
        return work
    history = list(map(pb.HistoryEvent.FromString, draft.raw_history()))
    recorded = {(str(event.WhichOneof("eventType")), event.eventId): event for event in history}
    new = []
    for action in work:
        asked = _asked(action)
        if sent := recorded.get(("eventSent", action.id)):
            if not _is_sent_as(action, sent):
                return None
        elif asked not in recorded:
            new.append(action)
        elif retry := _as_retry(action, history):
            new.append(retry)
        else:
            return None
    return new


def _failing(action_id: int, message: str) -> pb.WorkflowAction:
    completion = pb.CompleteWorkflowAction(
        workflowStatus=pb.ORCHESTRATION_STATUS_FAILED,
        failureDetails=failure(InvalidRequest.__name__, message),
    )
    return pb.WorkflowAction(id=action_id, completeWorkflow=completion)


def _asked(action: pb.WorkflowAction) -> Action:
    return EVENT_OF_ACTION[str(action.WhichOneof("workflowActionType"))], action.id


def _is_sent_as(action: pb.WorkflowAction, event: pb.HistoryEvent) -> bool:
    asked, sent = action.sendEvent, event.eventSent
    same = (asked.instance.instanceId, asked.name) == (sent.instanceId, sent.name)
    return action.HasField("sendEvent") and same


def _as_retry(
    action: pb.WorkflowAction, history: Sequence[pb.HistoryEvent]
) -> pb.WorkflowAction | None:
    name = action.scheduleTask.name or action.createChildWorkflow.name
    if (own_id := retries.id_for_retry(history, _asked(action), name)) is None:
        return None
    retry = copy(action)
    retry.id = own_id
    return retry
