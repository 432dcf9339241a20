"""Both ends of delivery in one process. Tokens, pods and Secrets are a real API server's."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from random import Random
from types import SimpleNamespace

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from perdure import delivery as protocol
from perdure.clock import SystemClock
from perdure.manifests import ManifestError, delivered
from perdure.tasks import CriticalTaskFailed, supervise
from perdure.transport import Identity, tls
from perdure.wire import operator_pb2 as wire
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.service import Delivery, RunningSidecar
from perdure_operator.kube import EVENTS, connect
from perdure_operator.pki.authority import Authority, new_key
from perdure_operator.pki.keeper import Pki
from perdure_operator.settings import OperatorSettings
from perdure_sidecar.options import BadOption, PodOptions
from perdure_sidecar.pod import link as link_module
from perdure_sidecar.pod.link import OperatorLink
from perdure_sidecar.stores.protocol import StoreUnusable
from tests.support.delivery import component, make_pod, make_secret, resource, token_for
from tests.support.schedulers import until
from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.xdist_group("kubernetes")

DENIED, UNKNOWN = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED
PUBLIC_KEY = (
    new_key()
    .public_key()
    .public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
)
FAST_PATH = [{"name": "WorkflowsFastPath", "enabled": True}]


class World:
    """An operator, and the pod orders-0, which has a Configuration and a state Component."""

    def __init__(self, api_server, kube, directory):
        self.api, self.kube, self.directory = api_server, kube, directory
        self.namespace = api_server.namespace()
        self.settings = OperatorSettings(
            namespace=api_server.namespace(), delivery_port=free_port(), work_dir=directory / "work"
        )
        self.address = f"{HOST}:{self.settings.delivery_port}"
        self.catalog = Catalog()
        self.catalog.mark_synced()
        self.pod = make_pod(api_server, self.namespace, config="flows")
        self.token = token_for(api_server, self.pod)
        self.token_file = directory / "token"
        self.token_file.write_text(self.token)
        self.files = tls.TlsFiles(*(directory / "pod" / name for name in ("crt", "key", "ca")))
        self.configure(features=FAST_PATH)
        self.put(settings={"redisHost": "redis:6379"})
        self.tasks = []

    async def start(self, **settings):
        self.settings = replace(self.settings, **settings)
        self.pki = Pki(self.kube, self.settings, SystemClock())
        await self.pki.start()
        self.delivery = Delivery(self.kube, self.catalog, self.pki, self.settings, SystemClock())
        loops = self.pki.keep_server_certificate(), self.delivery.run()
        self.tasks = [asyncio.create_task(loop) for loop in loops]
        await asyncio.wait_for(self.delivery.listening.wait(), TIMEOUT_SECONDS)

    async def stop(self):
        while self.tasks:
            (task := self.tasks.pop()).cancel()
            with suppress(asyncio.CancelledError):
                await task

    def configure(self, **spec):
        self.catalog.put_configuration(
            resource("Configuration", self.namespace, "flows", spec=spec)
        )

    def limit(self, count):
        self.configure(workflow={"maxConcurrentActivityInvocations": count})

    def put(self, *args, **kwargs):
        self.catalog.put_component(component(self.namespace, *args, **kwargs))

    def annotate(self, name, value):
        path = f"/api/v1/namespaces/{self.namespace}/pods/orders-0"
        patch = {"metadata": {"annotations": {f"dapr.io/{name}": value}}}
        assert self.api.request("PATCH", path, patch)[0] == 200

    def running(self):
        return self.delivery.sidecars(self.namespace, "flows")

    @asynccontextmanager
    async def call(self, **changes):
        fields = {"token": self.token, "namespace": self.namespace, "app_id": "orders"}
        fields |= {"configuration": "flows", "public_key": PUBLIC_KEY} | changes
        trust = grpc.ssl_channel_credentials(self.pki.trust_bundle)
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.secure_channel(self.address, trust, options) as channel:
            yield channel.unary_stream(
                f"/{protocol.SERVICE}/{protocol.METHOD}",
                wire.FollowRequest.SerializeToString,
                wire.Update.FromString,
            )(wire.FollowRequest(**fields), timeout=TIMEOUT_SECONDS)

    async def manifests(self, **changes):
        async with self.call(**changes) as call:
            assert (await call.read()).certificate.chain
            return (await call.read()).manifests

    async def refusal(self, **changes):
        async with self.call(**changes) as call:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await call.read()
        return caught.value.code(), caught.value.details()

    @asynccontextmanager
    async def sidecar(self, trust=None, apply=lambda limit: limit):
        """The sidecar's end, once started. `limits` grows with each Configuration it applies."""
        pod = PodOptions(
            operator=self.address, configuration="flows", token_file=self.token_file, tls=self.files
        )
        options = SimpleNamespace(app_id="orders", namespace=self.namespace, daprd=None)
        environ = {"PERDURE_TRUST_ANCHORS": (trust or self.pki.trust_bundle).decode()}
        link, limits = OperatorLink(options, pod, environ, Random(1)), []
        following = asyncio.create_task(
            link.follow(lambda new: limits.append(apply(new.workflow.max_concurrent_activities)))
        )
        try:
            yield SimpleNamespace(app=await link.start(), limits=limits, link=link)
        finally:
            following.cancel()
            await link.close()

    async def failed_start(self, kind, **options):
        with pytest.raises(kind) as caught:
            async with self.sidecar(**options):
                pass
        return str(caught.value)


