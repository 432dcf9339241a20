"""What commands and the passing of time do to a schedule.

A schedule is a row that clients cannot see, as they cannot see a purged instance. One commit moves
it past a due time and puts that time's start in its outbox. The run is a detached workflow of that
row, so its receipt outlives a purge, and it tells the row when it ends.

Only one due time's start is in the outbox at once. That keeps runs in order while catching up, and
keeps the outbox small while another app is away.
"""

from collections.abc import Iterator
from dataclasses import replace

from perdure.instants import SECOND, Instant, after, from_timestamp
from perdure.wire import schedules_pb2 as sc
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import cron, names, schedule_ids
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import AlreadyExists, InvalidRequest, NotFound, Unavailable
from perdure_sidecar.core.instance import Detail, origin_key
from perdure_sidecar.core.limits import LAST_SECOND
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.owed import schedule_alarm
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.receipts import RECEIPT_LIFETIME

MAX_CATCH_UP = 100
"""Of the due times that a schedule is behind by, only this many of the latest are run."""
MAX_COUNTED = 1000
"""The missed times of a cron expression are counted day by day, so counting stops here."""
MAX_UNDELIVERED = 16
GRACE_SECONDS = 60
"""A first due time may be this far in the past, as the caller's "now" is when it arrives."""
RETRY_SECONDS = 60

_MILLISECOND = SECOND // 1000
_DELETED = "deleted"


def not_found(name: str) -> NotFound:
    return NotFound(f"There is no schedule named {name!r}. Check the name and the app ID.")


def damage_of(name: str, why: str) -> str:
    return (
        f"Schedule {name!r} starts no runs, because {why}. Restore its row or its key, or delete "
        "the schedule and create it again."
    )


def check(definition: sc.Definition, policy: Policy, now: Instant) -> None:
    """Refuses a definition that is not valid, or that would never start a run."""
    spec = definition.spec
    schedule_ids.check_name(spec.name)
    names.check_instance(spec.name, spec.workflowName)
    if spec.targetAppNamespace and not spec.targetAppID:
        raise InvalidRequest("The schedule names a target namespace and no app. Give the app ID.")
    names.check_target(policy, spec.targetAppID, spec.targetAppNamespace)
    if spec.HasField("repeats") and not spec.repeats:
        raise InvalidRequest("The schedule's repeats is 0. Give at least 1, or leave it out.")
    timing = cron.parse(spec.schedule, _anchor(spec, now))
    if timing.next_after(now) is None:
        raise InvalidRequest(f"No date in 50 years matches {spec.schedule!r}. Correct it.")
    if _first_due(spec, timing, now, used=0) is None:
        raise InvalidRequest(
            "The schedule would expire before its first run. Give a later expiration time."
        )


def apply(draft: Draft, change: sc.Change, reply: st.Reply) -> None:
    kind, name = change.WhichOneof("kind"), schedule_ids.name_of(draft.id)
    if draft.damage:
        if kind != "delete":  # Any write could hide an undelivered start, or make the damage last.
            raise Unavailable(damage_of(name, draft.damage))
    elif kind != "create" and not draft.header.HasField("schedule"):
        raise not_found(name)
    match kind:
        case "create":
            _create(draft, change.create.definition, change.create.overwrite)
        case "delete":
            _delete(draft)
        case "trigger":
            reply.run_id = _trigger(draft)
        case "pause":
            _pause(draft)
        case "resume":
            _resume(draft)
        case _:
            raise Unavailable(
                f"The sidecar that owns schedule {name!r} does not know this request, which a "
                "newer release sent. Upgrade every sidecar of the app."
            )


def elapse(draft: Draft) -> None:
    """Starts the earliest run that is due, after skipping the due times that are to have none."""
    progress = draft.header.schedule
    due = schedule_alarm(progress, draft.outbox)
    if due is None or due > draft.now or draft.damage:
        return
    definition = _definition(draft)
    spec = definition.spec
    try:
        timing = cron.parse(spec.schedule, progress.anchor)
    except InvalidRequest as error:  # This host may lack a zone that another replica has.
        progress.problem, progress.retry_at = str(error), after(draft.now, RETRY_SECONDS)
        return
    only_latest = spec.skipMissed or definition.skip_overlap
    _skip_missed(draft, spec, timing, keep=1 if only_latest else MAX_CATCH_UP)
    at = progress.next_at
    if definition.skip_overlap and progress.HasField("last_run") and not progress.last_run.ended:
        progress.overlapped += 1
    else:
        _start(draft, spec, schedule_ids.run_id(draft.policy, spec.name, at), at)
    _write(draft, definition)
    draft.header.schedule_used.due_at = at
    _move_to(progress, spec, timing.next_after(at))


