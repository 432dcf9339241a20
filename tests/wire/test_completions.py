"""Answers that are late, repeated, stale or from the wrong place."""

import pytest

from tests.support.hub import kinds, new_id, only, payload, pb
from tests.support.raw_worker import child, continue_as_new, finish, task, timer
from tests.support.waiting import eventually


def results(turn):
    return [done.result.value for done in only(turn.new, "taskCompleted")]


def test_the_first_outcome_of_an_activity_stands(worker):
    worker.begin().answer(task(1))
    activity = worker.activity()
    activity.answer("first")
    activity.answer("second")
    turn = worker.turn()
    activity.answer(failureDetails=pb.TaskFailureDetails(errorType="Late"))
    turn.answer()
    activity.answer("after the commit")
    assert worker.rest() == []
    history = worker.history(turn.instance_id)
    assert [done.result.value for done in only(history, "taskCompleted")] == ['"first"']
    assert not only(history, "taskFailed")


def test_a_repeated_answer_does_not_answer_the_next_turn(worker):
    first = worker.begin()
    first.answer(task(1))
    worker.activity().answer()
    second = worker.turn()
    first.answer(finish("stale"))
    second.answer(finish("current"))
    assert worker.output(first.instance_id) == "current"


@pytest.mark.parametrize("token", ["", "nonsense", "0:0:0", "x" * 10_000], ids=len)
def test_a_completion_that_matches_nothing_is_accepted_and_dropped(worker, token):
    nobody = new_id()
    worker.call(
        "CompleteActivityTask", pb.ActivityResponse(instanceId=nobody, completionToken=token)
    )
    answer = pb.WorkflowResponse(instanceId=nobody, completionToken=token, actions=[finish()])
    worker.call("CompleteWorkflowTask", answer)
    assert worker.rest() == []
    assert worker.state(nobody) is None


def test_a_token_answers_only_its_own_item(worker):
    one, other = worker.begin(), worker.begin()
    one.answer(finish("wrong"), completionToken="nonsense")
    one.answer(task(1))
    activity = worker.activity()
    activity.answer("wrong", completionToken=other.token)
    activity.answer("right")
    assert results(worker.turn(one.instance_id)) == ['"right"']
    other.answer(finish("own"))
    assert worker.output(other.instance_id) == "own"


def test_a_tokenless_answer_counts_only_from_the_connection_that_got_the_item(connect, hub):
    worker = connect(javascript=True)
    first = worker.begin()
    first.answer(finish("from elsewhere"), via=hub, completionToken="")
    first.answer(task(1))
    activity = worker.activity()
    activity.answer("from elsewhere", via=hub, completionToken="")
    activity.answer("own")
    assert results(worker.turn()) == ['"own"']


def test_a_lost_streams_activity_goes_to_another_and_its_late_result_still_counts(connect, hub):
    lost = connect()
    first = lost.begin()
    first.answer(task(1, "in", taskExecutionId="attempts"))
    original = lost.activity()
    before = hub.history(first.instance_id)
    lost.close()

    second = connect()
    again = second.activity()
    assert again.request == original.request
    assert hub.history(first.instance_id) == before
    original.answer("late", via=second)
    turn = second.turn()
    again.answer("too late")
    turn.answer()
    assert results(turn) == ['"late"']
    assert second.rest() == []


@pytest.mark.parametrize("javascript", [False, True], ids=["tokens", "no tokens"])
def test_a_lost_streams_turn_is_sent_again_unchanged_and_commits_once(connect, hub, javascript):
    lost = connect(javascript=javascript)
    original = lost.begin()
    lost.close()
    hub.raise_event(original.instance_id, "meanwhile")

    second = connect(javascript=javascript)
    again = second.turn()
    assert again.new == original.new
    original.answer(timer(1, 3600), via=second)
    eventually(lambda: "timerCreated" in kinds(hub.history(original.instance_id)))
    if not javascript:  # Without tokens, nothing tells the two attempts' answers apart.
        again.answer(timer(1, 3600))
    following = second.turn()
    assert following.past[:-1] == original.new
    assert kinds(following.past[-1:] + following.new) == [
        "timerCreated",
        "workflowStarted",
        "eventRaised",
    ]


def test_stragglers_do_not_resolve_the_next_executions_actions(worker):
    first, old_child = worker.begin(), new_id()
    instance_id = first.instance_id
    first.answer(task(1), child(2, old_child), timer(3, 0.3), timer(4))
    items = {(type(i).__name__, i.instance_id): i for i in (worker.take() for _ in range(3))}
    items["Turn", instance_id].answer(continue_as_new())
    worker.turn(instance_id).answer(task(1), child(2, new_id()), timer(3, 3600), timer(5, 0.4))
    renewed = {(type(i).__name__, i.instance_id): i for i in (worker.take() for _ in range(3))}

    items["Activity", instance_id].answer("stale")
    items["Turn", old_child].answer(finish("stale"))
    worker.finished(old_child)
    tick = renewed["Turn", instance_id]
    assert [fired.timerId for fired in only(tick.new, "timerFired")] == [5]
    tick.answer()
    assert worker.rest() == []
    renewed["Activity", instance_id].answer("fresh")
    turn = worker.turn(instance_id)
    assert kinds(turn.new) == ["workflowStarted", "taskCompleted"]
    assert results(turn) == ['"fresh"']


@pytest.mark.parametrize("purged", [False, True])
def test_answers_meant_for_an_earlier_run_of_a_reused_id_are_dropped(worker, purged):
    first = worker.begin()
    first.answer(task(1))
    old_activity = worker.activity()
    worker.raise_event(instance_id := first.instance_id, "tick")
    old_turn = worker.turn()
    worker.terminate(instance_id)
    if purged:
        worker.purge(instance_id)

    opening = worker.begin(instance_id=instance_id)
    old_turn.answer(finish("stale"))
    first.answer(finish("stale"))
    opening.answer(task(1))
    new_activity = worker.activity()
    old_activity.answer("stale")
    new_activity.answer("fresh")
    assert results(worker.turn()) == ['"fresh"']


def test_an_answer_that_repeats_a_recorded_step_is_discarded_and_the_turn_redone(bare, worker):
    rejected = bare.metric("local_wake_count", status="stale_turn_rejected")
    first = worker.begin()
    first.answer(task(1))
    worker.activity().answer("once")
    worker.turn().answer(task(1))
    again = worker.turn()
    assert results(again) == ['"once"']
    again.answer(finish())
    worker.finished(first.instance_id)
    assert kinds(worker.history(first.instance_id)).count("taskScheduled") == 1
    assert bare.metric("local_wake_count", status="stale_turn_rejected") == rejected + 1


def test_an_answer_to_a_turn_that_a_terminate_overtook_does_nothing(worker):
    first = worker.begin()
    worker.terminate(first.instance_id, output=payload("stop"))
    ended = worker.history(first.instance_id)
    first.answer(task(1), child(2), finish("done"))
    assert worker.rest() == []
    assert worker.history(first.instance_id) == ended
    assert worker.status(first.instance_id) == "TERMINATED"


def test_a_result_in_a_turn_that_a_suspend_overtook_is_neither_lost_nor_doubled(worker):
    first = worker.begin()
    first.answer(task(1))
    worker.activity().answer("kept")
    overtaken = worker.turn()
    worker.suspend(first.instance_id)
    overtaken.answer(task(2))
    assert worker.rest() == []

    worker.resume(first.instance_id)
    turn = worker.turn()
    assert results(turn) == ['"kept"']
    turn.answer(task(2))
    assert worker.activity().request.taskId == 2
    assert worker.rest() == []