@pytest.fixture
async def world(api_server, tmp_path):
    async with connect(api_server.kubeconfig) as kube:
        world = World(api_server, kube, tmp_path)
        await world.start()
        yield world
        await world.stop()


async def test_a_pod_gets_its_own_identity_and_resolved_state_store(world, caplog):
    caplog.set_level(logging.DEBUG)
    make_secret(world.api, world.namespace, "redis", password="s3cret {appID}")
    settings = {"redisHost": "{appID}:6379", "redisPassword": ("redis", "password"), "redisDB": 2}
    world.put(settings=settings | {"actorStateStore": True})
    async with world.sidecar() as sidecar:
        assert tls.load(world.files).identity == Identity(world.namespace, "orders")
        assert world.files.key.stat().st_mode & 0o777 == 0o600
        assert sidecar.app.configuration.fast_path
        assert sidecar.app.state_store.metadata == {
            "actorstatestore": "true",
            "redishost": "orders:6379",
            "redispassword": "s3cret {appID}",
            "redisdb": "2",
        }
    assert "issued a certificate" in caplog.text
    assert "s3cret" not in caplog.text
    assert world.token not in caplog.text


async def test_only_the_pod_itself_is_served(world):
    api, pod = world.api, world.pod
    stranger = make_pod(api, api.namespace(), config="flows")
    plain = make_pod(api, world.namespace, "plain", enabled=None, config="flows")
    for changes, code, reason in [
        ({"app_id": "billing"}, DENIED, "has the app id 'orders', not 'billing'"),
        ({"namespace": "default"}, DENIED, "is not in the namespace 'default'"),
        ({"token": token_for(api, stranger)}, DENIED, "is not in the namespace"),
        ({"configuration": "other"}, DENIED, "names the Configuration 'flows', not 'other'"),
        ({"configuration": ""}, DENIED, "names the Configuration 'flows'"),
        ({"token": token_for(api, plain)}, DENIED, "lacks the annotation dapr.io/enabled"),
        ({"token": token_for(api, pod, audience="vault")}, UNKNOWN, "another audience"),
        ({"token": token_for(api, pod, audience=None)}, UNKNOWN, "another audience"),
        ({"token": token_for(api, pod, bound=False)}, UNKNOWN, "not bound to a pod"),
        ({"token": "nonsense"}, UNKNOWN, "not valid"),
        ({"token": ""}, UNKNOWN, "There is no token"),
        ({"public_key": b"nonsense"}, grpc.StatusCode.INVALID_ARGUMENT, "P-256"),
    ]:
        found, details = await world.refusal(**changes)
        assert (found, reason in details) == (code, True), (reason, details)
    assert (await world.manifests()).components

    world.catalog.serve_only(frozenset({"default"}))
    assert "does not serve" in (await world.refusal())[1]


