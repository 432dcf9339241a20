"""What a rerun would keep and what it would run again, worked out before anything is started."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.failed_steps import Failure, Kind, Outcome, Step, failure_of, steps_of
from perdure_sidecar.core.rerun import find_target


class Alike(NamedTuple):
    """The steps of the source that have one kind, name and outcome."""

    kind: Kind | Literal["detached"]
    name: str
    outcome: Outcome
    times: int


class Plan(NamedTuple):
    """What `plan` says of one rerun, for the management API to show."""

    failure: Failure | None
    start: Step | None
    """It has its last attempt's outcome. None if no event was named, and none can be proposed."""
    kept: Sequence[Alike] = ()
    """They ended before `start` was scheduled, so the rerun has their outcomes."""
    alongside: Sequence[Alike] = ()
    """They were under way then, or began in the same turn, so they run again at once."""
    later: Sequence[Alike] = ()
    """They came afterwards, and run again if the code reaches them."""

    @property
    def repeats(self) -> list[Alike]:
        """The steps whose work may be done twice, so that a person should look first.

        An activity with no outcome may have run all the same, and a child starts from its
        beginning, whatever it had done before it failed.
        """
        own = [Alike(s.kind, s.name, s.outcome, 1) for s in [self.start] if s]
        return [
            each
            for each in (*own, *self.alongside, *self.later)
            if each.kind in ("child", "detached")
            or (each.kind == "activity" and each.outcome != "failed")
        ]


def plan(source_id: str, events: Sequence[pb.HistoryEvent], event_id: int | None) -> Plan:
    """Raises what the rerun itself would if `event_id` is not a step."""
    steps = steps_of(events)
    failure = failure_of(events, steps)
    if event_id is None:
        proposed = failure.rerun_from if failure else _where_it_was_terminated(events, steps)
        if proposed is None:
            return Plan(failure, None)
        event_id = proposed.event_id
    # Found as the rerun will find it, since some SDKs give a retry the ID of its first attempt.
    at = find_target(events, source_id, event_id)
    before = [step for step in steps if step.position < at]
    start = steps[len(before)]
    own, later = {start}, []
    for step in steps[len(before) + 1 :]:
        if step.previous in own:
            own.add(step)
        else:
            later.append(step)
    following = range(at, len(events))
    next_turn = next((p for p in following if events[p].HasField("workflowStarted")), len(events))
    under_way = [step for step in before if (step.ended_at or at) >= at]
    together = dict.fromkeys(under_way + [step for step in later if step.position < next_turn])
    for step in later:  # Their retries, so that each is shown with how it ended at last.
        if step.previous in together:
            together[step] = None
    return Plan(
        failure,
        replace(start, outcome=max(own, key=lambda step: step.position).outcome),
        _alike(step for step in before if (step.ended_at or at) < at),
        _alike(together),
        _alike(step for step in later if step not in together) + _detached(events[at:]),
    )


def _detached(events: Sequence[pb.HistoryEvent]) -> list[Alike]:
    """No rerun can begin at one, but the code starts it again. History does not have its name."""
    times = sum(event.HasField("detachedWorkflowInstanceCreated") for event in events)
    return [Alike("detached", "workflow", "completed", times)] if times else []


def _where_it_was_terminated(
    events: Sequence[pb.HistoryEvent], steps: Sequence[Step]
) -> Step | None:
    if not any(event.HasField("executionTerminated") for event in reversed(events)):
        return None
    return next((step for step in reversed(steps) if step.outcome == "unfinished"), None)


def _alike(steps: Iterable[Step]) -> list[Alike]:
    """Retried attempts and the delays between them are left out."""
    chosen = [step for step in steps if not step.is_back_off]
    retried = {step.previous for step in chosen}
    counts = Counter((s.kind, s.name, s.outcome) for s in chosen if s not in retried)
    return [Alike(*key, times) for key, times in counts.items()]
