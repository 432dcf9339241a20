"""A turn: the events that a worker is sent, and what its answer does to the instance."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core import executions, sizes
from perdure_sidecar.core.actions import EVENT_OF_ACTION, perform
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import copy_fields, new_event, text
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.core.sdks import ReceiveLimit
from perdure_sidecar.core.sizes import Fullness, Size

SUGGESTION_REASON = "HISTORY_SIZE_TOO_LARGE"


class Turn(NamedTuple):
    """A record of what one turn sends to a worker, made by `prepare`.

    The turn driver keeps it in memory until the worker answers. `finish` then commits exactly these
    events with the answer, provided that the instance has not changed in a conflicting way.
    """

    execution_id: str
    past_length: int
    dispatched_at: Instant
    """The workflow's clock for this turn."""
    inbox: tuple[int, ...]
    folded: Mapping[TaskKey, bytes]
    """Activity outcomes that are stored nowhere until this turn commits."""
    size: Size
    """The size of the whole history and the new events, even if the worker has cached a part."""
    receive_limit: ReceiveLimit
    fullness: Fullness | None
    suggestion: bytes | None
    """The event that suggests continuing as new. It enters history, so that replay sees it too."""


class Verdict(Enum):
    """What became of a worker's answer, which tells the turn driver what to do next.

    The answer is applied to the draft only if the verdict is `COMMITTED`.
    """

    COMMITTED = auto()
    SUPERSEDED = auto()
    """The instance changed during the turn, because of a suspend or a terminate for example."""
    STALE = auto()
    """The answer asks again for something that history already has."""


def prepare(
    instance: Instance,
    folded: Mapping[TaskKey, bytes],
    now: Instant,
    policy: Policy,
    receive_limit: ReceiveLimit,
) -> Turn:
    size = sizes.measure(instance, folded.values(), policy)
    full, suggestion = sizes.fullness(size, policy, receive_limit), None
    # A suggestion in the first turn would make the workflow continue as new without doing any work.
    may_suggest = instance.header.begun and not instance.ledger.suggested
    if may_suggest and full and full.ratio >= policy.suggest_ratio:
        suggestion = _suggestion(full.ratio, now)
    length, inbox = instance.history.length, tuple(instance.inbox)
    return Turn(
        instance.execution_id, length, now, inbox, folded, size, receive_limit, full, suggestion
    )


def is_nearly_full(turn: Turn, policy: Policy) -> bool:
    return turn.fullness is not None and turn.fullness.ratio >= policy.warn_ratio


def request_parts(instance: Instance, turn: Turn, cached: int) -> list[bytes]:
    """The turn's `WorkflowRequest`, as serialized parts to be concatenated.

    `cached` is how many events of this execution the worker already has.
    """
    news = [_started(turn).SerializeToString()]
    if turn.suggestion:
        news.append(turn.suggestion)
    news += (instance.inbox[number] for number in turn.inbox)
    news += turn.folded.values()
    request = st.RawWorkflowRequest()
    request.instanceId, request.executionId.value = instance.id, turn.execution_id
    request.newEvents.extend(news)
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


def is_current(state: Instance | Draft, turn: Turn) -> bool:
    """Whether the turn can still be committed on top of this state."""
    length = state.event_count if isinstance(state, Draft) else state.history.length
    return (
        state.live
        and not state.header.suspended
        and (state.execution_id, length) == (turn.execution_id, turn.past_length)
        and all(number in state.inbox for number in turn.inbox)
        and all(key in state.ledger.activities for key in turn.folded)
    )


def finish(draft: Draft, turn: Turn, response: pb.WorkflowResponse) -> Verdict:
    """Applies a worker's answer, which the caller has first checked with `stalls.in_answer`."""
    if not is_current(draft, turn):
        return Verdict.SUPERSEDED
    work, ending = _split(response.actions)
    if _repeats_history(draft, work):
        return Verdict.STALE

    draft.record(_started_with_version(draft, turn, response.version))
    for raw in (turn.suggestion, *map(draft.dequeue, turn.inbox), *turn.folded.values()):
        if raw:
            draft.record(pb.HistoryEvent.FromString(raw), raw)
    header = draft.header
    header.warned |= is_nearly_full(turn, draft.policy)
    if not header.begun:
        header.begun, header.first_turn_at = True, turn.dispatched_at
    header.phase, header.needs_replay = Status.RUNNING, False
    executions.clear_stall(draft)
    has_status = response.HasField("customStatus")
    draft.set_detail(
        Detail.CUSTOM_STATUS, response.customStatus.value.encode() if has_status else None
    )

    if ending is None:
        perform(draft, work)
    elif ending.completeWorkflow.workflowStatus == pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW:
        executions.continue_as_new(draft, ending.completeWorkflow)
    else:
        perform(draft, work)
        executions.keep_stragglers(draft)
        executions.end(draft, _outcome(ending), ending.id)
    return Verdict.COMMITTED


def is_unstartable(state: Instance | Draft) -> bool:
    """Whether the instance has had no turn yet, and its start event is missing from its inbox."""
    if state.header.begun or state.damage or not state.live:
        return False
    first = next(iter(state.inbox.values()), b"")
    return not pb.HistoryEvent.FromString(first).HasField("executionStarted")


def fail_if_unstartable(draft: Draft) -> bool:
    if not is_unstartable(draft):
        return False
    message = "The instance is stored without its start event. Start it again."
    executions.end(draft, executions.failed("DAPR_WORKFLOW_UNSTARTABLE_STATE", message))
    return True


def _suggestion(ratio: float, now: Instant) -> bytes:
    body = {"suggested": True, "reasons": [SUGGESTION_REASON], "historySizeRatio": round(ratio, 4)}
    raised = pb.EventRaisedEvent(name=SUGGESTION_EVENT, input=text(json.dumps(body)))
    event = new_event(now)
    event.eventRaised.CopyFrom(raised)
    return event.SerializeToString()


def _started(turn: Turn) -> pb.HistoryEvent:
    event = new_event(turn.dispatched_at)
    event.workflowStarted.SetInParent()
    return event


def _started_with_version(draft: Draft, turn: Turn, version: pb.WorkflowVersion) -> pb.HistoryEvent:
    event = _started(turn)
    # SDKs read the name from the event just before `executionStarted`.
    if version.name and not draft.header.begun:
        draft.header.version_name = event.workflowStarted.version.name = version.name
    if patches := version.patches[len(draft.ledger.patches) :]:
        event.workflowStarted.version.patches.extend(patches)
    return event


def _split(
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


def _outcome(action: pb.WorkflowAction) -> pb.ExecutionCompletedEvent:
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


def _repeats_history(draft: Draft, work: list[pb.WorkflowAction]) -> bool:
    asked = {(EVENT_OF_ACTION[str(a.WhichOneof("workflowActionType"))], a.id) for a in work}
    if len(asked) < len(work):
        return True
    # New actions nearly always have higher ids than any so far, and then history need not be read.
    if all(action.id > draft.ledger.highest_action_id for action in work):
        return False
    events = map(pb.HistoryEvent.FromString, draft.raw_history())
    return any((event.WhichOneof("eventType"), event.eventId) in asked for event in events)