async def test_a_token_does_not_pass_to_a_new_pod_of_the_same_name(world):
    await world.manifests()
    world.api.request("DELETE", f"/api/v1/namespaces/{world.namespace}/pods/orders-0")
    make_pod(world.api, world.namespace, config="flows")
    assert (await world.refusal())[0] == UNKNOWN


async def test_nothing_is_sent_but_what_the_app_needs_and_may_read(world):
    here, elsewhere = world.namespace, world.api.namespace()
    make_secret(world.api, here, "redis", host="redis:6379", other="private key")
    for name in ("denied", "billing", "bus"):
        make_secret(world.api, here, name, key="private value")
    make_secret(world.api, elsewhere, "remote", key="private value")
    world.configure(secrets={"scopes": [{"storeName": "kubernetes", "deniedSecrets": ["denied"]}]})
    references = {"a": ("denied", "key"), "b": ("remote", "key"), "c": ("a/b", "key")}
    world.put(settings={"redisHost": ("redis", "host"), **references}, scopes=["orders"])
    world.put("private-1", settings={"redisHost": ("billing", "key")}, scopes=["billing", ""])
    world.put("private-2", "pubsub.redis", {"redisHost": ("bus", "key")})
    world.put("private-3", "state.mongodb", {"host": ("bus", "key")}, marked=False)
    world.put("private-4", "secretstores.local.env", marked=False)
    world.catalog.put_component(component(elsewhere, "private-5"))

    manifests = await world.manifests()
    assert [json.loads(each)["metadata"]["name"] for each in manifests.components] == ["state"]
    assert list(manifests.secrets) == [
        wire.SecretValue(name="redis", key="host", value="redis:6379")
    ]
    named = ["private-2 (pubsub.redis)", "private-3 (state.mongodb)"]
    assert manifests.other_components == [*named, "private-4 (secretstores.local.env)"]
    manifests.ClearField("other_components")
    assert b"private" not in manifests.SerializeToString()
    message = await world.failed_start(ManifestError)
    assert f"Component {here}/state: spec.secrets.scopes forbids reading 'denied'" in message
    assert "has no secret 'remote'" in message


async def test_offload_targets_come_with_their_secrets_and_a_broken_spare_stops_nothing(world):
    make_secret(world.api, world.namespace, "buckets", now="new", before="old")
    binary = {"metadata": {"name": "binary"}, "data": {"key": "/w=="}}
    path = f"/api/v1/namespaces/{world.namespace}/secrets"
    assert world.api.request("POST", path, binary)[0] == 201
    secrets = {"now": ("buckets", "now"), "before": ("buckets", "before"), "bad": ("binary", "key")}
    for name, secret in secrets.items():
        world.put(name, "bindings.aws.s3", {"bucket": secret}, marked=False)

    def offload_to(name):
        gate = {"name": "WorkflowPayloadOffload", "enabled": True}
        world.configure(features=[gate], workflow={"payloadOffload": {"component": name}})

    offload_to("now")
    async with world.sidecar() as sidecar:
        blob_stores = sidecar.app.blob_stores
    assert [blob_stores[name].metadata["bucket"] for name in ("now", "before")] == ["new", "old"]
    assert "has no secret 'binary'" in blob_stores["bad"]
    offload_to("bad")
    assert "is not UTF-8 text" in await world.failed_start(BadOption)
    offload_to("absent")
    assert "this app has no Component 'absent'" in await world.failed_start(ManifestError)
    world.put("disk", "bindings.localstorage", {"rootPath": "/"}, marked=False)
    offload_to("disk")
    assert "on no persistent volume" in await world.failed_start(StoreUnusable)


async def test_a_named_kubernetes_secret_store_reads_only_its_own_namespace(world):
    make_secret(world.api, world.namespace, "redis", host="redis:6379")
    world.put(settings={"redisHost": ("redis", "host")}, auth={"secretStore": "mine"})
    world.put("mine", "secretstores.kubernetes", marked=False)
    async with world.sidecar() as sidecar:
        assert sidecar.app.state_store.metadata["redishost"] == "redis:6379"
    world.put("mine", "secretstores.kubernetes", {"defaultNamespace": "default"}, marked=False)
    assert "only from the app's own namespace" in await world.failed_start(ManifestError)


