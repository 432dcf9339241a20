"""`kubectl apply` changes what running sidecars do, and the status says what is in effect."""

import uuid

import pytest

from e2e.cluster import container_statuses, eventually, name_of


@pytest.fixture(autouse=True)
def no_restart(shop):
    def containers():
        return {
            (name_of(pod), name): status["containerID"]
            for pod in shop.pods("worker") + shop.pods("client")
            for name, status in container_statuses(pod).items()
        }

    before = containers()
    yield
    shop.configure()
    assert containers() == before


def status_of(shop):
    resource = shop.get("configuration/shop")
    status = resource.get("status", {})
    assert status.get("observedGeneration") == resource["metadata"]["generation"]
    assert status.get("sidecars", {}).get("running") == 3
    return status


def test_a_limit_added_to_a_fast_path_app_is_enforced_and_shown_and_so_is_a_tighter_one(shop):
    assert eventually(lambda: status_of(shop))["fastPath"]["state"] == "On"
    eventually(lambda: shop.ask("peak") > 3)

    for configured, effective in [(4, 3), (1, 1)]:  # Three schedulers share a limit evenly.
        shop.configure(globalMaxConcurrentActivityInvocations=configured)

        status = eventually(lambda: status_of(shop))
        [limit] = status["limits"]
        assert (limit["configured"], limit["effective"]) == (configured, effective)
        assert status["fastPath"]["state"] == "Off"
        assert status["fastPath"]["reason"] in shop.kubectl("get", "configuration/shop")
        assert status["sidecars"]["needRestart"] == 0
        eventually(lambda effective=effective: shop.ask("peak") == effective)
        assert shop.ask("peak") <= effective


def test_an_edit_of_the_annotation_is_enforced_and_shown(shop):
    limit = "perdure.io/workflow=globalMaxConcurrentActivityInvocations: 1"
    shop.kubectl("annotate", "configuration/shop", limit)
    try:
        assert eventually(lambda: status_of(shop).get("limits"))[0]["effective"] == 1
        eventually(lambda: shop.ask("peak") == 1)
    finally:
        shop.kubectl("annotate", "configuration/shop", "perdure.io/workflow-")
    eventually(lambda: "limits" not in status_of(shop))


def test_a_retention_policy_purges_the_workflows_that_end_after_it(shop):
    assert shop.ask("ship_one", "kept") == 42

    shop.configure(stateRetentionPolicy={"completed": "5s"})

    assert eventually(lambda: status_of(shop))["retention"]["completed"] == "5s"
    purged = uuid.uuid4().hex
    assert shop.ask("ship_one", purged) == 42
    eventually(lambda: shop.ask("status", purged) is None)
    assert shop.ask("status", "kept") == "COMPLETED"


def test_a_changed_gate_names_the_pods_that_need_a_restart(shop):
    shop.configure(features=[])

    sidecars = eventually(lambda: status_of(shop))["sidecars"]

    running = shop.pods("worker") + shop.pods("client")
    assert sorted(sidecars["podsToRestart"]) == sorted(map(name_of, running))
