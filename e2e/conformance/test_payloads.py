"""Large histories and payloads. Each case has a sidecar of its own."""

import pytest
from dapr.ext.workflow import WorkflowRuntime

from e2e.conformance.apps import PATHS, running
from perdure.workflow import continue_as_new_suggested
from tests.support.sdk import Client, endpoint
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

MIB = 1024 * 1024

# Half of 4 MiB lies midway between three and four of these results.
GROWING = {"count": 10, "size": 600_000}
SUGGESTED_AT = [4, 8]


def test_suggestion(column, tmp_path):
    with running(*column, tmp_path) as app:
        assert app.run("heed", GROWING) == SUGGESTED_AT


@pytest.mark.parametrize("path", PATHS)
def test_python_sees_the_suggestion_at_the_same_steps(path, tmp_path):
    def fill(_, size):
        return "x" * size

    def heed(ctx, job):
        seen = job.get("seen", [])
        for step in range(job.get("start", 0) + 1, job["count"] + 1):
            yield ctx.call_activity(fill, input=job["size"])
            if continue_as_new_suggested(ctx) and continue_as_new_suggested(ctx):
                ctx.continue_as_new(job | {"start": step, "seen": [*seen, step]}, save_events=True)
                return None
        return seen

    with Sidecar(tmp_path, fast_path=path == "fast") as sidecar:
        runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address))
        runtime.register_workflow(heed)
        runtime.register_activity(fill)
        runtime.start()
        try:
            with Client(sidecar.grpc_address) as client:
                assert client.run("heed", GROWING) == SUGGESTED_AT
        finally:
            runtime.shutdown()


def offloading(column, directory):
    target = {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": "blobs"},
        "spec": {
            "type": "bindings.localstorage",
            "version": "v1",
            "metadata": [{"name": "rootPath", "value": str(directory / "blobs")}],
        },
    }
    return running(
        *column,
        directory,
        features=["WorkflowPayloadOffload"],
        workflow={"payloadOffload": {"component": "blobs"}},
        components=[target],
    )


def sizes(directory):
    return [file.stat().st_size for file in directory.rglob("*") if file.is_file()]


def check_round_trip(column, directory, size):
    """The text is a workflow's input and output, and an activity's."""
    text = 'needle "é€" '.ljust(size, "x")
    with offloading(column, directory) as app:
        unchanged = app.run("echo", text) == text  # pytest would take minutes over a difference.
        assert unchanged
        assert max(sizes(directory / "blobs")) >= size
        assert not any(b"needle" in file.read_bytes() for file in app.sidecar.data_dir.iterdir())


def test_offloaded_payload_of_1_mib(column, tmp_path):
    check_round_trip(column, tmp_path, MIB)


@pytest.mark.sdks("js")
def test_offloaded_payload_of_20_mib(column, tmp_path):
    check_round_trip(column, tmp_path, 20 * MIB)


def check_it_stalls_alone(app):
    """Grows one history to 6 MiB beside another instance, and returns its id and its stall."""
    bystander = app.start("collect", {"count": 1})
    hoarder = app.start("hoard", {"count": 6, "size": MIB})
    stall = eventually(lambda: stall_of(app, hoarder), timeout=120)
    assert stall["dapr.workflow.failure.error_type"] == "PAYLOAD_SIZE_EXCEEDED"

    app.await_connection()
    streams = app.sidecar.logs.count("a worker connected")
    app.send(bystander, 1)
    assert app.output(bystander) == [1]
    assert app.run("chain", {"start": 0, "count": 20}) == 20
    assert app.sidecar.logs.count("a worker connected") == streams
    assert stall_of(app, hoarder)
    return hoarder, stall["dapr.workflow.failure.error_message"]


def stall_of(app, instance):
    """Read over HTTP, since not every SDK's client knows the status."""
    state = app.get(f"workflows/dapr/{instance}")
    return state["runtimeStatus"] == "UNKNOWN" and state["properties"]


# Java reads this. The Go worker needs nothing, as it receives far more than the sidecar assumes.
LARGER_LIMIT = {"DAPR_GRPC_MAX_INBOUND_MESSAGE_SIZE_BYTES": str(16 * MIB)}


@pytest.mark.sdks("go", "java")
def test_restored_history_past_4_mib_stalls_alone_and_resumes(column, tmp_path):
    with offloading(column, tmp_path) as app:
        hoarder, message = check_it_stalls_alone(app)
        assert f"the {column[0].title()} SDK, {4 * MIB} bytes" in message
        assert "a worker disconnected" not in app.sidecar.logs

        app.kill()
        app.sidecar.workflow["payloadOffload"]["maxDispatchSize"] = "16Mi"
        app.sidecar.restart()
        app.launch(**LARGER_LIMIT)
        assert app.output(hoarder) == 6 * MIB


@pytest.mark.sdks("java")
def test_history_that_breaks_the_stream_stalls_alone_and_resumes(column, tmp_path):
    with running(*column, tmp_path, flags=["--max-body-size", "16Mi"]) as app:
        hoarder, message = check_it_stalls_alone(app)
        assert all(name in message for name in LARGER_LIMIT)

        app.launch(**LARGER_LIMIT)
        assert app.output(hoarder) == 6 * MIB
