"""When a workflow cannot go on without help. A stall keeps everything and names the remedy."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.turn import Turn, is_current

STALL_PERCENT = 95
"""Of the message limit. The rest is room for framing and for the turn's own first event."""

DEPENDS_ON_WORKER = (pb.PATCH_MISMATCH, pb.VERSION_NOT_AVAILABLE, pb.REPLAY_DIVERGED)
"""Another worker, running other code, may not stall."""


def before_dispatch(instance: Instance, turn: Turn, policy: Policy) -> st.Stall | None:
    if instance.damage:
        return st.Stall(
            reason=pb.STATE_UNREADABLE,
            description=f"The stored state is damaged: {instance.damage}. Restore the state store "
            "from a backup, or terminate and purge this instance.",
        )
    return _oversize("Workflow payload size", turn.size, policy)


def in_answer(draft: Draft, turn: Turn, response: pb.WorkflowResponse) -> st.Stall | None:
    if not is_current(draft, turn):
        return None
    if any(map(_lacks_version, response.actions)):
        version = draft.header.version_name
        return st.Stall(
            reason=pb.VERSION_NOT_AVAILABLE,
            description=f"Version not available: no connected worker has version {version!r} of "
            f"workflow {draft.name!r}. It resumes when one that does connects.",
        )
    recorded = draft.ledger.patches
    if recorded and tuple(response.version.patches[: len(recorded)]) != recorded:
        return st.Stall(
            reason=pb.PATCH_MISMATCH,
            description=f"Patch mismatch: history has the patches {list(recorded[:20])}, and the "
            f"code checked {response.version.patches[:20]}. It resumes when a worker connects "
            "whose code checks the recorded patches, in that order.",
        )
    return _oversize_answer(draft.id, turn, response, draft.policy)


def diverged() -> st.Stall:
    return st.Stall(
        reason=pb.REPLAY_DIVERGED,
        description="The workflow keeps asking for a step that its history already has: its code "
        "changed or is not deterministic. It resumes when a worker has its original code.",
    )


def record(draft: Draft, turn: Turn, stall: st.Stall) -> bool:
    """Returns whether this is news. Stalling again for the same reason adds nothing."""
    header = draft.header
    if not is_current(draft, turn):
        return False
    if header.HasField("stall") and header.stall.reason == stall.reason:
        return False
    header.stall.CopyFrom(stall)
    event = draft.event()
    event.executionStalled.reason = stall.reason
    event.executionStalled.description = stall.description
    draft.record(event)
    return True


def _lacks_version(action: pb.WorkflowAction) -> bool:
    kind = action.WhichOneof("workflowActionType")
    if kind == "completeWorkflow":  # How Java says it.
        return action.completeWorkflow.workflowStatus == pb.ORCHESTRATION_STATUS_STALLED
    return kind == "workflowVersionNotAvailable"


def _oversize_answer(
    instance_id: str, turn: Turn, response: pb.WorkflowResponse, policy: Policy
) -> st.Stall | None:
    size = response.ByteSize()
    if not _too_large(size + turn.size, policy):
        return None
    earlier = 0
    for action in response.actions:
        own = action.ByteSize()
        earlier += own
        if action.HasField("scheduleTask"):
            if action.scheduleTask.historyPropagationScope:
                own += turn.size + earlier
            what = f"activity '{instance_id}::{action.id}' payload"
            if stall := _oversize(what, own, policy):
                return stall
    if size > policy.max_body_size:
        return _oversize("Workflow payload size", size, policy)
    return None


def _too_large(size: int, policy: Policy) -> bool:
    return policy.max_body_size > 0 and size * 100 > policy.max_body_size * STALL_PERCENT


def _oversize(what: str, size: int, policy: Policy) -> st.Stall | None:
    if not _too_large(size, policy):
        return None
    return st.Stall(
        reason=pb.PAYLOAD_SIZE_EXCEEDED,
        description=f"{what} {size} bytes exceeds {STALL_PERCENT}% of max gRPC body size "
        f"{policy.max_body_size} bytes. Raise --max-body-size and restart the sidecar to resume. "
        "To stay below it, pass references to large data and continue as new in long loops.",
    )
