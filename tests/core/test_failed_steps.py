"""Which step a rerun is proposed from, and which waits for events are still open."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import rerun_links, sdks
from perdure_sidecar.core.explain import explain
from perdure_sidecar.core.rerun import history_to_rerun
from perdure_sidecar.core.rerun_plans import plan
from perdure_sidecar.core.waiting import Surroundings
from tests.core import driver as do
from tests.core.driver import Core


def history(script, error):
    """Words are turns, and `&` joins the activities of one. One that ends in `!` fails, and
    one that ends in `?` gets no outcome."""
    events, event_id = [], 0
    for turn in script.split():
        outcomes = [pb.HistoryEvent(eventId=-1, workflowStarted={})]
        for call in turn.split("&"):
            event_id += 1
            name = call.rstrip("!?")
            events.append(pb.HistoryEvent(eventId=event_id, taskScheduled={"name": name}))
            body = {"taskScheduledId": event_id}
            failed = body | {"failureDetails": {"errorMessage": f"<{name} broke>"}}
            outcome = {"taskFailed": failed} if call != name else {"taskCompleted": body}
            if not call.endswith("?"):
                outcomes.append(pb.HistoryEvent(eventId=-1, **outcome))
        events += outcomes
    end = {"workflowStatus": pb.ORCHESTRATION_STATUS_FAILED}
    end["failureDetails"] = {"errorMessage": f"A task failed: <{error} broke>"}
    return [*events, pb.HistoryEvent(eventId=event_id + 1, executionCompleted=end)]


@pytest.mark.parametrize(
    ("script", "error", "start", "repeats"),
    [
        ("charge ship! refund", "ship", 2, "refund"),
        ("charge ship! refund!", "refund", 2, ""),
        ("charge ship! refund mail!", "ship", 2, "refund"),
        ("charge! charge ship! refund", "ship", 3, "refund"),
        ("charge ship! ship! ship! refund", "ship", 2, "refund"),
        ("mail! charge ship!", "ship", 3, ""),
        ("ship! charge ship!", "ship", 3, ""),
        ("charge ship!", "the code", 2, ""),
        ("charge ship! refund", "the code", 2, "refund"),
        ("charge&ship!", "ship", 2, "charge"),
        ("charge?&ship!", "ship", 2, "charge"),
        ("ship!&charge", "ship", 1, "charge"),
        ("ship!&charge! charge", "ship", 1, "charge"),
        ("pack!&ship!", "ship", 1, ""),
        ("charge! charge refund", "the code", None, ""),
    ],
)
def test_the_step_that_is_proposed(script, error, start, repeats):
    proposed = plan("w", history(script, error), None)

    assert (proposed.start and proposed.start.event_id) == start
    assert " ".join(step.name for step in proposed.repeats) == repeats


def test_a_child_that_failed_may_repeat_what_it_had_done():
    events = history("fulfil!", "fulfil")
    events[0].childWorkflowInstanceCreated.name = "fulfil"
    error = {"errorMessage": "<fulfil broke>"}
    failed = {"taskScheduledId": 1, "failureDetails": error}
    events[2] = pb.HistoryEvent(eventId=-1, childWorkflowInstanceFailed=failed)

    assert plan("w", events, None).repeats == [("child", "fulfil", "failed", 1)]


def test_a_detached_workflow_that_came_later_may_be_started_twice():
    events = history("ship!", "ship")
    events.insert(-1, pb.HistoryEvent(eventId=2, detachedWorkflowInstanceCreated={}))

    assert [(step.kind, step.times) for step in plan("w", events, None).repeats] == [
        ("detached", 1)
    ]


def test_a_chosen_step_whose_retry_completed_is_shown_as_completed():
    chosen = plan("w", history("charge! charge ship!", "ship"), 1)

    assert (chosen.start.event_id, chosen.start.outcome) == (1, "completed")
    assert [step.name for step in chosen.repeats] == ["charge"]


def test_a_plan_sorts_every_other_step():
    proposed = plan("w", history("log charge! charge log pack&ship! ship! refund", "ship"), 6)

    lists = (proposed.kept, proposed.alongside, proposed.later)
    assert [[(each.name, each.outcome, each.times) for each in steps] for steps in lists] == [
        [("log", "completed", 2), ("charge", "completed", 1)],
        [("pack", "completed", 1)],
        [("refund", "completed", 1)],
    ]


def test_a_plan_begins_where_the_rerun_would_if_two_attempts_share_an_id():
    events = history("ship! charge ship!", "ship")
    events[-4].eventId = events[-2].taskFailed.taskScheduledId = 1

    proposed = plan("w", events, None)

    assert (proposed.start.position, proposed.kept) == (0, [])
    assert [each.name for each in proposed.later] == ["charge"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(some.lists(some.sampled_from(["a", "a!", "b", "b!", "c", "c!"]), min_size=1, max_size=8))
def test_a_proposal_never_goes_back_past_a_success_or_to_a_failure_that_was_made_good(calls):
    proposed = plan("w", history(" ".join(calls), "a"), None)

    last = {call[0]: call for call in calls}
    if "a!" in calls and last["a"] == "a!":
        assert proposed.failure.step.name == "a"
    if proposed.failure:
        between = calls[proposed.start.event_id - 1 : proposed.failure.step.event_id]
        assert all(call.endswith("!") for call in between)
        assert not proposed.failure.step.was_retried
    else:
        assert not any(call.endswith("!") for call in last.values())


def test_a_source_remembers_its_latest_reruns_and_a_reused_id_does_not():
    core = Core()
    core.apply(do.start())
    core.answer(do.activity(1))
    core.apply(do.terminate())
    request = pb.RerunWorkflowFromEventRequest(sourceInstanceID="w", eventID=1)
    link = st.RerunLink(instance_id="w", source_execution_id=core["w"].execution_id, event_id=1)
    copies = [f"copy-{n}" for n in range(rerun_links.MAX_RERUN_LINKS + 2)]
    for copy in copies:
        start = st.Start(history=history_to_rerun(core["w"], request, copy), rerun_of=link)
        core.apply(st.Command(start=start), copy)
    for copy in copies[:-1]:
        core.deliver(copy, hear_back=False)
        core.deliver(copy)

    assert [each.instance_id for each in core.restored("w").header.reruns] == copies[1:-1]
    core.apply(do.start())
    core.deliver(copies[-1])
    assert not core["w"].header.reruns
    core.apply(do.result((core[copies[0]].execution_id, 1)), copies[0])
    core.answer(do.finish("CONTINUED_AS_NEW"), instance_id=copies[0])
    assert core.restored(copies[0]).header.rerun_of.instance_id == "w"


def waits(core):
    around = Surroundings(
        True, True, sdks.PYTHON.receive_limit, bool, None, lambda _: None, lambda _: True
    )
    found = explain(core["w"], around._replace(is_absent=lambda _: False), core.policy).waits
    return [(wait.kind, wait.name, bool(wait.remedy)) for wait in found]


def test_a_wait_that_lost_a_race_gets_no_advice_until_nothing_else_is_open():
    core, later = Core(), do.EPOCH + 3600 * SECOND
    core.apply(do.start())
    core.answer(do.timer(1, later, "approve"), do.timer(2, later, "reject"))
    assert waits(core) == [("event", "approve", True), ("event", "reject", True)]

    core.apply(do.event("approve"))
    core.answer(do.activity(3))
    assert waits(core) == [("activity", "work", True), ("earlier_event", "reject", False)]

    core.apply(do.result((core["w"].execution_id, 3)))
    core.answer()
    assert waits(core) == [("event", "reject", True)]


def test_an_event_that_came_in_the_turn_that_began_its_wait_gets_no_advice():
    core, later = Core(), do.EPOCH + 3600 * SECOND
    core.apply(do.start())
    core.apply(do.event("approve"))
    core.answer(do.timer(1, later, "approve"), do.timer(2, later, "paid"))

    assert waits(core) == [("event", "paid", True), ("earlier_event", "approve", False)]
