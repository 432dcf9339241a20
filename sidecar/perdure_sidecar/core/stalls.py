"""Decides when a workflow cannot continue without help.

A stalled workflow keeps all of its state, and its stall names the cause and the remedy.
"""

from copy import copy
from itertools import chain

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries, Hold
from perdure_sidecar.core import (
    deliveries,
    delivery_keys,
    executions,
    intake,
    retention,
    room,
    sdks,
    sizes,
)
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadTampered, PayloadUnavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import failure
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.restore import UNDECRYPTABLE
from perdure_sidecar.core.sdks import ReceiveLimit
from perdure_sidecar.core.sizes import Fullness, Size
from perdure_sidecar.core.turn import Turn, Verdict, is_current

PAYLOAD_CORRUPT = "PAYLOAD_CORRUPT"
"""The error type of a workflow that fails because a blob does not match its checksum."""

_MOST_EVENTS_TO_RECOUNT = 2000

DEPENDS_ON_WORKER = (
    *(pb.PATCH_MISMATCH, pb.VERSION_NOT_AVAILABLE),
    *(pb.REPLAY_DIVERGED, pb.CODE_NOT_AVAILABLE),
)
"""The stalls that may end when a worker with different code connects."""
HOLDS = (pb.CODE_NOT_AVAILABLE, pb.WORKER_KEEPS_CRASHING)
"""The reasons for which an activity is held. Such a stall lasts through the workflow's turns."""


def before_dispatch(instance: Instance, turn: Turn, policy: Policy) -> st.Stall | None:
    if instance.damage:
        return unreadable(instance.damage)
    if turn.fullness and turn.fullness.stalls:
        known = instance.header.stall
        is_long = instance.event_count + len(instance.inbox) > _MOST_EVENTS_TO_RECOUNT
        if (
            is_long
            and _exceeds(turn.fullness) in known.description
            and not known.HasField("action_id")
        ):
            return copy(known)  # Or each further outcome would have all of them counted again.
        listed, advice = sizes.attribution(instance, turn.folded.values(), turn.fullness, policy)
        return _oversize("Workflow payload size", turn.fullness, advice, listed)
    return None


def unreadable(damage: str) -> st.Stall:
    remedy = "Restore the state store from a backup"
    if damage == UNDECRYPTABLE:
        remedy = "Restart with its key as secondaryEncryptionKey, restore it from a backup"
    cause = f"The stored state is damaged: {damage}."
    return new_stall(pb.STATE_UNREADABLE, cause, f"{remedy}, or terminate and purge this instance.")


def oversize_activity(
    instance_id: str, task_id: int, name: str, size: Size, policy: Policy, limit: ReceiveLimit
) -> st.Stall | None:
    full = sizes.fullness(size, policy, limit)
    if full is None or not full.stalls:
        return None
    cause = (
        f"The cause is one large payload, the input of {name[:200]!r}: "
        f"{sizes.avoid_large_payloads(policy)}."
    )
    return _oversize(f"activity '{instance_id}::{task_id}' payload", full, cause)


def unreceivable(size: int, receive_limit: ReceiveLimit) -> st.Stall:
    limit = "its gRPC receive limit"
    if receive_limit.size < size:
        limit += f", which in {receive_limit.sdk} is {receive_limit.size} bytes by default"
    return new_stall(
        pb.PAYLOAD_SIZE_EXCEEDED,
        f"A work item of {size} bytes cannot be sent: the worker drops its stream at items this "
        f"large. Either they crash it, or they are over {limit}.",
        "To resume, raise that limit (DAPR_GRPC_MAX_INBOUND_MESSAGE_SIZE_BYTES in Python and Java) "
        "and restart the worker. To be warned in time, keep --max-body-size and maxDispatchSize "
        "within it.",
        retried=True,
    )


def unavailable(error: PayloadUnavailable) -> st.Stall:
    if isinstance(error, PayloadTampered):
        remedy = "The workflow resumes by itself if you restore the payload from a backup."
        return new_stall(pb.HISTORY_TAMPERED, str(error), remedy, retried=True)
    remedy = "The workflow resumes by itself once the payload's target and key can be used."
    return new_stall(pb.PAYLOAD_UNAVAILABLE, str(error), remedy, retried=True)


def in_answer(draft: Draft, turn: Turn, response: pb.WorkflowResponse) -> st.Stall | None:
    if not is_current(draft, turn):
        return None
    recorded = draft.ledger.patches
    if stall := wrong_version(draft.name, draft.header.version_name, recorded, response):
        return stall
    size = response.ByteSize()
    if refusal := intake.refusal_of_answer(response, size, (draft.header.version_name, *recorded)):
        return new_stall(
            pb.PAYLOAD_SIZE_EXCEEDED,
            f"The workflow's answer to a turn is past a limit. {refusal}",
            "Deploy code that keeps within it, and run `perdure workflow retry`.",
        )
    return _oversize_answer(draft.id, turn, response, size, draft.policy) or _overfills_outbox(
        draft, turn, response, size
    )


