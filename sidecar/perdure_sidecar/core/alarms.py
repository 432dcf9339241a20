"""What the passing of time does to an instance."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import deadlines, executions
from perdure_sidecar.core.commands import apply_purge
from perdure_sidecar.core.draft import Draft


def elapse(draft: Draft) -> None:
    """Fires due timers, and applies a scheduled start or an expiry that has come due.

    It reads only the stored state and the time, so a late or repeated alarm does no harm.
    """
    header, now = draft.header, draft.now
    if not draft.exists:
        draft.drop_expired_receipts()
    elif header.HasField("expires_at") and header.expires_at <= now:
        if header.stall.reason == pb.STATE_UNREADABLE and not draft.damage:
            executions.clear_stall(draft)  # It has been repaired, and no worker has come yet.
        else:
            apply_purge(draft, st.Purge())
    elif header.HasField("start_at") and header.start_at <= now:
        header.ClearField("start_at")
    deadlines.catch_up(draft)
