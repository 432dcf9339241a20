"""Retries that reuse the id of the action that failed, as durabletask-dapr 0.17.0 and earlier do.

Outcomes, receipts and reminders all name an action by its id, so a late or repeated outcome of one
attempt could be taken for the next one's. Each retry is therefore recorded under an id of its own,
from which the SDK's id can be read again. Only a turn's request shows the SDK's.
"""

from collections.abc import Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.ledger import Action, action_of

FIRST_ID = 1_000_000_000
_PER_RETRY = 100_000
"""The second retry of action 7 is 1000200007. This is part of the stored format."""
_LARGEST_ID = 2**31 - 1
_FAILURES = ("taskFailed", "childWorkflowInstanceFailed")


def sdk_id(action_id: int) -> int:
    return action_id % _PER_RETRY if action_id >= FIRST_ID else action_id


def id_for_retry(history: Sequence[pb.HistoryEvent], asked: Action, name: str) -> int | None:
    """The id under which to record an action that history has, or None if it is not a retry.

    It is one if its last attempt had the same name and failed, and a timer was then set.
    """
    kind, action_id = asked
    attempts, same_name, failed, waited = 0, False, False, False
    for event in history:
        action, event_kind = action_of(event), event.WhichOneof("eventType")
        if action is None or (action[0], sdk_id(action[1])) != asked:
            waited |= failed and event_kind == "timerCreated"
        elif event_kind == kind:
            attempts += 1
            same_name, failed, waited = getattr(event, kind).name == name, False, False
        else:
            failed = event_kind in _FAILURES
    own_id = FIRST_ID + attempts * _PER_RETRY + action_id
    fits = 0 <= action_id < _PER_RETRY and own_id <= _LARGEST_ID
    return own_id if same_name and waited and fits else None


def show_sdk_id(event: pb.HistoryEvent) -> None:
    """Edits an event that asks for a retry, or answers one."""
    action = action_of(event)
    if action is None or action[1] < FIRST_ID or action[0] == "timerCreated":
        return
    kind = str(event.WhichOneof("eventType"))
    if kind == action[0]:
        event.eventId = sdk_id(action[1])
    else:
        getattr(event, kind).taskScheduledId = sdk_id(action[1])
