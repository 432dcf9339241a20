"""Checks a build's code against a recorded history, turn by turn.

The worker is sent the history up to where a turn's steps were recorded, and has to ask for those
steps. That shows more than an SDK's own check, which in Go and Java does not even compare names.
Every event is sent as a past one, since code that meets a patch among new events takes the new way.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import answers, code, retries, sdks, stalls
from perdure_sidecar.core.actions import EVENT_OF_ACTION
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.exports import Export
from perdure_sidecar.core.ledger import NEVER_SECONDS

TURNS_AT_EACH_END = 50
"""Each check replays all that came before it, so checking every turn takes quadratic time."""

_ENDING = "executionCompleted"
_FROM_A_WORKER = (*EVENT_OF_ACTION.values(), _ENDING)
_BETWEEN_TURNS = ("executionSuspended", "executionResumed", "executionStalled")
_NO_STEP = "no further step"
_WORDS = {
    "taskScheduled": "activity {!r}",
    "childWorkflowInstanceCreated": "child workflow {!r}",
    "timerCreated": "a timer",
    "detachedWorkflowInstanceCreated": "a detached workflow",
    _ENDING: "the workflow to end as {}",
}


class Step(NamedTuple):
    """An activity, a timer, a child or the workflow's end, as it was recorded or is asked for."""

    id: int
    kind: str
    name: str
    """For the end, its status."""

    def is_like(self, other: "Step") -> bool:
        """Ids are left to the SDK, which renumbers steps to suit its older releases' histories."""
        return (self.kind, self.name) == (other.kind, other.name)


class Check(NamedTuple):
    """One replay, of the first `length` events, and the steps that it has to ask for."""

    length: int
    steps: Sequence[Step]
    patches: tuple[str, ...]
    is_partial: bool
    """Whether the turn may have taken more steps than history has."""


class Divergence(NamedTuple):
    """Where and how a worker's answer differs from the history."""

    step: int | None
    """The id of the step, as `perdure workflow history` shows it."""
    expected: str
    got: str
    error_message: str | None = None
    """What the code raised. It may hold a payload."""


def checks_of(export: Export) -> list[Check]:
    """One for each turn, in order. There are none if the workflow's code has never run."""
    events, last_is_partial = _written_by_code(export)
    kinds = [event.WhichOneof("eventType") for event in events]
    if "executionStarted" not in kinds or {"workflowStarted", *_FROM_A_WORKER}.isdisjoint(kinds):
        return []
    # A rerun's history has the steps that were open after all the others, and lacks later ones.
    rerun_at = max((at for at, event in enumerate(events) if _begins_rerun(event)), default=-1)
    first = kinds.index("executionStarted")
    starts = [at for at, kind in enumerate(kinds) if kind == "workflowStarted" and at > first]
    checks, patches = list[Check](), tuple[str, ...]()
    for start, end in pairwise([0, *starts, len(events)]):
        is_partial = start <= rerun_at or (last_is_partial and end == len(events))
        while kinds[end - 1] in _BETWEEN_TURNS:
            end -= 1
        turn = events[start:end]
        patches += tuple(name for event in turn for name in event.workflowStarted.version.patches)
        answered = (at for at in range(max(start, first), end) if kinds[at] in _FROM_A_WORKER)
        length = next(answered, end)
        checks.append(Check(length, _in_order(_recorded(turn)), patches, is_partial))
    if length < end and _ENDING not in kinds:  # No later turn shows the SDK the last one's steps.
        checks.append(Check(end, (), patches, is_partial))
    return checks


def worth_making(checks: Sequence[Check]) -> Iterator[int]:
    """The indexes of the checks at each end, and of those between that have a new kind of step."""
    seen = set[tuple[str, str]]()
    for index, check in enumerate(checks):
        steps = {(step.kind, step.name) for step in check.steps}
        if not steps <= seen or min(index, len(checks) - 1 - index) < TURNS_AT_EACH_END:
            yield index
        seen |= steps


