"""Tells from a worker's answer that its code is missing, or does not match the history.

SDKs report both as an ordinary failure of the workflow. Committing that would let a bad release end
a workflow that a rollback could have saved.
"""

import shlex
from itertools import dropwhile

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import answers, retries, sdks
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import NEVER_SECONDS, action_of
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.stalls import new_stall

_QUOTED = 500
"""The most characters of a worker's words that a stall repeats."""


def is_ordinary(draft: Draft, response: pb.WorkflowResponse) -> bool:
    """Whether it only asks for new steps or completes, so that nothing in it suggests wrong code.

    Nearly every answer is, and the other questions here then need not be asked.
    """
    for action in response.actions:
        if _fails(action) or 0 <= action.id <= draft.ledger.highest_action_id:
            return False
    return True


def lacks_workflow(response: pb.WorkflowResponse, name: str) -> bool:
    failure = failure_in(response)
    return failure is not None and sdks.lacks_workflow(failure, name)


def lacks_activity(response: pb.ActivityResponse, name: str) -> bool:
    return response.HasField("failureDetails") and sdks.lacks_activity(
        response.failureDetails, name
    )


def missing_workflow(draft: Draft) -> st.Stall | None:
    """The stall for a workflow that no worker has, or None if it is to fail instead.

    A new instance fails, since a misspelt name is likelier than a bad release and nothing is lost.
    """
    if draft.header.phase == Status.PENDING or draft.policy.on_replay_error == "fail":
        return None
    return new_stall(
        pb.CODE_NOT_AVAILABLE,
        f"No connected worker has the workflow {draft.name!r}.",
        "It resumes when a worker that has it connects, so roll back or deploy it again.",
    )


def reported_divergence(draft: Draft, response: pb.WorkflowResponse) -> st.Stall | None:
    """The stall for an answer in which the SDK itself says that the code is not deterministic."""
    failure = failure_in(response)
    if failure is None or not _is_guarded(draft) or not sdks.reports_divergence(failure):
        return None
    return diverged(draft.id, words_of(failure))


def needs_check(draft: Draft, response: pb.WorkflowResponse, *, may_overlook: bool = False) -> bool:
    """Whether the history has to be replayed by itself before this answer can be trusted.

    That is so for a failure. It is also so for an action whose id history has passed, which is all
    that shows of a mismatch that the workflow's code has caught. And it is so for any new work, if
    the worker is new to the execution and its SDK `may_overlook` a step that its code has added.
    """
    highest = draft.ledger.highest_action_id
    reuses_id = any(0 <= action.id <= highest and is_step(action) for action in response.actions)
    # An ending is left out: Java ends a workflow that has returned whenever nothing is pending.
    may_be_added = may_overlook and any(
        is_step(action) and not action.HasField("completeWorkflow") for action in response.actions
    )
    is_doubtful = reuses_id or may_be_added or failure_in(response) is not None
    if not (_is_guarded(draft) and is_doubtful):
        return False
    repeats = answers.read(draft, response.actions) is None
    return not repeats and _has_every_action(draft)


def fails_without_patches(draft: Draft, response: pb.WorkflowResponse) -> bool:
    """Whether only a replay can show which patches the code that failed has checked.

    An SDK lists none when the error is raised outside the code, as by serializing what it returns.
    """
    if not draft.ledger.patches or response.version.patches:
        return False
    failure = failure_in(response)
    return bool(failure and not sdks.reports_divergence(failure)) and needs_check(draft, response)


def ran_out_of_retry_time(instance: Instance, replayed: pb.WorkflowResponse) -> bool:
    """Whether a replay failed because a retry policy's time is up, which is no divergence.

    durabletask-dapr 0.17.0 and earlier compare `retry_timeout` with the real time. Once it has
    passed, a replay raises the first attempt's error, where history has the first retry's timer.
    """
    failure = failure_in(replayed)
    if failure is None or failure.errorType != "TaskFailedError":
        return False
    timer = "timerCreated", replayed.actions[-1].id
    since = list(dropwhile(lambda event: action_of(event) != timer, instance.history.events()))
    return bool(since) and not any(map(_goes_beyond_retrying, since))


