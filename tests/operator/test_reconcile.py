"""The feed, the watches and the reconciler, in this process, against a real API server."""

import asyncio
import json
from contextlib import AsyncExitStack, closing, suppress

import pytest
import yaml

from perdure.clock import SystemClock
from perdure.instants import SECOND
from perdure.metrics import Registry
from perdure.tasks import Tasks
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.service import RunningSidecar
from perdure_operator.kube import (
    COMPONENTS,
    CONFIGURATIONS,
    EVENTS,
    NAMESPACES,
    PODS,
    KubeError,
    connect,
    path_of,
)
from perdure_operator.reconcile.feed import Feed
from perdure_operator.reconcile.reconciler import Reconciler
from perdure_operator.reconcile.uninjected import UninjectedPods
from perdure_operator.reconcile.watch import watch
from perdure_operator.settings import OperatorSettings
from tests.support.crds import CRDS, install_crds
from tests.support.delivery import make_pod
from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.xdist_group("kubernetes")

FAST = [{"name": "WorkflowsFastPath", "enabled": True}]
MISSPELT = [{"name": "WorkflowFastPath", "enabled": True}]
LIST_PERIOD = "perdure_operator.reconcile.feed.LIST_PERIOD"


@pytest.fixture(autouse=True)
def no_periodic_list(monkeypatch):
    monkeypatch.setattr(LIST_PERIOD, 3600)


async def until(check):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            value = check()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.02)


class Replica:
    """Does nothing until a test calls `step`, or `run`s its parts."""

    def __init__(self, cluster, name, schedulers, beside_dapr):
        self.catalog, self.sidecars = Catalog(beside_dapr), []
        clock, registry = SystemClock(), Registry()
        self._cluster = cluster
        selector = f"served={cluster.namespace}"
        self.feed = Feed(cluster.kube, self.catalog, selector, clock, Registry())
        self.uninjected = UninjectedPods(cluster.kube, self.catalog, beside_dapr, clock, registry)
        self.reconciler = Reconciler(
            cluster.kube,
            self.catalog,
            lambda *_: self.sidecars,
            lambda: self.feed.has_status,
            OperatorSettings(
                namespace=cluster.namespace,
                pod_name=name,
                scheduler_replica_count=schedulers,
                beside_dapr=beside_dapr,
            ),
            clock,
            registry,
            self.uninjected.using,
        )

    async def step(self):
        read = asyncio.Event()
        self.feed.on_read = read.set
        reading = asyncio.create_task(self.feed.run())
        await asyncio.wait_for(read.wait(), TIMEOUT_SECONDS)
        reading.cancel()
        await asyncio.wait([reading])
        await self.reconciler.reconcile()

    def spec(self):
        return (self.catalog.configuration(self._cluster.namespace, "app") or {}).get("spec")


class Cluster:
    def __init__(self, kube, namespace, tasks):
        self.kube, self.namespace, self.tasks = kube, namespace, tasks

    def replica(self, name="a", schedulers=3, beside_dapr=False):
        return Replica(self, name, schedulers, beside_dapr)

    async def pod(self, name):
        spec = {"containers": [{"name": "operator", "image": "perdure"}]}
        await self.kube.create(PODS, self.namespace, {"metadata": {"name": name}, "spec": spec})

    async def create(self, kind, name, spec):
        header = {"apiVersion": "dapr.io/v1alpha1", "kind": kind.kind}
        body = header | {"metadata": {"name": name}, "spec": spec}
        await self.kube.create(kind, self.namespace, body)

    async def edit(self, **spec):
        await self.kube.patch(path_of(CONFIGURATIONS, self.namespace, "app"), {"spec": spec})

    async def delete(self, kind, name):
        await self.kube.request("DELETE", path_of(kind, self.namespace, name))

    async def select(self, chosen):
        labels = {"served": self.namespace if chosen else None}
        await self.kube.patch(
            path_of(NAMESPACES, None, self.namespace), {"metadata": {"labels": labels}}
        )

    async def read(self):
        return await self.kube.get(CONFIGURATIONS, self.namespace, "app")

    async def status(self):
        return (await self.read()).get("status", {})

    async def events(self):
        return sorted(each["reason"] for each in await self.kube.list(EVENTS, self.namespace))


@pytest.fixture(scope="module")
def crds(api_server):
    install_crds(api_server)


