"""What the core does for one SDK or another: its words, the events it sends and its retries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core import receipts, requests, sdks
from perdure_sidecar.core.ledger import action_of
from perdure_sidecar.core.messages import failure, text
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.turn import Verdict
from tests.core import driver
from tests.core.driver import Core, activity, child, finish, timer

# ---- Words


@pytest.mark.parametrize(
    ("workflow", "activity"),
    [
        (
            "A 'a{}' orchestrator was not registered.",
            "Activity function named 'a{}' was not registered!",
        ),
        ("Orchestrator 'a{}' does not exist.", "Activity function 'a{}' is not registered."),
        ("workflow named 'a{}' is not registered", "no task activity named 'a{}' was registered"),
        ("No factory found for orchestrator: a{}", "No activity task named 'a{}' is registered."),
        ("No orchestrator task named 'a{}' was found.", "No activity task named 'a{}' was found."),
        ("Workflow 'a{}' is not registered in this app.", "Activity 'a{}' not found"),
    ],
)
def test_missing_code_is_known_by_the_whole_message_for_that_name(workflow, activity):
    for lacks, own, other in (
        (sdks.lacks_workflow, workflow, activity),
        (sdks.lacks_activity, activity, workflow),
    ):
        assert lacks(failure("Minified", own), "a{}")
        assert not lacks(failure("Minified", own), "a")
        assert not lacks(failure("Minified", other), "a{}")
        assert not lacks(failure("Minified", f"Task #1 failed: {own}"), "a{}")


def test_a_parent_that_passes_on_a_childs_divergence_has_not_diverged():
    report = "A previous execution called call_activity with ID=1, but"
    assert sdks.reports_divergence(failure("E", report))
    assert not sdks.reports_divergence(failure("E", f"Sub-orchestration task #1 failed: {report}"))


# ---- Events that a workflow sends


def send(action_id, instance_id="target", name="item"):
    body = pb.SendEventAction(instance={"instanceId": instance_id}, name=name, data=text("1"))
    return pb.WorkflowAction(id=action_id, sendEvent=body)


@pytest.fixture
def core():
    core = Core()
    for instance_id in ("w", "target"):
        core.apply(driver.start(), instance_id)
    core.answer(instance_id="target")
    return core


@settings(deadline=None, derandomize=True)
@given(
    some.sampled_from(["COMPLETED", "CONTINUED_AS_NEW", None]),
    some.lists(some.tuples(some.sampled_from(["w", "target", "time"]), some.booleans())),
)
def test_an_event_arrives_once_whichever_replies_are_lost_and_for_however_long(ending, steps):
    core = Core()
    for instance_id in ("w", "target"):
        core.apply(driver.start(), instance_id)
    core.answer(send(0), send(1), *([finish(ending)] if ending else []))

    for who, hear_back in (*steps, *[("w", True), ("target", True)] * 2):
        if who == "time":
            core.wait(2 * receipts.RECEIPT_LIFETIME)
            core.change("target", lambda draft: draft.drop_expired_receipts())
        elif core[who].outbox:
            core.deliver(who, hear_back=hear_back)

    assert len(core["target"].inbox) == 1 + 2
    assert (core["w"].outbox, core["target"].outbox) == ({}, {})
    assert all(receipt.keep_until for receipt in core["target"].receipts.values())


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (send(1, ""), "instance ID is empty"),
        (send(1, "x" * 2000), "Use a shorter one"),
        (send(1, name=""), "event name is empty"),
        (send(1, name=SUGGESTION_EVENT), "reserved"),
    ],
)
def test_an_event_that_can_never_be_delivered_fails_its_workflow_there(core, action, words):
    core.answer(send(0), action, send(2), finish("CONTINUED_AS_NEW"))

    assert core.status() == Status.FAILED
    assert words in core["w"].history.events()[-1].executionCompleted.failureDetails.errorMessage
    assert len(core["w"].outbox) == 1


@pytest.mark.parametrize("changed", [send(0, "other"), send(0, name="other"), activity(0)])
def test_another_step_in_the_place_of_a_sent_event_is_not_a_repeat_of_it(core, changed):
    core.answer(send(0))
    assert core.answer(changed) is Verdict.STALE
    assert core.answer(send(0), finish("CONTINUED_AS_NEW")) is Verdict.COMMITTED
    assert len(core["w"].outbox) == 1


# ---- Retries under the id of the action that failed


def as_sent(core):
    """The scheduling events and outcomes of the next turn, as the worker would see them."""
    parts = requests.request_parts(core["w"], core.prepare(), 0, sdks.PYTHON)
    request = pb.WorkflowRequest.FromString(b"".join(parts))
    events = (*request.pastEvents, *request.newEvents)
    return [(e.WhichOneof("eventType"), action_of(e)[1]) for e in events if action_of(e)]


def back_off(core, timer_id):
    assert core.answer(timer(timer_id, core.now + 1)) is Verdict.COMMITTED
    core.wait(1)


def test_a_retried_activity_takes_no_outcome_of_an_earlier_attempt(core):
    attempts = []
    for timer_id in (2, 3, 4):
        assert core.answer(activity(1)) is Verdict.COMMITTED
        for earlier in attempts:
            core.apply(driver.result(earlier, "late"))
        assert not core["w"].inbox
        [key] = core.restored("w").ledger.activities
        attempts.append(key)
        core.apply(driver.result(key, failed=True))
        back_off(core, timer_id)

    assert [key.task_id for key in attempts] == [1, 1000100001, 1000200001]
    assert as_sent(core) == [
        event
        for n in (2, 3, 4)
        for event in (
            ("taskScheduled", 1),
            ("taskFailed", 1),
            ("timerCreated", n),
            ("timerFired", n),
        )
    ]


def test_a_retried_child_starts_again_and_a_repeated_notice_does_not_end_it(core):
    core.answer(child(1, "c"))
    core.deliver("w")
    core.answer(finish("FAILED"), instance_id="c")
    core.deliver("c", hear_back=False)
    back_off(core, 2)

    core.answer(child(1, "c"))
    core.deliver("w")
    core.deliver("c")
    assert (core.status("c"), core["w"].inbox) == (Status.PENDING, {})

    core.answer(finish(), instance_id="c")
    core.deliver("c")
    assert as_sent(core)[-2:] == [
        ("childWorkflowInstanceCreated", 1),
        ("childWorkflowInstanceCompleted", 1),
    ]


@pytest.mark.parametrize("case", ["open", "succeeded", "no timer", "renamed", "retry is open"])
def test_any_other_repeat_of_an_action_is_refused(core, case):
    core.answer(again := activity(1))
    if case != "open":
        core.apply(driver.result(*core["w"].ledger.activities, failed=case != "succeeded"))
    if case != "no timer":
        back_off(core, 2)
    if case == "renamed":
        again.scheduleTask.name = "other"
    if case == "retry is open":
        assert core.answer(again) is Verdict.COMMITTED
    assert core.answer(again) is Verdict.STALE
