"""The parts of the contract that need a whole sidecar."""

import asyncio
import os
import signal
import time

import grpc
import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb

from benchmarks.usage import peak_mib
from perdure.grpc_options import NO_SHEDDING_BY_AGE
from perdure.transport.grpc.options import GrpcSettings
from perdure_sidecar.api.grpc import servers
from perdure_sidecar.api.long_polls import MAX_OPEN
from tests.support.grpc_servers import SERVERS
from tests.support.http import call
from tests.support.hub import Hub, only, refused
from tests.support.raw_worker import JAVA, RawWorker, finish, task
from tests.support.scale import sized
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually

PAUSE_SECONDS = sized(usual=2, full=35)
"""At full size, it outlasts the time for which grpcio would by default keep a call queued."""


def start(directory, server):
    periods = {"reaper_scan_interval": "300ms", "long_pause": f"{PAUSE_SECONDS * 0.75}s"}
    periods["wait_recheck"] = "1h"  # On a slow machine, so many rechecks would leave no time over.
    return Sidecar(directory, fast_path=True, periods=periods, env={"PERDURE_GRPC_SERVER": server})


@pytest.fixture(scope="module", params=SERVERS)
def shared(request, tmp_path_factory):
    with start(tmp_path_factory.mktemp("grpc"), request.param) as sidecar:
        yield sidecar
    assert "level=error" not in sidecar.logs


@pytest.fixture
def sidecar(shared):
    yield shared
    eventually(lambda: not workers(shared))
    with Hub(shared.grpc_address) as hub:
        for instance_id in hub.ids():
            hub.purge(instance_id, force=True)


def workers(sidecar):
    metadata = call(sidecar.http_port, "GET", "/v1.0/metadata").body
    return metadata["workflows"].get("connectedWorkers", 0)


def test_the_choice_of_server(monkeypatch):
    assert [servers.choose_server(name) for name in ("", " GRPCIO")] == ["native", "grpcio"]
    with pytest.raises(ValueError, match="Use native or grpcio"):
        servers.choose_server("fast")
    monkeypatch.setattr(servers, "find_spec", lambda _: None)
    assert servers.choose_server("") == "grpcio"
    with pytest.raises(ValueError, match="needs the package ngh2"):
        servers.choose_server("native")


def test_the_clusters_servers_keep_a_queued_call():
    assert NO_SHEDDING_BY_AGE in GrpcSettings().server_options()


def test_oversized_starts_are_not_held_together(sidecar):
    size, before = sized(usual=20, full=100), peak_mib(sidecar.pid)
    request = pb.CreateInstanceRequest(name="order", input={"value": "x" * (size << 20)})
    with Hub(sidecar.grpc_address) as hub:
        send = hub.channel.unary_unary("/TaskHubSidecarService/StartInstance")
        data = request.SerializeToString()
        starts = [send.future(data, timeout=TIMEOUT_SECONDS) for _ in range(12)]
        assert call(sidecar.http_port, "GET", "/v1.0/healthz").status == 204
        for each in starts:
            with refused("RESOURCE_EXHAUSTED", "--max-body-size"):
                each.result()
    assert peak_mib(sidecar.pid) - before < 6 * size


def test_an_oversized_result_stalls_its_workflow_with_the_reason(sidecar):
    with RawWorker(sidecar.grpc_address) as worker:
        worker.begin().answer(task(1))
        (activity := worker.activity()).answer("x" * (6 << 20))
        state = worker.reaches(activity.instance_id, "STALLED")
    assert state.failureDetails.errorType == "PAYLOAD_SIZE_EXCEEDED"


def test_a_start_joins_the_trace_in_its_headers(sidecar):
    trace = [("traceparent", f"00-{'a' * 32}-{'b' * 16}-01"), ("tracestate", "shop=1")]
    with RawWorker(sidecar.grpc_address) as worker:
        request = pb.CreateInstanceRequest(instanceId="traced", name="order")
        starting = worker.stub.StartInstance.future(request, metadata=trace)
        (turn := worker.turn()).answer(finish())
        starting.result()
    (started,) = only(turn.new, "executionStarted")
    assert "a" * 32 in started.parentTraceContext.traceParent
    assert started.parentTraceContext.traceState.value == "shop=1"


@pytest.mark.timeout(600)
async def test_a_worker_is_served_on_a_connection_that_is_full_of_waits(sidecar):
    request = pb.GetInstanceRequest(instanceId="awaited").SerializeToString()
    with RawWorker(sidecar.grpc_address) as worker:
        turn = worker.begin(instance_id="awaited")
        async with grpc.aio.insecure_channel(sidecar.grpc_address) as channel:
            # Only a call that is made as a stream shows its headers before it ends.
            wait = channel.unary_stream("/TaskHubSidecarService/WaitForInstanceCompletion")
            waits = []
            for _ in range(sized(usual=3, full=MAX_OPEN // 400)):
                waits += (more := [wait(request) for _ in range(400)])
                await asyncio.gather(*(each.initial_metadata() for each in more))
            assert not any(each.done() for each in waits)
            answer = pb.WorkflowResponse(
                instanceId="awaited", completionToken=turn.token, actions=[finish()]
            )
            complete = channel.unary_unary("/TaskHubSidecarService/CompleteWorkflowTask")
            await complete(answer.SerializeToString())
            replies = {await each.read() for each in waits}
    assert [pb.GetInstanceResponse.FromString(reply).exists for reply in replies] == [True]


def test_after_a_long_pause_only_work_whose_answer_may_be_lost_is_sent_again(sidecar):
    with RawWorker(sidecar.grpc_address) as worker:
        worker.begin().answer(task(1), task(2))
        patient, dropped = worker.activity(), worker.activity()
        answer = pb.ActivityResponse(
            instanceId=patient.instance_id,
            taskId=patient.request.taskId,
            completionToken=patient.token,
        )
        os.kill(sidecar.pid, signal.SIGSTOP)
        try:
            answering = worker.stub.CompleteActivityTask.future(answer)
            time.sleep(PAUSE_SECONDS)  # The pause is the fault itself.
        finally:
            os.kill(sidecar.pid, signal.SIGCONT)
        answering.result()
        worker.turn().answer()
        again = worker.activity()
        assert again.request.taskId == dropped.request.taskId
        again.answer()
        worker.turn().answer(finish("done"))
        assert worker.output(again.instance_id) == "done"
        assert worker.rest() == []


def test_a_stop_ends_only_javascripts_stream_with_ok_and_every_wait_with_unavailable(
    tmp_path, server
):
    with start(tmp_path, server) as sidecar, Hub(sidecar.grpc_address) as hub:
        request = pb.GetInstanceRequest(instanceId=hub.start("order"))
        hub.suspend(request.instanceId)
        wait = hub.channel.unary_stream("/TaskHubSidecarService/WaitForInstanceCompletion")
        (waiting := wait(request.SerializeToString())).initial_metadata()
        with (
            RawWorker(sidecar.grpc_address, javascript=True) as javascript,
            RawWorker(sidecar.grpc_address, **JAVA) as java,
        ):
            eventually(lambda: workers(sidecar) == 2)
            assert sidecar.stop() == 0
            eventually(lambda: javascript.ended_with and java.ended_with)
            assert (javascript.ended_with.name, java.ended_with.name) == ("OK", "UNAVAILABLE")
        with refused("UNAVAILABLE", "wait again"):
            next(waiting)
    assert "level=error" not in sidecar.logs
