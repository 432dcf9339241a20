"""What each command does to an instance. No command needs a worker."""

from copy import copy
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import (
    actions,
    children,
    executions,
    generations,
    imported,
    receipts,
    rerun_links,
    restore,
    retention,
    room,
    schedule_ids,
    schedule_index,
    schedules,
    stalls,
    starts,
    tampering,
)
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import (
    AlreadyExists,
    NoSuchInstance,
    NotFinished,
    Unavailable,
    WorkflowAccessPolicyDenied,
    WorkflowError,
)
from perdure_sidecar.core.instance import Detail, origin_key
from perdure_sidecar.core.names import check_instance
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.rerun import begin_rerun
from perdure_sidecar.core.tasks import record_result

_NEED_AN_INSTANCE = ("purge", "event", "stall_report", "terminate", "suspend", "resume")
_WAIT_FOR_AN_IMPORT = (
    *("start", "notice", "event", "event_or_start"),
    *("terminate", "suspend", "resume"),
)


class Descendants(NamedTuple):
    """Whether an execution that a start would replace still has a running descendant.

    The command handler looks this up when `apply` asks for it. `live_id` is the id of one such
    descendant, or None. The answer counts only for the execution that it names.
    """

    execution_id: str
    live_id: str | None


class _DescendantsUnknown(Exception):
    pass


def apply(
    draft: Draft, command: st.Command, descendants: Descendants | None = None
) -> st.Reply | None:
    """Applies a command to the draft and returns the reply.

    A permanent refusal is returned as a reply, so that a receipt can store it. A temporary one is
    raised as `Unavailable`. None means that the caller must look up `descendants` and call again.
    """
    reply = receipts.earlier_reply(draft, command) or _first_reply(draft, command, descendants)
    if reply is not None and command.WhichOneof("kind") in ("activity", "notice"):
        reply.store_id = draft.policy.store_id
    return reply


def _first_reply(
    draft: Draft, command: st.Command, descendants: Descendants | None
) -> st.Reply | None:
    reply = st.Reply()
    try:
        _decide(draft, command, descendants, reply)
    except _DescendantsUnknown:
        return None
    except Unavailable:
        raise
    except WorkflowError as refusal:
        reply = receipts.refusal_reply(refusal)
    receipts.remember(draft, command, reply)
    return reply


def _decide(
    draft: Draft, command: st.Command, descendants: Descendants | None, reply: st.Reply
) -> None:
    match command.WhichOneof("kind"):
        case _ if draft.damage and draft.header.tampering and _awaits_restore(draft, command):
            raise tampering.refusal(draft.header)
        case kind if kind in _WAIT_FOR_AN_IMPORT and imported.is_reserved(draft):
            raise imported.not_yet(draft.id)
        case kind if kind in _NEED_AN_INSTANCE and _was_allowed_for_another(draft, command):
            raise Unavailable(f"Instance {draft.id!r} has just been started. Try again.")
        case "purge" if command.purge.HasField("only_from"):
            if command.purge.start_withdrawn:
                receipts.forestall(draft, command.purge.only_from)
            reply.purged = apply_purge(draft, command.purge) if draft.exists else 0
        case "purge" if command.purge.force and imported.is_reserved(draft):
            imported.keep(draft, st.Imported(state=st.Imported.GIVEN_UP))
            reply.purged = 1
        case "start":
            _start(draft, command.start, descendants)
        case "event_or_start":
            reply.started = _raise_or_start(draft, command.event_or_start, descendants)
        case "admit":
            starts.admit(draft, command.admit.created_at)
        case "result":
            record_result(draft, command.result)
        case "activity":
            _check_readable(draft)
            draft.keep_straggler(command.activity)
        case "notice" if schedule_ids.is_row(draft.id):
            schedules.run_ended(draft, command.notice)
        case "notice":
            _notice(draft, command.notice)
        case "schedule":
            schedules.apply(draft, command.schedule, reply)
        case "schedule_index":
            schedule_index.apply(draft, command.schedule_index)
        case kind if kind not in _NEED_AN_INSTANCE:
            raise Unavailable(
                f"The sidecar that owns instance {draft.id!r} does not know this kind of command, "
                "which a newer release sent. Upgrade every sidecar of the app."
            )
        case _ if not draft.exists:
            raise NoSuchInstance.named(draft.id)
        case "purge":
            reply.purged = apply_purge(draft, command.purge)
        case "terminate":
            _terminate(draft, command.terminate)
        case _ if not draft.live:
            pass  # The remaining commands succeed on a finished instance, and do nothing.
        case "event" | "suspend" | "resume" if draft.damage == restore.UNDECRYPTABLE:
            raise Unavailable(stalls.unreadable(draft.damage).description)
        case "event":
            _raise_event(draft, command.event)
        case "stall_report":
            stalls.apply_report(draft, command.stall_report)
        case "suspend" | "resume":
            _set_suspended(draft, command)
        case kind:
            raise AssertionError(f"The command {kind!r} is listed, but has no case.")


