"""The work that a stored state owes: a turn, activities, messages and an alarm.

The runtime starts nothing that does not follow from this, so it recovers from a crash by calling
`owed` on what is stored.
"""

from collections.abc import Mapping

from perdure.instants import Instant
from perdure.wire import schedules_pb2 as sc
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import NOTHING, OVER, Alarm, Instance, Message, Owed
from perdure_sidecar.core.records import Status

START = "start"
TIMER = "timer"
RETENTION = "retention"


def owed(instance: Instance) -> Owed:
    header = instance.header
    has_news = bool(instance.inbox) or not header.begun or instance.damage is not None
    has_news = has_news or header.stall.reason == pb.STATE_UNREADABLE  # A turn ends that stall.
    if instance.damage and header.tampering and instance.live:
        return NOTHING
    turn = (has_news or header.needs_replay) and takes_turns(instance)
    ledger = instance.ledger
    # The first release leaves `inbox_full` set when it empties the inbox.
    is_full = header.inbox_full and instance.backlog.outcomes
    activities = ledger.stragglers() if is_full or header.queued else ledger.activities
    return Owed(turn, activities, instance.outbox, _alarm(instance))


def takes_turns(instance: Instance) -> bool:
    """Whether the instance may run a turn: it is not finished, suspended or yet to start.

    A suspended instance's events wait in its inbox, because SDKs buffer them incorrectly.
    """
    header = instance.header
    if header.stall.reason == pb.WORKER_KEEPS_CRASHING and not header.stall.HasField("action_id"):
        return False  # Every crash brings a new worker, so only an operator can end this stall.
    is_held = header.suspended or header.queued or header.HasField("start_at")
    return header.phase not in OVER and not is_held and not (instance.damage and header.tampering)


def alarm_name(status: Status, header: st.Header | None) -> str:
    """A timeout keeps clear of the `start` reminder, which may be about to run the first turn."""
    if status in OVER:
        return RETENTION
    return START if status == Status.PENDING and not (header and header.times_out_at) else TIMER


def schedule_alarm(progress: sc.Progress, outbox: Mapping[int, Message]) -> Instant | None:
    """When a schedule next has a run to start. That waits until the last start is answered."""
    if progress.paused or not progress.HasField("next_at"):
        return None
    if any(message.app_id == progress.target_app_id for message in outbox.values()):
        return None
    return max(progress.next_at, progress.retry_at)


def _alarm(instance: Instance) -> Alarm | None:
    header = instance.header
    at: Instant | None = None
    if header.phase == Status.PURGED:
        expiries = (receipt.keep_until for receipt in instance.receipts.values())
        at = max((expiry for expiry in expiries if expiry is not None), default=None)
        if header.HasField("schedule") and not instance.damage:
            at = schedule_alarm(header.schedule, instance.outbox) or at
    elif header.HasField("start_at"):
        at = header.start_at
    elif first := instance.ledger.first_timer():
        at = first[0].fire_at
    if header.HasField("expires_at"):  # A stalled instance can have timers and an expiry.
        at = header.expires_at if at is None else min(at, header.expires_at)
    if header.deadlines:
        deadline = min(header.deadlines.values())
        at = deadline if at is None else min(at, deadline)
    # The first release leaves it set at the end. Damage can hide the children to terminate.
    if header.times_out_at and instance.live and not instance.damage:
        at = header.times_out_at if at is None else min(at, header.times_out_at)
    return None if at is None else Alarm(alarm_name(instance.summary.status, header), at)