def wrong_version(
    name: str, version: str, recorded: tuple[str, ...], response: pb.WorkflowResponse
) -> st.Stall | None:
    """The stall for code that lacks the version, or the patches, that a history has recorded."""
    if any(map(_lacks_version, response.actions)):
        return new_stall(
            pb.VERSION_NOT_AVAILABLE,
            f"Version not available: no connected worker has version {version!r} of workflow "
            f"{name!r}.",
            "It resumes when a worker with that version connects.",
        )
    if recorded and tuple(response.version.patches[: len(recorded)]) != recorded:
        return new_stall(
            pb.PATCH_MISMATCH,
            f"Patch mismatch: history has the patches {list(recorded[:20])}, and the code checked "
            f"{response.version.patches[:20]}.",
            "It resumes when a worker connects whose code checks the recorded patches, in that "
            "order.",
        )
    return None


def record(draft: Draft, turn: Turn, stall: st.Stall) -> bool:
    """Stalls the instance, unless the turn is outdated or it already has this stall.

    Returns whether it did.
    """
    return is_current(draft, turn) and enter(draft, stall)


def fail_corrupt(draft: Draft, turn: Turn, error: PayloadCorrupt) -> Verdict:
    if not is_current(draft, turn):
        return Verdict.SUPERSEDED
    _fail(draft, str(error))
    return Verdict.COMMITTED


def apply_report(draft: Draft, report: st.StallReport) -> None:
    """Applies a report that a live instance's activity or child is blocked, corrupt or
    unblocked."""
    ledger, action_id, stall = draft.ledger, report.action_id, draft.header.stall
    awaited = TaskKey(report.execution_id, action_id) in ledger.activities or (
        action_id in ledger.open_children or action_id in ledger.remote_activities
    )
    if report.execution_id != draft.execution_id or not awaited:
        return
    entry = delivery_keys.of_task_id(action_id)
    if report.HasField("corruption"):
        _fail(draft, report.corruption)
    elif report.stall.reason in HOLDS:
        cause = report.stall.description.removesuffix(report.stall.remedy).rstrip()
        hold = Hold(reason=report.stall.reason, cause=cause, remedy=report.stall.remedy)
        draft.set_detail(entry, Deliveries(held=hold).SerializeToString())
        show_holds(draft)
    elif report.HasField("stall"):
        if not draft.header.HasField("stall") and enter(draft, report.stall):
            draft.header.stall.action_id = action_id
            # Another replica may start the step without reporting that. The instance must not
            # then be purged as stalled while the step runs.
            draft.header.ClearField("expires_at")
    else:
        if action_id in ledger.remote_activities:
            deliveries.forget(draft, entry)
        if stall.HasField("action_id") and stall.action_id == action_id:
            executions.clear_stall(draft)
            show_holds(draft, since=stall.since)


def of_hold(hold: Hold) -> st.Stall:
    return new_stall(hold.reason, hold.cause, hold.remedy)


def show_holds(draft: Draft, since: Instant = 0) -> None:
    """Stalls the instance for its first held activity, or ends such a stall if none is left.

    `since` is given when a stall has just been cleared, so that this one continues it. Any other
    kind of stall takes precedence.
    """
    header = draft.header
    shows_hold = header.stall.reason in HOLDS and header.stall.HasField("action_id")
    if not draft.live or (header.HasField("stall") and not shows_hold):
        return
    since = since or header.stall.since
    executions.clear_stall(draft)
    own = (key.task_id for key in draft.ledger.activities if key.execution_id == draft.execution_id)
    for task_id in chain(own, draft.ledger.remote_activities):
        record = deliveries.stored(draft, delivery_keys.of_task_id(task_id))
        if record is not None and record.HasField("held"):
            if since:
                header.stall.CopyFrom(of_hold(record.held))
            else:
                enter(draft, of_hold(record.held))
            header.stall.action_id, header.stall.since = task_id, since or draft.now
            header.ClearField("expires_at")
            return


def _fail(draft: Draft, corruption: str) -> None:
    executions.drop_activities(draft)
    executions.end(draft, executions.failed(PAYLOAD_CORRUPT, corruption))


def enter(draft: Draft, stall: st.Stall) -> bool:
    """Stalls the instance, or brings its stall up to date. Returns whether the stall is new."""
    header, known = draft.header, draft.header.stall
    if (
        header.HasField("stall")
        and known.reason == stall.reason
        and not known.HasField("action_id")
    ):
        if draft.damage:
            return False  # A write could undo a repair of its row.
        is_same = known.description == stall.description
        known.description, known.remedy = stall.description, stall.remedy
        # A size changes with every event, and an event for each would only add to it.
        if is_same or stall.reason not in DEPENDS_ON_WORKER:
            return False
    else:
        _set(draft, stall)
    if draft.damage == UNDECRYPTABLE:
        return True  # Write no event, or reading the instance would need two different keys.
    event = draft.event()
    event.executionStalled.reason = stall.reason
    event.executionStalled.description = stall.description
    draft.record(event)
    return True