def _awaits_restore(draft: Draft, command: st.Command) -> bool:
    """A tampered instance takes only a terminate or a purge, and its parent's if that is known."""
    if command.terminate.HasField("only_from") or command.purge.HasField("only_from"):
        return draft.live and tampering.hides_parent(draft.header)
    return draft.live and command.WhichOneof("kind") not in ("terminate", "purge")


def _was_allowed_for_another(draft: Draft, command: st.Command) -> bool:
    return command.HasField("checked_name") and draft.exists and draft.name != command.checked_name


def _start(draft: Draft, start: st.Start, descendants: Descendants | None) -> None:
    if start.history:
        if draft.exists:
            raise AlreadyExists(f"workflow {draft.id!r} has already been created. Use another ID.")
        begin_rerun(draft, start.history)
        if start.HasField("rerun_of"):
            rerun_links.link_to_source(draft, start.rerun_of)
        starts.become_due(draft)
        return
    check_instance(draft.id, start.event.name)
    if draft.damage == restore.UNDECRYPTABLE and start.HasField("origin"):
        # Its receipts cannot be read, so this may be a repeat of the start that made it.
        raise Unavailable(stalls.unreadable(draft.damage).description)
    if imported.is_repeated_start(draft, start):
        _start_again(draft, start)
        return
    if draft.live:
        raise AlreadyExists(
            f"an active workflow with ID '{draft.id}' already exists. Wait for it, terminate it, "
            "or use another ID."
        )
    if draft.exists and start.unique:
        raise AlreadyExists(
            f"a workflow with ID '{draft.id}' already exists. Purge it, or use another ID."
        )
    if draft.exists and _rejects_reuse(draft.policy, draft.name, start.event.name):
        raise AlreadyExists(
            f"a workflow with ID '{draft.id}' already exists, and its policy is idReuse: reject. "
            "Read its result, or use another ID."
        )
    _check_owes_nothing_unseen(draft)
    if draft.exists and children.has_had_any(draft):
        if descendants is None or descendants.execution_id != draft.execution_id:
            raise _DescendantsUnknown
        if descendants.live_id is not None:
            raise AlreadyExists(
                f"cannot recreate workflow with ID '{draft.id}': its descendant "
                f"'{descendants.live_id}' is still running. Wait for it, or terminate it."
            )
    executions.begin(draft, start)
    if start.HasField("then_terminate"):
        _terminate(draft, st.Terminate(event=start.then_terminate))


def _rejects_reuse(policy: Policy, *names: str) -> bool:
    """The kept instance's name counts too, or another workflow could erase it and let it repeat."""
    return any(policy.for_workflow(name).id_reuse == "reject" for name in names)


def _raise_or_start(draft: Draft, asked: st.EventOrStart, descendants: Descendants | None) -> bool:
    if is_new := not draft.live:
        _start(draft, asked.start, descendants)
    elif draft.damage == restore.UNDECRYPTABLE:
        raise Unavailable(stalls.unreadable(draft.damage).description)
    _raise_event(draft, asked.event)
    return is_new


