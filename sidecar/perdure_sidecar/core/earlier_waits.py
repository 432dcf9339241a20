"""Finds the waits for events that a workflow has probably left behind.

No SDK reports that a wait lost a race, or that its event came in the turn that began it. Both stay
open in history, where they look like a wait that the code keeps for later.
"""

from collections import Counter
from collections.abc import Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.failed_steps import steps_of
from perdure_sidecar.core.instance import Instance


def left_behind(instance: Instance, events: Sequence[pb.HistoryEvent]) -> set[int]:
    """Their timers' ids. There are none unless the workflow has something else to wait for."""
    ledger = instance.ledger
    waits = ledger.event_waits.open
    if not waits:
        return set()
    steps = steps_of(events)
    new = (step for step in reversed(steps) if not (step.is_back_off or step.previous))
    latest = next((step.position for step in new), 0)
    earlier = range(latest, -1, -1)
    turn = next((p for p in earlier if events[p].HasField("workflowStarted")), 0)

    taken = {step.ended_at for step in steps if step.kind == "event"}
    spare = Counter(
        events[position].eventRaised.name.lower()
        for position in range(turn, latest)
        if events[position].HasField("eventRaised") and position not in taken
    )
    found = set()
    is_busy = bool(ledger.activities or ledger.remote_activities or ledger.open_children)
    for step in steps:
        if (wait := waits.get(step.event_id)) is None:
            is_current = step.position > turn and step.event_id in ledger.timers
            is_busy |= is_current
        elif step.position < turn:
            found.add(step.event_id)
        elif spare[wait.name]:
            spare[wait.name] -= 1
            found.add(step.event_id)
        else:
            is_busy = True
    return found if is_busy else set()
