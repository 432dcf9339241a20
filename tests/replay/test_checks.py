"""What a replay decides without a worker: which turns to check, and which lines are histories."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import exports, replay, requests, retries, sdks

TURN = {"eventId": -1, "workflowStarted": {}}
START = {"eventId": -1, "executionStarted": {"name": "order"}}


def document(*events, **more):
    names = {"appId": "shop", "instanceId": "order-1", "executionId": "e", "name": "order"}
    return {"format": 1, **names, "events": list(events), **more}


def call(number, name="charge"):
    return {"eventId": number, "taskScheduled": {"name": name}}


def ending(number, status, **failure):
    body = {"workflowStatus": f"ORCHESTRATION_STATUS_{status}", "failureDetails": failure}
    return {"eventId": number, "executionCompleted": body}


def asking(*names):
    tasks = (pb.ScheduleTaskAction(name=name) for name in names)
    actions = [pb.WorkflowAction(id=n, scheduleTask=task) for n, task in enumerate(tasks, 1)]
    return pb.WorkflowResponse(actions=actions)


def steps_of(*events):
    checks = replay.checks_of(exports.read(document(*events)))
    return [[step.name for step in check.steps] for check in checks]


def test_an_end_that_the_code_did_not_choose_is_not_expected_of_it():
    begun, mismatch = (TURN, START, call(1)), "A previous execution called call_activity"

    assert steps_of(*begun, TURN, ending(2, "FAILED")) == [["charge"], ["FAILED"]]
    assert steps_of(*begun, ending(-1, "FAILED", errorType="PAYLOAD_CORRUPT")) == [["charge"], []]
    assert steps_of(*begun, TURN, ending(2, "FAILED", errorMessage=mismatch)) == [["charge"], []]


@pytest.mark.parametrize(
    ("flags", "excused"),
    [({}, []), ({"imported": True}, ["ship"]), ({"stopsMidTurn": True}, [])],
)
def test_only_daprd_may_have_recorded_a_step_in_a_later_turn(flags, excused):
    export = exports.read(document(TURN, START, call(1), TURN, call(2, "ship"), **flags))
    first = replay.checks_of(export)[0]

    names = ("ship", "audit")
    assert [n for n in names if not replay.compare(export, first, asking("charge", n))] == excused


def test_a_history_that_stops_in_a_turn_may_ask_for_more_but_not_for_less():
    export = exports.read(document(TURN, START, call(1), stopsMidTurn=True))
    first = replay.checks_of(export)[0]

    assert replay.compare(export, first, asking("charge", "ship")) is None
    assert replay.compare(export, first, asking("ship")).expected == "activity 'charge'"


def test_a_long_history_is_checked_at_its_ends_and_at_each_new_name():
    turns = [(TURN, call(n, "audit" if n in (400, 600) else "charge")) for n in range(1, 1000)]
    events = [TURN, START, *(event for turn in turns for event in turn)]
    checks = replay.checks_of(exports.read(document(*events)))

    assert list(replay.worth_making(checks)) == [*range(50), 400, *range(951, 1001)]


def test_a_worker_is_shown_what_a_sidecar_would_show_it():
    stalled, retry = {"executionStalled": {}}, call(retries.FIRST_ID + 100_001)
    export = exports.read(document(TURN, START, stalled, retry, TURN))
    parts = requests.replay_parts(export, requests.past_events(export.events, sdks.PYTHON), 4)

    request = pb.WorkflowRequest.FromString(b"".join(parts))
    assert [event.eventId for event in request.pastEvents] == [-1, -1, 1]
    assert [event.WhichOneof("eventType") for event in request.newEvents] == ["workflowStarted"]


KINDS = [field.name for field in pb.HistoryEvent.DESCRIPTOR.oneofs_by_name["eventType"].fields]
EVENTS = st.builds(
    lambda n, kind: {"eventId": n, kind: {}}, st.integers(-1, 3), st.sampled_from(KINDS)
)
JUNK = st.sampled_from([None, True, -1, 1e99, "", "\ud800", "x", [], [None], [[]], {}, {"x": 1}])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([TURN, START, call(1)]) | EVENTS, max_size=8),
    st.none() | st.sampled_from([*document(), "propagatedHistory", "timestamp", "router", *KINDS]),
    JUNK,
)
def test_any_edited_line_is_refused_or_can_be_replayed(events, key, junk):
    found = document(*events)
    if key in found or key == "propagatedHistory":
        found[key] = junk
    elif key:
        found["events"].append({key: junk})
    try:
        export = exports.read(json.loads(json.dumps(found)))
    except exports.Unreadable:
        return
    past = requests.past_events(export.events, sdks.GO)
    for check in replay.checks_of(export):
        assert 0 < check.length <= len(export.events)
        assert requests.replay_parts(export, past, check.length)
        assert check.is_partial or replay.compare(export, check, asking("unheard of"))
