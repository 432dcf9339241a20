"""The tiers of a growing history, and what is said about it."""

import json
import re

import pytest
from dapr.ext.workflow.dapr_workflow_context import DaprWorkflowContext

from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT, continue_as_new_suggested
from perdure_sidecar.core import sdks, stalls, turn
from perdure_sidecar.core.policy import Offload, Policy
from perdure_sidecar.core.records import Status
from tests.core import driver as do
from tests.core.driver import Core

MIB = 1 << 20
LIMIT = 4 * MIB
GO = sdks.traits_of("dapr-sdk-go/v1.11.0 grpc-go/1.79.3").receive_limit


def with_results(*lengths, **policy):
    """A workflow whose next turn brings the last of these results."""
    core = Core(**policy)
    core.apply(do.start())
    for number, length in enumerate(lengths):
        core.answer(do.activity(number))
        core.apply(do.result((core["w"].execution_id, number), "x" * length))
    return core


def filled_to(size, **policy):
    overhead = with_results(MIB, **policy).prepare().size.restored - MIB
    return with_results(size - overhead, **policy)


def tiers(core, receive_limit=sdks.PYTHON.receive_limit):
    prepared = core.prepare(receive_limit=receive_limit)
    return (
        prepared.suggestion is not None,
        turn.is_nearly_full(prepared, core.policy),
        stalls.before_dispatch(core["w"], prepared, core.policy) is not None,
    )


BOUNDARIES = [
    (0.499, (False, False, False)),
    (0.501, (True, False, False)),
    (0.799, (True, False, False)),
    (0.801, (True, True, False)),
    (0.949, (True, True, False)),
    (0.951, (True, True, True)),
]


@pytest.mark.parametrize(("ratio", "reached"), BOUNDARIES)
def test_each_tier_begins_at_its_ratio(ratio, reached):
    assert tiers(filled_to(int(LIMIT * ratio))) == reached


@pytest.mark.parametrize(("ratio", "reached"), BOUNDARIES)
def test_with_offload_the_restored_size_is_judged_by_what_the_worker_receives(ratio, reached):
    core = filled_to(int(LIMIT * ratio), offload=Offload("blobs"))
    assert core.prepare().size.stored < 2000
    assert tiers(core, GO) == reached
    assert tiers(core) == (False, False, False)


def test_max_dispatch_size_overrules_what_the_sdk_is_taken_to_receive():
    offload = Offload("blobs", max_dispatch_size=10 * MIB)
    assert tiers(with_results(6 * MIB, offload=offload), GO) == (True, False, False)


def test_the_first_two_tiers_can_be_moved():
    assert tiers(with_results(MIB, suggest_ratio=0.1, warn_ratio=0.2)) == (True, True, False)


@pytest.mark.parametrize("limit", [0, -1])
def test_with_no_limit_there_are_no_tiers(limit):
    assert tiers(with_results(5 * MIB, max_body_size=limit)) == (False, False, False)


def stall_message(core, receive_limit=sdks.PYTHON.receive_limit):
    return stalls.before_dispatch(
        core["w"], core.prepare(receive_limit=receive_limit), core.policy
    ).description


def figures(message):
    """Of the first contributor."""
    first = message.split("Largest contributors: ")[1].split(";")[0]
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", first)]


def test_one_large_payload_is_named_with_its_remedy():
    core = with_results(LIMIT)
    size, share, count = figures(message := stall_message(core))
    assert LIMIT < size < LIMIT + 100
    assert (share, count) == (100, 1)
    assert "activity 'work' output" in message
    assert "one large payload: pass a reference" in message
    assert "continue as new" not in message


def test_many_small_payloads_are_named_with_theirs():
    core = with_results(*[20_000] * 150)
    core.answer()
    core.apply(do.event("upload", "y" * MIB))
    size, share, count, each = figures(message := stall_message(core))
    assert (count, each, share) == (150, size // 150, 74)
    assert 20_000 < each < 20_100
    assert re.search(r"; event 'upload' 1,048,\d+ bytes \(26%, 1 occurrence\); [^;]+$", message)
    assert "many small payloads: continue as new" in message
    assert "reference" not in message


def test_a_stall_over_what_the_sdk_receives_names_that_limit():
    message = stall_message(with_results(5 * MIB, offload=Offload("blobs")), GO)
    assert f"the receive limit of the Go SDK, {LIMIT} bytes" in message
    assert "maxDispatchSize" in message


def watchful(ctx, _):
    """Notes what it is told at each step, through the public context."""
    told = []
    for _ in range(4):
        told.append(continue_as_new_suggested(public := getattr(ctx, "public", None) or wrap(ctx)))
        assert continue_as_new_suggested(public) == told[-1]
        yield ctx.call_activity("work")
    return told


def wrap(ctx):
    ctx.public = DaprWorkflowContext(ctx)
    return ctx.public


def test_a_replay_hears_the_suggestion_where_the_first_run_did_whatever_the_ratio_is_now():
    core = Core(max_body_size=100_000)
    core.apply(do.start("watchful"))
    for number in range(1, 5):
        core.replay([watchful])
        core.apply(do.result((core["w"].execution_id, number), "x" * 30_000))
        if number == 3:
            core.policy, core.instances["w"] = Policy(do.APP), core.restored("w")
    core.replay([watchful])
    events = core["w"].history.events()
    assert json.loads(events[-1].executionCompleted.result.value) == [False, False, True, True]
    [told] = [json.loads(e.eventRaised.input.value) for e in events if e.HasField("eventRaised")]
    assert told["reasons"] == ["HISTORY_SIZE_TOO_LARGE"]
    assert 0.6 < told["historySizeRatio"] < 0.61


def continued(core, *carried):
    action = do.finish("CONTINUED_AS_NEW")
    action.completeWorkflow.carryoverEvents.extend(carried)
    core.answer(action)
    return [pb.HistoryEvent.FromString(raw).eventRaised for raw in core["w"].inbox.values()][1:]


def test_the_suggestion_is_not_carried_into_the_next_execution():
    core = with_results(3 * MIB)
    marker = pb.HistoryEvent.FromString(core.prepare().suggestion)
    assert marker.eventRaised.name == SUGGESTION_EVENT
    assert continued(core, marker) == []


def test_carried_events_are_put_back_in_order():
    core = with_results(1)
    for number in range(5):
        core.apply(do.event("item", number))
    raised = [pb.HistoryEvent.FromString(raw) for raw in core["w"].inbox.values()][1:]
    assert [e.input.value for e in continued(core, *raised[::-1])] == list("01234")


def stalled(retention):
    core = with_results(LIMIT, retention=retention)
    prepared = core.prepare()
    stall = stalls.before_dispatch(core["w"], prepared, core.policy)
    core.change("w", lambda draft: stalls.record(draft, prepared, stall))
    return core


def test_a_stalled_instance_is_purged_only_by_its_own_retention():
    kept, expiring = stalled({Status.FAILED: 5}), stalled({Status.STALLED: 60})
    for core in (kept, expiring):
        core.wait(59)
        assert core.status() == Status.STALLED
        core.wait(1)
    assert (kept.status(), expiring.status()) == (Status.STALLED, Status.PURGED)


@pytest.mark.parametrize("ending", ["resumes", "is terminated"])
def test_that_retention_ends_with_the_stall(ending):
    core = stalled({Status.STALLED: 60})
    if ending == "resumes":
        core.policy = Policy(do.APP, max_body_size=0)
        core.answer(do.activity(9))
    else:
        core.apply(do.terminate())
    core.wait(1000)
    assert core.status() == (Status.RUNNING if ending == "resumes" else Status.TERMINATED)