def _start_again(draft: Draft, start: st.Start) -> None:
    """daprd started this child, and stopped before its parent's history said so."""
    draft.header.origin.CopyFrom(start.origin)
    if not draft.live:  # The parent was not waiting yet when it was first told.
        end = pb.HistoryEvent.FromString(draft.details[Detail.END])
        executions.notify_origin(draft, start.origin, end.executionCompleted)
    elif start.HasField("then_terminate"):
        _terminate(draft, st.Terminate(event=start.then_terminate))


def _raise_event(draft: Draft, raised: pb.EventRaisedEvent) -> None:
    if not room.takes_event(len(draft.inbox), draft.backlog, draft.policy):
        raise _inbox_full(draft)
    event = draft.event()
    event.eventRaised.CopyFrom(raised)
    draft.enqueue(event)


def _inbox_full(draft: Draft) -> Unavailable:
    return Unavailable(
        f"Instance {draft.id!r} has {len(draft.inbox)} unread events ({draft.backlog.inbox_size} "
        "bytes). Check that it is not suspended or stalled and has a worker, then try again."
    )


def _set_suspended(draft: Draft, command: st.Command) -> None:
    suspend = command.HasField("suspend")
    if draft.header.suspended == suspend:
        return
    draft.header.suspended = suspend
    # No turn runs while it is suspended, so SDKs always replay a suspend together with its resume.
    if draft.header.begun:
        event = draft.event()
        if suspend:
            event.executionSuspended.CopyFrom(command.suspend)
        else:
            event.executionResumed.CopyFrom(command.resume)
        draft.record(event)


def _terminate(draft: Draft, terminate: st.Terminate) -> None:
    only_from = terminate.only_from if terminate.HasField("only_from") else None
    if only_from and not imported.same_origin(draft.header.origin, only_from):
        return
    if terminate.only_execution and not generations.is_named_by(draft, terminate.only_execution):
        raise NoSuchInstance(f"no such instance exists: {draft.id!r} has been started again.")
    recurse = terminate.event.recurse
    if recurse and (draft.live or draft.header.left_children):
        children.terminate(draft, terminate.event)
    if draft.live:
        end_terminated(draft, terminate.event)
    if recurse:
        draft.header.left_children = False


def end_terminated(
    draft: Draft, asked: pb.ExecutionTerminatedEvent, cause: pb.TaskFailureDetails | None = None
) -> None:
    if not draft.header.begun and (start := draft.details.get(Detail.START)):
        draft.record(pb.HistoryEvent.FromString(start))
    event = draft.event()
    event.executionTerminated.CopyFrom(asked)
    draft.record(event)
    outcome = pb.ExecutionCompletedEvent(
        workflowStatus=pb.ORCHESTRATION_STATUS_TERMINATED, failureDetails=cause
    )
    if asked.HasField("input"):
        outcome.result.CopyFrom(event.executionTerminated.input)
    executions.drop_activities(draft)
    executions.end(draft, outcome)


def apply_purge(draft: Draft, purge: st.Purge) -> int:
    if purge.HasField("only_from"):
        if not imported.same_origin(draft.header.origin, purge.only_from):
            return 0
    elif purge.only_execution and not generations.is_named_by(draft, purge.only_execution):
        return 0
    if not purge.force:
        _check_owes_nothing_unseen(draft)
        if draft.live and not draft.header.HasField("stall"):
            raise not_finished(draft.id)
    if purge.recursive:
        children.purge(draft, purge.force)
    if purge.abandon_children:
        children.abandon(draft)
    header, unfinished = draft.header, draft.live or _may_owe_unseen(draft)
    expired = retention.has_expired(draft)
    if unfinished:
        executions.drop_activities(draft)
    draft.wipe()
    if unfinished and header.HasField("origin"):  # Or its parent would wait for ever.
        why = "because it stayed stalled past its retention" if expired else "before it finished"
        outcome = executions.failed(
            "WorkflowPurged", f"Child workflow {draft.id!r} was purged {why}."
        )
        executions.notify_origin(draft, header.origin, outcome)
    return 1


