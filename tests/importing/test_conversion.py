"""Instances in the states that the dumps lack: none is lost, doubled or left stuck."""

import json
from datetime import timedelta

import pytest
from dapr.ext.workflow._durabletask import task
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import envelopes, requests, sdks
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.importing import rows
from perdure_sidecar.importing.convert import convert
from perdure_sidecar.importing.importer import Skipped
from tests.core import driver
from tests.core.driver import APP, Core
from tests.importing.dapr_stores import Sqlite
from tests.importing.model import Daprd, Perdure
from tests.support.scale import sized


def flow(ctx, plan):
    """Takes each step of the plan, and returns their results. A list is several steps at once."""

    def begin(step):
        if isinstance(step, list):
            return task.when_all([begin(each) for each in step])
        if "work" in step:
            return ctx.call_activity("work", input=step["work"], app_id=step.get("app"))
        if "child" in step:
            options = {"instance_id": step["child"], "app_id": step.get("app")}
            return ctx.call_sub_orchestrator(
                step.get("name", "flow"), input=step["plan"], **options
            )
        if "sleep" in step:
            return ctx.create_timer(timedelta(seconds=step["sleep"]))
        return ctx.wait_for_external_event("go")

    results = []
    for step in plan:
        try:
            results.append((yield begin(step)))
        except task.TaskFailedError as error:
            results.append(error.details.error_type)
    return results


WAIT, SLEEP = {"wait": True}, {"sleep": 1}


def work(name, **more):
    return {"work": name, **more}


def child(*plan, **more):
    return {"child": "c", "plan": plan, **more}


@pytest.fixture(params=[True, False], ids=["1.18", "1.15"])
def daprd(request):
    return Daprd([flow], names_executions=request.param)


@pytest.fixture
def perdure(daprd, tmp_path):
    return Perdure(daprd, Sqlite(tmp_path / "dapr.db"))


def begin(daprd, *plan, **how):
    daprd.start("w", "flow", plan)
    daprd.turn("w", **how)


def go(perdure, instance_id="w", value="yes"):
    perdure.apply(driver.event("go", value), instance_id)
    perdure.settle()


# ---- Suspension


def test_what_came_during_a_suspension_is_delivered_by_a_resume_alone(daprd, perdure):
    begin(daprd, [work("a"), SLEEP, WAIT], work("b"))
    daprd.post("w", executionSuspended={})
    for arrive in (daprd.finish_activity, daprd.fire_timer, lambda: daprd.raise_event("w", "x")):
        arrive()
        daprd.turn("w")

    perdure.take_over()
    perdure.settle()
    assert (perdure.status(), perdure.ran) == (Status.SUSPENDED, {})
    perdure.apply(driver.resume())
    perdure.settle()

    assert (perdure.output(), perdure.ran) == ([["a", None, "x"], "b"], {"b": 1})
    assert perdure.kinds().count("timerFired") == 1


@pytest.mark.parametrize("held_back", [False, True], ids=["repeated", "held back"])
def test_the_actions_of_the_turn_that_suspended_are_taken_once(daprd, perdure, held_back):
    begin(daprd, WAIT, work("a"))
    daprd.raise_event("w", "x")
    daprd.post("w", executionSuspended={})
    daprd.turn("w")
    daprd.post("w", executionSuspended={})
    daprd.turn("w")
    if held_back:  # As the Go SDK does.
        daprd["w"].history = [e for e in daprd["w"].history if not e.HasField("taskScheduled")]
    daprd.post("w", executionResumed={})

    perdure.take_over()
    perdure.settle()

    assert (perdure.output(), perdure.ran) == (["x", "a"], {"a": 1})


@pytest.mark.parametrize("recorded", ["SSR", "SRR", "R", "SSRSS", "RSRSSR"])
def test_a_suspend_or_resume_that_changed_nothing_is_left_out(daprd, perdure, recorded):
    """The Python SDK would loop for ever on the one, and fail on the other."""
    begin(daprd, WAIT)
    kinds = {"S": "executionSuspended", "R": "executionResumed"}
    daprd["w"].history += [daprd.event(**{kinds[letter]: {}}) for letter in recorded]
    daprd.raise_event("w", "x")

    perdure.take_over()
    perdure.apply(driver.resume())

    kept = [kind for kind in perdure.kinds() if kind in kinds.values()]
    assert kept == list(kinds.values()) * recorded.replace("SS", "S").count("S")
    perdure.settle()
    assert perdure.output() == ["x"]