def _goes_beyond_retrying(event: pb.HistoryEvent) -> bool:
    kind = str(event.WhichOneof("eventType"))
    if kind == "timerCreated":  # Only later SDKs say what a timer is for.
        return event.timerCreated.WhichOneof("origin") is not None
    if kind in ("taskScheduled", "childWorkflowInstanceCreated"):
        return event.eventId < retries.FIRST_ID
    succeeded = event.taskCompleted, event.childWorkflowInstanceCompleted
    return any(body.taskScheduledId >= retries.FIRST_ID for body in succeeded)


def divergence_in(instance_id: str, replayed: pb.WorkflowResponse) -> st.Stall | None:
    """Judges the answer to a history with nothing new, in which matching code does nothing."""
    if (failure := failure_in(replayed)) is not None:
        return diverged(instance_id, words_of(failure))
    steps = (f"On replay it {_described(a)}." for a in replayed.actions if is_step(a))
    return next((diverged(instance_id, step) for step in steps), None)


def diverged(instance_id: str, evidence: str) -> st.Stall:
    quoted = shlex.quote(instance_id)
    return new_stall(
        pb.REPLAY_DIVERGED,
        f"The workflow's code has changed or is not deterministic. {evidence}",
        "It resumes when a worker connects whose code takes the steps in its history: roll back, "
        "or guard the change with a patch. If a release that is gone recorded those steps, run one "
        f"worker of that release, or end it with `perdure workflow terminate {quoted}` and rerun "
        "it from an earlier step.",
    )


def _is_guarded(draft: Draft) -> bool:
    return draft.header.begun and draft.policy.on_replay_error == "stall"


def _has_every_action(draft: Draft) -> bool:
    """An import or a rerun can begin with a history that stops in the middle of a turn."""
    if draft.header.needs_replay:
        return False
    for event in map(pb.HistoryEvent.FromString, reversed(draft.raw_history())):
        if event.HasField("workflowStarted"):
            break
        bodies = event.taskScheduled, event.timerCreated, event.childWorkflowInstanceCreated
        if any(body.HasField("rerunParentInstanceInfo") for body in bodies):
            return False
    return True


def failure_in(response: pb.WorkflowResponse) -> pb.TaskFailureDetails | None:
    for action in response.actions:
        if _fails(action):
            return action.completeWorkflow.failureDetails
    return None


def _fails(action: pb.WorkflowAction) -> bool:
    ends = action.HasField("completeWorkflow")
    return ends and action.completeWorkflow.workflowStatus == pb.ORCHESTRATION_STATUS_FAILED


def is_step(action: pb.WorkflowAction) -> bool:
    """Java repeats a `sendEvent` on every turn, and older SDKs recorded no endless timer."""
    return not action.HasField("sendEvent") and action.createTimer.fireAt.seconds < NEVER_SECONDS


def words_of(failure: pb.TaskFailureDetails) -> str:
    if sdks.reports_divergence(failure):
        return f"The SDK says: {failure.errorMessage[:_QUOTED].rstrip('.')}."
    # The app's own message may hold a payload, and a stall is logged and not encrypted.
    return f"On replay it raises {failure.errorType[:_QUOTED]!r}, where its history went on."


def _described(action: pb.WorkflowAction) -> str:
    match action.WhichOneof("workflowActionType"):
        case "scheduleTask":
            step = f"calls activity {action.scheduleTask.name[:_QUOTED]!r}"
        case "createChildWorkflow":
            step = f"calls child workflow {action.createChildWorkflow.name[:_QUOTED]!r}"
        case "createTimer":
            step = "creates a timer"
        case "completeWorkflow":
            return "ends, where its history went on"
        case _:
            step = "takes a step"
    return f"{step} as step {action.id}, which its history does not have"