@pytest.fixture
async def cluster(api_server, crds):
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(connect(api_server.kubeconfig))
        cluster = Cluster(kube, api_server.namespace(), Tasks())
        stack.push_async_callback(cluster.tasks.close)
        await cluster.select(True)
        await cluster.create(CONFIGURATIONS, "app", {"features": FAST})
        yield cluster


async def test_a_limit_shows_in_the_status_columns_and_events(cluster, api_server):
    replica = cluster.replica()
    await replica.step()
    assert (await cluster.status())["fastPath"]["state"] == "On"
    await cluster.edit(
        workflow={
            "globalMaxConcurrentActivityInvocations": 100,
            "activityConcurrencyLimits": [{"name": "Mail", "maxConcurrent": 2}],
            "stateRetentionPolicy": {"completed": "1h"},
        }
    )
    await replica.step()
    limits = (await cluster.status())["limits"]
    assert [(each["shares"], each["share"], each["effective"]) for each in limits] == [
        (3, 33, 99),
        (2, 1, 2),
    ]
    row = api_server.kubectl("get", "configurations", "-n", cluster.namespace, "--no-headers")
    expected = "app True True Off LimitsConfigured activities=99,Mail=2 completed=1h 0 0"
    assert " ".join(row.split()[:-1]) == expected
    assert await cluster.events() == ["Accepted", "Accepted", "FastPathOff", "FastPathOn"]


async def test_a_reference_resolves_when_its_component_arrives(cluster):
    replica = cluster.replica()
    await cluster.edit(secrets={"scopes": [{"storeName": "vault"}]})
    await replica.step()
    assert "'vault'" in (await cluster.status())["unresolvedReferences"][0]
    await cluster.create(COMPONENTS, "vault", {"type": "secretstores.local.env"})
    await replica.step()
    assert "unresolvedReferences" not in await cluster.status()
    assert {"UnresolvedReference", "Resolved"} < set(await cluster.events())


async def test_broken_or_deleted_leaves_the_last_good_one_even_on_a_new_replica(cluster):
    await cluster.replica().step()
    await cluster.edit(features=MISSPELT)
    restarted = cluster.replica()
    await restarted.step()
    assert restarted.spec() == {"features": FAST}
    status = await cluster.status()
    assert status["conditions"][0]["status"] == "False"
    assert "Generation 1 stays in effect" in status["conditions"][0]["message"]
    assert "Did you mean WorkflowsFastPath?" in status["problems"][0]
    assert status["fastPath"]["state"] == "On"
    assert "Refused" in await cluster.events()

    await cluster.delete(CONFIGURATIONS, "app")
    await restarted.step()
    assert not restarted.catalog.written(cluster.namespace, "app")
    assert restarted.spec() == {"features": FAST}


async def test_a_resource_too_deep_for_python_to_read_hurts_only_itself(cluster, api_server):
    header = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration"}
    deep = header | {"metadata": {"name": "deep"}, "spec": {"wasm": "NESTED"}}
    text = json.dumps(deep).replace('"NESTED"', "[" * 2000 + json.dumps('"]') + "]" * 2000)
    api_server.kubectl("create", "-n", cluster.namespace, "-f", "-", input=text)
    try:
        replica = cluster.replica()
        await replica.step()
        assert replica.spec() == {"features": FAST}
        refused = await cluster.kube.get(CONFIGURATIONS, cluster.namespace, "deep")
        assert "Flatten it" in refused["status"]["problems"][0]
    finally:
        await cluster.delete(CONFIGURATIONS, "deep")


async def test_a_resource_that_cannot_be_loaded_is_reported_and_hurts_only_itself(cluster, caplog):
    await cluster.create(CONFIGURATIONS, "a-bad-one", {})
    path = path_of(CONFIGURATIONS, cluster.namespace, "a-bad-one")
    await cluster.kube.patch(f"{path}/status", {"status": {"lastGood": "[" * 100_000}})
    replica = cluster.replica()
    try:
        await replica.step()
    finally:
        await cluster.delete(CONFIGURATIONS, "a-bad-one")
    assert replica.spec() == {"features": FAST}
    [report] = [each for each in caplog.records if each.levelname == "ERROR"]
    assert (report.namespace, report.resource) == (cluster.namespace, "Configuration/a-bad-one")


