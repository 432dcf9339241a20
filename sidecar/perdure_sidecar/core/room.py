"""How much may wait in an instance's inbox and outbox.

An instance is loaded whole, so these limits also bound the memory that one instance can take. Each
is raised to twice the message size limit, if that is more.
"""

from collections.abc import Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import envelopes
from perdure_sidecar.core.backlog import Backlog
from perdure_sidecar.core.ledger import Ledger
from perdure_sidecar.core.policy import Policy

MAX_INBOX_EVENTS = 100_000
MAX_INBOX_BYTES = 64 << 20
MAX_OUTCOME_BYTES = 16 << 20
"""Of the inbox, for the outcomes of activities and children."""
SMALL_OUTCOME_BYTES = 1024
"""One of this size is always taken, since history bounds how many there can be."""
MAX_OUTBOX_BYTES = 64 << 20
OUTBOX_ENTRY_BYTES = 500
"""What an outbox entry counts for, beyond its payloads."""
_EVENT_BYTES = 60
"""Roughly how much larger an event is than the action that it records."""
_NO_LIMIT = 1 << 62


def takes_event(waiting: int, backlog: Backlog, policy: Policy) -> bool:
    room = max(MAX_INBOX_BYTES, 2 * policy.max_body_size)
    return waiting < MAX_INBOX_EVENTS and backlog.inbox_size < room


def is_full_of_outcomes(backlog: Backlog, policy: Policy) -> bool:
    size = backlog.outcomes_size
    return size >= MAX_OUTCOME_BYTES and size >= _raised(MAX_OUTCOME_BYTES, policy)


def takes_outcome(backlog: Backlog, event: pb.HistoryEvent, policy: Policy) -> bool:
    return not is_full_of_outcomes(backlog, policy) or event.ByteSize() <= SMALL_OUTCOME_BYTES


def for_outbox(policy: Policy) -> int:
    return _raised(MAX_OUTBOX_BYTES, policy)


def needed_in_outbox(
    ledger: Ledger, past: int, actions: Sequence[pb.WorkflowAction], policy: Policy
) -> int:
    """Roughly the bytes that a turn's actions add. `past` is the size of the history before them.

    An activity of this app goes to the outbox only if its execution ends before it does.
    """
    ends = any(action.HasField("completeWorkflow") for action in actions)
    needed = 0
    for task in ledger.activities.values() if ends else ():
        if task.outbox_number is None:
            scheduled = pb.HistoryEvent.FromString(task.scheduled).taskScheduled
            needed += OUTBOX_ENTRY_BYTES + task.size
            needed += past if scheduled.historyPropagationScope else 0
    for action in actions:
        own = action.ByteSize()
        if policy.offload and own >= policy.offload.threshold:
            own = envelopes.TYPICAL_SIZE
        past += own + _EVENT_BYTES
        kind = action.WhichOneof("workflowActionType")
        is_local = action.router.targetAppID in ("", policy.app_id)
        if kind in ("createTimer", "completeWorkflow") or (
            kind == "scheduleTask" and is_local and not ends
        ):
            continue
        needed += OUTBOX_ENTRY_BYTES + own
        called, child = action.scheduleTask, action.createChildWorkflow
        needed += past if called.historyPropagationScope or child.historyPropagationScope else 0
    return needed


def _raised(limit: int, policy: Policy) -> int:
    return _NO_LIMIT if policy.max_body_size <= 0 else max(limit, 2 * policy.max_body_size)
