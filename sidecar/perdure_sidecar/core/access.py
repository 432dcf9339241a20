"""What a WorkflowAccessPolicy lets another app do. `cluster/gate.py` asks, on each arrival."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf.message import DecodeError

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import WorkflowAccessPolicyDenied
from perdure_sidecar.core.instance import origin_key
from perdure_sidecar.core.ledger import TaskKey, other_app

DENIED = "access denied by workflow access policy"
WORKFLOW, ACTIVITY = "workflow", "activity"
NOT_ALLOWED, REQUIRES_UNMET = "NotAllowed", "RequiresUnmet"

OPERATIONS = {
    **dict.fromkeys(("start", "activity"), "schedule"),
    **dict.fromkeys(("read", "wait", "explain"), "get"),
    **dict.fromkeys(("purge", "tree"), "purge"),
    "event": "raise",
    "terminate": "terminate",
    "suspend": "pause",
    "resume": "resume",
    "rerun": "rerun",
}
"""The operation that a policy has to grant for each kind of command."""
REPLIES = ("notice", "stall_report")
"""These are about work that this app gave to their sender."""
REPAIRS = ("retry", "resolve")
"""These are about an activity that their sender gave to this app."""
_OUTCOMES = (
    *("taskCompleted", "taskFailed"),
    *("childWorkflowInstanceCompleted", "childWorkflowInstanceFailed"),
)


class Event(NamedTuple):
    """Something that happened in an app's history, in the words of `requires`."""

    type: str
    name: str
    app_id: str


class Grant(NamedTuple):
    """One entry of a rule: what its callers may do with the names that match."""

    callers: frozenset[str]
    type: str
    operations: frozenset[str]
    names: re.Pattern[str]
    requires: tuple[Event, ...] = ()


class Request(NamedTuple):
    """What another app asks for. The name is empty for an instance that does not exist."""

    caller: str
    type: str
    operation: str
    name: str


@dataclass(frozen=True, slots=True)
class Access:
    """All of an app's policies, added up. An app that has none has no `Access`, and is open."""

    names: tuple[str, ...] = ()
    grants: tuple[Grant, ...] = ()
    incomplete: bool = False
    """A policy is invalid, so it is not known whether what the others do not allow is denied."""

    def why_denied(self, request: Request, signed: Sequence[pb.PropagatedHistoryChunk] = ()) -> str:
        """Empty if it is allowed. `signed` holds the chunks whose signatures were verified."""
        matching = [
            grant
            for grant in self.grants
            if request.caller in grant.callers
            and (grant.type == request.type and request.operation in grant.operations)
            and grant.names.fullmatch(request.name)
        ]
        if not matching:
            return NOT_ALLOWED
        if any(not grant.requires for grant in matching):
            return ""
        happened = [event for chunk in signed for event in _events(chunk)]
        return "" if any(_in_order(g.requires, happened) for g in matching) else REQUIRES_UNMET


def _in_order(required: Iterable[Event], happened: Iterable[Event]) -> bool:
    rest = iter(happened)
    return all(event in rest for event in required)


def _events(chunk: pb.PropagatedHistoryChunk) -> Iterator[Event]:
    try:
        history = [pb.HistoryEvent.FromString(raw) for raw in chunk.rawEvents]
    except DecodeError:
        return
    started: dict[tuple[str, int], str] = {}
    for event in history:
        body = getattr(event, kind := event.WhichOneof("eventType") or "eventId")
        what = ACTIVITY if kind.startswith("task") else WORKFLOW
        if kind in ("taskScheduled", "childWorkflowInstanceCreated"):
            started[what, event.eventId] = body.name
            yield Event(f"{what}.started", body.name, chunk.appId)
        elif kind in ("taskCompleted", "childWorkflowInstanceCompleted"):
            yield Event(
                f"{what}.completed", started.get((what, body.taskScheduledId), ""), chunk.appId
            )
        elif kind == "eventRaised":
            yield Event("event.raised", body.name, chunk.appId)


def denial(request: Request, command: st.Command) -> WorkflowAccessPolicyDenied:
    """Both messages are Dapr's: a task's failure has the short one, and a client gets the other."""
    is_child = command.start.HasField("origin") and not command.start.origin.detached
    if is_child or command.HasField("activity"):
        return WorkflowAccessPolicyDenied(DENIED)
    return WorkflowAccessPolicyDenied(
        f"{DENIED}: app '{request.caller}' operation '{request.operation}' on workflow "
        f"'{request.name}' (instance '{subject_of(command)}')"
    )


def subject_of(command: st.Command) -> str:
    """The instance whose name decides. A rerun is addressed to the instance that it makes."""
    return command.rerun.sourceInstanceID if command.HasField("rerun") else command.instance_id


def is_reply_of(draft: Draft, command: st.Command, caller: str) -> bool:
    """Whether a notice or a stall report concerns nothing but work that was sent to that app."""
    about = command.notice if command.HasField("notice") else command.stall_report
    if command.notice.HasField("rerun"):  # A rerun is always in the app of its source.
        return False
    if command.notice.HasField("event"):
        kind = command.notice.event.WhichOneof("eventType")
        if kind not in _OUTCOMES:
            return False
        if getattr(command.notice.event, kind).taskScheduledId != about.action_id:
            return False
    return _sent_to(draft, about.execution_id, about.action_id) in (None, caller)


def _sent_to(draft: Draft, execution_id: str, action_id: int) -> str | None:
    """None if nothing waits for that work, so that a message about it changes nothing."""
    own, ledger, run = draft.policy.app_id, draft.ledger, draft.header.schedule.last_run
    for number in draft.backlog.requests.get(origin_key(own, execution_id, action_id), ()):
        return draft.outbox[number].app_id
    if execution_id and execution_id == run.instance_id:
        return run.app_id
    if execution_id not in ("", draft.execution_id):
        return None
    if action_id in ledger.open_children:
        return ledger.open_children[action_id].app_id or own
    if action_id in ledger.remote_activities:  # The first release kept no request in the outbox.
        for event in map(pb.HistoryEvent.FromString, draft.raw_history()):
            if event.eventId == action_id and event.HasField("taskScheduled"):
                return other_app(event)
    return own if TaskKey(execution_id, action_id) in ledger.activities else None


def is_repair_of(draft: Draft, command: st.Command, caller: str) -> bool:
    """Whether a retry or a resolve is for an activity which that app asked for."""
    asked = [key for key, task in draft.ledger.activities.items() if task.caller == caller]
    if command.HasField("retry"):
        return bool(asked)
    return TaskKey(command.resolve.execution_id, command.resolve.task_id) in asked