def compare(export: Export, check: Check, response: pb.WorkflowResponse) -> Divergence | None:
    """Judges the answer of a worker that has the workflow."""
    failure = code.failure_in(response)
    if failure is not None and sdks.reports_divergence(failure):
        first = check.steps[0].id if check.steps else None
        return Divergence(first, "the recorded steps", f"a mismatch. {code.words_of(failure)}")
    version = next(filter(None, (e.workflowStarted.version.name for e in export.events)), "")
    # An SDK may list no patches along with a failure.
    patches = () if failure is not None and not response.version.patches else check.patches
    if stall := stalls.wrong_version(export.name, version, patches, response):
        cause = stall.description.removesuffix(stall.remedy).rstrip()
        return Divergence(None, "the recorded version and patches", f"others. {cause}")

    asked = _in_order(_asked(response))
    if check.is_partial or export.is_imported:
        asked = [step for step in asked if not _is_excused(export, check, step)]
    for recorded, step in zip_longest(check.steps, asked):
        if recorded and step and recorded.is_like(step):
            continue
        number, expected = (recorded or step).id, _described(recorded)
        if failure is not None and step and step.kind == _ENDING:
            got = f"the exception {failure.errorType[:200]!r}"
            return Divergence(number, expected, got, failure.errorMessage[:2000])
        return Divergence(number, expected, _described(step))
    return None


def _written_by_code(export: Export) -> tuple[Sequence[pb.HistoryEvent], bool]:
    """The history without an end that the code did not choose, and whether it stops in a turn."""
    events = export.events
    for at, event in enumerate(events):
        if event.HasField("executionTerminated"):  # daprd, unlike us, terminates within a turn.
            return events[:at], export.is_imported or export.stops_mid_turn
        if not event.HasField("executionCompleted"):
            continue
        failure = event.executionCompleted.failureDetails
        if sdks.lacks_workflow(failure, export.name) or sdks.reports_divergence(failure):
            turns = (n for n in range(at) if events[n].HasField("workflowStarted"))
            return events[: max(turns, default=0)], False
        if failure.errorType == InvalidRequest.__name__:  # The sidecar cut that turn short.
            return events[:at], True
        by_sidecar = event.eventId < 0 and not export.is_imported
        return events[: at if by_sidecar else at + 1], False
    return events, export.stops_mid_turn


def _begins_rerun(event: pb.HistoryEvent) -> bool:
    bodies = event.taskScheduled, event.timerCreated, event.childWorkflowInstanceCreated
    return any(body.HasField("rerunParentInstanceInfo") for body in bodies)


def _recorded(events: Sequence[pb.HistoryEvent]) -> Iterator[Step]:
    """Leaves out the same as `code.is_step`."""
    for event in events:
        kind = str(event.WhichOneof("eventType"))
        if kind == _ENDING:
            yield Step(event.eventId, kind, _status(event.executionCompleted.workflowStatus))
        elif kind in _WORDS and event.timerCreated.fireAt.seconds < NEVER_SECONDS:
            name = event.taskScheduled.name or event.childWorkflowInstanceCreated.name
            yield Step(event.eventId, kind, name)


def _asked(response: pb.WorkflowResponse) -> Iterator[Step]:
    has_ended = False
    for action in filter(code.is_step, response.actions):
        if kind := EVENT_OF_ACTION.get(str(action.WhichOneof("workflowActionType"))):
            yield Step(action.id, kind, action.scheduleTask.name or action.createChildWorkflow.name)
        elif not has_ended:  # As in a turn, only the first ending counts.
            has_ended, status = True, action.completeWorkflow.workflowStatus
            if status != pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW:
                status = answers.outcome(action).workflowStatus
            yield Step(action.id, _ENDING, _status(status))


def _in_order(steps: Iterator[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: (step.kind == _ENDING, retries.sdk_id(step.id)))


def _is_excused(export: Export, check: Check, step: Step) -> bool:
    """Whether a step that the turn did not record may have been taken in it all the same."""
    if step in check.steps or (step.kind == _ENDING and not check.is_partial):
        return False
    if check.is_partial:
        # An unchanged end is excused too, but never an exception in place of recorded steps.
        return step.kind != _ENDING or not check.steps
    return step in _recorded(export.events[check.length :])


def _status(status: "pb.OrchestrationStatus.ValueType") -> str:
    known = status in pb.OrchestrationStatus.values()
    name = pb.OrchestrationStatus.Name(status) if known else str(status)
    return name.removeprefix("ORCHESTRATION_STATUS_")


def _described(step: Step | None) -> str:
    return _NO_STEP if step is None else _WORDS[step.kind].format(step.name[:200])
