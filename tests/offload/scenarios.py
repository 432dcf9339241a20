"""Two loads that break workflow engines. The tests judge outcomes, and the benchmark memory."""

from concurrent.futures import ThreadPoolExecutor

from tests.offload.lab import RoomyClient, app, worker_process
from tests.offload.workflows import KIB, MIB, digest, text

RAISED_LIMIT = ["--max-body-size", "16Mi"]
RESULTS, SMALL_ONES = 300, 100


def agent_finishes(sidecar, calls):
    """Its worker is replaced before the last two calls, so the whole history is sent again."""
    with app(sidecar) as client:
        instance_id = client.start("agent", {"calls": calls, "pause": calls - 2})
        client.shows(instance_id, "waiting")
    with app(sidecar) as client:
        client.raise_workflow_event(instance_id, "go")
        sent = sum(400 * KIB - 2 + step * (5 * KIB - 2) for step in range(calls))
        assert client.output(instance_id) == sent
        assert "ExecutionStalled" not in client.kinds(instance_id)
    return instance_id


def small_ones_finish(client, count=SMALL_ONES):
    with ThreadPoolExecutor(10) as threads:
        outputs = threads.map(lambda number: client.run("small", number), range(count))
        assert list(outputs) == list(range(count))


def oversized_stalls_alone(sidecar):
    """At the default limit. Returns the stall's message."""
    with app(sidecar) as client:
        instance_id = client.start("gather", RESULTS)
        small_ones_finish(client)
        message = client.stall(instance_id, "PAYLOAD_SIZE_EXCEEDED")
        assert client.run("small", "afterwards") == "afterwards"
        client.terminate_workflow(instance_id)
        client.reaches(instance_id, "TERMINATED")
    return message


def gathered(sidecar):
    """An oversized history, which the next worker has to be sent whole."""
    with app(sidecar) as client:
        instance_id = client.start("gather", RESULTS)
        client.shows(instance_id, "waiting")
    return instance_id


def oversized_finishes(sidecar, instance_id, small_ones=SMALL_ONES):
    """With `RAISED_LIMIT`, and the SDK's own receive limit."""
    with app(sidecar) as client:
        client.raise_workflow_event(instance_id, "go")
        small_ones_finish(client, small_ones)
        client.reaches(instance_id, "COMPLETED")
        results = (text(20 * KIB, number) for number in range(RESULTS))
        assert client.output(instance_id) == digest("".join(results))


def unreceivable_stalls_alone(sidecar, instance_id, small_ones=SMALL_ONES):
    """With `RAISED_LIMIT`, and a worker that receives 4 MiB. Returns the stall's message."""

    def breaks():
        return sidecar.logs.count("a worker disconnected")

    limit = {"DAPR_GRPC_MAX_INBOUND_MESSAGE_SIZE_BYTES": str(4 * MIB)}
    with worker_process(sidecar, **limit), RoomyClient(sidecar.grpc_address) as client:
        before = breaks()
        client.raise_workflow_event(instance_id, "go")
        small_ones_finish(client, small_ones)
        message = client.stall(instance_id, "PAYLOAD_SIZE_EXCEEDED")
        # An event asks for another turn, which must not cost another stream.
        client.raise_workflow_event(instance_id, "again")
        assert client.run("small", "afterwards") == "afterwards"
        assert client.status(instance_id) == "STALLED"
        assert 1 <= breaks() - before <= 3
    return message