def start_answered(draft: Draft, sent: st.Command, reply: st.Reply) -> None:
    """The start has just left the outbox."""
    if not draft.header.HasField("schedule"):
        return
    progress = draft.header.schedule
    if reply.error:
        progress.refused += 1
        progress.problem = f"The run {sent.instance_id!r} was not started: {reply.message}"
        _note_end(progress, sent.instance_id)
    else:
        progress.problem = ""
    elapse(draft)


def run_ended(draft: Draft, notice: st.Notice) -> None:
    """Once this is acknowledged the run's receipt may expire, so its start must be gone."""
    if draft.damage:
        raise Unavailable(damage_of(schedule_ids.name_of(draft.id), draft.damage))
    _note_end(draft.header.schedule, notice.execution_id)
    for number, message in list(draft.outbox.items()):
        if message.instance_id == notice.execution_id:
            draft.drop_message(number)
            start_answered(draft, message.command(), st.Reply())


def upcoming(definition: sc.Definition, progress: sc.Progress) -> Iterator[Instant]:
    """The due times that are still to come, if nothing changes."""
    spec, ahead = definition.spec, sc.Progress(run_count=progress.run_count)
    if progress.HasField("next_at") and not progress.paused:
        timing, ahead.next_at = cron.parse(spec.schedule, progress.anchor), progress.next_at
        while ahead.HasField("next_at"):
            yield ahead.next_at
            ahead.run_count += 1
            _move_to(ahead, spec, timing.next_after(ahead.next_at))


def _create(draft: Draft, definition: sc.Definition, overwrite: bool) -> None:
    header, spec = draft.header, definition.spec
    exists = header.HasField("schedule")
    if exists and not overwrite:
        raise AlreadyExists(
            f"A schedule named {spec.name!r} already exists. Overwrite it, or use another name."
        )
    # An app may overwrite its schedules at every start. That must neither lose the times that it
    # missed while it was away, nor put off an `@every` for ever.
    carries_on = exists and header.schedule.HasField("next_at")
    old = _definition(draft).spec
    same_times = carries_on and (old.schedule, old.dueTime) == (spec.schedule, spec.dueTime)
    anchor = header.schedule.anchor if same_times else _anchor(spec, draft.now)
    timing = cron.parse(spec.schedule, anchor)
    progress = header.schedule
    if same_times:
        first: Instant | None = progress.next_at
    else:
        _give_up_missed(draft)
        first = _first_due(spec, timing, draft.now, header.schedule_used.due_at)
    progress.created_at = progress.created_at or draft.now
    progress.anchor, progress.run_count, progress.retry_at = anchor, 0, 0
    progress.target_app_id, progress.problem = spec.targetAppID or draft.policy.app_id, ""
    _move_to(progress, spec, first)
    _write(draft, definition)
    draft.execution_id = draft.execution_id or draft.new_id()
    _withdraw_from_other_apps(draft, spared=progress.target_app_id)
    elapse(draft)


def _delete(draft: Draft) -> None:
    used = draft.header.schedule_used
    if draft.damage:
        draft.wipe()
    else:
        elapse(draft)
        _withdraw_from_other_apps(draft)
        draft.header.ClearField("schedule")
        draft.set_detail(Detail.SCHEDULE, None)
    # The receipt keeps the row, and so the times that were used, until no clock can be before them.
    draft.header.schedule_used.CopyFrom(used)
    draft.keep_receipt(_DELETED, st.Reply(), after(draft.now, RECEIPT_LIFETIME))


def _trigger(draft: Draft) -> str:
    progress, used, spec = (
        draft.header.schedule,
        draft.header.schedule_used,
        _definition(draft).spec,
    )
    at = draft.now // _MILLISECOND * _MILLISECOND
    if at == used.triggered_at:
        return schedule_ids.run_id(draft.policy, spec.name, at, manual=True)
    if not progress.HasField("next_at"):
        raise InvalidRequest(f"Schedule {spec.name!r} has completed. Overwrite it to go on.")
    if len(draft.outbox) >= MAX_UNDELIVERED:
        raise Unavailable(
            f"Schedule {spec.name!r} has {len(draft.outbox)} runs that it could not start yet. "
            f"Check that app {progress.target_app_id!r} is running, and try again."
        )
    used.triggered_at = at = max(at, used.triggered_at + _MILLISECOND)
    run_id = schedule_ids.run_id(draft.policy, spec.name, at, manual=True)
    _start(draft, spec, run_id, at)
    _move_to(progress, spec, progress.next_at)
    return run_id


def _pause(draft: Draft) -> None:
    _give_up_missed(draft)
    draft.header.schedule.paused = True
    _write(draft, _definition(draft))


