"""Nine things that break an SDK when a sidecar gets them wrong."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from perdure_sidecar.core import sdks
from tests.support import app
from tests.support.hub import Hub, kinds, new_id, only, pb
from tests.support.raw_worker import DELTAS, Turn, child, continue_as_new, finish, task, timer
from tests.support.sdk import Client, workers
from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually


def test_no_redundant_suspend_or_resume_is_ever_delivered(worker):
    first = worker.begin()
    first.answer()
    worker.reaches(instance_id := first.instance_id, "RUNNING")
    for call in ("resume", "suspend", "suspend", "resume", "resume"):
        getattr(worker, call)(instance_id)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(worker.suspend, [instance_id] * 4))
        list(threads.map(worker.resume, [instance_id] * 4))
    worker.raise_event(instance_id, "go")

    while "eventRaised" not in kinds((turn := worker.turn()).new):
        turn.answer()
    pauses = [kind for kind in kinds(turn.past + turn.new) if kind.endswith(("pended", "sumed"))]
    assert pauses == ["executionSuspended", "executionResumed"] * 2


def test_the_python_sdk_survives_repeated_suspends_and_resumes(bare):
    with workers(bare, app.register), Client(bare.address) as client:
        instance_id = client.start("wait")
        client.resume_workflow(instance_id)
        client.pause_workflow(instance_id)
        client.pause_workflow(instance_id)
        client.resume_workflow(instance_id)
        client.resume_workflow(instance_id)
        # Checked first: replaying two suspends would take all of this process's memory.
        assert client.kinds(instance_id).count("executionSuspended") == 1
        client.raise_workflow_event(instance_id, "go", data="alive")
        assert client.output(instance_id) == "alive"


@pytest.mark.sampled
def test_a_javascript_stream_has_far_fewer_than_100_unanswered_items(connect):
    worker = connect(javascript=True)
    first = worker.begin()
    first.answer(*(task(number) for number in range(1, 151)))
    answered = 1
    # Turns count too.
    for instance_id in [worker.start_soon() for _ in range(120)]:
        worker.reaches(instance_id, "PENDING")
    eventually(lambda: worker.received - answered >= sdks.JAVASCRIPT.most_items)

    results = starts = 0
    while (results, starts) != (150, 120):
        item = worker.take()
        assert worker.received - answered <= sdks.JAVASCRIPT.most_items <= 110 // 3
        answered += 1
        item.answer()
        if isinstance(item, Turn):
            results += kinds(item.new).count("taskCompleted")
            starts += kinds(item.new).count("executionStarted")


def test_a_tokenless_straggler_does_not_resolve_the_next_executions_task(connect):
    worker = connect()
    worker.javascript = True  # It echoes no token, and does not say who it is.
    first = worker.begin()
    first.answer(task(1, "old"))
    old = worker.activity()
    worker.raise_event(first.instance_id, "restart")
    worker.turn().answer(continue_as_new())
    worker.turn().answer(task(1, "new"))

    # The two results would look the same, so the new task waits for the old one's.
    assert worker.rest() == []
    old.answer("stale")
    new = worker.activity()
    assert new.request.input.value == '"new"'
    new.answer("fresh")
    assert [done.result.value for done in only(worker.turn().new, "taskCompleted")] == ['"fresh"']


def test_javascripts_outcome_from_a_lost_stream_is_not_taken_for_a_reused_ids(connect, hub):
    lost = connect(javascript=True)
    first = lost.begin()
    first.answer(task(1, "old"))
    old = lost.activity()
    hub.terminate(first.instance_id)
    hub.purge(first.instance_id)
    lost.close()

    worker = connect(javascript=True)
    worker.begin(instance_id=first.instance_id).answer(task(1, "new"))
    new = worker.activity()
    old.answer("stale", via=worker)
    new.answer("fresh")
    [done] = only(worker.turn().new, "taskCompleted")
    assert (done.taskScheduledId, done.result.value) == (1, '"fresh"')


def test_a_second_tokenless_answer_to_a_turn_lets_the_worker_ask_again(connect):
    worker = connect(javascript=True)
    first = worker.begin()
    first.answer()  # As if to an earlier sending, which had fewer events.
    worker.reaches(first.instance_id, "RUNNING")
    first.answer(task(1))
    again = worker.turn()
    assert kinds(again.new) == ["workflowStarted"]
    again.answer(task(1))
    assert worker.activity().instance_id == first.instance_id


@pytest.mark.sampled
def test_keepalive_pings_do_not_end_a_quiet_wait(bare, hub):
    eager = [
        ("grpc.keepalive_time_ms", 50),
        ("grpc.keepalive_timeout_ms", TIMEOUT_SECONDS * 1000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    request = pb.GetInstanceRequest(instanceId=new_id())
    with Hub(bare.address, eager) as pinging:
        assert pinging.state(request.instanceId) is None
        wait = pinging.stub.WaitForInstanceCompletion.future(request, timeout=TIMEOUT_SECONDS)
        # For as long as it takes a server with default settings to hang up, twice over.
        for _ in range(2):
            assert "too many pings" in end_of_wait_on_a_default_server(eager, request).lower()
        assert not wait.done()
        hub.terminate(hub.start("scripted", None, request.instanceId))
        assert wait.result().exists


def end_of_wait_on_a_default_server(options, request):
    def never_reply(_, context):
        eventually(lambda: not context.is_active())
        return b""

    methods = {"WaitForInstanceCompletion": grpc.unary_unary_rpc_method_handler(never_reply)}
    handler = grpc.method_handlers_generic_handler("TaskHubSidecarService", methods)
    with ThreadPoolExecutor(1) as threads, Hub(address := f"{HOST}:{free_port()}", options) as hub:
        server = grpc.server(threads, [handler])
        server.add_insecure_port(address)
        server.start()
        try:
            with pytest.raises(grpc.RpcError) as ended:
                hub.call("WaitForInstanceCompletion", request)
        finally:
            server.stop(None).wait()
    return ended.value.details().replace("_", " ")


@pytest.mark.parametrize("method", ["CompleteOrchestratorTask", "CompleteWorkflowTask"])
def test_a_turn_is_completed_under_either_name(worker, method):
    turn = worker.begin()
    turn.answer(finish(method), method=method)
    assert worker.output(turn.instance_id) == method


@pytest.mark.parametrize("renewal", ["continue-as-new", "reuse", "purge and reuse"])
def test_a_delta_never_builds_on_another_executions_history(connect, renewal):
    """Two streams take the turns, and each keeps what it was sent, as an SDK's cache does."""
    streams = [connect(capabilities=[DELTAS]) for _ in range(2)]
    hub, instance_id, cached, deltas = streams[0], new_id(), {}, 0

    def next_turn():
        nonlocal deltas
        turn = eventually(lambda: next((s.turn() for s in streams if s.has_work), None))
        count = turn.request.cachedHistory.eventCount
        kept = cached.get(turn.worker, []) if count else []
        assert len(kept) == count
        cached[turn.worker] = kept + turn.past
        assert cached[turn.worker] == hub.history(instance_id)
        deltas += bool(count)
        return turn

    hub.start_soon(instance_id=instance_id)
    for execution in range(4):
        for _ in range(2 + execution):
            turn = next_turn()
            hub.raise_event(instance_id, "tick")
            turn.answer()
        last = next_turn()
        if renewal == "continue-as-new":
            last.answer(continue_as_new())
        else:
            last.answer(finish())
            hub.finished(instance_id)
            if renewal == "purge and reuse":
                hub.purge(instance_id)
            hub.start_soon(instance_id=instance_id)
    assert deltas