@pytest.mark.parametrize("begun", [False, True])
def test_a_suspend_in_the_inbox_takes_effect(daprd, perdure, begun):
    begin(daprd, WAIT, commit=begun)
    daprd.post("w", executionSuspended={})
    daprd.raise_event("w", "x")

    perdure.take_over()
    perdure.settle()
    assert perdure.status() == Status.SUSPENDED
    perdure.apply(driver.resume())
    perdure.settle()

    assert perdure.output() == ["x"]


def test_a_terminate_that_a_suspended_sdk_left_unanswered_ends_it(daprd, perdure):
    begin(daprd, WAIT)
    daprd["w"].history += (daprd.event(executionSuspended={}), daprd.event(executionTerminated={}))

    perdure.take_over()

    assert perdure.status() == Status.TERMINATED
    assert perdure.kinds().count("executionTerminated") == 1


# ---- Turns that daprd sent and did not commit


@pytest.mark.parametrize("app", [None, "other"])
@pytest.mark.parametrize("first", ["w", "c"])
def test_a_child_that_its_parents_history_lacks_is_not_started_again(daprd, perdure, first, app):
    begin(daprd, child(work("a"), work("b"), app=app), commit=False)
    daprd.turn("c")
    daprd.finish_activity()

    perdure.take_over()
    perdure.settle(only=first)
    perdure.settle()

    assert (perdure.output(), perdure.ran) == ([["a", "b"]], {"b": 1})
    assert all(receipt.keep_until for k, receipt in perdure["c"].receipts.items() if "/" in k)


@pytest.mark.parametrize("reused", [False, True])
def test_a_result_for_a_child_that_history_lacks_counts_once(daprd, perdure, reused):
    if reused:
        daprd.start("w", "flow")
    begin(daprd, child(work("a")), commit=False)
    daprd.turn("c")
    daprd.finish_activity()
    daprd.turn("c")

    perdure.take_over()
    perdure.settle()

    assert (perdure.output(), perdure.ran) == ([["a"]], {})
    assert perdure.kinds().count("childWorkflowInstanceCompleted") == 1


def test_a_child_that_has_answered_and_looks_unfinished_answers_once(daprd, perdure):
    begin(daprd, child(), WAIT)
    daprd.turn("c", commit=False)

    perdure.take_over()
    perdure.settle()
    go(perdure)

    assert (perdure.output(), perdure.output("c")) == ([[], "yes"], [])
    assert perdure.kinds().count("childWorkflowInstanceCompleted") == 1


@pytest.mark.parametrize("app", [None, "other"])
@pytest.mark.parametrize("replayed", [False, True])
def test_an_outcome_that_came_before_its_task_answers_it(daprd, perdure, replayed, app):
    begin(daprd, work("a", app=app), WAIT, commit=False)
    daprd.finish_activity()
    if replayed:  # History then has the outcome first, and the task after it.
        daprd.turn("w")

    perdure.take_over()
    perdure.settle()
    go(perdure)

    assert (perdure.output(), perdure.ran) == (["a", "yes"], {})


@pytest.mark.parametrize("raised", [[], ["x"]])
def test_a_first_turn_that_could_not_reach_another_app_goes_on(daprd, perdure, raised):
    daprd.start("w", "flow", [[work("near"), work("far", app="other")], WAIT, WAIT])
    for value in raised:
        daprd.raise_event("w", value)
    daprd.turn("w", unreachable="other")

    perdure.take_over()
    assert perdure["w"].owed.turn
    perdure.settle()
    go(perdure, value="y")
    go(perdure, value="z")

    assert perdure.output() == [["near", "far"], *[*raised, "y", "z"][:2]]
    assert perdure.ran == {"near": 1, "far": 1}
    assert perdure.kinds().count("executionStarted") == 1


# ---- Earlier executions


