"""A turn: the events that a worker is sent, and what its answer does to the instance."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from perdure.instants import Instant
from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core import (
    answers,
    deadlines,
    deliveries,
    executions,
    order,
    sent_events,
    sizes,
    tasks,
)
from perdure_sidecar.core.actions import perform
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import new_event, text, time_of
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Status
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
    news: tuple[int | TaskKey, ...]
    """The keys of `inbox` and `folded` together, in the order in which they happened."""
    reaches: Instant
    """When the last of them happened."""
    leaves_more: bool
    """Whether it had no room for everything, so that another turn has to follow."""
    started: bytes
    """Its `workflowStarted` event."""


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
    """The next turn. Each of `folded` must be an outcome that `order.may_fold`."""
    news, reaches, size = order.earliest(instance, folded, policy, receive_limit)
    if leaves_more := len(news) < len(instance.inbox) + len(folded):
        folded = {source: folded[source] for source in news if isinstance(source, TaskKey)}
    inbox = tuple(islice(instance.inbox, len(news) - len(folded)))
    # The clock says when the turn is sent, however late. An earlier time would shorten the timers
    # that it creates, and they would beat work that is only scheduled now.
    now = max(now, instance.header.clock, reaches if folded else 0)
    full, suggestion = sizes.fullness(size, policy, receive_limit), None
    # A suggestion in the first turn would make the workflow continue as new without doing any work.
    may_suggest = instance.header.begun and not instance.ledger.suggested
    if may_suggest and full and full.ratio >= policy.suggest_ratio:
        suggestion = _suggestion(full.ratio, now)
    return Turn(
        instance.execution_id,
        instance.history.length,
        now,
        inbox,
        folded,
        size,
        receive_limit,
        full,
        suggestion,
        news,
        reaches,
        leaves_more,
        _started(now).SerializeToString(),
    )


def is_nearly_full(turn: Turn, policy: Policy) -> bool:
    return turn.fullness is not None and turn.fullness.ratio >= policy.warn_ratio


def new_events(instance: Instance, turn: Turn) -> list[bytes]:
    """The serialized events that the turn adds to history, in order."""
    news = [turn.started]
    if turn.suggestion:
        news.append(turn.suggestion)
    for source in turn.news:
        news.append(instance.inbox[source] if isinstance(source, int) else turn.folded[source])
    return news


def without_news(turn: Turn) -> Turn:
    """A turn that only replays the committed history. Its answer is never committed."""
    return turn._replace(inbox=(), folded={}, suggestion=None, news=())


def is_current(state: Instance | Draft, turn: Turn) -> bool:
    """Whether the turn can still be committed on top of this state."""
    return (
        state.event_count == turn.past_length
        and state.execution_id == turn.execution_id
        and state.live
        and not state.header.suspended
        and (not turn.inbox or all(map(state.inbox.__contains__, turn.inbox)))
        and (not turn.folded or all(map(state.ledger.activities.__contains__, turn.folded)))
    )


def finish(draft: Draft, turn: Turn, response: pb.WorkflowResponse) -> Verdict:
    """Applies a worker's answer, which the caller has first checked with `stalls.in_answer`."""
    if not is_current(draft, turn) or _is_overtaken(draft, turn):
        return Verdict.SUPERSEDED
    if (answer := answers.read(draft, response.actions)) is None:
        return Verdict.STALE
    work, ending = answer

    if response.HasField("version"):
        draft.record(_started_with_version(draft, turn, response.version))
    else:
        draft.record_unindexed(turn.started)
    for key in turn.folded:  # Its hand-over may have been recorded since it was folded.
        if (entry := deliveries.entry_of(draft, key)) in draft.details:
            deliveries.forget(draft, entry)
    news = [draft.dequeue(n) if isinstance(n, int) else turn.folded[n] for n in turn.news]
    order.record(draft, [turn.suggestion, *news] if turn.suggestion else news)
    draft.advance_clock(turn.dispatched_at)
    header = draft.header
    if is_nearly_full(turn, draft.policy):
        header.warned = True
    if not header.begun:
        header.begun, header.first_turn_at = True, turn.dispatched_at
    header.phase, header.needs_replay = Status.RUNNING, False
    if header.HasField("stall"):
        executions.clear_stall(draft)
    has_status = response.HasField("customStatus")
    draft.set_detail(
        Detail.CUSTOM_STATUS, response.customStatus.value.encode() if has_status else None
    )

    if ending is None:
        perform(draft, work)
        if draft.ledger.timers:  # The turn may have created one that is due already.
            deadlines.catch_up(draft, not_before=turn.reaches)
    elif ending.completeWorkflow.workflowStatus == pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW:
        continuing = sent_events.before_continuing(draft, work, ending.completeWorkflow)
        order.date_carried_over(draft, continuing.carryoverEvents)
        executions.continue_as_new(draft, continuing)
    else:
        perform(draft, work)
        executions.keep_stragglers(draft)
        executions.end(draft, answers.outcome(ending), ending.id)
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


def _is_overtaken(draft: Draft, turn: Turn) -> bool:
    """Whether the turn lacks something that happened before its last event.

    That may be an outcome whose commit is slow or has failed, which is then stored here.
    """
    for key, result in draft.accepted.items():
        if key not in turn.folded and result.accepted_at < turn.reaches:
            tasks.record_result(draft, result)
    if not draft.inbox:
        return False
    draft.sort_inbox()
    waiting = list(islice(draft.inbox.items(), len(turn.inbox) + 1))
    if tuple(number for number, _ in waiting[: len(turn.inbox)]) != turn.inbox:
        return True
    # Sorting moves only stored events, so the folded ones are compared here.
    ends_folded = bool(turn.news) and turn.news[-1] in turn.folded
    return ends_folded and len(waiting) > len(turn.inbox) and time_of(waiting[-1][1]) < turn.reaches


def _suggestion(ratio: float, now: Instant) -> bytes:
    body = {"suggested": True, "reasons": [SUGGESTION_REASON], "historySizeRatio": round(ratio, 4)}
    raised = pb.EventRaisedEvent(name=SUGGESTION_EVENT, input=text(json.dumps(body)))
    event = new_event(now)
    event.eventRaised.CopyFrom(raised)
    return event.SerializeToString()


def _started(at: Instant) -> pb.HistoryEvent:
    event = new_event(at)
    event.workflowStarted.SetInParent()
    return event


def _started_with_version(draft: Draft, turn: Turn, version: pb.WorkflowVersion) -> pb.HistoryEvent:
    event = _started(turn.dispatched_at)
    if version.name:
        event.workflowStarted.version.name = version.name
        if not draft.header.begun:  # SDKs choose the code by the event before `executionStarted`.
            draft.header.version_name = version.name
    if patches := version.patches[len(draft.ledger.patches) :]:
        event.workflowStarted.version.patches.extend(patches)
    return event
