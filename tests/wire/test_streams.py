import socket

import grpc
import pytest

from tests.support.deployment import Deployment
from tests.support.raw_worker import DELTAS, DOTNET, HEALTH_PINGS, JAVA, RawWorker, task
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


def next_turn(worker, turn):
    """Answers with the next activity, and returns the turn that brings its result."""
    turn.answer(task(len(worker.history(turn.instance_id)) + 1))
    worker.activity().answer()
    return worker.turn()


def test_a_delta_and_the_history_call_both_give_the_committed_past(connect):
    worker = connect(capabilities=[DELTAS])
    turn, cached = worker.begin(), []
    for expected_count in (0, 3, 6, 9):
        turn = next_turn(worker, turn)
        assert turn.request.cachedHistory.eventCount == expected_count == len(cached)
        assert turn.request.HasField("cachedHistory") == bool(expected_count)
        cached += turn.past
        assert worker.history(turn.instance_id) == cached


def test_a_new_stream_gets_the_whole_history(connect):
    first = connect(capabilities=[DELTAS])
    turn = next_turn(first, next_turn(first, first.begin()))
    assert turn.request.HasField("cachedHistory")
    first.close()
    second = connect(capabilities=[DELTAS])
    again = second.turn()
    assert not again.request.HasField("cachedHistory")
    assert again.past == second.history(turn.instance_id)


@pytest.mark.parametrize("added", [False, True])
def test_a_java_worker_first_replays_a_history_that_another_wrote(connect, added):
    """With a step added in front, that SDK reports nothing and asks for the recorded one again."""
    first = connect(**JAVA)
    instance_id = next_turn(first, first.begin()).instance_id
    first.close()
    second = connect(**JAVA)
    second.turn().answer(task(2))
    check = second.turn()
    assert [event.WhichOneof("eventType") for event in check.new] == ["workflowStarted"]

    check.answer(*[task(2)] * added)
    if added:
        assert second.reaches(instance_id, "STALLED").failureDetails.errorType == "REPLAY_DIVERGED"
    else:
        second.activity().answer()
        second.turn().answer(task(3))
        assert second.activity().request.taskId == 3  # It is not asked a second time.


def test_only_workers_that_ask_for_health_pings_get_them(connect):
    plain, pinged = connect(), connect(capabilities=[HEALTH_PINGS])
    eventually(lambda: pinged.pings >= 3)
    assert plain.pings == 0


def test_the_first_javascript_stream_is_ended_cleanly_so_that_it_outlives_a_crash(connect):
    """That SDK reconnects after an error only once one stream has ended with OK."""
    assert connect(javascript=True).reconnected


@pytest.mark.sampled
def test_a_stopping_sidecar_ends_only_javascript_streams_with_ok(tmp_path, layout):
    """Any other status can stop that worker for good, and OK keeps .NET from reconnecting."""
    with (
        Sidecar(tmp_path, fast_path=layout == "fast") as sidecar,
        RawWorker(sidecar.grpc_address, **DOTNET) as dotnet,
    ):
        dotnet.begin().answer(task(1))
        dotnet.activity()  # Never answered: the stop does not wait for it without end.
        with RawWorker(sidecar.grpc_address, javascript=True) as javascript:
            eventually(lambda: javascript.reconnected)
            Deployment([sidecar]).await_workers(2)
            assert sidecar.stop() == 0
            assert eventually(lambda: javascript.ended_with) == grpc.StatusCode.OK
        assert eventually(lambda: dotnet.ended_with) == grpc.StatusCode.UNAVAILABLE


def test_the_app_is_never_probed_for_health(tmp_path):
    """daprd would probe it at once, and run no workflow until it answered."""
    with socket.create_server(("127.0.0.1", 0)) as app:
        app.setblocking(False)
        flags = ["--enable-app-health-check", f"--app-port={app.getsockname()[1]}"]
        with Sidecar(tmp_path, flags=flags) as sidecar, RawWorker(sidecar.grpc_address) as worker:
            assert worker.rest() == []
        with pytest.raises(BlockingIOError):
            app.accept()
