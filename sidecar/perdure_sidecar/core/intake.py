"""The limit on each field that a client or a worker can send, and the check that applies them.

A test walks the wire definitions and fails if a field has no entry here. Stored state and imports
are never checked, so what is already past a limit goes on working. The servers discard the fields
that the wire definitions lack.
"""

from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import Message

from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import limits
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.records import MAX_NAME_BYTES


class Text(NamedTuple):
    """The rule for a text that is refused past `most` bytes. `what` names it in the refusal."""

    what: str
    most: int = MAX_NAME_BYTES
    quote: bool = True


class Items(NamedTuple):
    """The rule for a list that is refused past `most` items. `each` is the rule for an item."""

    what: str
    most: int
    each: "Rule"


class Time(NamedTuple):
    """The rule for a time that is refused unless it is valid. `what` names it in the refusal."""

    what: str


class Kind(Enum):
    """The rules that need no figure. `admit` has nothing to do for any but `NESTED`."""

    NESTED = auto()
    """A message whose own fields have entries."""
    FIXED = auto()
    """A number, a flag or an enum, for which the core gives every value a meaning."""
    ANY_TIME = auto()
    """A workflow's own time. After the year 9999 means never, and in the past means now."""
    PAYLOAD = auto()
    """Only the limits on the size of a request and of a history apply."""
    FAILS_THE_STEP = auto()
    """It counts as a payload. If `names` refuses it, the workflow gets that as an error."""
    UNUSED = auto()
    """It is neither stored nor passed on."""
    METADATA = auto()
    """The metadata API limits the total of what it keeps."""


Rule: TypeAlias = Text | Items | Time | Kind | Callable[[Any], None]
"""A function edits the value in place, or refuses it."""

NESTED, FIXED, PAYLOAD, UNUSED = Kind.NESTED, Kind.FIXED, Kind.PAYLOAD, Kind.UNUSED
ANY_TIME, FAILS_THE_STEP, METADATA = Kind.ANY_TIME, Kind.FAILS_THE_STEP, Kind.METADATA

INSTANCE_ID = Text("instance ID")
WORKFLOW_NAME = Text("workflow name")
EVENT_NAME = Text("event name")
APP_ID = Text("app ID")
VERSION = Text("version")
TASK_EXECUTION_ID = Text("task execution ID")
CONTINUATION_TOKEN = Text("continuation token", 2 * MAX_NAME_BYTES)
ID_PREFIX = Text("instance ID prefix")
SCHEDULE_NAME = Text("schedule name")
CAPABILITIES = Items("worker capabilities", limits.MAX_CHOICES, FIXED)
COMPLETION_TOKEN = Text("completion token", limits.MAX_TOKEN_BYTES)


def cut_reason(reason: Any) -> None:
    if reason.value:
        reason.value = limits.cut(reason.value)


_OF_ONE: Mapping[str, Rule] = {"instanceId": INSTANCE_ID, "router": NESTED}
_OF_ONE_IN_DAPR: Mapping[str, Rule] = {
    "instance_id": INSTANCE_ID,
    "workflow_component": UNUSED,
    "app_id": APP_ID,
}

