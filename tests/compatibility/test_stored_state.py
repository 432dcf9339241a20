"""What the release stored opens, whole, in today's sidecar, and its workflows finish.

If this fails, the change has made users' data unreadable. Fix the change and never the fixtures.
"""

import base64
import json

import pytest

from tests.compatibility.stored_app import APPS, LARGE, sidecar_of, worker
from tests.compatibility.stores import FIXTURES, KINDS
from tests.support.http import call
from tests.support.hub import Hub, kinds, pb
from tests.support.sdk import Client
from tests.support.waiting import eventually

FINISHED = {
    "completed": "COMPLETED",
    "completed-offloaded": "COMPLETED",
    "failed": "FAILED",
    "terminated": "TERMINATED",
}
OUTPUTS = {
    "working": "in flight",
    "sleeping": "small",
    "waiting": ["small", "sent today"],
    "waiting-offloaded": [LARGE, "sent today"],
    "suspended": ["small", "sent to the release"],
    "child": ["small", "sent today"],
    "parent": ["small", "sent today"],
}

every_store = pytest.mark.parametrize("kind", KINDS)


def released_answers(kind, app):
    """The state and the history of each instance, as the release gave them."""
    answers = json.loads((FIXTURES / kind / "answers.json").read_text())[app]
    return {
        name: (
            pb.WorkflowState.FromString(base64.b64decode(answer["state"])),
            [pb.HistoryEvent.FromString(base64.b64decode(event)) for event in answer["history"]],
        )
        for name, answer in answers.items()
    }


@every_store
@pytest.mark.parametrize("app", APPS)
def test_finished_workflows_are_whole_and_live_ones_finish(tmp_path, kind, app):
    released = released_answers(kind, app)
    ran = []

    def run(value):
        ran.append(value)
        return value

    with (
        KINDS[kind](tmp_path, FIXTURES / kind) as store,
        sidecar_of(app, store) as sidecar,
        Hub(sidecar.grpc_address) as hub,
        Client(sidecar.grpc_address) as client,
    ):
        assert set(hub.ids()) == set(released) == {*FINISHED, *OUTPUTS}
        for name, status in FINISHED.items():
            assert client.status(name) == status
            assert (hub.state(name), hub.history(name)) == released[name]
        assert client.output("completed-offloaded") == LARGE
        ended = call(sidecar.http_port, "GET", "/perdure/v1/instances?sort=ended").body
        ends = {name: released[name][0].completedTimestamp.ToMicroseconds() for name in FINISHED}
        assert [row["id"] for row in ended["instances"]] == sorted(ends, key=ends.get)[::-1]
        assert sidecar.metric("payload_offload_total", direction="get", result="success")
        for name in OUTPUTS.keys() - {"working", "sleeping"}:
            assert (hub.state(name), hub.history(name)) == released[name]

        with worker(sidecar, echo=run, slow=run):
            # No call has named "working" or "sleeping": the sidecar has to find them by itself.
            eventually(lambda: len(ran) >= 2)
            for name in ("waiting", "waiting-offloaded", "child"):
                client.raise_workflow_event(name, "go", data="sent today")
            client.resume_workflow("suspended")
            assert {name: client.output(name) for name in OUTPUTS} == OUTPUTS

        assert sorted(ran) == ["in flight", "small"], "Only unfinished activities may run."
        for name in OUTPUTS:
            history, (_, before) = hub.history(name), released[name]
            assert history[: len(before)] == before
            assert kinds(history).count("executionCompleted") == 1


@every_store
def test_a_sidecar_refuses_a_store_in_a_newer_format(tmp_path, kind):
    with KINDS[kind](tmp_path, FIXTURES / kind) as store:
        store.set_format(1000)
        sidecar = sidecar_of("plain", store)
        store.callback(sidecar.kill)
        sidecar.launch()
        assert sidecar.wait() == 1
    assert "format 1000" in sidecar.logs
    assert "Upgrade Perdure" in sidecar.logs