@pytest.mark.parametrize("asked_before", [False, True])
def test_a_child_of_an_earlier_execution_does_not_answer_this_one(daprd, perdure, asked_before):
    begin(daprd, child(work("old")))
    daprd.turn("c")
    begin(daprd, child(work("new")), commit=asked_before)

    perdure.take_over()
    perdure.settle(only="c")
    perdure.settle()

    assert perdure.output() == [["new"]]


def test_a_child_that_outlived_a_purged_parent_does_not_answer_its_namesake(daprd, perdure):
    begin(daprd, child())
    daprd.turn("c")
    del daprd.instances["w"]
    daprd.start("w", "flow", [child(work("new"))])

    perdure.take_over()
    perdure.settle()

    assert perdure.output() == [["new"]]


def test_an_outcome_of_an_earlier_generation_does_not_answer_this_one(daprd, perdure):
    begin(daprd, work("old"))
    begin(daprd, work("new"), commit=False)
    daprd.finish_activity()

    perdure.take_over()
    perdure.settle()

    assert perdure.output() == ["new"]


def test_an_imported_child_does_not_answer_a_later_execution(daprd, perdure):
    begin(daprd, child(WAIT))
    perdure.take_over()
    perdure.apply(driver.terminate(recurse=False))
    perdure.apply(driver.event("go", "old"), "c")
    perdure.replay([flow], "c")
    assert [message.kind for message in perdure["c"].outbox.values()] == ["notice"]

    perdure.apply(driver.start(plan=[child(work("new"))]))
    perdure.settle(only="w")
    perdure.settle()

    assert perdure.output() == [["new"]]


# ---- Children, and other apps


def test_calls_to_another_app_are_answered(daprd, perdure):
    begin(daprd, [work("a", app="other"), work("b", app="other"), child(WAIT, app="other")])
    daprd.finish_activity()
    daprd.turn("c")

    assert perdure.take_over("other")[0].related_apps == {APP}
    assert perdure.take_over(APP)[0].related_apps == {"other"}
    assert [(m.app_id, m.kind) for m in perdure["w"].outbox.values()] == [("other", "activity")]
    go(perdure, "c")

    assert (perdure.output(), perdure.ran) == ([["a", "b", ["yes"]]], {"b": 1})


@pytest.mark.parametrize("app", [None, "other"])
@pytest.mark.parametrize("recurse", [False, True])
@pytest.mark.parametrize("committed", [False, True])
def test_a_recursive_terminate_reaches_the_children(daprd, perdure, committed, recurse, app):
    begin(daprd, child(WAIT, app=app))
    daprd.post("w", executionTerminated={"recurse": recurse})
    daprd.turn("w", commit=committed)

    perdure.take_over()
    perdure.settle()

    assert perdure.status() == Status.TERMINATED
    assert perdure.status("c") == (Status.TERMINATED if recurse else Status.RUNNING)


@pytest.mark.parametrize(("rerun", "result"), [(False, "WorkflowPurged"), (True, ["a"])])
def test_a_parent_does_not_wait_for_a_child_that_dapr_lacks(daprd, perdure, rerun, result):
    begin(daprd, child(work("a")))
    del daprd.instances["c"]
    if rerun:
        daprd["w"].history[-1].childWorkflowInstanceCreated.rerunParentInstanceInfo.instanceID = "v"

    perdure.take_over()
    perdure.settle()

    assert perdure.output() == [result]


def test_a_parent_gets_the_result_of_a_child_that_ended_without_telling_it(daprd, perdure):
    begin(daprd, child())
    daprd.turn("c")
    daprd["w"].inbox.clear()

    perdure.take_over()
    perdure.settle()

    assert perdure.output() == [[]]


def test_what_daprd_runs_itself_is_left_and_fails_its_caller(daprd, perdure):
    begin(daprd, child(name="dapr.internal.mcp.tools.CallTool"))

    tally, problems = perdure.take_over()
    perdure.settle()

    assert (tally.skipped, problems) == ({Skipped.DAPRDS: 1}, {})
    assert perdure.output() == ["Unsupported"]
    assert perdure.apply(driver.event(), "c").error == "NoSuchInstance"


