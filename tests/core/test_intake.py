"""Every field that a client or a worker can send has a limit, and the core enforces it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.wire import dapr_api_pb2 as api
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import intake, limits, sizes, turn
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.records import MAX_NAME_BYTES, UNREADABLE, Status
from tests.core import driver as do
from tests.core.driver import Core
from tests.support.fields import holding, past_limits

SENT_TO_WORKERS = ("ActivityRequest", "WorkflowRequest")
ANSWERS = (pb.ActivityResponse, pb.WorkflowResponse)
RULES = {kind.DESCRIPTOR: rules for kind, rules in intake.RULES.items()}


def test_every_field_that_can_arrive_has_a_rule():
    waiting = [kind.DESCRIPTOR for kind in ANSWERS] + [
        message
        for module in (pb, api)
        for name, message in module.DESCRIPTOR.message_types_by_name.items()
        if name.endswith("Request") and name not in SENT_TO_WORKERS
    ]
    reached = set()
    while waiting:
        reached.add(message := waiting.pop())
        assert set(RULES[message]) == set(message.fields_by_name), message.name
        for field in message.fields:
            rule = RULES[message][field.name]
            rule = rule.each if isinstance(rule, intake.Items) else rule
            if rule is intake.NESTED:
                waiting.append(field.message_type)
            elif rule is intake.FIXED:
                assert field.cpp_type not in (field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE), field
            if field.is_repeated and rule in (intake.FIXED, intake.NESTED, intake.PAYLOAD):
                assert isinstance(RULES[message][field.name], intake.Items), field
    assert reached == set(RULES)


@pytest.mark.parametrize("case", past_limits(pb.WorkflowResponse), ids=lambda case: case.name)
def test_an_answer_past_a_limit_stalls_its_workflow_and_stores_nothing(case):
    core = Core(max_body_size=0)
    core.apply(do.start())
    prepared, answer = core.prepare(), holding(pb.WorkflowResponse, case)
    intake.trim_answer(answer)

    stall = core.change("w", lambda draft: do.conclude(draft, prepared, answer))

    assert (core.status(), core.kinds()) == (Status.STALLED, ["executionStalled"])
    assert case.rule.what in stall.description
    assert str(case.rule.most) in stall.description
    assert len(stall.description) < 400
    assert core.answer(do.finish()) is turn.Verdict.COMMITTED
    assert core.status() == Status.COMPLETED


def test_an_answer_too_small_to_be_walked_is_within_every_limit():
    rules = [case.rule for case in past_limits(pb.WorkflowResponse)]
    others = limits.MAX_TRACE_BYTES, limits.MAX_TAG_BYTES

    assert min(*(rule.most for rule in rules), *others) >= MAX_NAME_BYTES


def test_a_name_at_the_limit_is_taken_and_is_measured_in_bytes():
    core, action = Core(), do.activity(0)
    core.apply(do.start())
    action.scheduleTask.name = "é" * (MAX_NAME_BYTES // 2) + "x"
    assert isinstance(core.answer(action), st.Stall)
    action.scheduleTask.name = "é" * (MAX_NAME_BYTES // 2)
    assert core.answer(action) is turn.Verdict.COMMITTED


def test_tags_are_limited_in_all_and_a_long_trace_is_dropped():
    action = do.child(0, "other", detached=True)
    spawn = action.createDetachedWorkflow
    spawn.parentTraceContext.traceParent = "00-kept"
    spawn.parentTraceContext.traceState.value = "x" * 2000
    spawn.tags.update({str(number): "x" * 1000 for number in range(60)})
    intake.admit(action)
    assert spawn.parentTraceContext == pb.TraceContext(traceParent="00-kept")

    spawn.tags.update({str(number): "x" * 1000 for number in range(70)})
    with pytest.raises(InvalidRequest, match="tags"):
        intake.admit(action)


def test_a_version_and_a_patch_that_were_stored_past_the_limit_go_on_working():
    core, version = Core(), pb.WorkflowVersion(name="v" * 5000, patches=["p" * 5000])
    core.apply(do.start())
    unchecked = pb.WorkflowResponse(version=version)
    core.change("w", lambda draft: turn.finish(draft, core.prepare(), unchecked))
    core.apply(do.event())

    assert core.answer(do.finish(), version=version) is turn.Verdict.COMMITTED


@pytest.mark.parametrize(("app_id", "child_id"), [("a/b", "c"), ("", "c" * 2000)], ids=len)
@pytest.mark.parametrize("ending", [[], [do.finish()]], ids=["running", "finished"])
def test_a_child_that_was_refused_is_left_out_of_its_parents_tree(app_id, child_id, ending):
    core, action = Core(), do.child(0, child_id)
    action.router.targetAppID = app_id
    core.apply(do.start())
    core.answer(action, *ending)
    core.instances["w"] = core.restored("w")

    core.apply(do.terminate())
    assert not core["w"].outbox
    core.apply(st.Command(purge=st.Purge(recursive=True)))
    assert core["w"] is None


def test_an_execution_cannot_pass_for_a_damaged_one():
    core, start = Core(), do.start()
    start.start.event.workflowInstance.executionId.value = UNREADABLE
    core.apply(start)

    assert core["w"].execution_id != UNREADABLE


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    some.sampled_from(["x", "é", "a😀", "€\n"]), some.integers(0, 3000), some.integers(100, 2000)
)
def test_a_cut_text_fits_and_keeps_both_ends(piece, times, most):
    text = f"<{piece * times}>"
    cut = limits.cut(text, most)

    assert len(cut.encode()) <= most
    assert limits.cut(cut, most) == cut
    if len(text.encode()) <= most:
        assert cut == text
    else:
        head, _, rest = cut.partition("\n[... Perdure cut ")
        dropped, _, tail = rest.partition(" bytes here ...]\n")
        assert (head[0], tail[-1]) == ("<", ">")
        assert text.startswith(head)
        assert text.endswith(tail)
        assert len((head + tail).encode()) + int(dropped) == len(text.encode())


def nested(depth, text):
    failure = level = pb.TaskFailureDetails(errorType="Outer")
    for _ in range(depth - 1):
        level.errorMessage = level.stackTrace.value = text
        level = level.innerFailure
        level.errorType = text
    return failure


def test_an_ordinary_failure_is_left_alone():
    failure = nested(limits.MAX_FAILURE_DEPTH, "x" * 1000)
    limits.cut_failure(failure)

    assert failure == nested(limits.MAX_FAILURE_DEPTH, "x" * 1000)


@pytest.mark.parametrize("text", ["x", "x" * 100_000], ids=len)
def test_a_failure_of_any_shape_is_bounded_and_can_be_read_back(text):
    core, ending = Core(), do.finish("FAILED")
    core.apply(do.start())
    ending.completeWorkflow.failureDetails.CopyFrom(nested(98, text))
    answer = pb.WorkflowResponse()
    answer.actions.add().CopyFrom(ending)
    intake.trim_answer(answer)
    core.answer(*answer.actions)

    stored = core.restored("w").history.events()[-1].executionCompleted.failureDetails
    assert stored.ByteSize() < 2 * limits.MAX_FAILURE_BYTES
    assert stored.errorType == "Outer"
    for _ in range(limits.MAX_FAILURE_DEPTH - 1):
        stored = stored.innerFailure
    assert not stored.HasField("innerFailure")
    assert stored.errorMessage.endswith("further causes of this failure.]")


def test_a_history_that_errors_fill_is_not_advised_to_offload():
    core = Core(max_body_size=64 << 10)
    core.apply(do.start())
    core.answer(do.activity(0))
    failed = do.result((core["w"].execution_id, 0), failed=True)
    failed.result.response.failureDetails.errorMessage = "x" * 65_000
    core.apply(failed)

    _, advice = sizes.attribution(core["w"], (), core.prepare().fullness, core.policy)

    assert advice == "The cause is large errors: raise shorter ones, or retry fewer times."