async def test_a_component_as_a_go_program_writes_it_needs_no_secret(world):
    written = component(world.namespace, settings={"redisHost": "redis:6379"})
    for item in written["spec"]["metadata"]:
        item["secretKeyRef"] = {"name": "", "key": ""}
    world.catalog.put_component(written)
    async with world.sidecar() as sidecar:
        assert sidecar.app.state_store.metadata["redishost"] == "redis:6379"


async def test_a_start_that_cannot_succeed_says_why(world):
    world.put(marked=False)
    assert "Add that mark to state, or apply" in await world.failed_start(StoreUnusable)
    world.put(kind="state.in-memory")
    assert "keeps state in memory" in await world.failed_start(StoreUnusable)
    world.configure(workflow={"maxConcurrentActivityInvocation": 1})
    assert "Did you mean maxConcurrentActivityInvocations?" in await world.failed_start(BadOption)
    world.catalog.remove_configuration(world.namespace, "flows")
    assert "There is no Configuration 'flows'" in await world.failed_start(BadOption)
    world.annotate("app-id", "billing")
    assert "has the app id 'billing', not 'orders'" in await world.failed_start(BadOption)
    world.token_file.unlink()
    assert "Cannot read the pod's token" in await world.failed_start(BadOption)
    assert "holds no PEM certificate" in await world.failed_start(BadOption, trust=b"nonsense")


async def test_a_sidecar_does_not_talk_to_an_operator_of_another_authority(world, monkeypatch):
    monkeypatch.setattr(link_module, "OPERATOR_TIMEOUT_SECONDS", 1)
    other = Authority.create(
        "other", x509.load_pem_x509_certificate(world.pki.trust_bundle).not_valid_before_utc
    )
    assert "did not serve this pod" in await world.failed_start(BadOption, trust=other.pem)
    assert not world.files.cert.exists()


async def test_changes_arrive_and_a_bad_one_leaves_the_last_good(world, caplog):
    started = [RunningSidecar("orders-0", frozenset({"WorkflowsFastPath"}))]
    async with world.sidecar() as sidecar:
        world.limit(5)
        await until(lambda: sidecar.limits == [5])
        world.limit("many")
        await until(lambda: "is not a number" in caplog.text)
        world.catalog.remove_configuration(world.namespace, "flows")
        await until(lambda: "stays: There is no Configuration" in caplog.text)
        world.put(settings={"redisHost": "redis:6379", "redisPassword": "rotated meanwhile"})
        await until(lambda: "redispassword" in sidecar.link.load().state_store.metadata)
        world.put(settings={"redisHost": ("missing", "host")})
        world.limit(2)
        await until(lambda: sidecar.limits == [5, 2])
        with pytest.raises(ManifestError, match="has no secret 'missing'"):
            sidecar.link.load()
        assert world.running() == started

        await world.stop()
        await until(lambda: "waiting for the operator" in caplog.text)
        world.limit(1)
        await world.start()
        await until(lambda: sidecar.limits == [5, 2, 1])
        assert world.running() == started, "a replica that never saw the start is told its gates"
    await until(lambda: not world.running())


async def test_no_restart_is_asked_for_while_the_configuration_is_refused(world):
    async def events_after_update(call):
        while not (await call.read()).HasField("manifests"):
            pass
        assert not (await call.read()).ByteSize(), "the next heartbeat follows any Event"
        return [each["reason"] for each in await world.kube.list(EVENTS, world.namespace)]

    world.limit("many")
    async with world.call(running=wire.Running(changed_components=["state"])) as call:
        assert await events_after_update(call) == []
        world.limit(1)
        assert await events_after_update(call) == ["RestartNeeded"]


async def test_manifests_that_the_operator_fails_on_leave_the_last_good(world, monkeypatch, caplog):
    async with world.sidecar() as sidecar:
        with monkeypatch.context() as broken:
            broken.setattr(delivered, "needed", lambda *_: 1 / 0)
            world.limit(5)
            await until(lambda: "stays: The operator failed" in caplog.text)
        world.limit(2)
        await until(lambda: sidecar.limits == [2])
    assert "waiting for the operator" not in caplog.text