@pytest.mark.parametrize("broken", ["w", "c"])
def test_an_instance_that_is_repaired_later_rejoins_its_family(daprd, perdure, broken):
    begin(daprd, child(work("a")))
    daprd.turn("c")
    daprd[broken].extra["history-000001"] = None

    _, problems = perdure.take_over()
    perdure.settle()
    assert "its row history-000001 is missing" in problems.pop(broken)
    assert (problems, perdure.status(broken)) == ({}, Status.PURGED)
    with pytest.raises(Unavailable, match="has not been imported from Dapr yet"):
        perdure.apply(driver.start(), broken)
    if broken == "w":
        assert perdure.apply(driver.purge(), "c").purged

    daprd[broken].extra.clear()
    tally, problems = perdure.take_over()
    perdure.settle()

    assert (tally.copied.total(), problems) == (1, {})
    assert (perdure.output(), perdure.ran) == ([["a"]], {"a": 1})


def test_a_forced_purge_gives_up_an_instance_that_cannot_be_imported(daprd, perdure):
    begin(daprd, WAIT)
    daprd["w"].extra["metadata"] = b"\xff"
    perdure.take_over()

    assert perdure.apply(driver.purge()).error == "NoSuchInstance"
    assert perdure.apply(driver.purge(force=True)).purged == 1

    tally, problems = perdure.take_over()
    assert (tally.skipped, problems) == ({Skipped.GIVEN_UP: 1}, {})
    assert not perdure.apply(driver.start()).error


# ---- What the target already has


def test_an_instance_of_perdures_own_is_kept_and_reported(daprd, perdure):
    begin(daprd, WAIT)
    perdure.apply(driver.start(name="native"))
    before = perdure.snapshot("w")

    _, problems = perdure.take_over()

    assert "Perdure has another instance with this ID" in problems["w"]
    assert perdure.snapshot("w") == before


def test_an_instance_that_daprd_has_moved_on_since_is_reported(daprd, perdure):
    begin(daprd, WAIT)
    perdure.take_over()
    before = perdure.snapshot("w")
    daprd.raise_event("w", "x")

    _, problems = perdure.take_over()

    assert "has changed in Dapr's store since it was imported" in problems["w"]
    assert perdure.snapshot("w") == before


def test_an_activity_that_runs_here_for_another_app_shares_the_row(daprd, perdure):
    scheduled = pb.HistoryEvent(eventId=1, taskScheduled={"input": text('"theirs"')})
    asked = st.Straggler(execution_id="e", scheduled=scheduled, caller="other")
    perdure.apply(st.Command(activity=asked))
    begin(daprd, work("ours"))

    perdure.take_over()
    perdure.settle()

    assert (perdure.output(), perdure.ran) == (["ours"], {"ours": 1, "theirs": 1})


# ---- Versions of Dapr


def test_a_counted_inbox_row_may_be_missing_only_for_a_timer_that_fired(daprd, perdure):
    daprd.start("v", "flow", [WAIT])
    daprd.turn("v")
    daprd.raise_event("v", "lost")
    begin(daprd, SLEEP)
    daprd.fire_timer()
    daprd["w"].history.append(daprd.event(executionStalled={"description": "No version v1"}))
    daprd["v"].extra["inbox-000000"] = daprd["w"].extra["inbox-000000"] = None

    _, problems = perdure.take_over()
    assert list(problems) == ["v"]
    assert perdure.status() == Status.STALLED
    assert "No version v1" in perdure.state().failureDetails.errorMessage
    perdure.settle()

    assert perdure.output() == [None]


def retried_under_the_same_id(daprd, step, failure):
    """As the Python SDK did in the days of Dapr 1.15, which today's cannot replay."""
    begin(daprd, step)
    asked = daprd["w"].history[-1]
    daprd["w"].history += [daprd.event(**{failure: {"taskScheduledId": asked.eventId}}), asked]


@pytest.mark.parametrize(
    ("step", "failure", "outcome"),
    [
        (work("a"), "taskFailed", "taskCompleted"),
        (child(app="other"), "childWorkflowInstanceFailed", "childWorkflowInstanceCompleted"),
    ],
)
def test_the_result_of_a_retry_under_the_same_id_is_kept(daprd, perdure, step, failure, outcome):
    retried_under_the_same_id(daprd, step, failure)
    daprd.post("w", **{outcome: {"taskScheduledId": 1}})

    perdure.take_over(APP)

    events = map(pb.HistoryEvent.FromString, perdure["w"].inbox.values())
    assert [event.WhichOneof("eventType") for event in events] == [outcome]
    assert (perdure["w"].ledger.activities, perdure["w"].ledger.open_children) == ({}, {})


