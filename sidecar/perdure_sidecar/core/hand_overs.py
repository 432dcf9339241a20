"""Records the hand-overs of turns and activities, and stalls the work that cannot be handed over.

`deliveries` holds the rules for counting. A held activity stays open, so nothing is lost with it.
"""

import shlex

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries, HandOver, Hold
from perdure_sidecar.core import deliveries, stalls
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.policy import DEFAULT_MAX_DELIVERIES


def note_turn(draft: Draft, report: Deliveries) -> bool:
    """Records that a turn is going out again, or was lost. Returns whether turns may go on."""
    header = draft.header
    if not draft.live or draft.damage:
        return False
    known = header.turn_deliveries if header.HasField("turn_deliveries") else None
    if not deliveries.is_exhausted(known, report, DEFAULT_MAX_DELIVERIES):
        header.turn_deliveries.CopyFrom(_merged(known, report))
        return True
    header.turn_deliveries.CopyFrom(Deliveries(lost=report.lost))
    stall = stalls.new_stall(
        pb.WORKER_KEEPS_CRASHING,
        f"The code of workflow {draft.name!r} {_kills(report)}",
        f"Fix the code, then run `perdure workflow retry {shlex.quote(draft.id)}`.",
    )
    stalls.enter(draft, stall)
    return False


def turn_answered(draft: Draft) -> None:
    if draft.header.turn_deliveries.out and not draft.damage:
        draft.header.turn_deliveries.out = False


def note_activity(draft: Draft, hand_over: HandOver) -> bool:
    """Records the progress of a hand-over. Returns whether the activity may go on."""
    key, report = TaskKey(hand_over.execution_id, hand_over.task_id), hand_over.deliveries
    if key not in draft.ledger.activities:
        return False
    name, entry = draft.ledger.activities[key].name, deliveries.entry_of(draft, key)
    known = deliveries.stored(draft, entry)
    if deliveries.is_overdue(draft, entry, draft.clock) or is_held_for_crashes(known):
        return False
    if known is not None and report.lost < known.lost:
        return True  # It is about an earlier hand-over.
    if deliveries.is_exhausted(known, report, deliveries.limit_for(draft.policy, name)):
        hold = Hold(
            reason=pb.WORKER_KEEPS_CRASHING,
            cause=f"The {_activity(name, key)} {_kills(report)}",
            remedy=f"Fix the code, then run `perdure workflow retry {shlex.quote(draft.id)}`, or "
            f"{_by_hand(draft, key)}",
        )
        store(draft, key, Deliveries(lost=report.lost, held=hold))
        return False
    record = _merged(known, report)
    if hand_over.lasted:
        record.ClearField("held")
    store(draft, key, record)
    # A restart of the sidecar does not end a hand-over, so the first deadline stands.
    if hand_over.deadline and report.out and entry not in draft.header.deadlines:
        draft.header.deadlines[entry] = hand_over.deadline
    return True


def note_missing(draft: Draft, key: TaskKey, *, hold: bool) -> None:
    """Ends a hand-over to a worker that lacks the activity, which does not count as lost."""
    if key not in draft.ledger.activities:
        return
    known = deliveries.of_activity(draft, key)
    if (known is None and not hold) or is_held_for_crashes(known):
        return
    record = known or Deliveries()
    record.out = record.alone = False
    if hold:
        name = draft.ledger.activities[key].name
        record.held.reason = pb.CODE_NOT_AVAILABLE
        record.held.cause = f"No connected worker has the {_activity(name, key)}."
        record.held.remedy = (
            "It resumes when a worker that has it connects, so roll back or deploy it again, or "
            f"{_by_hand(draft, key)}"
        )
    store(draft, key, record)


def is_held_for_crashes(record: Deliveries | None) -> bool:
    return record is not None and record.held.reason == pb.WORKER_KEEPS_CRASHING


def store(draft: Draft, key: TaskKey, record: Deliveries) -> None:
    """Writes an activity's record, and shows a change of its hold on the workflow that waits."""
    entry, caller = deliveries.entry_of(draft, key), draft.ledger.activities[key].caller
    held_before = (deliveries.stored(draft, entry) or Deliveries()).held
    if not record.out:
        deliveries.forget(draft, entry)
    draft.set_detail(entry, record.SerializeToString())
    if record.held == held_before:
        return
    if caller:
        report = st.StallReport(execution_id=key.execution_id, action_id=key.task_id)
        if record.HasField("held"):
            report.stall.CopyFrom(stalls.of_hold(record.held))
        draft.send(st.Command(app_id=caller, instance_id=draft.id, stall_report=report))
    else:
        stalls.show_holds(draft)


def _merged(known: Deliveries | None, report: Deliveries) -> Deliveries:
    record = Deliveries(lost=report.lost, out=report.out, alone=report.alone, newest=report.newest)
    if known is not None and known.out and known.lost == report.lost:
        record.alone = known.alone and report.alone  # Reports can overtake each other.
    if known is not None and known.HasField("held"):
        record.held.CopyFrom(known.held)
    return record


def _activity(name: str, key: TaskKey) -> str:
    return f"activity {name[:200]!r} (task {key.task_id})"


def _kills(report: Deliveries) -> str:
    return (
        f"seems to crash its worker: the worker was lost on {report.lost} deliveries, and had no "
        "other work during the last."
    )


def _by_hand(draft: Draft, key: TaskKey) -> str:
    command = f"perdure workflow resolve {shlex.quote(draft.id)} --task {key.task_id}"
    return f"give the activity an outcome with `{command}`."
