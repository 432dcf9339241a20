"""What an instance has asked for and not yet received."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from perdure.instants import from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core.envelopes import Ref, may_hold_one, refs_in
from perdure_sidecar.core.event_waits import EventWaits
from perdure_sidecar.core.layered import Copier, Table
from perdure_sidecar.core.names import can_exist
from perdure_sidecar.core.timers import Timer, TimerHeap, pop, push

NEVER_SECONDS = 253402300799
"""The last second of year 9999, which SDKs send as the timeout of a wait that has none."""

Action: TypeAlias = tuple[str, int]
"""The kind and the id of the event that scheduled an activity, a timer or a child."""


class TaskKey(NamedTuple):
    """Identifies an activity within an instance, in the ledger and throughout the runtime.

    It includes the execution id because task ids start again with each execution.
    """

    execution_id: str
    task_id: int


class Task(NamedTuple):
    """An activity in the ledger that has no outcome yet.

    The activity driver builds the worker's request from it. A straggler is an activity that has
    outlived its execution or is run for another app. It is stored in the outbox, not in history.
    """

    name: str
    scheduled: bytes
    """The `taskScheduled` event."""
    position: int
    """The position of that event in history."""
    outbox_number: int | None = None
    """For a straggler, the number of the outbox entry that stores it."""
    propagated: bytes | None = None
    """For a straggler, a copy of its propagated history, since the original is not available."""
    caller: str = ""
    """The app that asked for it, if that is another app."""

    @property
    def size(self) -> int:
        return len(self.scheduled) + len(self.propagated or b"")


class Child(NamedTuple):
    """Where a child workflow runs. Recursive terminates and purges follow these from the ledger."""

    app_id: str
    """Empty for this app."""
    instance_id: str


def other_app(event: pb.HistoryEvent) -> str:
    """The app that a scheduling event targets, or "" if that is the app that scheduled it."""
    router = event.router
    target = router.targetAppID
    return "" if not target or target == router.sourceAppID else target


def action_of(event: pb.HistoryEvent) -> Action | None:
    """The action that an event asks for or answers."""
    match kind := event.WhichOneof("eventType"):
        case "taskScheduled" | "timerCreated" | "childWorkflowInstanceCreated":
            return kind, event.eventId
        case "taskCompleted" | "taskFailed":
            return "taskScheduled", getattr(event, kind).taskScheduledId
        case "childWorkflowInstanceCompleted" | "childWorkflowInstanceFailed":
            return "childWorkflowInstanceCreated", getattr(event, kind).taskScheduledId
        case "timerFired":
            return "timerCreated", event.timerFired.timerId
    return None


@dataclass(slots=True)
class Ledger:
    """An index of an instance's history: its open activities, timers, event waits and children.

    It is never stored. A `Draft` updates it with each new event, and `restore` rebuilds it from the
    stored ones. `owed` reads it to find the work that is outstanding.
    """

    activities: Table[TaskKey, Task] = field(default_factory=dict)
    """Activities that have no outcome yet, in the order in which they were scheduled."""
    remote_activities: Table[int, None] = field(default_factory=dict)
    """The ids of activities that another app runs, and that have no outcome yet."""
    timers: Table[int, Timer] = field(default_factory=dict)
    event_waits: EventWaits = field(default_factory=EventWaits)
    children: Table[int, Child] = field(default_factory=dict)
    open_children: Table[int, Child] = field(default_factory=dict)
    patches: tuple[str, ...] = ()
    highest_action_id: int = -1
    traced: bool = False
    """Whether the start event has a trace context, to be passed on."""
    suggested: bool = False
    """Whether history holds the suggestion to continue as new."""
    blobs: Table[str, Ref] = field(default_factory=dict)
    """The blobs that history refers to, by key."""
    offloaded_size: int = 0
    """The bytes that restoring those blobs would add to history."""
    optional_events: Mapping[str, int] = field(default_factory=dict)
    """How many events history has of each kind that some SDKs cannot replay, and so are not sent.
    Copies share this mapping, so never edit it."""
    _by_time: TimerHeap = field(default=None, compare=False)
    """It may still hold timers that have fired or been cancelled."""

    def copy(self, copy_of: Copier) -> "Ledger":
        return Ledger(
            copy_of(self.activities),
            copy_of(self.remote_activities),
            copy_of(self.timers),
            self.event_waits.copy(copy_of),
            copy_of(self.children),
            copy_of(self.open_children),
            self.patches,
            self.highest_action_id,
            self.traced,
            self.suggested,
            copy_of(self.blobs),
            self.offloaded_size,
            self.optional_events,
            self._by_time,
        )

    def first_timer(self) -> tuple[Timer, int] | None:
        """The earliest timer, with its id."""
        while heap := self._by_time:
            timer, timer_id = heap.first
            if self.timers.get(timer_id) == timer:
                return heap.first
            self._by_time = pop(heap) if self.timers else None
        return None

    def note(
        self, event: pb.HistoryEvent, execution_id: str, position: int, raw: bytes | None = None
    ) -> int | None:
        """Updates the ledger for an event that is added to history.

        Returns the id of the timeout that it cancels, if any, even one that has fired since.
        """
        raw, cancelled = raw or event.SerializeToString(), None
        if may_hold_one(raw) and (refs := refs_in(event)):
            self.blobs.update({ref.key: ref for ref in refs})
            self.offloaded_size += sum(ref.size for ref in refs)
        kind = event.WhichOneof("eventType")
        match kind:
            case "workflowStarted":
                self.patches += tuple(event.workflowStarted.version.patches)
            case "executionStarted":
                self.traced = event.executionStarted.HasField("parentTraceContext")
            case "taskScheduled" if other_app(event):
                self.remote_activities[event.eventId] = None
            case "taskScheduled":
                task = Task(event.taskScheduled.name, raw, position)
                self.activities[TaskKey(execution_id, event.eventId)] = task
            case "timerCreated":
                self._timer_created(event.eventId, event.timerCreated)
            case "childWorkflowInstanceCreated":
                child_id = event.childWorkflowInstanceCreated.instanceId
                child = Child(other_app(event), child_id)
                self.open_children[event.eventId] = child
                if can_exist(*child):  # Or a terminate or a purge would wait for it for ever.
                    self.children[event.eventId] = child
            case "eventRaised":
                self.suggested |= event.eventRaised.name == SUGGESTION_EVENT
                cancelled = self.event_waits.event_raised(event.eventRaised.name)
                if cancelled is not None:
                    self.timers.pop(cancelled, None)
            case "eventSent" | "executionStalled":
                counts = self.optional_events
                self.optional_events = {**counts, kind: counts.get(kind, 0) + 1}
            case "timerFired":
                self.event_waits.timed_out(event.timerFired.timerId)
                self.resolve(event, execution_id)
            case _:
                self.resolve(event, execution_id)
        if event.eventId > self.highest_action_id and kind != "executionCompleted":
            self.highest_action_id = event.eventId
        return cancelled

    def resolve(self, event: pb.HistoryEvent, execution_id: str) -> None:
        """Closes the work that an outcome answers. That happens as soon as it is in the inbox."""
        match event.WhichOneof("eventType"):
            case "taskCompleted" | "taskFailed" as kind:
                task_id = getattr(event, kind).taskScheduledId
                self.activities.pop(TaskKey(execution_id, task_id), None)
                self.remote_activities.pop(task_id, None)
            case "timerFired":
                self.timers.pop(event.timerFired.timerId, None)
            case "childWorkflowInstanceCompleted" | "childWorkflowInstanceFailed" as kind:
                self.open_children.pop(getattr(event, kind).taskScheduledId, None)
            case "executionCompleted":
                self.timers, self.open_children, self.remote_activities = {}, {}, {}
                self.event_waits = EventWaits()
                self.activities = self.stragglers()

    def note_straggler(self, straggler: st.Straggler, outbox_number: int) -> Task:
        event, has_history = straggler.scheduled, straggler.HasField("propagated")
        task = self.activities[TaskKey(straggler.execution_id, event.eventId)] = Task(
            event.taskScheduled.name,
            event.SerializeToString(),
            position=0,
            outbox_number=outbox_number,
            propagated=straggler.propagated.SerializeToString() if has_history else None,
            caller=straggler.caller,
        )
        return task

    def stragglers(self) -> dict[TaskKey, Task]:
        return {k: task for k, task in self.activities.items() if task.outbox_number is not None}

    def _timer_created(self, timer_id: int, timer: pb.TimerCreatedEvent) -> None:
        at = timer.fireAt
        if at.seconds < NEVER_SECONDS:
            self.timers[timer_id] = Timer(max(0, from_timestamp(at)), at.seconds, at.nanos)
            self._by_time = push(self._by_time, self.timers[timer_id], timer_id)
        origin = timer.WhichOneof("origin")
        if origin == "externalEvent":
            self.event_waits.add(timer_id, timer.externalEvent.name)
        elif origin is None and timer.HasField("name"):
            self.event_waits.add(timer_id, timer.name)
