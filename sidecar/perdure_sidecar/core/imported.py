"""What the runtime has to know about instances that come from Dapr.

An import reserves every id before it copies any instance, so that a message for an instance that
is not here yet waits for it. daprd sends a turn's work before it commits the turn, so an imported
workflow may ask again for work that has begun or ended. And a child that daprd started may not know
which execution of its parent did so.
"""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import IMPORT_RECEIPT, Detail, Instance, origin_key
from perdure_sidecar.core.ledger import action_of

FORMAT = 1


def record_of(state: Instance | Draft) -> st.Imported | None:
    receipt = state.receipts.get(IMPORT_RECEIPT)
    return st.Reply.FromString(receipt.reply).imported if receipt else None


def keep(draft: Draft, record: st.Imported) -> None:
    reply = st.Reply(imported=record)
    reply.imported.format = FORMAT
    draft.keep_receipt(IMPORT_RECEIPT, reply, None)


def is_reserved(draft: Draft) -> bool:
    record = None if draft.exists else record_of(draft)
    return record is not None and record.state == st.Imported.RESERVED


def not_yet(instance_id: str) -> Unavailable:
    return Unavailable(
        f"Instance {instance_id!r} has not been imported from Dapr yet. Run `perdure import dapr` "
        "until it is, or force a purge of it to give it up."
    )


def of_this_execution(draft: Draft) -> st.Imported | None:
    record = record_of(draft)
    return record if record and record.execution_id == draft.execution_id else None


def same_origin(own: st.Origin, claimed: st.Origin) -> bool:
    """Compares the execution only if the child knows it."""
    if own.execution_id:
        return own == claimed
    return all(
        getattr(own, field) == getattr(claimed, field)
        for field in ("app_id", "instance_id", "action_id", "detached")
    )


def was_started_by(own: st.Origin, created_at: int, claimed: st.Origin, since: int) -> bool:
    """Like `same_origin`, and takes the child's age in place of an execution that it lacks."""
    return same_origin(own, claimed) and (bool(own.execution_id) or created_at >= since)


def is_repeated_start(draft: Draft, start: st.Start) -> bool:
    return (
        start.HasField("children_since")
        and IMPORT_RECEIPT in draft.receipts
        and not draft.damage
        and was_started_by(
            draft.header.origin, draft.created_at, start.origin, start.children_since
        )
    )


def is_from_child(draft: Draft, notice: st.Notice) -> bool:
    """Whether a notice that names no execution is from a child that this one had when imported."""
    child = draft.ledger.open_children.get(notice.action_id)
    if child is None or child.instance_id != notice.child_id or not of_this_execution(draft):
        return False
    # While its start is unanswered, the id may belong to an earlier execution's child.
    start = origin_key(draft.policy.app_id, draft.execution_id, notice.action_id)
    return start not in draft.backlog.requests


def hold_early_outcomes(draft: Draft, outcomes: list[pb.HistoryEvent]) -> None:
    held = draft.stored(st.Events(events=outcomes)) if outcomes else None
    draft.set_detail(Detail.EARLY_OUTCOMES, held)


def deliver_early_outcome(draft: Draft, scheduled: pb.HistoryEvent) -> bool:
    """Answers an action with the outcome that daprd had for it, and returns whether it had one."""
    if Detail.EARLY_OUTCOMES not in draft.details:
        return False
    held = list(st.Events.FromString(draft.details[Detail.EARLY_OUTCOMES]).events)
    for outcome in held:
        if action_of(outcome) == action_of(scheduled):
            hold_early_outcomes(draft, [other for other in held if other is not outcome])
            draft.enqueue(outcome)
            return True
    return False
