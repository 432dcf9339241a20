"""What a turn holds, and what each action does, as the Go and Java SDKs rely on it."""

from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.wrappers_pb2 import StringValue

from tests.support.hub import kinds, new_id, only, payload, pb, refused
from tests.support.raw_worker import child, continue_as_new, detached, finish, task, timer
from tests.support.waiting import TIMEOUT_SECONDS

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_the_first_turn_holds_the_start_and_early_events(bare, hub, connect):
    instance_id = hub.start("order", {"n": 1})
    hub.raise_event(instance_id, "early")
    turn = connect().turn()
    assert turn.past == []
    assert kinds(turn.new) == ["workflowStarted", "executionStarted", "eventRaised"]
    assert {event.eventId for event in turn.new} == {-1}
    start = turn.new[1].executionStarted
    assert (start.name, start.input.value) == ("order", '{"n": 1}')
    assert start.workflowInstance.instanceId == instance_id
    assert start.workflowInstance.executionId.value == turn.request.executionId.value != ""
    assert turn.new[1].router.sourceAppID == bare.app_id


def test_a_start_returns_only_after_the_first_turn_commits(worker):
    first = worker.begin()
    start = worker.last_start
    assert worker.rest() == []
    assert not start.done()
    first.answer()
    assert start.result(TIMEOUT_SECONDS).instanceId == first.instance_id
    assert worker.status(first.instance_id) == "RUNNING"


def test_a_commit_appends_the_events_as_sent_and_then_the_actions_as_ordered(bare, worker):
    first = worker.begin()
    actions = [timer(2, 3600), task(0), timer(1, 3600)]
    actions[1].router.sourceAppID = "pretender"
    first.answer(*actions)
    worker.activity()
    history = worker.history(first.instance_id)
    assert history[:2] == first.new
    assert [event.eventId for event in history[2:]] == [2, 0, 1]
    assert history[3].router.sourceAppID == bare.app_id


def test_one_turn_is_in_flight_and_the_next_takes_the_whole_inbox(worker):
    first = worker.begin()
    for number in range(3):
        worker.raise_event(first.instance_id, "same", number)
    assert worker.rest() == []
    assert worker.history(first.instance_id) == []
    first.answer()
    assert [e.input.value for e in only(worker.turn().new, "eventRaised")] == ["0", "1", "2"]


@pytest.mark.parametrize("text", [None, "", "not JSON"])
def test_payloads_are_opaque_and_absent_differs_from_empty(worker, text):
    value = None if text is None else StringValue(value=text)

    def seen(message, field):
        return getattr(message, field).value if message.HasField(field) else None

    first = worker.begin()
    first.answer(pb.WorkflowAction(id=1, scheduleTask=pb.ScheduleTaskAction(name="a", input=value)))
    activity = worker.activity()
    activity.answer(result=value)
    turn = worker.turn()
    ending = finish()
    if value is not None:
        ending.completeWorkflow.result.CopyFrom(value)
    turn.answer(ending)
    assert seen(activity.request, "input") == text
    assert seen(turn.new[1].taskCompleted, "result") == text
    assert seen(worker.finished(first.instance_id), "output") == text


def test_each_answer_replaces_the_custom_status(worker):
    turn = worker.begin()
    for status in (StringValue(value="busy"), None, StringValue(value="")):
        worker.raise_event(turn.instance_id, "tick")
        turn.answer(customStatus=status)
        turn = worker.turn()
        state = worker.state(turn.instance_id)
        assert (state.customStatus if state.HasField("customStatus") else None) == status


def test_the_first_completion_wins_and_unawaited_activities_run_but_timers_do_not(worker):
    first = worker.begin()
    first.answer(task(0, "receipt"), timer(1), finish("first"), finish("second", "FAILED"))
    assert worker.output(first.instance_id) == "first"
    ended = worker.history(first.instance_id)
    activity = worker.activity()
    assert activity.request.input.value == '"receipt"'
    activity.answer()
    assert worker.rest() == []
    assert worker.history(first.instance_id) == ended


