"""Turns one execution's events into spans, with the names and attributes that Dapr gives them.

Only names, ids, times and error types are read. An error's message may quote a payload.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from perdure.instants import Instant, from_timestamp
from perdure.shortening import shortened
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.ledger import NEVER_SECONDS, other_app
from perdure_sidecar.core.spans import SpanRef, caller_of, creation_of

MAX_TEXT = 256
MAX_NOTES = 32
"""On one workflow's span. Later ones are left out."""

_NOTED = {
    "eventRaised": "Received external event",
    "executionSuspended": "Execution suspended",
    "executionResumed": "Execution resumed",
}


class Note(NamedTuple):
    """An OpenTelemetry span event: a workflow received an event, was suspended or was resumed."""

    name: str
    at: Instant
    attributes: Mapping[str, str]


class Span(NamedTuple):
    """A finished span, as `Recorder` gives it to `Export`. It holds no payload.

    It is plain data, so OpenTelemetry is imported only when tracing is on.
    """

    ref: SpanRef
    parent_id: str | None
    name: str
    kind: Literal["SERVER", "CLIENT", "INTERNAL"]
    start: Instant
    end: Instant
    attributes: Mapping[str, str | int]
    error: str | None = None
    notes: Sequence[Note] = ()
    links: Sequence[SpanRef] = ()


class _Action(NamedTuple):
    type: Literal["activity", "timer", "create_orchestration"]
    name: str
    at: Instant
    app_id: str = ""
    child_id: str = ""


class TracedExecution:
    """Builds the spans of one sampled execution from its events, for `Recorder`.

    It remembers the activities, timers and children that are still open, and returns each one's
    span once, when it ends.
    """

    def __init__(self, ref: SpanRef, start: pb.HistoryEvent) -> None:
        started = start.executionStarted
        caller = caller_of(started)
        self._ref = ref
        self._caller_id = caller.span_id if caller and caller != ref else None
        self._creation = creation_of(started)
        self._name = _short(started.name)
        self._instance_id = _short(started.workflowInstance.instanceId)
        self._execution_id = _short(started.workflowInstance.executionId.value)
        self._began = from_timestamp(start.timestamp)
        self._open: dict[int, _Action] = {}
        self._notes: list[Note] = []

    @property
    def weight(self) -> int:
        return len(self._open) + len(self._notes)

    def created(self, at: Instant) -> Iterator[Span]:
        """The span of the client's call that started it, which ends when the start is stored."""
        if self._creation:
            attributes = {
                "durabletask.type": "orchestration",
                "durabletask.task.name": self._name,
                "durabletask.task.instance_id": self._instance_id,
            }
            name, end = f"create_orchestration||{self._name}", max(at, self._began)
            yield Span(
                self._creation, self._caller_id, name, "CLIENT", self._began, end, attributes
            )

    def note(self, event: pb.HistoryEvent) -> Span | None:
        """Takes the next event of history, and returns the span that it ends."""
        kind, at = event.WhichOneof("eventType"), from_timestamp(event.timestamp)
        if kind == "taskScheduled":
            name = _short(event.taskScheduled.name)
            self._open[event.eventId] = _Action("activity", name, at, _short(other_app(event)))
        elif kind == "childWorkflowInstanceCreated":
            child = event.childWorkflowInstanceCreated
            name, app_id = _short(child.name), _short(other_app(event))
            child_id = _short(child.instanceId)
            self._open[event.eventId] = _Action("create_orchestration", name, at, app_id, child_id)
        elif kind == "timerCreated" and event.timerCreated.fireAt.seconds < NEVER_SECONDS:
            self._open[event.eventId] = _Action("timer", "", at)
        elif kind in _NOTED and len(self._notes) < MAX_NOTES:
            name = _short(event.eventRaised.name)
            self._notes.append(Note(_NOTED[kind], at, {"name": name} if name else {}))
        return self.settle(event)

    def settle(self, event: pb.HistoryEvent) -> Span | None:
        """The span that an outcome ends, if that is still open."""
        error, more = None, {}
        match event.WhichOneof("eventType"):
            case "taskCompleted" | "childWorkflowInstanceCompleted" as kind:
                action_id = getattr(event, kind).taskScheduledId
            case "taskFailed" | "childWorkflowInstanceFailed" as kind:
                failed = getattr(event, kind)
                action_id, error = failed.taskScheduledId, error_of(failed.failureDetails)
            case "timerFired":
                action_id, fire_at = event.timerFired.timerId, event.timerFired.fireAt
                if fire_at.seconds >= 0 and 0 <= fire_at.nanos < 10**9:
                    more = {"durabletask.fire_at": fire_at.ToJsonString()}
            case _:
                return None
        if action_id not in self._open:
            return None
        return self._close(action_id, from_timestamp(event.timestamp), error, more)

    def open_activities(self) -> list[int]:
        """Those that this app runs."""
        return [i for i, it in self._open.items() if it.type == "activity" and not it.app_id]

    def settle_unseen(self, action_id: int, at: Instant) -> Span:
        """For work that has ended, with an outcome that was never stored."""
        return self._close(action_id, at, None, {})

    def end(
        self, at: Instant, status: str, error: str | None, links: Sequence[SpanRef]
    ) -> Iterator[Span]:
        """Work that it leaves behind is closed too, since workers' spans name it as a parent."""
        for action_id in [i for i, action in self._open.items() if action.type != "timer"]:
            yield self._close(action_id, at, None, {"perdure.unfinished": True})
        attributes = {
            "durabletask.type": "orchestration",
            "durabletask.task.name": self._name,
            "durabletask.task.instance_id": self._instance_id,
            "durabletask.task.execution_id": self._execution_id,
            "durabletask.runtime_status": status,
        }
        name, end = f"orchestration||{self._name}", max(at, self._began)
        parent_id = self._creation.span_id if self._creation else self._caller_id
        yield Span(
            *(self._ref, parent_id, name, "SERVER", self._began, end),
            *(attributes, error, self._notes, links),
        )

    def _close(
        self, action_id: int, at: Instant, error: str | None, more: Mapping[str, str | int]
    ) -> Span:
        action = self._open.pop(action_id)
        attributes: dict[str, str | int] = {
            "durabletask.type": "orchestration" if action.child_id else action.type,
            "durabletask.task.instance_id": action.child_id or self._instance_id,
            "durabletask.task.task_id": action_id,
            **more,
        }
        if action.name:
            attributes["durabletask.task.name"] = action.name
        if action.app_id:
            attributes["perdure.target_app_id"] = action.app_id
        return Span(
            self._ref.of_action(action_id),
            self._ref.span_id,
            f"{action.type}||{action.name}" if action.name else action.type,
            "INTERNAL" if action.type == "timer" else "CLIENT" if action.child_id else "SERVER",
            action.at,
            max(at, action.at),  # An outcome may carry another host's time.
            attributes,
            error,
        )


def error_of(failure: pb.TaskFailureDetails) -> str:
    return _short(failure.errorType) or "failed"


def _short(text: str) -> str:
    return shortened(text, MAX_TEXT)