RULES: Mapping[type[Message], Mapping[str, Rule]] = {
    # ---- What a client sends
    pb.CreateInstanceRequest: {
        **_OF_ONE,
        "name": WORKFLOW_NAME,
        "input": PAYLOAD,
        "scheduledStartTimestamp": Time("start time"),
        "parentTraceContext": limits.drop_long_trace,
        "enforceUniqueInstanceId": FIXED,
        **dict.fromkeys(("version", "executionId", "tags"), UNUSED),
    },
    pb.GetInstanceRequest: {**_OF_ONE, "getInputsAndOutputs": FIXED},
    pb.RaiseEventRequest: {**_OF_ONE, "name": EVENT_NAME, "input": PAYLOAD},
    pb.TerminateRequest: {**_OF_ONE, "output": PAYLOAD, "recursive": FIXED},
    pb.SuspendRequest: {**_OF_ONE, "reason": cut_reason},
    pb.ResumeRequest: {**_OF_ONE, "reason": cut_reason},
    pb.PurgeInstancesRequest: {
        **_OF_ONE,
        "purgeInstanceFilter": NESTED,
        "recursive": FIXED,
        "force": FIXED,
    },
    pb.PurgeInstanceFilter: {
        "createdTimeFrom": Time("filter's earliest time"),
        "createdTimeTo": Time("filter's latest time"),
        "runtimeStatus": Items("statuses in the filter", limits.MAX_CHOICES, FIXED),
    },
    pb.RerunWorkflowFromEventRequest: {
        "sourceInstanceID": Text("source instance ID"),
        "newInstanceID": Text("new instance ID"),
        "newChildWorkflowInstanceID": Text("new child instance ID"),
        "input": PAYLOAD,
        "eventID": FIXED,
        "overwriteInput": FIXED,
        "router": NESTED,
    },
    pb.ListInstanceIDsRequest: {
        "continuationToken": CONTINUATION_TOKEN,
        "instanceIdPrefix": ID_PREFIX,
        "pageSize": FIXED,
    },
    pb.GetInstanceHistoryRequest: {"instanceId": INSTANCE_ID},
    pb.CreateWorkflowScheduleRequest: {"schedule": NESTED, "overwrite": FIXED},
    pb.WorkflowSchedule: {
        "name": SCHEDULE_NAME,
        "workflowName": WORKFLOW_NAME,
        "input": Text("schedule's input", limits.MAX_SCHEDULE_INPUT_BYTES, quote=False),
        "schedule": Text("schedule's expression", limits.MAX_EXPRESSION_BYTES),
        "dueTime": Time("schedule's due time"),
        "expirationTime": Time("schedule's expiration time"),
        "targetAppID": APP_ID,
        "targetAppNamespace": Text("namespace"),
        **dict.fromkeys(("repeats", "skipMissed"), FIXED),
        "status": UNUSED,
    },
    pb.GetWorkflowScheduleRequest: {"name": SCHEDULE_NAME},
    pb.DeleteWorkflowScheduleRequest: {"name": SCHEDULE_NAME},
    pb.TriggerWorkflowScheduleRequest: {"name": SCHEDULE_NAME},
    pb.ListWorkflowSchedulesRequest: {"continuationToken": CONTINUATION_TOKEN, "pageSize": FIXED},
    pb.TaskRouter: {
        "sourceAppID": UNUSED,
        "targetAppID": APP_ID,
        "targetAppNamespace": Text("namespace"),
    },
    # ---- What Dapr's API takes. Its workflow calls are checked as the calls above.
    api.StartWorkflowRequest: {
        **_OF_ONE_IN_DAPR,
        "workflow_name": WORKFLOW_NAME,
        "input": PAYLOAD,
        "options": UNUSED,  # But for the start time, which is checked once it is parsed.
    },
    api.RaiseEventWorkflowRequest: {
        **_OF_ONE_IN_DAPR,
        "event_name": EVENT_NAME,
        "event_data": PAYLOAD,
    },
    api.GetWorkflowRequest: _OF_ONE_IN_DAPR,
    api.PauseWorkflowRequest: _OF_ONE_IN_DAPR,
    api.ResumeWorkflowRequest: _OF_ONE_IN_DAPR,
    api.TerminateWorkflowRequest: _OF_ONE_IN_DAPR,
    api.PurgeWorkflowRequest: _OF_ONE_IN_DAPR,
    api.GetMetadataRequest: {},
    api.SetMetadataRequest: {"key": METADATA, "value": METADATA},
    # ---- What a worker sends
    pb.GetWorkItemsRequest: {"capabilities": CAPABILITIES},
    pb.ActivityResponse: {
        "instanceId": INSTANCE_ID,
        "completionToken": COMPLETION_TOKEN,
        "taskId": FIXED,
        "result": PAYLOAD,
        "failureDetails": limits.cut_failure,
    },
    pb.WorkflowResponse: {
        "instanceId": UNUSED,  # These two only find the turn.
        "completionToken": UNUSED,
        "actions": Items("actions in one turn", limits.MAX_ACTIONS, NESTED),
        "customStatus": Text("custom status", limits.MAX_CUSTOM_STATUS_BYTES, quote=False),
        "numEventsProcessed": UNUSED,
        "version": NESTED,
    },
    pb.WorkflowVersion: {
        "name": VERSION,
        "patches": Items("patches", limits.MAX_LIST_ITEMS, Text("patch name")),
    },
    pb.WorkflowAction: {
        "id": FIXED,
        **dict.fromkeys(("scheduleTask", "createTimer", "sendEvent", "completeWorkflow"), NESTED),
        **dict.fromkeys(("createChildWorkflow", "createDetachedWorkflow", "router"), NESTED),
        **dict.fromkeys(("terminateWorkflow", "workflowVersionNotAvailable"), UNUSED),
    },
    pb.ScheduleTaskAction: {
        "name": Text("activity name"),
        "version": VERSION,
        "input": PAYLOAD,
        "taskExecutionId": TASK_EXECUTION_ID,
        "historyPropagationScope": FIXED,
    },
    pb.CreateChildWorkflowAction: {
        **dict.fromkeys(("instanceId", "name", "retryParentInstanceInfo"), FAILS_THE_STEP),
        "version": VERSION,
        "input": PAYLOAD,
        "historyPropagationScope": FIXED,
    },
    pb.CreateDetachedWorkflowAction: {
        "instanceId": Text("detached workflow's instance ID"),
        "name": Text("detached workflow's name"),
        "executionId": Text("detached workflow's execution ID"),
        "version": VERSION,
        "input": PAYLOAD,
        "scheduledStartTimestamp": ANY_TIME,
        "tags": limits.check_tags,
        "parentTraceContext": limits.drop_long_trace,
    },
    pb.CreateTimerAction: {
        "fireAt": ANY_TIME,
        "name": Text("timer name"),
        **dict.fromkeys(("createTimer", "externalEvent", "activityRetry"), NESTED),
        "childWorkflowRetry": FAILS_THE_STEP,  # It repeats the child's ID.
    },
    pb.TimerOriginCreateTimer: {},
    pb.TimerOriginExternalEvent: {"name": EVENT_NAME},
    pb.TimerOriginActivityRetry: {"taskExecutionId": TASK_EXECUTION_ID},
    pb.SendEventAction: {"instance": FAILS_THE_STEP, "name": FAILS_THE_STEP, "data": PAYLOAD},
    pb.CompleteWorkflowAction: {
        "workflowStatus": FIXED,
        "result": PAYLOAD,
        "failureDetails": limits.cut_failure,
        # They come from history, which may have been imported with longer names.
        "carryoverEvents": Items("unread events to carry over", limits.MAX_LIST_ITEMS, PAYLOAD),
        "details": UNUSED,
        "newVersion": UNUSED,
    },
}

