"""Targets behind a real sidecar and the stock SDK. tests/offload has the local directory."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.offload.lab import THRESHOLD, app, component, offloading, round_trip
from tests.offload.workflows import MIB, digest, seen, text
from tests.support.hub import Hub, new_id, only
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("blobs")


def in_bucket(server):
    manifest = component("blobs", server.kind, **server.component_metadata())
    return manifest, lambda sidecar: server.keys("dapr-wf-payloads")


def in_file(path):
    def keys(sidecar):
        with closing(sqlite3.connect(path)) as database:
            return [key for (key,) in database.execute("SELECT instance_id FROM perdure_instances")]

    return component("blobs", "state.sqlite", connectionString=path), keys


@pytest.fixture
def offloading_to(request, tmp_path):
    """Gives a sidecar that has not started, and a function that lists an instance's blobs."""
    server = request.getfixturevalue
    targets = {
        "sqlite": lambda: in_file(tmp_path / "blobs.db"),
        "s3": lambda: in_bucket(server("s3")),
        "azure": lambda: in_bucket(server("azure")),
    }

    def prepare(name, fast_path):
        manifest, keys = targets[name]()
        settings = offloading(manifest)
        sidecar = Sidecar(tmp_path, app_id=new_id("app"), fast_path=fast_path, **settings)
        return sidecar, lambda instance_id: [key for key in keys(sidecar) if instance_id in key]

    return prepare


def round_trips(sidecar, client, listed):
    def metric(name, **labels):
        return sidecar.metric(f"payload_offload_{name}", component="blobs", **labels)

    round_trip(client, THRESHOLD - 1, listed)
    assert not metric("total")
    round_trip(client, THRESHOLD, listed)
    for direction in "put", "get":
        count = metric("total", direction=direction, result="success")
        assert metric("bytes", direction=direction) == count * THRESHOLD > 0
        assert metric("latency_seconds_count", direction=direction) == count
    round_trip(client, 5 * THRESHOLD + 1, listed)


@pytest.mark.parametrize(("name", "fast_path"), [("sqlite", True), ("azure", False)])
def test_a_round_trip_below_the_threshold_at_it_and_far_above(offloading_to, name, fast_path):
    sidecar, listed = offloading_to(name, fast_path)
    with sidecar, app(sidecar) as client:
        round_trips(sidecar, client, listed)


def test_on_s3_20_mib_also_replay_byte_for_byte_and_leave_nothing_after_a_purge(offloading_to):
    sidecar, listed = offloading_to("s3", fast_path=True)
    result = text(20 * MIB, "report")
    with sidecar:
        with app(sidecar) as client:
            round_trips(sidecar, client, listed)
            instance_id = client.start("report", 20 * MIB)
            client.shows(instance_id, "waiting")
        runs = len(seen[instance_id])

        with app(sidecar.restart()) as client, Hub(sidecar.grpc_address) as hub:
            client.raise_workflow_event(instance_id, "go")
            assert client.output(instance_id) == digest(result)
            assert len(seen[instance_id]) > runs
            assert set(seen[instance_id]) == {digest(result)}
            [completed] = only(hub.history(instance_id), "taskCompleted")
            assert digest(completed.result.value) == digest(json.dumps(result))

            owners = {key.split("/")[-3] for key in listed(instance_id)}
            assert owners == {instance_id, f"{instance_id}-c"}
            client.purge_workflow(instance_id, recursive=True)
        eventually(lambda: not listed(instance_id))
