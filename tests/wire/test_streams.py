import grpc

from tests.support.deployment import Deployment
from tests.support.raw_worker import DELTAS, DOTNET, HEALTH_PINGS, RawWorker, task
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


def test_only_workers_that_ask_for_health_pings_get_them(connect):
    plain, pinged = connect(), connect(capabilities=[HEALTH_PINGS])
    eventually(lambda: pinged.pings >= 3)
    assert plain.pings == 0


def test_the_first_javascript_stream_is_ended_cleanly_so_that_it_outlives_a_crash(connect):
    """That SDK reconnects after an error only once one stream has ended with OK."""
    assert connect(javascript=True).reconnected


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