def test_continue_as_new_drops_other_actions_and_puts_carry_over_before_later_events(worker):
    first = worker.begin("loop", "old")
    worker.raise_event(first.instance_id, "during the turn")
    kept = pb.HistoryEvent(eventId=-1, eventRaised=pb.EventRaisedEvent(name="kept"))
    first.answer(task(1), child(2), continue_as_new("new", carryoverEvents=[kept, kept]))
    turn = worker.turn(first.instance_id)
    assert turn.past == []
    assert kinds(turn.new)[:2] == ["workflowStarted", "executionStarted"]
    start = turn.new[1].executionStarted
    assert (start.name, start.input.value) == ("loop", '"new"')
    assert turn.request.executionId != first.request.executionId
    assert [e.name for e in only(turn.new, "eventRaised")] == ["kept", "kept", "during the turn"]
    assert worker.rest() == []


@pytest.mark.parametrize(
    ("field", "origin"),
    [
        ("createTimer", pb.TimerOriginCreateTimer()),
        ("externalEvent", pb.TimerOriginExternalEvent(name="Go")),
        ("activityRetry", pb.TimerOriginActivityRetry(taskExecutionId="t")),
        ("childWorkflowRetry", pb.TimerOriginChildWorkflowRetry(instanceId="c")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_timer_keeps_its_origin_and_its_time_to_the_nanosecond(worker, field, origin):
    action = timer(1, name="named", fireAt={"seconds": 1_000_000, "nanos": 7}, **{field: origin})
    worker.begin().answer(action)
    turn = worker.turn()
    created, fired = turn.past[-1].timerCreated, turn.new[1]
    assert (created.name, created.WhichOneof("origin")) == ("named", field)
    assert getattr(created, field) == origin
    assert created.fireAt == fired.timerFired.fireAt == action.createTimer.fireAt
    # One that was due already counts from the last event that its turn was sent.
    assert fired.timestamp.ToNanoseconds() >= turn.past[1].timestamp.ToNanoseconds()


def test_an_event_cancels_only_the_oldest_timeout_of_its_name(worker):
    """Cancelling is only an economy, so timers get ever longer until the event beats them."""

    def fired_after(seconds):
        first, due = worker.begin(), datetime.now(UTC) + timedelta(seconds=seconds)
        worker.raise_event(first.instance_id, "REPLY")
        names = {1: "reply", 2: "reply", 3: "other"}
        first.answer(*(timer(i, fireAt=due, externalEvent={"name": names[i]}) for i in names))
        fired = set()
        while not {2, 3} <= fired:
            turn = worker.turn()
            fired |= {event.timerId for event in only(turn.new, "timerFired")}
            turn.answer()
        return fired

    assert any(fired_after(seconds) == {2, 3} for seconds in (0.3, 2, 10))
    assert worker.rest() == []


@pytest.mark.parametrize(("action_id", "suffix"), [(10, "000a"), (0x1ABCD, "abcd")])
def test_a_child_without_an_id_is_named_after_its_parent(bare, worker, action_id, suffix):
    parent = worker.begin("mother")
    parent.answer(child(action_id, input=payload(1)))
    child_id = f"{parent.instance_id}:{suffix}"
    start = worker.turn(child_id).new[1].executionStarted
    link = start.parentInstance
    assert (link.taskScheduledId, link.name.value, link.appID) == (action_id, "mother", bare.app_id)
    assert link.workflowInstance.instanceId == parent.instance_id
    assert link.workflowInstance.executionId == parent.request.executionId
    assert (
        worker.history(parent.instance_id)[-1].childWorkflowInstanceCreated.instanceId == child_id
    )


def test_a_detached_workflow_has_no_parent_and_recursion_passes_it_by(worker):
    spawner, spawned = worker.begin(), new_id()
    execution = StringValue(value="chosen")
    spawner.answer(detached(0, spawned, 5, tags={"team": "a"}, executionId=execution))
    turn = worker.turn(spawned)
    start = turn.new[1].executionStarted
    assert not start.HasField("parentInstance")
    assert (start.input.value, start.tags, turn.request.executionId) == (
        "5",
        {"team": "a"},
        execution,
    )
    created = worker.history(spawner.instance_id)[-1]
    assert (created.eventId, created.detachedWorkflowInstanceCreated.instanceId) == (0, spawned)

    worker.terminate(spawner.instance_id, recursive=True)
    assert worker.purge(spawner.instance_id, recursive=True) == 1
    turn.answer(finish("on its own"))
    assert worker.output(spawned) == "on its own"


def test_a_detached_workflow_reports_nothing_back_and_honours_its_start_time(worker):
    spawner, now, later = worker.begin(), new_id(), new_id()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    spawner.answer(detached(0, now), detached(1, later, scheduledStartTimestamp=tomorrow))
    worker.turn(now).answer(finish())
    worker.reaches(later, "PENDING")
    assert worker.rest() == []


def test_a_detached_workflow_starts_even_if_its_spawner_ends_in_the_same_turn(worker):
    spawned = new_id()
    worker.begin().answer(detached(0, spawned), finish())
    worker.turn(spawned)


def test_a_detached_spawn_onto_a_live_id_is_dropped(worker):
    holder, spawner = worker.begin("holder"), worker.begin()
    holder.answer()
    spawner.answer(detached(0, holder.instance_id))
    assert worker.rest() == []
    assert worker.state(holder.instance_id).name == "holder"
    assert worker.status(spawner.instance_id) == "RUNNING"


@pytest.mark.parametrize(
    "answer",
    [
        finish(status="STALLED"),
        pb.WorkflowAction(id=-1, workflowVersionNotAvailable={}),
    ],
    ids=["java", "go"],
)
def test_a_missing_version_stalls_and_keeps_the_turns_events(connect, answer):
    lacking = connect()
    first = lacking.begin()
    first.answer(task(0), version=pb.WorkflowVersion(name="v1"))
    lacking.activity().answer("kept")
    lacking.turn().answer(answer)
    lacking.reaches(first.instance_id, "STALLED")
    stalled = lacking.history(first.instance_id)[-1].executionStalled
    assert stalled.reason == pb.VERSION_NOT_AVAILABLE
    # On the fast path the result reaches the inbox only now, which is worth one more try.
    for retry in lacking.rest():
        retry.answer(answer)
    assert lacking.rest() == []
    assert kinds(lacking.history(first.instance_id)).count("executionStalled") == 1
    lacking.close()

    able = connect()
    turn = able.turn()
    assert [done.result.value for done in only(turn.new, "taskCompleted")] == ['"kept"']
    turn.answer(finish("recovered"))
    assert able.output(first.instance_id) == "recovered"


def test_an_action_that_cannot_be_performed_fails_only_its_workflow(worker):
    first = worker.begin()
    first.answer(pb.WorkflowAction(id=0, terminateWorkflow={"instanceId": "x"}))
    failure = worker.reaches(first.instance_id, "FAILED").failureDetails
    assert "terminateWorkflow" in failure.errorMessage
    assert worker.rest() == []


def test_the_trace_reaches_activities_and_children(worker):
    trace_id = TRACE.split("-")[1]
    first = worker.begin(parentTraceContext=pb.TraceContext(traceParent=TRACE))
    assert trace_id in first.new[1].executionStarted.parentTraceContext.traceParent
    first.answer(task(1))
    activity = worker.activity()
    assert trace_id in activity.request.parentTraceContext.traceParent
    activity.answer()
    worker.turn().answer(child(2))
    assert trace_id in worker.turn().new[1].executionStarted.parentTraceContext.traceParent


def test_a_rerun_from_event_zero_dispatches_it_directly_under_the_new_id(worker):
    first = worker.begin()
    first.answer(task(0, "again"))
    worker.activity().answer()
    worker.turn().answer(finish())
    worker.finished(first.instance_id)

    request = pb.RerunWorkflowFromEventRequest(sourceInstanceID=first.instance_id, eventID=0)
    rerun = worker.call("RerunWorkflowFromEvent", request).newInstanceID
    activity = worker.activity()
    assert (activity.instance_id, activity.request.input.value) == (rerun, '"again"')
    assert worker.rest() == []
    activity.answer()
    # Java reads its instance id from the start event.
    assert worker.turn(rerun).past[1].executionStarted.workflowInstance.instanceId == rerun


def test_a_detached_spawn_cannot_be_rerun(worker):
    first = worker.begin()
    first.answer(detached(0, new_id()), finish())
    worker.finished(first.instance_id)
    request = pb.RerunWorkflowFromEventRequest(sourceInstanceID=first.instance_id, eventID=0)
    with refused("INVALID_ARGUMENT"):
        worker.call("RerunWorkflowFromEvent", request)
