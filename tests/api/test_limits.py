"""Input that is past a limit, at a real sidecar."""

import json

import pytest

from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import limits
from tests.fuzz.client import DAPR, HUB, METHODS
from tests.support.fields import holding, past_limits
from tests.support.hub import only, refused
from tests.support.raw_worker import detached, finish, timer
from tests.support.waiting import TIMEOUT_SECONDS

JSON = {"Content-Type": "application/json"}
NAMES = (
    *("instanceId", "sourceInstanceID", "name"),
    *("instance_id", "workflow_name", "event_name"),
)
EXTREME_TIMES = [(2**63 - 1, 0), (-(2**63), 0), (limits.LAST_SECOND + 1, 0), (0, -1), (0, 10**9)]


def send(hub, method, request):
    return hub.channel.unary_unary(method)(request.SerializeToString(), TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("method", "kind"),
    [(method, kind) for method, kind in dict(METHODS).items() if kind is not pb.WorkflowResponse],
    ids=lambda each: each.rpartition("/")[2] if isinstance(each, str) else "",
)
def test_each_field_of_a_request_is_refused_past_its_limit(hub, method, kind):
    valid = {name: "w" for name in NAMES if name in kind.DESCRIPTOR.fields_by_name}
    for case in past_limits(kind):
        with refused("INVALID_ARGUMENT", case.rule.what):
            send(hub, method, holding(kind, case, **valid))
    assert hub.ids() == []


def test_a_worker_with_too_many_capabilities_is_refused(hub):
    request = pb.GetWorkItemsRequest(capabilities=range(limits.MAX_CHOICES + 1))
    stream = hub.channel.unary_stream(HUB + "GetWorkItems")
    with refused("INVALID_ARGUMENT", "capabilities"):
        next(stream(request.SerializeToString(), TIMEOUT_SECONDS))


@pytest.mark.parametrize(("seconds", "nanos"), EXTREME_TIMES)
def test_a_client_cannot_give_a_time_that_does_not_exist(hub, seconds, nanos):
    time = {"seconds": seconds, "nanos": nanos}
    for bound in ("createdTimeFrom", "createdTimeTo"):
        with refused("INVALID_ARGUMENT", "years 1 to 9999"):
            hub.purge(purgeInstanceFilter={bound: time})
    with refused("INVALID_ARGUMENT", "years 1 to 9999"):
        hub.start("order", scheduledStartTimestamp=time)


def test_the_first_and_the_last_time_are_taken(hub):
    first, last = {"seconds": limits.FIRST_SECOND}, {"seconds": limits.LAST_SECOND}
    last["nanos"] = 10**9 - 1
    hub.terminate(hub.start("order", scheduledStartTimestamp=first))
    hub.terminate(hub.start("order", scheduledStartTimestamp=last))

    assert hub.purge(purgeInstanceFilter={"createdTimeFrom": first, "createdTimeTo": last}) == 2


@pytest.mark.parametrize(
    "text",
    ["9999-12-31T23:59:59-23:59", "2030-01-31T09:00:00.1e999Z", "0001-01-01T00:00:00+01:00"],
)
def test_an_extreme_time_in_text_is_refused(hub, http, text):
    start = api.StartWorkflowRequest(workflow_name="w", options={"dapr.workflow.start_time": text})
    with refused("INVALID_ARGUMENT", "time"):
        send(hub, DAPR + "StartWorkflowBeta1", start)
    body = json.dumps({"name": "w", "startAt": text})
    assert http("POST", "/perdure/v1/start", body, JSON).refusal == (400, "ERR_MALFORMED_REQUEST")


def test_a_workflow_may_ask_for_any_time(worker, http):
    never, past = {"seconds": 2**63 - 1}, {"seconds": -(2**63), "nanos": -(2**31)}
    first = worker.begin()
    later = detached(2, "later", scheduledStartTimestamp=never)
    first.answer(timer(0, fireAt=never), timer(1, fireAt=past), later)

    turn = worker.turn(first.instance_id)

    assert [fired.timerId for fired in only(turn.new, "timerFired")] == [1]
    worker.reaches("later", "PENDING")
    for instance_id in (first.instance_id, "later"):
        for route in ("instance", "history", "explain"):
            assert http("GET", f"/perdure/v1/{route}?id={instance_id}").status == 200


def test_a_long_execution_id_stalls_its_sender_and_stops_no_timer(worker, http):
    sender = worker.begin()
    sender.answer(detached(0, "spawned", executionId={"value": "e" * 17_000}))
    stall = worker.reaches(sender.instance_id, "STALLED").failureDetails
    bystander = worker.begin()
    bystander.answer(timer(0, 0.05))

    assert only(worker.turn(bystander.instance_id).new, "timerFired")
    assert "execution ID" in stall.errorMessage
    assert worker.state("spawned") is None
    http("POST", "/perdure/v1/retry", json.dumps({"id": sender.instance_id}), JSON)
    worker.turn(sender.instance_id).answer(finish())
    worker.reaches(sender.instance_id, "COMPLETED")


def test_reasons_are_cut_and_a_long_trace_is_not_copied_to_activities(worker):
    trace = {"traceParent": "00-kept", "traceState": {"value": "x" * 5000}}
    turn = worker.begin(parentTraceContext=trace)
    turn.answer()
    worker.reaches(turn.instance_id, "RUNNING")
    worker.suspend(turn.instance_id, reason={"value": "s" * 100_000})
    worker.resume(turn.instance_id, reason={"value": "r" * 100_000})

    history = worker.history(turn.instance_id)

    assert only(history, "executionStarted")[0].parentTraceContext.ByteSize() == len("..00-kept")
    for event in only(history, "executionSuspended") + only(history, "executionResumed"):
        assert "Perdure cut" in event.input.value
        assert len(event.input.value) <= limits.MAX_REASON_BYTES


def test_an_expect_header_that_is_not_text_is_refused(http):
    assert http("POST", "/v1.0/workflows/dapr/w/start", "1", {"Expect": b"\xff"}).status == 417