_CHECKED: Mapping[object, Rule] = {
    kind.DESCRIPTOR.fields_by_name[name]: rule
    for kind, rules in RULES.items()
    for name, rule in rules.items()
    if rule is NESTED or not isinstance(rule, Kind)
}


def admit(message: Message, recorded: Collection[str] = ()) -> None:
    """Cuts what can be cut, in place, and raises `InvalidRequest` for the rest.

    A text that is `recorded` already passes, whatever its length.
    """
    for field, value in message.ListFields():
        if rule := _CHECKED.get(field):
            apply(rule, value, recorded)


def apply(rule: Rule, value: Any, recorded: Collection[str] = ()) -> None:
    if rule is NESTED:
        admit(value, recorded)
    elif isinstance(rule, Text):
        text = value if isinstance(value, str) else value.value
        if len(text) * 4 > rule.most and text not in recorded:  # UTF-8 takes at most four bytes.
            limits.check_length(rule.what, text, rule.most, quote=rule.quote)
    elif isinstance(rule, Items):
        limits.check_count(rule.what, value, rule.most)
        for item in value if rule.each is NESTED or not isinstance(rule.each, Kind) else ():
            apply(rule.each, item, recorded)
    elif isinstance(rule, Time):
        limits.check_time(rule.what, value)
    elif not isinstance(rule, Kind):
        rule(value)


def trim_answer(response: pb.WorkflowResponse) -> None:
    """Makes a turn's answer safe to hold and pass on, until `refusal_of_answer` judges it."""
    actions = response.actions
    if len(actions) > limits.MAX_ACTIONS:
        del actions[limits.MAX_ACTIONS + 1 :]  # What is left is still refused.
    for action in actions:
        if action.HasField("completeWorkflow") and action.completeWorkflow.HasField(
            "failureDetails"
        ):
            limits.cut_failure(action.completeWorkflow.failureDetails)


def refusal_of_answer(
    response: pb.WorkflowResponse, size: int, recorded: Collection[str]
) -> InvalidRequest | None:
    """An answer of `size` bytes is walked only if that is enough to pass the smallest limit."""
    if size > MAX_NAME_BYTES:
        try:
            admit(response, frozenset(recorded))
        except InvalidRequest as refusal:
            return refusal
    return None