async def test_a_resource_whose_requests_time_out_does_not_block_the_others(cluster, monkeypatch):
    await cluster.create(CONFIGURATIONS, "a-slow-one", {})
    patch = cluster.kube.patch

    async def slow_for_one(path, *arguments):
        if "a-slow-one" in path:
            raise KubeError(0, "the Kubernetes API did not answer")
        return await patch(path, *arguments)

    monkeypatch.setattr(cluster.kube, "patch", slow_for_one)
    replica = cluster.replica()
    for _ in range(2):
        await replica.step()
    assert (await cluster.status()).get("observedGeneration") == 1


async def settle(cluster, *replicas):
    """Fails if the replicas go on writing."""
    versions = []
    for replica in replicas * 3:
        await replica.step()
        versions.append((await cluster.read())["metadata"]["resourceVersion"])
    assert len(set(versions[len(replicas) - 1 :])) == 1
    return await cluster.status()


@pytest.mark.parametrize("leaves_by", ["deletion", "a dead node"])
async def test_two_replicas_add_up_and_settle_and_one_outlives_the_other(cluster, leaves_by):
    await cluster.edit(workflow={"globalMaxConcurrentWorkflowInvocations": 100})
    a, b = cluster.replica("a", schedulers=3), cluster.replica("b", schedulers=5)
    for name, replica in (("a", a), ("b", b)):
        await cluster.pod(name)
        replica.sidecars.append(RunningSidecar(f"on-{name}", frozenset()))
    status = await settle(cluster, a, b)
    assert status["sidecars"]["podsToRestart"] == ["on-a", "on-b"]
    assert status["limits"][0]["effective"] == 100
    assert (await cluster.events()).count("RestartNeeded") == 1

    if leaves_by == "deletion":
        await cluster.delete(PODS, "b")
    else:
        unready = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
        path = f"{path_of(PODS, cluster.namespace, 'b')}/status"
        await cluster.kube.patch(path, unready)
    status = await settle(cluster, a, b)
    assert status["sidecars"]["podsToRestart"] == ["on-a"]
    assert status["limits"][0]["effective"] == 99


async def test_a_namespace_outside_the_selector_is_ignored(cluster):
    replica = cluster.replica()
    await cluster.select(False)
    await replica.step()
    assert (replica.spec(), await cluster.status(), await cluster.events()) == (None, {}, [])
    changed = replica.catalog.changed(cluster.namespace)
    await cluster.select(True)
    await replica.step()
    await asyncio.wait_for(changed, TIMEOUT_SECONDS)
    assert (await cluster.status())["observedGeneration"] == 1


async def test_with_no_watch_at_all_the_next_list_finds_edits_and_deletions(cluster, monkeypatch):
    replica = cluster.replica()
    monkeypatch.setattr(LIST_PERIOD, 0.2)
    cluster.tasks.spawn(replica.feed.run(), "feed")
    await replica.catalog.synced()
    await cluster.edit(features=[])
    await until(lambda: replica.spec() == {"features": []})
    await cluster.delete(CONFIGURATIONS, "app")
    await until(lambda: not replica.catalog.written(cluster.namespace, "app"))


