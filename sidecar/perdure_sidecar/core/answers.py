"""Reads the actions with which a worker answers a turn."""

from collections.abc import Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import executions
from perdure_sidecar.core.actions import EVENT_OF_ACTION
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.messages import copy_fields
from perdure_sidecar.core.records import TERMINAL


def split(
    actions: Sequence[pb.WorkflowAction],
) -> tuple[list[pb.WorkflowAction], pb.WorkflowAction | None]:
    """The work that is asked for, and the first action that ends the execution."""
    work, ending = [], None
    for action in actions:
        if action.WhichOneof("workflowActionType") in EVENT_OF_ACTION:
            work.append(action)
        elif ending is None:
            ending = action
    return work, ending


def outcome(action: pb.WorkflowAction) -> pb.ExecutionCompletedEvent:
    completion = action.completeWorkflow
    if int(completion.workflowStatus) not in TERMINAL:
        kind = action.WhichOneof("workflowActionType") or "unknown"
        return executions.failed(
            "UnsupportedWorkflowAction",
            f"The workflow returned a {kind} action that the sidecar cannot perform. To signal or "
            "terminate another instance, use the workflow client from an activity.",
        )
    outcome = pb.ExecutionCompletedEvent()
    copy_fields(completion, outcome, "workflowStatus", "result", "failureDetails")
    return outcome


def repeats_history(draft: Draft, work: list[pb.WorkflowAction]) -> bool:
    asked = {(EVENT_OF_ACTION[str(a.WhichOneof("workflowActionType"))], a.id) for a in work}
    if len(asked) < len(work):
        return True
    # New actions nearly always have higher ids than any so far, and then history need not be read.
    if all(action.id > draft.ledger.highest_action_id for action in work):
        return False
    events = map(pb.HistoryEvent.FromString, draft.raw_history())
    return any((event.WhichOneof("eventType"), event.eventId) in asked for event in events)