def _set(draft: Draft, stall: st.Stall) -> None:
    header = draft.header
    header.stall.CopyFrom(stall)
    header.stall.since = draft.now
    if stall.reason == pb.HISTORY_TAMPERED:
        header.ClearField("expires_at")
    elif (kept := draft.policy.retention_of(draft.name, Status.STALLED)) is not None:
        retention.expire_after(draft, kept)


def carry_over(draft: Draft, event: pb.ExecutionStalledEvent) -> None:
    """Stalls an imported instance as it was in Dapr. Its history has the event already."""
    cause = f"It stalled in Dapr: {event.description.rstrip('.') or 'no cause was recorded'}."
    _set(draft, new_stall(event.reason, cause, "It is tried again whenever a worker connects."))


def without_payloads(command: st.Command, corruption: str) -> None:
    """Removes a corrupt payload from a notice or a terminate, so that it can still be delivered.

    A result in a notice becomes a failure.
    """
    event = command.notice.event
    for done, failed in (
        ("taskCompleted", event.taskFailed),
        ("childWorkflowInstanceCompleted", event.childWorkflowInstanceFailed),
    ):
        if event.WhichOneof("eventType") == done:
            failed.taskScheduledId = command.notice.action_id
            failed.failureDetails.CopyFrom(failure(PAYLOAD_CORRUPT, corruption))
    if command.HasField("terminate"):
        command.terminate.event.ClearField("input")


def _lacks_version(action: pb.WorkflowAction) -> bool:
    kind = action.WhichOneof("workflowActionType")
    if kind == "completeWorkflow":  # The Java SDK reports it this way.
        return action.completeWorkflow.workflowStatus == pb.ORCHESTRATION_STATUS_STALLED
    return kind == "workflowVersionNotAvailable"


def _oversize_answer(
    instance_id: str, turn: Turn, response: pb.WorkflowResponse, size: int, policy: Policy
) -> st.Stall | None:
    past = turn.size.restored
    if policy.offload is None and (size + past) * 2 < policy.max_body_size:
        return None
    together = sizes.fullness(Size(size + past, size + past), policy, turn.receive_limit)
    if together is None or not together.stalls:
        return None
    earlier = 0
    for action in response.actions:
        own = action.ByteSize()
        earlier += own
        if action.HasField("scheduleTask"):
            task = action.scheduleTask
            if task.historyPropagationScope:
                own += past + earlier
            sent = Size(0 if policy.offload else own, own)
            stall = oversize_activity(
                instance_id, action.id, task.name, sent, policy, turn.receive_limit
            )
            if stall:
                return stall
    if size <= policy.max_request_size:
        return None
    full = (
        sizes.fullness(Size(0 if policy.offload else size, size), policy, sdks.PYTHON.receive_limit)
        or together
    )
    cause = f"The cause is one large payload, from this turn: {sizes.avoid_large_payloads(policy)}."
    return _oversize("Workflow payload size", full, cause)


def _overfills_outbox(
    draft: Draft, turn: Turn, response: pb.WorkflowResponse, size: int
) -> st.Stall | None:
    past, limit = turn.size.stored, room.for_outbox(draft.policy)
    held = draft.backlog.outbox_size + room.OUTBOX_ENTRY_BYTES * len(draft.outbox)
    most = len(response.actions) + len(draft.ledger.activities)
    if held + most * (past + size + room.OUTBOX_ENTRY_BYTES) <= limit:
        return None
    added = room.needed_in_outbox(draft.ledger, past, response.actions, draft.policy)
    if added > limit:
        return new_stall(
            pb.PAYLOAD_SIZE_EXCEEDED,
            f"One turn would queue {added} bytes for child workflows and other apps, and the limit "
            f"is {limit} bytes. Each call that propagates history takes its own copy of it.",
            "Start them in smaller batches, propagate less history, or raise --max-body-size to "
            f"{added // 2 + 1} and restart the sidecar.",
        )
    if added and held + added > limit:
        return new_stall(
            pb.PAYLOAD_SIZE_EXCEEDED,
            f"It has {held} bytes of requests and activities that are still to be delivered or "
            f"run, and no room for more within {limit} bytes.",
            "It resumes by itself once they have been. Check that the apps it calls are running.",
            retried=True,
        )
    return None


def _exceeds(full: Fullness) -> str:
    return f"exceeds {sizes.STALL_PERCENT}% of {full.bound.name} {full.bound.size} bytes."


def _oversize(what: str, full: Fullness, advice: str, contributors: str = "") -> st.Stall:
    return new_stall(
        pb.PAYLOAD_SIZE_EXCEEDED,
        f"{what} {full.size} bytes {_exceeds(full)} {contributors}".rstrip(),
        f"{advice} To resume this instance, {full.bound.how_to_raise}.",
    )


def new_stall(
    reason: "pb.StalledReason.ValueType", cause: str, remedy: str, *, retried: bool = False
) -> st.Stall:
    return st.Stall(reason=reason, description=f"{cause} {remedy}", remedy=remedy, retried=retried)
