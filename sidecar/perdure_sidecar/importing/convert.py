"""Turns an instance that daprd stored into a Perdure instance. It does no I/O and reads no clock.

Whatever daprd kept only in its scheduler follows from the result, as it does for any instance:
timers, activities, the first turn and retention.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from perdure.instants import Instant, after, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import actions, commands, executions, imported, stalls, starts
from perdure_sidecar.core.children import origin_of, terminate_open
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.ledger import NEVER_SECONDS, Action, action_of
from perdure_sidecar.core.names import DAPRD_PREFIX
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.importing.rows import DaprInstance, Unreadable

_CHILD = "childWorkflowInstanceCreated"
_COMMANDS = ("executionSuspended", "executionResumed", "executionTerminated")


class Child(NamedTuple):
    """What Dapr's store holds under the id of a child that its parent still waits for.

    The importer reads one for each of `awaited_children`, and `convert` decides from it whether the
    child's result will come.
    """

    origin: st.Origin
    created_at: Instant
    outcome: pb.ExecutionCompletedEvent | None

    @classmethod
    def of(cls, stored: DaprInstance, app_id: str) -> "Child":
        outcome = copy(end.executionCompleted) if (end := stored.end) else None
        origin = _origin(stored, app_id) or st.Origin()
        return cls(origin, from_timestamp(stored.start.timestamp), outcome)


def runs_in_daprd(stored: DaprInstance) -> bool:
    return stored.start.executionStarted.name.startswith(DAPRD_PREFIX)


def awaited_children(stored: DaprInstance, app_id: str) -> list[str]:
    """The ids of the children in the same app that have not answered."""
    if stored.end:
        return []
    latest = {action_of(event): event for event in (*stored.history, *stored.inbox)}
    return [
        event.childWorkflowInstanceCreated.instanceId
        for event in latest.values()
        if event.HasField("childWorkflowInstanceCreated")
        and event.router.targetAppID in ("", app_id)
    ]


def related_apps(draft: Draft) -> set[str]:
    """The other apps that a converted instance waits for, or has yet to tell something."""
    apps = {message.app_id for message in draft.outbox.values()}
    if draft.live:
        apps |= {child.app_id for child in draft.ledger.open_children.values()}
        apps.add(draft.header.origin.app_id)
    return apps - {"", draft.policy.app_id}


def convert(
    draft: Draft, stored: DaprInstance, children: Mapping[str, Child | None], digest: bytes
) -> None:
    """Fills a draft that holds no instance. Raises `Unreadable`.

    In `children`, None means that Dapr has no such instance. One that is left out is waited for.
    """
    now, draft.now = draft.now, from_timestamp(stored.start.timestamp)
    start = executions.open_execution(draft, stored.start.executionStarted)
    start.timestamp.CopyFrom(stored.start.timestamp)
    draft.now = now
    record = st.Imported(state=st.Imported.DONE, digest=digest, execution_id=draft.execution_id)
    # Another host may have stamped the start, and its clock may be ahead.
    record.children_since = min(from_timestamp(e.timestamp) for e in (start, *stored.history[:1]))
    imported.keep(draft, record)
    if origin := _origin(stored, draft.policy.app_id):
        draft.header.origin.CopyFrom(origin)
    if stored.custom_status:
        draft.set_detail(Detail.CUSTOM_STATUS, stored.custom_status.encode())
    if stored.propagated:
        draft.set_detail(Detail.PROPAGATED, draft.stored(copy(stored.propagated)))

    if end := stored.end:
        _finished(draft, stored, start, end)
    else:
        _unfinished(draft, stored, start, children, record.children_since)
        starts.refresh(draft)
    # Lists then show when the workflow last moved, and not when it was imported.
    last = max(from_timestamp(e.timestamp) for e in (*stored.history[-1:], *stored.inbox[-1:]))
    draft.now = min(now, last)


def _origin(stored: DaprInstance, app_id: str) -> st.Origin | None:
    parent = stored.start.executionStarted.parentInstance
    if not parent.workflowInstance.instanceId:
        return None
    return st.Origin(
        app_id=parent.appID or app_id,
        instance_id=parent.workflowInstance.instanceId,
        execution_id=parent.workflowInstance.executionId.value,
        action_id=parent.taskScheduledId,
    )


def _finished(
    draft: Draft, stored: DaprInstance, start: pb.HistoryEvent, end: pb.HistoryEvent
) -> None:
    """Its parent is not told, since daprd did that before it stored the end."""
    if int(end.executionCompleted.workflowStatus) not in TERMINAL:
        raise Unreadable("its last event ends it with a status that is not an end")
    _record(draft, (event for event in stored.history if event is not end), start)
    for event in stored.history:
        if event.executionTerminated.recurse:  # daprd tells the children only afterwards.
            terminate_open(draft, event.executionTerminated)
            break
    if not draft.header.begun:
        draft.record(start)
    raw = draft.stored(end := copy(end))
    draft.record(end, raw)
    draft.set_detail(Detail.END, raw)
    header, status = draft.header, Status(end.executionCompleted.workflowStatus)
    header.phase, header.ended_at = status, from_timestamp(end.timestamp)
    if (kept := draft.policy.retention_of(draft.name, status)) is not None:
        header.expires_at = after(header.ended_at, max(0, kept))


def _unfinished(
    draft: Draft,
    stored: DaprInstance,
    start: pb.HistoryEvent,
    children: Mapping[str, Child | None],
    children_since: Instant,
) -> None:
    history, inbox, needs_replay = _untangled(stored)
    _record(draft, history, start)
    header = draft.header
    header.needs_replay = needs_replay
    header.suspended = _suspended_at(history) is not None
    if header.begun:
        header.phase = Status.RUNNING
    else:
        draft.enqueue(start)
        start_at = from_timestamp(start.executionStarted.scheduledStartTimestamp)
        if start_at > draft.now:
            header.start_at = min(start_at, after(0, NEVER_SECONDS))
    _deliver(draft, history, inbox, is_first_generation=stored.generation <= 1)
    _check_absent_rows(draft, stored.absent_inbox_rows)
    _ask_again(draft, history, children, children_since)

    if stored.history and stored.history[-1].HasField("executionStalled"):
        stalls.carry_over(draft, stored.history[-1].executionStalled)
        header.needs_replay = True
    for event in inbox:
        if event.WhichOneof("eventType") in _COMMANDS:
            commands.apply(draft, _command(event))


def _untangled(stored: DaprInstance) -> tuple[list[pb.HistoryEvent], list[pb.HistoryEvent], bool]:
    """History with only what the workflow has seen, the events that it has not, and whether it has
    actions left to return even if there are none of those."""
    history, inbox, needs_replay = _without_repeats(stored.history), list(stored.inbox), False
    if any(event.HasField("executionStarted") for event in inbox):
        # After a first turn that could not reach another app, daprd stores that turn without the
        # actions that failed, and keeps the inbox as it was.
        needs_replay = True
        seen = {event.SerializeToString() for event in history}
        inbox = [event for event in inbox if event.SerializeToString() not in seen]
    # An SDK that was suspended may have left a terminate unanswered.
    inbox += (event for event in history if event.HasField("executionTerminated"))
    history = [event for event in history if not event.HasField("executionTerminated")]

    if (at := _suspended_at(history)) is not None:
        # daprd goes on with turns, whose events the SDK holds until it is resumed. Here they wait
        # in the inbox. Some SDKs also hold back the actions of the turn that suspended them, and
        # others return them again in each turn.
        (suspend, *later), history = history[at:], history[:at]
        needs_replay |= bool(history) and not history[-1].HasField("workflowStarted")
        held, asked = [], set()
        for event in later:
            if _is_outcome(event) or event.HasField("eventRaised"):
                held.append(event)
            elif (action := action_of(event)) is None:
                history.append(event)
            elif action not in asked:
                asked.add(action)
                history.append(event)
        history.append(suspend)
        inbox = held + inbox
    return history, inbox, needs_replay


def _without_repeats(history: Sequence[pb.HistoryEvent]) -> list[pb.HistoryEvent]:
    """daprd records a suspend or a resume that changes nothing. The Python SDK loops for ever on a
    second suspend, and fails on a second resume."""
    kept, suspended = [], False
    for event in history:
        if event.WhichOneof("eventType") in ("executionSuspended", "executionResumed"):
            if event.HasField("executionSuspended") == suspended:
                continue
            suspended = not suspended
        kept.append(event)
    return kept


def _suspended_at(history: Sequence[pb.HistoryEvent]) -> int | None:
    at = None
    for position, event in enumerate(history):
        if event.HasField("executionResumed"):
            at = None
        elif event.HasField("executionSuspended") and at is None:
            at = position
    return at


def _record(draft: Draft, history: Iterable[pb.HistoryEvent], start: pb.HistoryEvent) -> None:
    header = draft.header
    for event in history:
        if event.HasField("executionStarted"):
            if not header.begun:
                header.begun = True
                draft.record(start)
            continue
        if event.HasField("workflowStarted") and not header.begun:
            header.first_turn_at = from_timestamp(event.timestamp)
            if name := event.workflowStarted.version.name:
                header.version_name = name
        draft.record(_own_copy(draft, event))


def _own_copy(draft: Draft, event: pb.HistoryEvent) -> pb.HistoryEvent:
    """A copy, since offloading edits an event. It also notes what later events rely on."""
    event = copy(event)
    if event.HasField("eventRaised"):
        at = from_timestamp(event.timestamp)
        draft.header.last_raised_at = max(draft.header.last_raised_at, at)
    elif event.router.targetAppID and not _is_outcome(event):
        event.router.sourceAppID = draft.policy.app_id  # The ledger compares the two.
    return event


def _deliver(
    draft: Draft,
    history: Sequence[pb.HistoryEvent],
    inbox: Sequence[pb.HistoryEvent],
    *,
    is_first_generation: bool,
) -> None:
    """Fills the inbox, so that each action gets one outcome, and only after it is in history.

    An outcome with no action before it comes from a turn that daprd sent and did not commit, or
    from an earlier generation. Where it could be either, it is dropped and the work is asked for.
    """
    asked, answered = set[Action](), set[Action]()
    early: dict[Action, pb.HistoryEvent] = {}
    for event in history:
        if (action := action_of(event)) is None:
            if early and not is_first_generation and event.HasField("workflowStarted"):
                early = {action: early[action] for action in early if action in asked}
        elif not _is_outcome(event):
            asked.add(action)
            answered.discard(action)  # Older Python SDKs retry under the same id.
        elif action in asked:
            answered.add(action)
        else:
            early.setdefault(action, event)

    held: dict[Action, pb.HistoryEvent] = {}
    for event in (*early.values(), *inbox):
        if event.HasField("eventRaised"):
            draft.carry_over(_own_copy(draft, event))
        elif (action := action_of(event)) is None or action in answered or not _is_outcome(event):
            continue
        elif action in asked:
            answered.add(action)
            draft.carry_over(copy(event))
        elif is_first_generation and not event.HasField("timerFired"):
            held.setdefault(action, event)
    imported.hold_early_outcomes(draft, list(held.values()))


def _check_absent_rows(draft: Draft, leaves: Sequence[str]) -> None:
    """Dapr up to 1.18.3 can count a fired timer that it never wrote. That timer fires again."""
    if len(leaves) > sum(timer.fire_at <= draft.now for timer in draft.ledger.timers.values()):
        raise Unreadable(f"its row {leaves[0]} is missing")


def _ask_again(
    draft: Draft,
    history: Sequence[pb.HistoryEvent],
    children: Mapping[str, Child | None],
    children_since: Instant,
) -> None:
    """Sees to it that each open activity in another app, and each open child, is answered."""
    ledger = draft.ledger
    asked = {action_of(event): event for event in history if not _is_outcome(event)}
    for task_id in list(ledger.remote_activities):
        actions.request(draft, _own_copy(draft, asked["taskScheduled", task_id]))
    # daprd starts a child before it stores the parent's turn, except in a rerun.
    is_rerun = any(
        getattr(event, action[0]).HasField("rerunParentInstanceInfo")
        for action, event in asked.items()
        if action
    )
    for action_id, (app_id, child_id) in list(ledger.open_children.items()):
        created, outcome = asked[_CHILD, action_id], None
        if created.childWorkflowInstanceCreated.name.startswith(DAPRD_PREFIX):
            actions.request(draft, _own_copy(draft, created))  # Which refuses it, with the reason.
        elif app_id or child_id not in children:
            continue
        elif (child := children[child_id]) is None and not is_rerun:
            message = f"Child workflow {child_id!r} was purged before it finished."
            outcome = executions.failed("WorkflowPurged", message)
        elif child and imported.was_started_by(
            child.origin, child.created_at, origin_of(draft, action_id), children_since
        ):
            outcome = child.outcome
        else:
            actions.request(draft, _own_copy(draft, created))
        if outcome:
            draft.enqueue(executions.child_outcome(draft, action_id, outcome))


def _is_outcome(event: pb.HistoryEvent) -> bool:
    action = action_of(event)
    return action is not None and action[0] != event.WhichOneof("eventType")


def _command(event: pb.HistoryEvent) -> st.Command:
    if event.HasField("executionSuspended"):
        return st.Command(suspend=event.executionSuspended)
    if event.HasField("executionResumed"):
        return st.Command(resume=event.executionResumed)
    return st.Command(terminate=st.Terminate(event=event.executionTerminated))