def test_a_stream_that_missed_an_ids_reuse_gets_the_whole_new_history(connect):
    """Its cache of the old run has just the length that a delta of the new run would ask for."""
    unaware = connect(capabilities=[DELTAS])
    first = unaware.begin()
    unaware.raise_event(instance_id := first.instance_id, "tick")
    first.answer()
    cached = unaware.turn()
    unaware.terminate(instance_id)
    cached.answer()

    # With as many turns as one stream is given, it is skipped for the new run's first.
    busy_with = [unaware.begin() for _ in range(100)]
    other = connect(capabilities=[DELTAS])
    opening = other.begin(instance_id=instance_id)
    opening.answer()
    other.reaches(instance_id, "RUNNING")
    other.close()

    busy_with[0].answer(finish())
    unaware.raise_event(instance_id, "tick")
    turn = unaware.turn(instance_id)
    assert not turn.request.HasField("cachedHistory")
    assert turn.past == opening.new
    assert len(turn.past) == len(cached.past)


def test_the_year_9999_timer_is_recorded_exactly_and_never_fires(worker):
    forever = Timestamp(seconds=253402300799, nanos=999999999)
    origin = pb.TimerOriginExternalEvent(name="go")
    first = worker.begin()
    first.answer(timer(1, fireAt=forever, externalEvent=origin), timer(2, fireAt=forever), timer(3))
    turn = worker.turn()
    assert [fired.timerId for fired in only(turn.new, "timerFired")] == [3]
    event_timer, plain_timer, _ = only(turn.past, "timerCreated")
    assert event_timer.fireAt == plain_timer.fireAt == forever
    assert event_timer.externalEvent == origin
    turn.answer()
    assert worker.rest() == []


def test_a_failed_childs_id_is_reused_by_its_retry(worker):
    parent, child_id = worker.begin(), new_id()
    parent.answer(child(1, child_id))
    failing = worker.turn(child_id)
    failing.answer(finish(status="FAILED", failureDetails=pb.TaskFailureDetails(errorType="Oops")))
    parent = worker.turn(parent.instance_id)
    [failed] = only(parent.new, "childWorkflowInstanceFailed")
    assert (failed.taskScheduledId, failed.failureDetails.errorType) == (1, "Oops")

    parent.answer(child(2, child_id))
    retry = worker.turn(child_id)
    assert retry.past == []
    assert retry.request.executionId != failing.request.executionId
    retry.answer(finish("second time"))
    [done] = only(worker.turn(parent.instance_id).new, "childWorkflowInstanceCompleted")
    assert (done.taskScheduledId, done.result.value) == (2, '"second time"')


@pytest.mark.parametrize("kind", ["activity", "timer", "child"])
def test_action_id_zero_is_an_id_like_any_other(worker, kind):
    first = worker.begin()
    first.answer({"activity": task(0), "timer": timer(0), "child": child(0)}[kind])
    if kind == "activity":
        activity = worker.activity()
        assert activity.request.taskId == 0
        activity.answer()
    elif kind == "child":
        worker.turn(f"{first.instance_id}:0000").answer(finish())
    turn = worker.turn(first.instance_id)
    assert turn.past[-1].eventId == 0
    outcome = {
        "activity": "taskCompleted",
        "timer": "timerFired",
        "child": "childWorkflowInstanceCompleted",
    }
    assert kinds(turn.new) == ["workflowStarted", outcome[kind]]


def test_only_a_running_instance_has_status_zero(worker):
    first = worker.begin()
    assert worker.status(first.instance_id) == "PENDING"
    first.answer()
    worker.last_start.result(TIMEOUT_SECONDS)
    assert worker.state(first.instance_id).workflowStatus == 0
    assert not worker.call("GetInstance", pb.GetInstanceRequest(instanceId=new_id())).exists
