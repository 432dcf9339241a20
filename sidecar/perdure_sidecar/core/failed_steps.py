"""Which step made a workflow fail, and where a rerun should therefore begin.

History does not say which failures the code caught, or which steps undo others. So the choice leans
towards repeating less: a rerun that begins too late fails again, and one that begins too early
charges a card twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.envelopes import ref_of
from perdure_sidecar.core.event_waits import EventWaits
from perdure_sidecar.core.ledger import Action, action_of, other_app

Kind: TypeAlias = Literal["activity", "child", "timer", "event"]
Outcome: TypeAlias = Literal["completed", "failed", "unfinished"]

RETRY_ORIGINS = ("activityRetry", "childWorkflowRetry")
_COMPARED_CHARACTERS = 200


@dataclass(eq=False, slots=True)
class Step:
    """One attempt at an activity or a child workflow, or one timer or wait for an event."""

    kind: Kind
    name: str
    event_id: int
    position: int
    ended_at: int | None = None
    """The position of its outcome."""
    outcome: Outcome = "unfinished"
    error: str = ""
    error_type: str = ""
    is_back_off: bool = False
    previous: "Step | None" = None
    """The failed attempt that this one repeats."""
    was_retried: bool = False

    @property
    def is_work(self) -> bool:
        return self.kind in ("activity", "child")

    def attempts(self) -> Iterator["Step"]:
        """This attempt, and then the earlier ones."""
        step: Step | None = self
        while step:
            yield step
            step = step.previous


class Failure(NamedTuple):
    """What `failure_of` finds in the history of a failed workflow."""

    step: Step
    """The last attempt of the step that failed."""
    is_quoted: bool
    """The workflow's error quotes the step's. Otherwise it may have had a reason of its own."""
    rerun_from: Step
    is_doubtful: bool
    """The workflow's error does not quote the step's, and the rerun could repeat completed work."""


def steps_of(events: Sequence[pb.HistoryEvent]) -> list[Step]:
    """In the order in which they were scheduled."""
    steps: dict[Action, Step] = {}
    in_order: list[Step] = []
    calls: dict[Step, list[object]] = {}
    failed: dict[object, list[Step]] = {}
    waits = EventWaits()
    for position, event in enumerate(events):
        kind, action = event.WhichOneof("eventType"), action_of(event)
        if kind == "eventRaised":
            if (timer_id := waits.event_raised(event.eventRaised.name)) is not None:
                wait = steps["timerCreated", timer_id]
                wait.ended_at, wait.outcome = position, "completed"
        elif action and kind == action[0]:
            step = steps[action] = _scheduled(event, position)
            in_order.append(step)
            if step.kind == "event":
                waits.add(step.event_id, step.name)
            elif step.is_work:
                calls[step] = _identities(event)
                _link_to_previous(step, [failed.get(call, []) for call in calls[step]])
        elif action and (asked := steps.get(action)) and asked.ended_at is None:
            has_failed = asked.kind == "event" or str(kind).endswith("Failed")
            asked.ended_at, asked.outcome = position, "failed" if has_failed else "completed"
            if asked.kind == "event":
                waits.timed_out(asked.event_id)
            elif has_failed:
                details = getattr(event, str(kind)).failureDetails
                asked.error, asked.error_type = details.errorMessage, details.errorType
                for call in calls[asked]:
                    failed.setdefault(call, []).append(asked)
    return in_order


def _scheduled(event: pb.HistoryEvent, position: int) -> Step:
    if event.HasField("taskScheduled"):
        return Step("activity", event.taskScheduled.name, event.eventId, position)
    if event.HasField("childWorkflowInstanceCreated"):
        return Step("child", event.childWorkflowInstanceCreated.name, event.eventId, position)
    timer = event.timerCreated
    origin = timer.WhichOneof("origin")
    if origin == "externalEvent":
        return Step("event", timer.externalEvent.name, event.eventId, position)
    return Step("timer", timer.name, event.eventId, position, is_back_off=origin in RETRY_ORIGINS)


def _identities(event: pb.HistoryEvent) -> list[object]:
    """What a later attempt shares with this one: the SDK's mark, or else the name and the input."""
    kind = str(event.WhichOneof("eventType"))
    body = getattr(event, kind)
    ref = ref_of(body.input)
    same_call = (kind, body.name, other_app(event), ref.sha256 if ref else body.input.value)
    mark = event.taskScheduled.taskExecutionId
    return [mark, same_call] if mark else [same_call]


def _link_to_previous(step: Step, candidates: list[list[Step]]) -> None:
    for failures in candidates:
        while failures and failures[-1].was_retried:
            failures.pop()
        if failures:
            step.previous = failures.pop()
            step.previous.was_retried = True
            return


def failure_of(events: Sequence[pb.HistoryEvent], steps: Sequence[Step]) -> Failure | None:
    """None unless the workflow failed, and has a step whose last attempt failed too."""
    end = next((e for e in reversed(events) if e.HasField("executionCompleted")), None)
    if end is None or end.executionCompleted.workflowStatus != pb.ORCHESTRATION_STATUS_FAILED:
        return None
    failed = [step for step in steps if step.outcome == "failed" and not step.was_retried]
    failed.sort(key=lambda step: step.ended_at or 0)
    if not failed:
        return None
    errors = "\n".join(_messages(end.executionCompleted.failureDetails))
    quoted = (s for s in reversed(failed) if _is_quoted(s, errors))
    cause = next(quoted, None)
    step = cause or failed[-1]
    repeats = any(s.is_work and (s.ended_at or 0) > step.position for s in _completed(steps))
    rerun_from = _earliest_failure(step, failed, events, steps)
    return Failure(step, cause is not None, rerun_from, repeats and not cause)


def _messages(failure: pb.TaskFailureDetails) -> Iterator[str]:
    yield failure.errorMessage
    if failure.HasField("innerFailure"):
        yield from _messages(failure.innerFailure)


def _is_quoted(step: Step, errors: str) -> bool:
    """A wait that times out has no error of its own, but SDKs put its name in quotes in theirs."""
    if step.kind == "event":
        return f"'{step.name}'" in errors or f'"{step.name}"' in errors
    if not step.error:  # SDKs put the step's error after a colon, at the end of theirs.
        return errors.rstrip().endswith(":")
    return step.error[:_COMPARED_CHARACTERS] in errors


def _completed(steps: Sequence[Step]) -> Iterator[Step]:
    return (step for step in steps if step.outcome == "completed")


def _earliest_failure(
    step: Step, failed: Sequence[Step], events: Sequence[pb.HistoryEvent], steps: Sequence[Step]
) -> Step:
    """Goes back over failures, but never past anything that succeeded.

    That reaches a step's first attempt, so that the rerun has all its retries again. It also
    reaches the step that a failed compensation was for.
    """
    done = {s.ended_at for s in steps if s.outcome == "completed" and not s.is_back_off}
    done |= {s.ended_at for s in steps if s.kind == "event"}
    earlier = range(step.position - 1, -1, -1)
    barrier = next((p for p in earlier if p in done or events[p].HasField("eventRaised")), -1)
    attempts = (attempt for each in failed for attempt in each.attempts())
    return min((a for a in attempts if a.position > barrier), key=lambda a: a.position)