async def test_a_change_that_cannot_be_applied_does_not_stop_later_ones(world, caplog):
    async with world.sidecar(apply=lambda limit: 10 // (limit - 5)) as sidecar:
        world.limit(5)
        await until(lambda: "ZeroDivisionError" in caplog.text)
        world.limit(6)
        await until(lambda: sidecar.limits == [10])


async def test_a_link_that_dies_stops_its_sidecar(world, monkeypatch):
    async def cancelled(_):
        raise asyncio.CancelledError

    async def main():
        async with world.sidecar():
            monkeypatch.setattr(link_module, "_next", cancelled)
            world.limit(1)
            await asyncio.Future()

    with pytest.raises(CriticalTaskFailed, match="operator link"):
        await asyncio.wait_for(supervise(main()), TIMEOUT_SECONDS)


async def test_certificates_are_renewed_with_the_latest_token(world, caplog):
    await world.stop()
    await world.start(certificate_lifetime=timedelta(seconds=4))
    first_of_operator = x509.load_pem_x509_certificate(world.pki.server_files[0].read_bytes())
    async with world.sidecar():
        key = world.files.key.read_bytes()
        # Only a handshake after the operator's first certificate has expired gets this far.
        later = first_of_operator.not_valid_after_utc + timedelta(seconds=5)

        def leaf():
            return x509.load_pem_x509_certificate(world.files.cert.read_bytes())

        await until(lambda: leaf().not_valid_after_utc > later)
        assert world.files.key.read_bytes() == key
        assert leaf().public_key() == serialization.load_pem_private_key(key, None).public_key()
        world.token_file.write_text(token_for(world.api, world.pod, audience="vault"))
        await until(lambda: "cannot renew the certificate" in caplog.text)
        await until(lambda: not world.running())


async def test_a_stream_has_heartbeats_and_ends_with_its_certificate(world, monkeypatch):
    monkeypatch.setattr(protocol, "HEARTBEAT_PERIOD", 0.05)
    world.delivery._settings = replace(world.settings, certificate_lifetime=timedelta(seconds=2))
    async with world.call() as call:
        kinds = [update.WhichOneof("body") async for update in call]
    assert kinds[:2] == ["certificate", "manifests"]
    assert set(kinds[2:]) == {None}


async def test_a_silent_stream_is_replaced(world, monkeypatch, caplog):
    monkeypatch.setattr(protocol, "HEARTBEAT_PERIOD", 3600)
    monkeypatch.setattr(protocol, "SILENCE_LIMIT", 1)
    async with world.sidecar():
        first = world.files.cert.read_bytes()
        await until(lambda: world.files.cert.read_bytes() != first)
    assert "it was silent" in caplog.text


async def test_a_pod_that_changed_its_app_id_gets_no_more_manifests(world):
    async with world.call() as call:
        assert [(await call.read()).WhichOneof("body") for _ in range(2)] == [
            "certificate",
            "manifests",
        ]
        world.annotate("app-id", "billing")
        world.limit(1)
        while (update := await call.read()) is not grpc.aio.EOF:
            assert not update.HasField("manifests")


async def test_a_pod_keeps_only_its_newest_streams(world):
    async with world.call() as first:
        await first.read()
        async with world.call() as second, world.call() as third:
            await asyncio.gather(second.read(), third.read())
            world.limit(1)
            while await first.read() is not grpc.aio.EOF:
                pass
            assert await first.code() == grpc.StatusCode.OK
            assert len(world.running()) == 1


async def test_a_running_sidecar_takes_nothing_of_a_version_that_lacks_its_offload_target(
    world, caplog
):
    workflow = {"payloadOffload": {"component": "blobs"}, "maxConcurrentActivityInvocations": 7}
    async with world.sidecar() as sidecar:
        await until(world.running)
        gate = {"name": "WorkflowPayloadOffload", "enabled": True}
        world.configure(features=[gate], workflow=workflow)
        await until(lambda: "no Component 'blobs'" in caplog.text)
        assert sidecar.limits == []
        world.put("blobs", "bindings.aws.s3", {"bucket": "b"}, marked=False)
        await until(lambda: sidecar.limits == [7])
