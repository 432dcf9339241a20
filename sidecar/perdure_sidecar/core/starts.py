"""When a workflow may start under `maxRunning`, and when its `timeout` then ends it.

The header records what the policies said when it was last written. `is_outdated` compares that
with the present policies, and `refresh` brings it up to date, which is how an edit reaches the
instances that already exist.
"""

from typing import NamedTuple

from perdure.instants import Instant, after, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import generations
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import NoSuchInstance, Unavailable
from perdure_sidecar.core.instance import OVER, Detail
from perdure_sidecar.core.policy import MaxRunning, Policy
from perdure_sidecar.core.records import Status, Summary


class Ticket(NamedTuple):
    """Names one workflow, through all of its generations, to the queue of its `maxRunning`.

    Tickets sort oldest first, and a later workflow with the same ID has another.
    """

    created_at: Instant
    instance_id: str

    @classmethod
    def of(cls, row: Summary, header: st.Header) -> "Ticket":
        return cls(generations.first_created_at(header, row.created_at), row.instance_id)


def limit_of(policy: Policy, name: str, header: st.Header) -> MaxRunning | None:
    """A child is under no limit, since its parent may hold the last slot and wait for it."""
    if header.HasField("origin") and not header.origin.detached:
        return None
    return policy.for_workflow(name).max_running


def standing(header: st.Header) -> "st.Slots.Standing.ValueType":
    if header.phase in OVER:
        return st.Slots.ENDED
    if header.HasField("start_at") or (header.queued and header.suspended):
        return st.Slots.NOT_READY
    return st.Slots.WAITING if header.queued else st.Slots.RUNNING


def become_due(draft: Draft) -> None:
    """It has been created, or its scheduled start has come. It starts unless it needs a slot."""
    if not draft.policy.workflow_policies:
        return
    header = draft.header
    if limit_of(draft.policy, draft.name, header):
        header.queued, header.phase = True, Status.PENDING
        header.ClearField("first_turn_at")  # A rerun has one already.
    else:
        _set_timeout(draft)


def admit(draft: Draft, created_at: Instant) -> None:
    """Starts the workflow that was created then, which has been given a slot."""
    if draft.live and draft.header.guessed:
        raise Unavailable(f"Instance {draft.id!r} is damaged. Restore it, or purge it.")
    if not draft.live or generations.first_created_at(draft.header, draft.created_at) != created_at:
        raise NoSuchInstance.named(draft.id)
    if draft.header.queued:
        _leave_queue(draft)


def is_outdated(policy: Policy, name: str, header: st.Header) -> bool:
    if header.phase in OVER or header.guessed or header.HasField("start_at"):
        return False
    if header.queued:
        return limit_of(policy, name, header) is None
    return header.timeout != (policy.for_workflow(name).timeout or 0)


def refresh(draft: Draft) -> None:
    if draft.damage or not is_outdated(draft.policy, draft.name, draft.header):
        return
    if draft.header.queued:
        _leave_queue(draft)
    else:
        _set_timeout(draft)


def _leave_queue(draft: Draft) -> None:
    header = draft.header
    header.queued, header.owes_activities, header.started_at = False, False, draft.clock
    if header.begun:  # A rerun takes no turn until some of its work has an outcome.
        header.phase, header.first_turn_at = Status.RUNNING, draft.now
    _set_timeout(draft)


def _set_timeout(draft: Draft) -> None:
    header = draft.header
    header.timeout = draft.policy.for_workflow(draft.name).timeout or 0
    header.times_out_at = after(_started_at(draft), header.timeout) if header.timeout else 0


def _started_at(draft: Draft) -> Instant:
    if draft.header.started_at:
        return draft.header.started_at
    # An earlier release, or an import, does not record when a scheduled start came.
    start = pb.HistoryEvent.FromString(draft.details.get(Detail.START, b"")).executionStarted
    created_at = generations.first_created_at(draft.header, draft.created_at)
    return max(created_at, from_timestamp(start.scheduledStartTimestamp))
