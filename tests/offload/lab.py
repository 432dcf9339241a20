"""Settings for a sidecar that offloads, and ways to look at what it stored."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from dapr.ext.workflow import DaprWorkflowClient

from tests.offload import workflows
from tests.support.deployment import Deployment
from tests.support.sdk import Client, endpoint, workers
from tests.support.sidecar import clean_environment
from tests.support.waiting import eventually

THRESHOLD = 256 << 10
"""The default."""


def component(name, kind, **metadata):
    items = [{"name": key, "value": str(value)} for key, value in metadata.items()]
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": name},
        "spec": {"type": kind, "version": "v1", "metadata": items},
    }


def folder(name="blobs"):
    """A target in the sidecar's own directory."""
    return component(name, "bindings.localstorage", rootPath=name)


def offloading(*components, **settings):
    """Arguments for `Sidecar`. The first Component is the target."""
    components = list(components or [folder()])
    return {
        "features": ["WorkflowPayloadOffload"],
        "workflow": {"payloadOffload": {"component": components[0]["metadata"]["name"]} | settings},
        "components": components,
    }


def blobs(sidecar, instance_id="", name="blobs"):
    """The files of a `folder` target, but for writes that a kill cut short."""
    found = []
    for directory, _, names in os.walk(sidecar.directory / name):
        found += (Path(directory, each) for each in names if not each.startswith("~"))
    return sorted(path for path in found if instance_id in str(path))


def restart(sidecar, **settings):
    """With kill -9."""
    vars(sidecar).update(settings)
    sidecar.restart()


class RoomyClient(Client):
    """The SDK's client reads replies of up to 4 MiB unless it is told otherwise."""

    def __init__(self, address):
        self._loop = None
        self._sdk = DaprWorkflowClient(**endpoint(address), max_grpc_message_length=128 << 20)

    def shows(self, instance_id, custom_status):
        def check():
            state = self.get_workflow_state(instance_id)
            assert state.serialized_custom_status == custom_status, state.failure_details
            return True

        eventually(check)

    def stall(self, instance_id, reason):
        """Waits for it, and returns its message."""
        failure = self.reaches(instance_id, "STALLED").failure_details
        assert failure.error_type == reason, failure.message
        return failure.message


@contextmanager
def app(sidecar):
    """A new worker, which has no history cached, and a client."""
    with (
        workers(Deployment([sidecar]), workflows.register),
        RoomyClient(sidecar.grpc_address) as client,
    ):
        yield client


@contextmanager
def worker_process(sidecar, **environment):
    process = subprocess.Popen(
        [sys.executable, "-m", workflows.__name__, sidecar.grpc_address],
        cwd=Path(__file__).parents[2],
        env=clean_environment() | environment,
        stdin=subprocess.PIPE,
    )
    try:
        Deployment([sidecar]).await_workers(1)
        yield
    finally:
        process.kill()
        process.communicate()
    Deployment([sidecar]).await_workers(0)


def round_trip(client, size, listed):
    """As every kind of payload there is. `listed(instance_id)` gives that instance's blobs."""
    instance_id = client.start("relay", value := workflows.text(size))
    client.raise_workflow_event(instance_id, "go", data=value)
    assert workflows.digest(client.output(instance_id)) == workflows.digest(value)
    assert bool(listed(instance_id)) == (size >= THRESHOLD)
    client.purge_workflow(instance_id)
    eventually(lambda: not listed(instance_id))


def collected(client, instance_id, *orders, after=1):
    """Has a `collect` workflow, which holds `after` texts, produce more. Returns their digests."""
    for order in orders:
        client.raise_workflow_event(instance_id, "more", data=order)
    client.shows(instance_id, f"{workflows.PLAINTEXT}{after + len(orders)}")
    return [workflows.digest(workflows.text(*order)) for order in orders]


def ended(client, instance_id):
    """The output of a `collect` workflow."""
    client.raise_workflow_event(instance_id, "more", data=[])
    return client.output(instance_id)
