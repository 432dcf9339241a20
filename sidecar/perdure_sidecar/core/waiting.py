"""Everything that an instance waits for, since when, and what to do about each."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple

from perdure.instants import Instant, after, from_timestamp
from perdure.units import format_duration
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure.wire.peers_pb2 import SlotHolders
from perdure_sidecar.core import deliveries, retention, stalls, starts
from perdure_sidecar.core.earlier_waits import left_behind
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey, other_app
from perdure_sidecar.core.outages import Outage
from perdure_sidecar.core.places import QueuePlace, behind_rate, roughly, with_place
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.sdks import ReceiveLimit
from perdure_sidecar.core.view import reason_name

Waiting = st.Explanation.Waiting

_MOST_PRESSING_FIRST = (
    *("blob", "stall", "suspended", "store", "scheduler", "max_running", "absent_app", "worker"),
    *("limit", "rate", "start", "turn", "activity", "child", "event", "timer", "earlier_event"),
)


class Surroundings(NamedTuple):
    """The facts about workers, limits and other apps that an explanation needs.

    They are not stored, so the explainer collects them on the sidecar that owns the instance.
    """

    has_worker: bool
    """For turns, which run at the owner."""
    can_run_activities: bool
    receive_limit: ReceiveLimit
    is_absent: Callable[[str], bool]
    turn_limit: str | None
    """The setting that holds its turn back."""
    activity_limit: Callable[[TaskKey], str | None]
    is_running: Callable[[TaskKey], bool]
    full_window: int = 0
    """How many activities each worker may have, if that is what keeps more from starting."""
    slot_holders: Sequence[SlotHolders.Holder] = ()
    """The oldest activities under the limit that holds back the first of its own."""
    place: st.Place | None = None
    """In the queue of its `maxRunning`, if it waits there and that is known."""
    turn_place: QueuePlace | None = None
    activity_places: Mapping[TaskKey, QueuePlace] = MappingProxyType({})
    """These two are for work that is queued under a rate or under priorities."""
    now: Instant = 0
    outage: Outage | None = None
    """It keeps timers from firing."""
    outage_for: Callable[[TaskKey | None], Outage | None] = lambda _: None
    """The one that holds up an activity, or with None the next turn."""


def waits_of(
    instance: Instance,
    events: Sequence[pb.HistoryEvent],
    actions: dict[int, pb.HistoryEvent],
    around: Surroundings,
    policy: Policy,
) -> list[Waiting]:
    """What the instance waits for, most urgent first. `actions` are its scheduling events, by
    id."""
    waits = list(_of_absent_apps(instance, actions, around))
    if instance.live:
        waits += chain(
            _of_status(instance, events, policy),
            _of_slot(instance, around.place, policy),
            _of_turn(instance, around, policy),
            _of_activities(instance, actions, around, policy),
            _of_children(instance, actions, around),
            _of_events_and_timers(instance, actions, left_behind(instance, events)),
        )
        if all(wait.kind == "earlier_event" for wait in waits):
            waits.append(_unnamed_event(instance))
        if around.outage and not (instance.stalled or instance.header.suspended):
            waits = [around.outage.in_place_of(wait, around.now) for wait in waits]
    return sorted(waits, key=lambda wait: (_MOST_PRESSING_FIRST.index(wait.kind), wait.since))


def _at(event: pb.HistoryEvent) -> Instant:
    return from_timestamp(event.timestamp)


def _of_status(
    instance: Instance, events: Sequence[pb.HistoryEvent], policy: Policy
) -> Iterator[Waiting]:
    header, summary = instance.header, instance.summary
    if header.HasField("stall") or instance.damage:
        stall = header.stall
        if instance.damage and not header.tampering:
            stall = stalls.unreadable(instance.damage)
        is_blob = stall.reason == pb.PAYLOAD_UNAVAILABLE
        yield Waiting(
            kind="blob" if is_blob else "stall",
            name=reason_name(stall.reason),
            since=header.stall.since or summary.updated_at,
            until=header.expires_at and header.expires_at - retention.shift(policy),
            detail=stall.description.removesuffix(stall.remedy).rstrip(),
            remedy=stall.remedy,
        )
    if header.suspended:
        suspensions = (e for e in reversed(events) if e.HasField("executionSuspended"))
        yield Waiting(
            kind="suspended",
            since=next(map(_at, suspensions), summary.updated_at),
            detail=f"Events and results are kept for it: {len(instance.inbox):,} so far.",
            remedy="Resume it.",
        )
    if header.HasField("start_at"):
        yield Waiting(
            kind="start",
            since=summary.created_at,
            until=header.start_at,
            detail="It was created with a start time that has not come.",
        )


def _of_slot(instance: Instance, place: st.Place | None, policy: Policy) -> Iterator[Waiting]:
    if not instance.header.queued:
        return
    limit = starts.limit_of(policy, instance.summary.name, instance.header)
    wait = Waiting(kind="max_running", since=instance.summary.created_at)
    if limit is None or (place and place.has_slot):
        wait.detail = "It is about to start."
    else:
        wait.name = limit.glob
        wait.detail = f"maxRunning is {limit.limit:,} for workflows named {limit.glob!r}."
        wait.remedy = "Wait for its slot, or raise maxRunning: the change needs no restart."
        if place:
            bound = "at least " if place.or_more else ""
            wait.detail += f" Running: {place.running:,}. Ahead of it: {bound}{place.ahead:,}."
            if place.seconds:
                about = f"{bound or 'about '}{roughly(place.seconds)}"
                wait.detail += f" At the recent pace, it starts in {about}."
    yield wait


def timeout_of(instance: Instance, policy: Policy) -> Iterator[Waiting]:
    """It ends the other waits, so it is listed after them and is never the headline."""
    header = instance.header
    if header.times_out_at and instance.live and policy.for_workflow(instance.summary.name).timeout:
        yield Waiting(
            kind="timeout",
            name=format_duration(header.timeout),
            since=after(header.times_out_at, -header.timeout),
            until=header.times_out_at,
            detail="The workflow and its children are terminated then, unless it has finished.",
            remedy="To give it longer, raise its timeout: the change needs no restart.",
        )


def _of_turn(instance: Instance, around: Surroundings, policy: Policy) -> Iterator[Waiting]:
    if not instance.owed.turn or instance.stalled or instance.damage:
        return
    oldest = pb.HistoryEvent.FromString(next(iter(instance.inbox.values()), b""))
    name, since = instance.summary.name, _at(oldest)
    if not around.has_worker:
        yield _no_worker(name, since, policy)
    elif outage := around.outage_for(None):
        yield outage.wait(name, since)
    elif (place := around.turn_place) and place.rate:
        wait = behind_rate(name, since, "workflowPolicies", place, place.rate)
        yield with_place(wait, place, around.now)
    elif around.turn_limit:
        yield with_place(_limited(name, since, around.turn_limit), place, around.now)
    elif place:
        wait = Waiting(kind="turn", name=name, since=since, detail="The workers are busy.")
        wait.remedy = "Wait for its place, raise its priority in workflowPolicies, or add workers."
        yield with_place(wait, place, around.now)
    else:
        detail = "A worker has the next turn, or is about to get it."
        yield Waiting(
            kind="turn",
            name=name,
            since=since,
            detail=detail + _losses(instance.header.turn_deliveries),
            remedy="If this lasts, check that the workflow's code does not block, and that the "
            "worker is not overloaded.",
        )


def _no_worker(name: str, since: Instant, policy: Policy) -> Waiting:
    return Waiting(
        kind="worker",
        name=name,
        since=since,
        detail=f"No worker of app {policy.app_id!r} is connected.",
        remedy="Start the app, and check that it starts its workflow runtime.",
    )


def _limited(name: str, since: Instant, setting: str) -> Waiting:
    return Waiting(
        kind="limit",
        name=name,
        since=since,
        detail=f"It is queued, because {setting} is reached.",
        remedy="Wait for its place, or raise that limit: the change needs no restart.",
    )


def _full_window(around: Surroundings, key: TaskKey) -> str | None:
    if not around.full_window or around.is_running(key):
        return None
    return f"activitiesPerWorker, which is {around.full_window} under timeouts or priorities,"


def _losses(record: Deliveries | None) -> str:
    if record is None or not record.lost:
        return ""
    return f" Deliveries that have been lost with a worker or a sidecar: {record.lost}."


def _with_holders(wait: Waiting, holders: Sequence[SlotHolders.Holder]) -> Waiting:
    if holders:
        listed = "; ".join(
            f"{each.name[:200]!r}, task {each.task.task_id} of {each.task.instance_id!r}, for "
            f"{each.seconds:,.0f} s"
            for each in holders
        )
        oldest = holders[0].task
        wait.detail += f" Its slots have been held longest by {listed}."
        wait.remedy += (
            " To free the slot of one that will never answer, even if its workflow has gone, run "
            f"`{_resolve(oldest.instance_id, oldest.task_id)} --error TEXT`."
        )
    return wait


def _if_overdue(instance_id: str, key: TaskKey, timeout: float | None) -> str:
    limit = f"It times out after {timeout:g} s" if timeout else "It has no timeout"
    return (
        f"{limit}. If it should be done by now, read the worker's log. Restarting the worker runs "
        f"it again, and `{_resolve(instance_id, key.task_id)}` gives it an outcome by hand."
    )


def _resolve(instance_id: str, task_id: int) -> str:
    return f"perdure workflow resolve {shlex.quote(instance_id)} --task {task_id}"


def _of_activities(
    instance: Instance, actions: dict[int, pb.HistoryEvent], around: Surroundings, policy: Policy
) -> Iterator[Waiting]:
    for key, task in instance.ledger.activities.items():
        if task.outbox_number is not None or instance.header.queued:
            continue
        since = _at(actions[key.task_id])
        record = deliveries.of_activity(instance, key)
        if record is not None and record.HasField("held") and not around.is_running(key):
            wait = Waiting(
                kind="activity", name=task.name, since=since, detail="The stall holds it."
            )
            if record.held.remedy != instance.header.stall.remedy:  # The stall names only one.
                wait.detail, wait.remedy = record.held.cause, record.held.remedy
        elif not around.can_run_activities:
            wait = _no_worker(task.name, since, policy)
        elif outage := around.outage_for(key):
            wait = outage.wait(task.name, since)
        elif (place := around.activity_places.get(key)) and place.rate:
            wait = behind_rate(task.name, since, "activityPolicies", place, place.rate)
            wait = with_place(wait, place, around.now)
        elif setting := around.activity_limit(key) or _full_window(around, key):
            if place and around.activity_limit(key):
                # The queue's pace is that of all activities, and says nothing of these slots.
                place = place._replace(seconds=None)
            wait = with_place(_limited(task.name, since, setting), place, around.now)
            wait = _with_holders(wait, around.slot_holders)
        else:
            detail = "A worker has it." if around.is_running(key) else "It is queued."
            wait = Waiting(
                kind="activity",
                name=task.name,
                since=since,
                until=instance.header.deadlines.get(deliveries.entry_of(instance, key), 0),
                detail=detail + _losses(record),
                remedy=_if_overdue(instance.id, key, policy.for_activity(task.name).timeout),
            )
        yield _with_deliveries(wait, instance, key, policy)
    for task_id in instance.ledger.remote_activities:
        event = actions[task_id]
        if not around.is_absent(app_id := other_app(event)):
            yield Waiting(
                kind="activity",
                name=event.taskScheduled.name,
                since=_at(event),
                app_id=app_id,
                task_id=task_id,
                detail=f"App {app_id!r} is to run it.",
                remedy="If it should be done by now, check that app's workers and limits.",
            )


def unawaited(instance: Instance, policy: Policy) -> Iterator[Waiting]:
    """The activities that still run for an execution of this workflow that has ended."""
    for key, task in instance.ledger.stragglers().items():
        own = TaskKey(instance.execution_id, key.task_id)
        # A resolve names only the task id, and would take the present execution's.
        if not task.caller and (key == own or own not in instance.ledger.activities):
            since = _at(pb.HistoryEvent.FromString(task.scheduled))
            detail = "It is still to finish, although nothing waits for its result."
            wait = Waiting(kind="activity", name=task.name, since=since, detail=detail)
            yield _with_deliveries(wait, instance, key, policy)


def _with_deliveries(wait: Waiting, instance: Instance, key: TaskKey, policy: Policy) -> Waiting:
    record = deliveries.of_activity(instance, key)
    wait.task_id, wait.lost_deliveries = key.task_id, record.lost if record else 0
    wait.max_deliveries = deliveries.limit_for(policy, wait.name)
    wait.timeout_seconds = policy.for_activity(wait.name).timeout or 0
    return wait


def _of_children(
    instance: Instance, actions: dict[int, pb.HistoryEvent], around: Surroundings
) -> Iterator[Waiting]:
    for action_id, child in instance.ledger.open_children.items():
        if action_id in actions and not (child.app_id and around.is_absent(child.app_id)):
            yield Waiting(
                kind="child",
                name=actions[action_id].childWorkflowInstanceCreated.name,
                since=_at(actions[action_id]),
                instance_id=child.instance_id,
                app_id=child.app_id,
                detail="Its result has not come.",
                remedy="Ask what the child waits for.",
            )


def _of_absent_apps(
    instance: Instance, actions: dict[int, pb.HistoryEvent], around: Surroundings
) -> Iterator[Waiting]:
    ledger, since = instance.ledger, dict[str, Instant]()
    for action_id in sorted((*ledger.remote_activities, *ledger.open_children)):
        if action_id in actions:
            since.setdefault(other_app(actions[action_id]), _at(actions[action_id]))
    for message in instance.outbox.values():
        since.setdefault(message.app_id, instance.summary.updated_at)
    for app_id in filter(around.is_absent, filter(None, since)):
        yield Waiting(
            kind="absent_app",
            name=app_id,
            app_id=app_id,
            since=since[app_id],
            detail=f"No sidecar of app {app_id!r} is running. The work for it is kept.",
            remedy="Start that app in this namespace, with the same schedulers, or correct the "
            "app ID in the workflow's code.",
        )


def _of_events_and_timers(
    instance: Instance, actions: dict[int, pb.HistoryEvent], earlier: set[int]
) -> Iterator[Waiting]:
    ledger = instance.ledger
    raised = (pb.HistoryEvent.FromString(raw).eventRaised for raw in instance.inbox.values())
    unread = Counter(event.name.lower() for event in raised)
    for timer_id, wait in ledger.event_waits.open.items():
        if unread[wait.name]:  # Asking for an event that is already stored would double it.
            unread[wait.name] -= 1
            continue
        timer, created = ledger.timers.get(timer_id), actions[timer_id].timerCreated
        name = created.externalEvent.name or created.name or wait.name
        if timer_id in earlier:
            detail = "The workflow has gone on to other steps, and may no longer wait for it."
            since = _at(actions[timer_id])
            yield Waiting(kind="earlier_event", name=name, since=since, detail=detail)
            continue
        yield Waiting(
            kind="event",
            name=name,
            since=_at(actions[timer_id]),
            until=timer.fire_at if timer else 0,
            detail="The wait has a timeout." if timer else "The wait has no timeout.",
            remedy=f"Raise the event {name!r}.",
        )
    for timer_id, timer in ledger.timers.items():
        if timer_id not in ledger.event_waits.open:
            retried = _retried(actions[timer_id].timerCreated, actions)
            yield Waiting(
                kind="timer",
                name=actions[timer_id].timerCreated.name,
                since=_at(actions[timer_id]),
                until=timer.fire_at,
                detail=f"It is the delay before {retried}." if retried else "The workflow sleeps.",
                remedy="Fix the cause of the last error before attempts run out."
                if retried
                else "",
            )


def _retried(timer: pb.TimerCreatedEvent, actions: dict[int, pb.HistoryEvent]) -> str | None:
    if timer.HasField("childWorkflowRetry"):
        return f"a retry of child {timer.childWorkflowRetry.instanceId!r}"
    if not timer.HasField("activityRetry"):
        return None
    wanted, tasks = timer.activityRetry.taskExecutionId, (e.taskScheduled for e in actions.values())
    tries = [task for task in tasks if wanted and task.taskExecutionId == wanted]
    return f"attempt {len(tries) + 1} of activity {tries[0].name!r}" if tries else "a retry"


def _unnamed_event(instance: Instance) -> Waiting:
    return Waiting(
        kind="event",
        since=instance.summary.updated_at,
        detail="Nothing else is pending. The JavaScript SDK does not say which event it awaits.",
        remedy="Raise the event that the workflow's code waits for.",
    )
