"""New code meets running instances: named versions, patches, and the stalls that guard them."""

import pytest

from tests.support.hub import only, pb
from tests.support.sdk import workers


@pytest.fixture
def deployment(bare):
    return bare


def release(deployment, *versions, before=(), after=()):
    """Workers with these versions of `order`, which checks patches before and after its wait."""

    def order(version):
        def run(ctx, _):
            early = [ctx.is_patched(patch) for patch in before]
            answer = yield ctx.wait_for_external_event("go")
            return [version, answer, *early, *(ctx.is_patched(patch) for patch in after)]

        return run

    def register(runtime):
        for version in versions:
            runtime.register_versioned_workflow(
                order(version),
                name="order",
                version_name=version,
                is_latest=version == versions[-1],
            )

    return workers(deployment, register)


def stall(deployment, client):
    """An instance of v1 that has met a worker with only v2. No worker is left connected."""
    with release(deployment, "v1"):
        instance_id = client.start("order")
        client.reaches(instance_id, "RUNNING")
    with release(deployment, "v2"):
        client.raise_workflow_event(instance_id, "go", data="first")
        client.reaches(instance_id, "STALLED")
    return instance_id


def test_an_instance_stays_on_the_version_it_began_with(deployment, client, hub):
    with release(deployment, "v1"):
        old = client.start("order")
        client.reaches(old, "RUNNING")
    with release(deployment, "v1", "v2"):
        new = client.start("order")
        for instance_id, version in ((old, "v1"), (new, "v2")):
            client.raise_workflow_event(instance_id, "go", data=1)
            assert client.output(instance_id) == [version, 1]
            assert hub.state(instance_id).version.value == version


def test_a_stall_outlives_its_workers_and_lifts_when_the_version_returns(deployment, client, hub):
    instance_id = stall(deployment, client)
    failure = client.get_workflow_state(instance_id).failure_details
    assert failure.error_type == "VERSION_NOT_AVAILABLE"
    assert "v1" in failure.message
    client.raise_workflow_event(instance_id, "go", data="second")
    with release(deployment, "v2"):
        other = client.start("order")
        assert (client.status(instance_id), client.status(other)) == ("STALLED", "RUNNING")
    with release(deployment, "v1", "v2"):
        assert client.output(instance_id) == ["v1", "first"]
    assert client.get_workflow_state(instance_id).failure_details is None
    history = hub.history(instance_id)
    assert [s.reason for s in only(history, "executionStalled")] == [pb.VERSION_NOT_AVAILABLE]
    assert [event.input.value for event in only(history, "eventRaised")] == ['"first"', '"second"']


def test_a_stall_lifts_when_the_right_worker_joins_the_wrong_one(deployment, sync_client):
    instance_id = stall(deployment, sync_client)
    with release(deployment, "v2"):
        sync_client.start("order")
        with release(deployment, "v1"):
            assert sync_client.output(instance_id) == ["v1", "first"]


def test_a_stalled_instance_can_be_suspended_resumed_and_terminated(deployment, client):
    instance_id = stall(deployment, client)
    client.pause_workflow(instance_id)
    client.resume_workflow(instance_id)
    assert client.status(instance_id) == "STALLED"
    client.terminate_workflow(instance_id)
    assert client.status(instance_id) == "TERMINATED"


def test_a_stalled_instance_can_be_purged_without_force(deployment, client):
    instance_id = stall(deployment, client)
    client.purge_workflow(instance_id)
    assert client.status(instance_id) is None


def test_a_patch_applies_only_to_steps_not_yet_taken(deployment, client, hub):
    with release(deployment, "v1"):
        old = client.start("order")
        client.reaches(old, "RUNNING")
    with release(deployment, "v1", before=["early"], after=["late"]):
        new = client.start("order")
        for instance_id in (old, new):
            client.raise_workflow_event(instance_id, "go", data=1)
        assert client.output(old) == ["v1", 1, False, True]
        assert client.output(new) == ["v1", 1, True, True]
    first, second = (event.version for event in only(hub.history(new), "workflowStarted"))
    assert (first.name, first.patches, second.patches) == ("v1", ["early"], ["late"])


@pytest.mark.parametrize("checked", [[], ["b", "a"]], ids=["removed", "reordered"])
def test_changed_patches_stall_until_the_code_is_restored(deployment, client, hub, checked):
    with release(deployment, "v1", before=["a", "b"]):
        instance_id = client.start("order")
        client.reaches(instance_id, "RUNNING")
    with release(deployment, "v1", before=checked):
        client.raise_workflow_event(instance_id, "go", data=1)
        assert client.reaches(instance_id, "STALLED").failure_details.error_type == "PATCH_MISMATCH"
    [stalled] = only(hub.history(instance_id), "executionStalled")
    assert stalled.reason == pb.PATCH_MISMATCH
    with release(deployment, "v1", before=["a", "b"]):
        assert client.output(instance_id) == ["v1", 1, True, True]