def _may_owe_unseen(draft: Draft) -> bool:
    """Whether this is a finished child whose undecryptable outbox may hold its parent's result."""
    is_locked = draft.damage == restore.UNDECRYPTABLE
    return is_locked and not draft.live and draft.header.HasField("origin")


def _check_owes_nothing_unseen(draft: Draft) -> None:
    if _may_owe_unseen(draft):
        raise Unavailable(
            f"Instance {draft.id!r} cannot be decrypted, and may still owe its parent a result. "
            "Restart the sidecar with its key, or force a purge."
        )


def not_finished(instance_id: str) -> NotFinished:
    return NotFinished(
        f"orchestration has not yet completed: {instance_id!r}. Terminate it first, or force the "
        "purge."
    )


def _check_readable(draft: Draft) -> None:
    if draft.damage:
        raise Unavailable(f"Instance {draft.id!r} is damaged. Restore it, or purge it.")


def _notice(draft: Draft, notice: st.Notice) -> None:
    if not (notice.execution_id or notice.child_id):
        if notice.HasField("rerun"):
            rerun_links.note_rerun(draft, notice.rerun)
        return  # Otherwise its sender only wants the reply.
    if draft.live:
        _check_readable(draft)
    # The work has ended, so the request for it was received, even if the reply was lost.
    started = origin_key(draft.policy.app_id, notice.execution_id, notice.action_id)
    ledger = draft.ledger
    awaited = (
        notice.action_id in ledger.open_children or notice.action_id in ledger.remote_activities
    )
    if awaited and not room.takes_outcome(draft.backlog, notice.event, draft.policy):
        raise _inbox_full(draft)  # Its sender keeps it.
    for number in draft.backlog.requests.get(started, ()):
        if draft.outbox[number].kind == "start":
            children.note_started(draft, draft.outbox[number].command())
        draft.drop_message(number)
    is_ours = notice.execution_id == draft.execution_id or imported.is_from_child(draft, notice)
    if awaited and is_ours and notice.HasField("event"):
        draft.enqueue(copy(notice.event))


def settle_message(draft: Draft, number: int, sent: st.Command, reply: st.Reply) -> None:
    """Removes an answered message from the outbox, and records what a refusal means."""
    message = draft.outbox.get(number)
    # The number alone is not enough, since numbers restart when a row is deleted and recreated.
    if message is None or message.command() != sent:
        return
    draft.drop_message(number)
    if sent.HasField("notice"):
        notice = sent.notice
        receipts.release(draft, origin_key(sent.app_id, notice.execution_id, notice.action_id))
    elif schedule_ids.is_row(draft.id):
        schedules.start_answered(draft, sent, reply)
    elif sent.HasField("tree"):
        children.page_found(draft, copy(sent), reply.tree)
    elif sent.HasField("start") and not reply.error:
        children.note_started(draft, sent)
    elif sent.HasField("activity") and reply.error == WorkflowAccessPolicyDenied.__name__:
        scheduled, is_ours = (
            sent.activity.scheduled,
            sent.activity.execution_id == draft.execution_id,
        )
        if is_ours and draft.live and scheduled.eventId in draft.ledger.remote_activities:
            actions.fail(draft, scheduled, reply.error, reply.message)
    elif sent.HasField("activity") and reply.error:  # Otherwise only a corrupt input is refused.
        asked = sent.activity
        failed = st.StallReport(execution_id=asked.execution_id, action_id=asked.scheduled.eventId)
        failed.corruption = reply.message
        stalls.apply_report(draft, failed)
    elif sent.HasField("start"):
        origin = sent.start.origin
        if origin.execution_id == draft.execution_id and origin.action_id in (
            draft.ledger.open_children
        ):
            taken = reply.error == AlreadyExists.__name__
            outcome = executions.failed(
                "WorkflowInstanceAlreadyExists" if taken else reply.error, reply.message
            )
            draft.enqueue(executions.child_outcome(draft, origin.action_id, outcome))
