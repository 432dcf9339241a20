"""What goes in comes out, and a blob that is lost or changed says so."""

import json
from functools import partial

import pytest
from google.protobuf.wrappers_pb2 import StringValue

from perdure.wire import state_pb2 as st
from tests.offload.lab import (
    THRESHOLD,
    app,
    blobs,
    collected,
    ended,
    folder,
    offloading,
    restart,
    round_trip,
)
from tests.offload.workflows import KIB, MIB, digest, text
from tests.support import http
from tests.support.hub import Hub, new_id, only, pb
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("offload")


@pytest.mark.parametrize("size", [THRESHOLD, 4 * MIB + KIB])
def test_a_round_trip_through_grpc_and_a_directory(offloader, size):
    with app(offloader) as client:
        round_trip(client, size, partial(blobs, offloader))


def test_inputs_outputs_and_events_over_4_mib_through_http_byte_for_byte(offloader):
    def call(method, path, body=None):
        return http.call(offloader.http_port, method, f"/v1.0/workflows/dapr/{path}", body)

    value, instance_id = f"é€{text(4 * MIB)}😀", new_id()
    body = f" {json.dumps(value, ensure_ascii=False)}\r\n".encode()
    with app(offloader) as client:
        assert call("POST", f"mirror/start?instanceID={instance_id}", body).status == 202
        assert call("POST", f"{instance_id}/raiseEvent/go", body).status == 202
        client.finished(instance_id)
    properties = call("GET", instance_id).body["properties"]
    assert digest(properties["dapr.workflow.input"]) == digest(body.decode())
    assert digest(json.loads(properties["dapr.workflow.output"])) == digest(value)
    assert call("POST", f"{instance_id}/purge").status == 202
    eventually(lambda: not blobs(offloader, instance_id))


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "with-the-internal-mark"])
def test_json_that_looks_like_an_envelope_stays_as_it_is(offloader, marked):
    with app(offloader) as client, Hub(offloader.grpc_address) as hub:
        other = client.start("collect", secret := text(THRESHOLD, "other"))
        [blob] = blobs(offloader, other)
        ref = {"v": 1, "component": "blobs", "size": THRESHOLD, "encoding": "identity"}
        ref["key"] = str(blob.relative_to(offloader.directory / "blobs"))
        ref["sha256"] = digest(blob.read_text())
        lookalike = {"__daprPayloadRef": ref}
        sent = st.MarkedValue(value=json.dumps(lookalike), offloaded=marked)
        value, instance_id = StringValue.FromString(sent.SerializeToString()), new_id()

        start = pb.CreateInstanceRequest(instanceId=instance_id, name="relay", input=value)
        event = pb.RaiseEventRequest(instanceId=instance_id, name="go", input=value)
        assert (start.input.ByteSize() > StringValue(value=sent.value).ByteSize()) == marked
        hub.call("StartInstance", start)
        hub.call("RaiseEvent", event)
        assert hub.output(instance_id) == lookalike
        [started] = only(hub.history(instance_id), "executionStarted")
        assert started.input.value == sent.value

        client.purge_workflow(instance_id)
        assert ended(client, other) == [digest(secret)]
        assert blob.exists()


def waiting_on_two_blobs(sidecar):
    """Its worker is gone, so its next turn needs both: its input, then an activity's output."""
    with app(sidecar) as client:
        instance_id = client.start("collect", first := text(THRESHOLD, "input"))
        digests = [digest(first), *collected(client, instance_id, [2 * THRESHOLD])]
    files = sorted(blobs(sidecar, instance_id), key=lambda path: path.stat().st_size)
    assert len(files) == 2
    return instance_id, digests, files


@pytest.mark.parametrize("which", [0, 1], ids=["input", "activity-output"])
def test_a_deleted_blob_stalls_its_workflow_until_it_is_put_back(offloader, tmp_path, which):
    instance_id, digests, files = waiting_on_two_blobs(offloader)
    aside = files[which].rename(tmp_path / "aside")
    with app(offloader) as client:
        client.raise_workflow_event(instance_id, "more", data=[])
        message = client.stall(instance_id, "PAYLOAD_UNAVAILABLE")
        assert files[which].name in message
        assert "'blobs'" in message
        eventually(lambda: offloader.metric("stalled_instances", reason="PAYLOAD_UNAVAILABLE") == 1)
        assert offloader.metric("payload_offload_total", direction="get", result="missing")
        assert client.run("small", "unaffected") == "unaffected"

        aside.rename(files[which])
        client.reaches(instance_id, "COMPLETED")
        assert client.output(instance_id) == digests
    eventually(lambda: not offloader.metric("stalled_instances", reason="PAYLOAD_UNAVAILABLE"))


@pytest.mark.parametrize("which", [0, 1], ids=["input", "activity-output"])
def test_an_altered_blob_fails_its_workflow_and_says_why(offloader, which):
    instance_id, _, files = waiting_on_two_blobs(offloader)
    files[which].write_text(files[which].read_text().replace("p", "q", 1))
    with app(offloader) as client:
        client.raise_workflow_event(instance_id, "more", data=[])
        failure = client.reaches(instance_id, "FAILED").failure_details
        assert failure.error_type == "PAYLOAD_CORRUPT"
        assert files[which].name in failure.message
        assert "checksum" in failure.message
        assert offloader.metric("payload_offload_total", direction="get", result="corrupt")
        client.purge_workflow(instance_id)
    eventually(lambda: not blobs(offloader, instance_id))


def test_one_history_outlives_changes_of_gate_threshold_and_target(tmp_path):
    first, second = folder("first"), folder("second")
    sizes = 100 * KIB, 300 * KIB
    changes = [
        ({"features": []}, (1, 0)),
        (offloading(second, first, threshold="64Ki"), (1, 2)),
        (offloading(first, second, threshold="1Mi"), (1, 2)),
    ]

    def stored():
        return len(blobs(sidecar, name="first")), len(blobs(sidecar, name="second"))

    def grow(client):
        orders = ([size, len(digests)] for size in sizes)
        digests.extend(collected(client, instance_id, *orders, after=len(digests)))

    with Sidecar(tmp_path, **offloading(first, second)) as sidecar:
        with app(sidecar) as client:
            instance_id, digests = client.start("collect", "small"), [digest("small")]
            grow(client)
        assert stored() == (1, 0)
        for settings, expected in changes:
            restart(sidecar, **settings)
            with app(sidecar) as client:
                grow(client)
            assert stored() == expected
        with app(sidecar) as client:
            assert ended(client, instance_id) == digests
            client.purge_workflow(instance_id)
        eventually(lambda: stored() == (0, 0))