def test_a_purged_child_that_was_retried_under_the_same_id_is_not_waited_for(daprd, perdure):
    retried_under_the_same_id(daprd, child(), "childWorkflowInstanceFailed")
    del daprd.instances["c"]

    perdure.take_over()

    [event] = map(pb.HistoryEvent.FromString, perdure["w"].inbox.values())
    assert event.childWorkflowInstanceFailed.failureDetails.errorType == "WorkflowPurged"


def test_rows_beyond_the_counted_ones_are_ignored(daprd, perdure):
    begin(daprd, WAIT)
    daprd["w"].extra["inbox-000000"] = daprd.event(executionTerminated={}).SerializeToString()

    perdure.take_over()

    assert (perdure.status(), perdure["w"].inbox) == (Status.RUNNING, {})


def test_propagated_history_reaches_the_worker_and_signatures_do_not(daprd, perdure):
    forged = pb.HistoryEvent(taskCompleted={"result": text("")})
    envelopes.enclose(forged.taskCompleted.result, envelopes.Ref("blobs", "theirs", 1, "0"))
    chunk = pb.PropagatedHistoryChunk(rawEvents=[forged.SerializeToString()], appId="caller")
    chunk.MergeFromString(b"\x7a\x09signature")
    daprd.start("w", "flow", [WAIT])
    daprd["w"].extra = {
        "metadata": b"\x08\x01\x18\x01\x20\x01\x28\x01",
        "signature-000000": b"signature",
        "propagated-history": pb.PropagatedHistory(scope=2, chunks=[chunk]).SerializeToString(),
    }

    tally, _ = perdure.take_over()

    sent = b"".join(requests.request_parts(perdure["w"], perdure.prepare(), 0, sdks.PYTHON))
    request = pb.WorkflowRequest.FromString(sent)
    assert [chunk.appId for chunk in request.propagatedHistory.chunks] == ["caller"]
    assert (tally.signed, envelopes.refs_in(request)) == (1, [])
    assert b"signature" not in sent


@pytest.mark.parametrize(("hours", "status"), [(0.5, Status.PURGED), (2, Status.COMPLETED)])
def test_retention_counts_from_the_end_in_dapr(daprd, tmp_path, hours, status):
    retention = {Status.COMPLETED: hours * 3600}
    perdure = Perdure(daprd, Sqlite(tmp_path / "dapr.db"), retention=retention)
    begin(daprd)

    perdure.take_over()
    assert perdure["w"].summary.due_at == daprd.now + hours * 3600 * SECOND
    perdure.settle()
    tally, _ = perdure.take_over()

    assert (perdure.status(), tally.skipped) == (status, {Skipped.EARLIER: 1})


# ---- Any moment


FAMILY = [
    [work("a"), SLEEP, child(work("b"), [work("c"), SLEEP], WAIT)],
    WAIT,
    [work("d", app="other"), {"child": "d", "plan": [work("e")], "app": "other"}],
]
_MOVES = some.sampled_from(
    ["turn"] * 6 + ["activity"] * 3 + ["timer", "event", "suspend", "resume"]
)