def _resume(draft: Draft) -> None:
    """The times that passed during the pause are not missed, so they are not caught up."""
    progress, spec = draft.header.schedule, _definition(draft).spec
    if progress.paused and progress.HasField("next_at") and progress.next_at <= draft.now:
        _move_to(progress, spec, cron.parse(spec.schedule, progress.anchor).next_after(draft.now))
    progress.paused = False
    _write(draft, _definition(draft))


def _give_up_missed(draft: Draft) -> None:
    """Starts a run that is due if it can, and counts any others that are due as missed."""
    elapse(draft)
    progress = draft.header.schedule
    if progress.HasField("next_at") and not (progress.paused or progress.retry_at > draft.now):
        spec = _definition(draft).spec
        _skip_missed(draft, spec, cron.parse(spec.schedule, progress.anchor), keep=0)


def _skip_missed(draft: Draft, spec: pb.WorkflowSchedule, timing: cron.Timing, keep: int) -> None:
    """Moves on until at most `keep` times are due. `next_at` itself need not match the timing."""
    progress, until = draft.header.schedule, min(draft.now, _expiry(spec))
    first = progress.next_at
    if first <= until and timing.count(first, until, keep) >= keep:
        last_skipped = cron.before_the_last(timing, keep, first, until) if keep else until
        progress.missed += 1 + timing.count(first, min(last_skipped, until), MAX_COUNTED - 1)
        _move_to(progress, spec, timing.next_after(last_skipped))


def _start(draft: Draft, spec: pb.WorkflowSchedule, run_id: str, at: Instant) -> None:
    progress, app_id = draft.header.schedule, draft.policy.app_id
    # The run's ID stands for an execution, so that its notice says which run has ended.
    origin = st.Origin(app_id=app_id, instance_id=draft.id, execution_id=run_id, detached=True)
    payload = text(spec.input.value if spec.HasField("input") else None)
    event = pb.ExecutionStartedEvent(name=spec.workflowName, input=payload)
    draft.policy = replace(draft.policy, offload=None)  # The run offloads its own input.
    draft.send(
        st.Command(
            app_id=progress.target_app_id,
            instance_id=run_id,
            receipt=origin_key(app_id, run_id, 0),
            start=st.Start(event=event, origin=origin, unique=True),
        )
    )
    progress.run_count += 1
    progress.last_run.CopyFrom(sc.Run(instance_id=run_id, app_id=progress.target_app_id, at=at))


def _withdraw_from_other_apps(draft: Draft, spared: str = "") -> None:
    """Gives up the starts that wait for another app, whose ID may have been misspelt."""
    progress = draft.header.schedule
    for number, message in list(draft.outbox.items()):
        if message.app_id not in (draft.policy.app_id, spared):
            draft.drop_message(number)
            progress.missed += 1
            _note_end(progress, message.instance_id)


def _note_end(progress: sc.Progress, run_id: str) -> None:
    if progress.HasField("last_run") and progress.last_run.instance_id == run_id:
        progress.last_run.ended = True


def _move_to(progress: sc.Progress, spec: pb.WorkflowSchedule, at: Instant | None) -> None:
    """Completes the schedule if `at` is past its bounds."""
    if at is None or at > _expiry(spec) or 0 < spec.repeats <= progress.run_count:
        progress.ClearField("next_at")
    else:
        progress.next_at = at


def _first_due(
    spec: pb.WorkflowSchedule, timing: cron.Timing, now: Instant, used: Instant
) -> Instant | None:
    """It is in a later second than `used`, so that no run ID is given out twice."""
    taken = used // SECOND * SECOND + SECOND - 1
    first: Instant | None = from_timestamp(spec.dueTime)
    if not spec.HasField("dueTime") or (first or 0) <= max(taken, after(now, -GRACE_SECONDS)):
        first = timing.next_after(max(now, taken))
    return None if first is None or first > _expiry(spec) else first


def _anchor(spec: pb.WorkflowSchedule, now: Instant) -> Instant:
    return from_timestamp(spec.dueTime) if spec.HasField("dueTime") else now // SECOND * SECOND


def _expiry(spec: pb.WorkflowSchedule) -> Instant:
    given = spec.HasField("expirationTime")
    return from_timestamp(spec.expirationTime) if given else LAST_SECOND * SECOND


def _write(draft: Draft, definition: sc.Definition) -> None:
    """Writes it even if it is unchanged, so that it moves to the state store's present key."""
    draft.set_detail(Detail.SCHEDULE, None)
    draft.set_detail(Detail.SCHEDULE, definition.SerializeToString())


def _definition(draft: Draft) -> sc.Definition:
    return sc.Definition.FromString(draft.details.get(Detail.SCHEDULE, b""))
