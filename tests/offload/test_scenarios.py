import pytest

from tests.offload import scenarios
from tests.offload.lab import app, blobs, ended
from tests.offload.workflows import MIB, text
from tests.support.sidecar import Sidecar

pytestmark = pytest.mark.xdist_group("offload")

CALLS = 20
"""9 MiB of conversations. The SDK's replays make 100 calls a job for `benchmarks.payloads`."""


def test_an_agent_that_resends_its_conversation_finishes_with_offload(offloader):
    instance_id = scenarios.agent_finishes(offloader, CALLS)
    assert len(blobs(offloader, instance_id)) == CALLS


def test_without_offload_a_warning_names_the_agents_activity_before_it_stalls(plain):
    with app(plain) as client:
        instance_id = client.start("agent", {"calls": 100})
        message = client.stall(instance_id, "PAYLOAD_SIZE_EXCEEDED")
        client.terminate_workflow(instance_id)
    warning, stall = (
        line for line in plain.logs.splitlines() if instance_id in line and "contributors" in line
    )
    assert "it stalls at 95%" in warning
    assert "a workflow stalled" in stall
    for told in warning, message:
        assert "Largest contributors: activity 'call_model' input" in told
        assert "enable WorkflowPayloadOffload" in told


def test_an_oversized_history_stalls_alone_and_can_be_terminated(plain):
    message = scenarios.oversized_stalls_alone(plain)
    assert "Largest contributors: activity 'produce' output" in message
    assert "many small payloads" in message


@pytest.mark.full_only
def test_with_the_sidecars_limit_raised_it_waits_for_a_worker_that_can_receive_it(tmp_path):
    with Sidecar(tmp_path, fast_path=True, flags=scenarios.RAISED_LIMIT) as sidecar:
        # What one worker could receive says nothing about the next of the same SDK.
        with app(sidecar) as client:
            ended(client, client.start("collect", text(7 * MIB)))
        instance_id = scenarios.gathered(sidecar)
        message = scenarios.unreceivable_stalls_alone(sidecar, instance_id, small_ones=20)
        assert "DAPR_GRPC_MAX_INBOUND_MESSAGE_SIZE_BYTES" in message
        scenarios.oversized_finishes(sidecar, instance_id, small_ones=20)
