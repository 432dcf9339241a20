"""When a pod may import from Dapr: the operator's answer, on a real API server, and the wait."""

import asyncio
import json

import pytest

from perdure import delivery as protocol
from perdure_sidecar.options import BadOption
from perdure_sidecar.pod import switch_over
from perdure_sidecar.stores.protocol import StoreUnavailable
from tests.operator.test_delivery import DENIED, world  # noqa: F401
from tests.support.delivery import make_pod
from tests.support.schedulers import until

pytestmark = pytest.mark.xdist_group("kubernetes")

PERDURE = {"name": "perdure", "image": "p", "env": [{"name": "PERDURE_TRUST_ANCHORS"}]}


@pytest.fixture
def pods(world):  # noqa: F811
    """The world's own pod, orders-0, has no sidecar's container, so here it stands for Dapr's."""
    world.path = f"/api/v1/namespaces/{world.namespace}/pods"
    return world


def add(pods, name, *containers, annotations=None, **metadata):
    if annotations is None:
        annotations = {"dapr.io/enabled": "true", "dapr.io/app-id": "orders"}
    spec = {"containers": [{"name": "app", "image": "app"}, *containers]}
    metadata |= {"name": name, "annotations": annotations}
    pods.api.create(pods.path, {"metadata": metadata, "spec": spec})


async def test_every_pod_in_which_dapr_may_run_the_app_is_counted(pods, monkeypatch):
    monkeypatch.setattr("perdure_operator.pods._PAGE_SIZE", 2)
    add(pods, "switched", PERDURE)
    add(pods, "alone", PERDURE | {"name": "daprd"})
    add(pods, "no-sidecar", annotations={"dapr.io/app-id": "orders"})
    add(pods, "ended")
    pods.api.request("PATCH", f"{pods.path}/ended/status", {"status": {"phase": "Succeeded"}})
    make_pod(pods.api, pods.namespace, "other-app", app_id="billing")
    make_pod(pods.api, pods.api.namespace(), "other-namespace")
    by_hand = {"name": "dapr", "image": "daprio/daprd", "command": ["./daprd", "-app-id", "orders"]}
    add(pods, "by-hand", by_hand, annotations={})
    add(pods, "terminating", finalizers=["example.com/hold"])
    pods.api.request("DELETE", f"{pods.path}/terminating")

    async with pods.sidecar() as sidecar:
        for _ in range(2):
            found = await sidecar.link.pods_without_perdure()
            assert (found.count, found.names) == (3, ["by-hand", "orders-0", "terminating"])

    [event] = pods.api.request("GET", f"/api/v1/namespaces/{pods.namespace}/events")[1]["items"]
    assert (event["reason"], event["involvedObject"]["name"]) == ("ImportWaiting", "orders-0")
    assert "strategy: Recreate" in event["message"]


async def test_silence_and_an_older_operator_are_never_taken_for_no_pods(pods, monkeypatch):
    async with pods.sidecar() as sidecar:
        with monkeypatch.context() as patched:
            patched.setattr(protocol, "PODS_METHOD", "UnknownToThisOperator")
            with pytest.raises(BadOption, match=r"too old.*Upgrade"):
                await sidecar.link.pods_without_perdure()
        await pods.stop()
        assert await sidecar.link.pods_without_perdure() is None


async def test_a_sidecar_that_would_not_import_may_not_start_in_a_pod_that_asks_for_it(pods):
    patch = {"metadata": {"annotations": {"perdure.io/import-from-dapr": "true"}}}
    pods.api.request("PATCH", f"{pods.path}/orders-0", patch)

    code, reason = await pods.refusal()

    assert (code, "a sidecar that would not import" in reason) == (DENIED, True)
    for fields in ({"imports_from_dapr": True}, {"running": {}}):
        assert json.loads((await pods.manifests(**fields)).configuration)


async def test_a_pod_with_no_daprd_is_warned_of_components_that_need_one(pods):
    pods.put("events", "pubsub.redis", marked=False)
    async with pods.sidecar() as sidecar:
        [warning] = sidecar.app.daprd_only
    assert warning.startswith("events (pubsub.redis) will not work without a daprd")


async def test_the_wait_outlasts_outages_and_ends_once_another_replica_has_imported(
    pods, monkeypatch, caplog
):
    monkeypatch.setattr(switch_over, "CHECK_PERIOD", 0.01)
    marks = [StoreUnavailable("It is down.")]

    async def has_imported():
        if isinstance(marks[-1], Exception):
            raise marks[-1]
        return marks[-1]

    async with pods.sidecar() as sidecar:
        wait = switch_over.wait_for_dapr_to_stop(has_imported, sidecar.link.pods_without_perdure)
        waiting = asyncio.create_task(wait)
        await until(lambda: "waits for the state store" in caplog.text)
        marks.append(False)
        await until(lambda: "has gone: orders-0." in caplog.text)
        await pods.stop()
        await until(lambda: "an answer from the operator" in caplog.text)
        assert not waiting.done()
        marks.append(True)
        await waiting