@pytest.mark.parametrize("names_executions", [True, False])
@settings(
    max_examples=sized(usual=30, full=1000),
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    moves=some.lists(some.tuples(_MOVES, some.integers(0, 5)), min_size=8, max_size=60),
    after_the_kill=some.lists(some.tuples(_MOVES, some.integers(0, 5)), max_size=8),
    rng=some.randoms(use_true_random=True),
)
def test_a_family_ends_the_same_whenever_daprd_stopped(
    tmp_path_factory, names_executions, moves, after_the_kill, rng
):
    daprd, unraised, dead = Daprd([flow], names_executions), {"w", "c"}, set()
    daprd.start("w", "flow", FAMILY)

    def move(kind, choice):
        live = [i for i, stored in daprd.instances.items() if not stored.ended and i not in dead]
        busy = [i for i in live if daprd[i].inbox]
        if kind == "activity" and daprd.running:
            daprd.finish_activity()
        elif kind == "timer" and daprd.timers:
            daprd.fire_timer()
        elif kind == "turn" and busy:
            daprd.turn(busy[choice % len(busy)])
        elif kind == "half" and busy:
            dead.add(instance_id := busy[choice % len(busy)])
            daprd.turn(instance_id, commit=False)
        elif kind == "event" and (ids := sorted(unraised.intersection(live))):
            unraised.remove(instance_id := ids[choice % len(ids)])
            daprd.raise_event(instance_id, "go")
        elif kind == "suspend" and (ids := sorted(set(live) - set(busy) - suspended)):
            # The SDK loops for ever on a resume that follows two suspends.
            daprd.post(chosen := ids[choice % len(ids)], executionSuspended={})
            daprd.turn(chosen)
            suspended.add(chosen)
        elif kind == "resume" and (ids := sorted(suspended.intersection(live))):
            suspended.remove(instance_id := ids[choice % len(ids)])
            daprd.post(instance_id, executionResumed={})

    suspended = set()
    for kind, choice in (*moves, ("half", len(moves)), *after_the_kill):
        move(kind, choice)
    recorded = {
        json.loads(event.taskCompleted.result.value)
        for stored in daprd.instances.values()
        for event in (*stored.history, *stored.inbox)
        if event.HasField("taskCompleted")
    }
    perdure = Perdure(daprd, Sqlite(tmp_path_factory.mktemp("dapr") / "dapr.db"))

    assert perdure.take_over()[1] == {}
    for instance_id in rng.choices(list(perdure.instances), k=12):
        perdure.step(instance_id)
    for instance_id in ("c", "d", "w"):
        perdure.apply(driver.resume(), instance_id)
    for instance_id in ("w", "c"):
        perdure.now += 2 * SECOND
        perdure.settle()
        if instance_id in unraised:
            go(perdure, instance_id, "go")
    perdure.now += 2 * SECOND
    perdure.settle()

    assert perdure.output() == [["a", None, ["b", ["c", None], "go"]], "go", ["d", ["e"]]]
    assert perdure.ran == dict.fromkeys(set("abcde") - recorded, 1)


_ids = some.integers(-1, 2)
_names = some.sampled_from(["", "w", "c", "dapr.internal.x", "a.b"])
_times = some.fixed_dictionaries({"seconds": some.sampled_from([-(2**62), 0, 2**31, 2**62])})
_BODIES = {
    "executionStarted": {"name": some.just("flow"), "scheduledStartTimestamp": _times},
    "executionCompleted": {"workflowStatus": some.integers(0, 9)},
    "executionTerminated": {"recurse": some.booleans()},
    "timerCreated": {"fireAt": _times},
    "timerFired": {"timerId": _ids},
    "taskCompleted": {"taskScheduledId": _ids},
    "childWorkflowInstanceCreated": {"instanceId": _names, "name": _names},
    "childWorkflowInstanceFailed": {"taskScheduledId": _ids},
}
_events = some.one_of(
    some.builds(
        pb.HistoryEvent,
        eventId=_ids,
        router=some.fixed_dictionaries({"targetAppID": _names}),
        **{field.name: some.fixed_dictionaries(_BODIES.get(field.name, {}))},
    )
    for field in pb.HistoryEvent.DESCRIPTOR.oneofs_by_name["eventType"].fields
)


@settings(max_examples=sized(usual=200, full=2000), deadline=None, derandomize=True)
@given(some.lists(_events, max_size=10), some.lists(_events, max_size=5), some.integers(1, 2))
def test_any_events_are_refused_or_make_an_instance_that_can_be_ended(history, inbox, generation):
    start = pb.HistoryEvent(executionStarted={"name": "flow"})
    lengths = {"history_length": len(history), "inbox_length": len(inbox) + 1}
    metadata = st.DaprMetadata(generation=generation, **lengths).SerializeToString()
    values = [event.SerializeToString() for event in (*history, *inbox, start)]
    core = Core()
    try:
        stored = rows.decode(metadata, [*values, None, None])
        core.change("w", lambda draft: convert(draft, stored, {"c": None}, b""))
    except rows.Unreadable:
        return

    restored = core.restored("w")
    assert (restored.damage, restored.owed) == (None, core["w"].owed)
    core.apply(driver.terminate())
    assert core.status() in TERMINAL