class Relay:
    """Passes connections to the API server. Those in `open` fall silent if taken out of it."""

    def __init__(self, port, tasks):
        self._port, self._tasks, self.open = port, tasks, set()

    async def accept(self, client_reader, client):
        server_reader, server = await asyncio.open_connection(HOST, self._port)
        self.open |= {client, server}
        self._tasks.spawn(self._pass(client_reader, server), "requests")
        self._tasks.spawn(self._pass(server_reader, client), "replies")

    async def _pass(self, reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer in self.open:
                    writer.write(data)


async def test_a_watch_that_hangs_is_renewed(cluster, api_server, tmp_path, monkeypatch):
    monkeypatch.setattr("perdure_operator.reconcile.watch.WATCH_PERIOD", 2)
    hints, relay = [], Relay(api_server.port, cluster.tasks)
    with closing(await asyncio.start_server(relay.accept, HOST)) as listener:
        port = listener.sockets[0].getsockname()[1]
        config = json.loads(api_server.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://{HOST}:{port}"
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        async with connect(tmp_path / "kubeconfig") as kube:
            watching = watch(kube, [COMPONENTS], lambda *hint: hints.append(hint))
        cluster.tasks.spawn(watching, "watch")
        for name in ("listed", "watched"):
            await cluster.create(COMPONENTS, name, {"type": "state.redis"})
            await until(lambda name=name: (COMPONENTS, cluster.namespace, name) in hints)
        relay.open.clear()
        await cluster.create(COMPONENTS, "later", {"type": "state.redis"})
        await until(lambda: (COMPONENTS, cluster.namespace, "later") in hints)
        await cluster.tasks.close()


async def test_under_a_crd_with_no_status_it_serves_and_says_so_once(cluster, api_server, caplog):
    async def has_status():
        return await cluster.kube.has_status(CONFIGURATIONS)

    async def has_none():
        return not await has_status()

    daprs = yaml.safe_load((CRDS / "configurations.yaml").read_text())
    (version,) = daprs["spec"]["versions"]
    del version["subresources"], version["schema"]["openAPIV3Schema"]["properties"]["status"]
    api_server.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=daprs)
    try:
        await until(has_none)
        a, b = cluster.replica("a"), cluster.replica("b")
        for _ in range(2):
            await a.step()
        assert caplog.text.count("has no status") == 1
        await b.step()
        assert a.spec() == {"features": FAST}
        assert await cluster.events() == ["Accepted", "FastPathOn"]
        assert "cannot" not in caplog.text
    finally:
        install_crds(api_server)
        await until(has_status)
    await a.step()
    assert (await cluster.status())["observedGeneration"] == 1


async def test_an_edit_of_the_annotation_takes_effect_and_a_mistake_in_it_does_not(cluster):
    async def annotate(text):
        patch = {"metadata": {"annotations": {"perdure.io/workflow": text}}}
        await cluster.kube.patch(path_of(CONFIGURATIONS, cluster.namespace, "app"), patch)

    replica = cluster.replica()
    for limit in (7, 8, 7):
        await annotate(f"maxConcurrentActivityInvocations: {limit}")
        await replica.step()
        assert (await cluster.status())["summary"]["limits"] == f"activities={limit}/sidecar"
    assert (await cluster.events()).count("Accepted") == 3

    await annotate("\nmaxConcurrentActivityInvocations: many")
    for each in (replica, cluster.replica()):  # The second has only the status to go by.
        await each.step()
        status = await cluster.status()
        assert status["problems"][0].startswith("annotation perdure.io/workflow:2: spec.workflow.")
        assert status["summary"]["limits"] == "activities=7/sidecar"
    assert (await cluster.events()).count("Refused") == 1


async def test_beside_dapr_only_a_configuration_that_perdure_uses_is_reported_on(cluster):
    replica = cluster.replica(beside_dapr=True)
    await replica.step()
    assert (await cluster.status(), await cluster.events()) == ({}, [])

    await cluster.edit(
        httpPipeline={"handlers": [{"name": "slow", "type": "middleware.http.ratelimit"}]}
    )
    replica.sidecars.append(RunningSidecar("orders-0", frozenset({"WorkflowsFastPath"})))
    await replica.step()
    assert await cluster.events() == ["Accepted", "Doubtful", "FastPathOn"]


@pytest.mark.parametrize("beside_dapr", [False, True])
async def test_a_pod_that_lacks_its_sidecar_is_named(api_server, cluster, beside_dapr, monkeypatch):
    began = SystemClock().now()
    monkeypatch.setattr(SystemClock, "now", lambda _: began)
    namespace, replica = cluster.namespace, cluster.replica(beside_dapr=beside_dapr)
    make_pod(api_server, namespace, "injected", injected=True, config="app")
    make_pod(api_server, namespace, "plain", enabled=None, config="app")
    make_pod(api_server, namespace, "daprs", config="app")
    make_pod(api_server, namespace, "ours", enabled=None, config="app")
    make_pod(api_server, api_server.namespace(), "unserved", config="app")
    asks = {"metadata": {"annotations": {"perdure.io/enabled": "true"}}}
    await cluster.kube.patch(path_of(PODS, namespace, "ours"), asks)
    await replica.step()
    for scanner in replica, replica:
        await scanner.uninjected.scan()
        await scanner.step()
    missing = ["ours"] if beside_dapr else ["daprs", "ours"]
    assert (await cluster.status())["podsWithoutSidecar"] == missing

    async def named():
        posted = await cluster.kube.list(EVENTS, namespace)
        return [e["involvedObject"]["name"] for e in posted if e["reason"] == "SidecarMissing"]

    assert sorted(await named()) == ["app", *missing]
    # The next Event comes well before Kubernetes drops the first.
    monkeypatch.setattr(SystemClock, "now", lambda _: began + 1801 * SECOND)
    await replica.uninjected.scan()
    assert (await named()).count("ours") == 2

    for name in missing:
        await cluster.delete(PODS, name)
    await replica.uninjected.scan()
    await replica.step()
    assert "Missing" not in str(await cluster.status())
