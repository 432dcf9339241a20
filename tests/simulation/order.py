"""Checks that nothing enters a history ahead of something that truly happened before it.

It does not trust the times that the runtime writes on results and events. One happened no sooner
than it first reached a sidecar, and no later than it was stored. An activity's result also happened
no later than it reached the instance's owner, for as long as that process stays the owner. A timer
happened when it was due, give or take what the sidecars' clocks have been wrong by.
"""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field

from perdure.instants import SECOND, from_timestamp
from tests.simulation.loop import EPOCH

SLACK = 0.001
_NOT_REGISTERED = "ActivityNotRegisteredError"
_TASKS = ("taskCompleted", "taskFailed")
_CHILDREN = ("childWorkflowInstanceCompleted", "childWorkflowInstanceFailed")


@dataclass
class _Pending:
    """What has happened to one execution and is not in its history, each with its latest time."""

    stored: dict = field(default_factory=dict)
    accepted: dict = field(default_factory=dict)
    timers: dict = field(default_factory=dict)
    waits: dict = field(default_factory=dict)
    tasks: set = field(default_factory=set)


class Order:
    def __init__(self, audit):
        self._audit = audit
        self.enabled = False
        self.ahead = self.behind = 0.0
        """The most that any sidecar's clock has been wrong by."""
        self._arrivals = {}
        self._pending = defaultdict(_Pending)
        self._writers = {}

    def skewed(self, seconds):
        self.ahead, self.behind = max(self.ahead, seconds), max(self.behind, -seconds)

    def arrived(self, sidecar, command):
        if not self.enabled:
            return
        match command.WhichOneof("kind"):
            case "event":
                key = command.instance_id, command.event.name, command.event.input.value
            case "notice":
                key = command.notice.execution_id, command.notice.action_id
            case "result":
                key = command.result.execution_id, command.result.response.taskId
                pending = self._pending[key[0]]
                # A worker that lacks the activity has not given it an outcome.
                is_outcome = command.result.response.failureDetails.errorType != _NOT_REGISTERED
                owns = sidecar.engine.context.owns(command.instance_id)
                if is_outcome and owns and key[1] in pending.tasks:
                    pending.accepted.setdefault(key, (_now(), sidecar, sidecar.process))
            case _:
                return
        self._arrivals.setdefault(key, _now())

    def writing(self, sidecar, write):
        if self.enabled:
            self._writers[id(write)] = write, sidecar.process

    def committed(self, execution, write):
        """An outcome that another process has not heard of counts from when that process does."""
        _, process = self._writers.pop(id(write), (None, None))
        accepted = self._pending[execution.execution_id].accepted
        for key, (at, sidecar, holder) in list(accepted.items()):
            if holder is not process or sidecar.lost_lease_since(at):
                del accepted[key]

    def stored(self, execution, event):
        if self.enabled and (key := _key(execution, event)):
            pending = self._pending[execution.execution_id]
            pending.stored.setdefault(_identity(key, event), _now())

    def appended(self, execution, event):
        if not self.enabled:
            return
        pending, kind = self._pending[execution.execution_id], event.WhichOneof("eventType")
        if kind == "taskScheduled":
            pending.tasks.add(event.eventId)
        elif kind == "timerCreated":
            pending.timers[event.eventId] = _seconds(event.timerCreated.fireAt)
            pending.waits[event.eventId] = event.timerCreated.externalEvent.name
        elif kind == "timerFired":
            due = pending.timers.pop(event.timerFired.timerId, -math.inf)
            self._check(execution, pending, f"timer {event.timerFired.timerId}", due - self.ahead)
        elif key := _key(execution, event):
            pending.stored.pop(_identity(key, event), None)
            earliest = self._arrivals.get(key, -math.inf)
            if event.taskFailed.failureDetails.errorType == "ActivityTimeout":
                earliest = _seconds(event.timestamp) - self.ahead
            self._check(execution, pending, f"{kind} {key[1:]}", earliest)
            if kind == "eventRaised":  # It may have ended a wait, whose timer then never fires.
                for timer_id in [i for i, name in pending.waits.items() if name == key[1]]:
                    del pending.waits[timer_id]
                    pending.timers.pop(timer_id, None)
            else:
                pending.tasks.discard(key[1])
                pending.accepted.pop(key, None)

    def _check(self, execution, pending, what, earliest):
        waiting = [
            *((at, key[1:]) for key, at in pending.stored.items()),
            *((at, f"the result of task {key[1]}") for key, (at, *_) in pending.accepted.items()),
            *((due + self.behind, f"timer {i}") for i, due in pending.timers.items()),
        ]
        at, first = min(waiting, key=lambda pair: pair[0], default=(math.inf, None))
        self._audit.check(
            at + SLACK >= earliest,
            f"{execution.instance_id}: out of order: {what}, from {earliest:.3f} s or later, went "
            f"ahead of {first}, from {at:.3f} s or sooner",
        )


def _key(execution, event):
    kind = event.WhichOneof("eventType")
    if kind == "eventRaised":
        return execution.instance_id, event.eventRaised.name, event.eventRaised.input.value
    if kind in (*_TASKS, *_CHILDREN):
        return execution.execution_id, getattr(event, kind).taskScheduledId
    return None


def _identity(key, event):
    """A client that retries raises the same event twice."""
    return (*key, from_timestamp(event.timestamp))


def _seconds(timestamp):
    return (from_timestamp(timestamp) - EPOCH) / SECOND


def _now():
    return asyncio.get_running_loop().time()
