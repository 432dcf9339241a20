"""What the passing of time does to an instance."""

import json

from perdure.units import format_duration
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import children, deadlines, executions, retention, schedules, starts
from perdure_sidecar.core.commands import apply_purge, end_terminated
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.messages import failure, text


def elapse(draft: Draft) -> None:
    """Fires due timers, and applies a scheduled start, schedule, timeout or expiry that is due.

    It reads only the stored state, the policies and the time, so a late or repeated alarm does no
    harm.
    """
    starts.refresh(draft)
    if time_out(draft):
        return
    header, now = draft.header, draft.now
    if not draft.exists:
        draft.drop_expired_receipts()
        schedules.elapse(draft)
    elif retention.has_expired(draft):
        if header.stall.reason == pb.STATE_UNREADABLE and not draft.damage:
            executions.clear_stall(draft)  # It has been repaired, and no worker has come yet.
        else:
            apply_purge(draft, st.Purge())
    elif header.HasField("start_at") and header.start_at <= now:
        header.started_at = header.start_at
        header.ClearField("start_at")
        starts.become_due(draft)
    deadlines.catch_up(draft)


def time_out(draft: Draft) -> bool:
    """Terminates a workflow and its tree if its timeout has passed, and returns whether it did.

    It comes before any other change, so nothing that happened after the timeout enters history.
    """
    header = draft.header
    if not 0 < header.times_out_at <= draft.clock or draft.damage or not draft.live:
        return False
    starts.refresh(draft)  # The timeout may have been raised or removed since it was stored.
    if not 0 < header.times_out_at <= draft.clock:
        return False
    limit = format_duration(header.timeout)
    why = f"Workflow {draft.id!r} did not finish within its timeout of {limit}."
    event = pb.ExecutionTerminatedEvent(input=text(json.dumps(why)), recurse=True)
    children.terminate(draft, event)
    end_terminated(draft, event, failure("WorkflowTimeout", why))
    header.left_children, header.timed_out = False, True
    return True
