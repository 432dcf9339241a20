"""The webhook, called by a real API server under the chart's rules."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import aiohttp
import pytest
from cryptography import x509

from perdure.clock import SystemClock
from perdure_operator.inject import webhook
from perdure_operator.kube import JSON_PATCH, MUTATING_WEBHOOKS, PODS, KubeError, connect, path_of
from perdure_operator.pki.keeper import WEBHOOK, Pki
from perdure_operator.settings import OperatorSettings
from tests.support.chart import IMAGE, render
from tests.support.pods import EVERYTHING, container_named, pod_with, variables_of
from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.xdist_group("kubernetes")


class ForwardClock(SystemClock):
    """Behind at first, so that certificates fall due early and are all valid now."""

    behind = timedelta(days=40)

    def now(self):
        return super().now() - self.behind // timedelta(microseconds=1)


class Admission:
    def __init__(self, api_server, kube, directory):
        self.kube, self.clock = kube, ForwardClock()
        self.namespace = api_server.namespace(
            labels={"pod-security.kubernetes.io/enforce": "restricted"}
        )
        self.settings = OperatorSettings(
            namespace=api_server.namespace(),
            sidecar_image="perdure:1",
            scheduler_host_address="scheduler:50006",
            webhook_port=free_port(),
            certificate_lifetime=timedelta(days=41),
            work_dir=directory,
        )
        self.url = f"https://{HOST}:{self.settings.webhook_port}/mutate"
        self.pki = Pki(kube, self.settings, self.clock)

    def configuration(self):
        configuration = render(IMAGE)[f"MutatingWebhookConfiguration/{WEBHOOK}"]
        configuration["webhooks"][0] |= {
            "clientConfig": {"url": self.url},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
            "timeoutSeconds": 30,
        }
        return configuration

    @asynccontextmanager
    async def serving(self):
        await self.pki.start()
        loops = asyncio.gather(
            self.pki.keep_server_certificate(),
            self.pki.keep_secrets(),
            webhook.serve(self.settings, self.pki, asyncio.Event()),
        )
        try:
            await self.until(lambda outcome: "initContainers" in outcome)
            yield
        finally:
            loops.cancel()
            with suppress(asyncio.CancelledError):
                await loops

    async def create(self, pod):
        return await self.kube.create(PODS, self.namespace, pod)

    async def until(self, condition):
        """Creates annotated pods until one's spec, or the refusal, meets it."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while True:
                try:
                    outcome = (await self.create(pod_with()))["spec"]
                except KubeError as error:
                    outcome = str(error)
                if condition(outcome):
                    return
                await asyncio.sleep(0.05)

    def trust(self):
        return ssl.create_default_context(cadata=self.pki.trust_bundle.decode())

    async def served_certificate(self):
        """A new connection, as the API server makes one in a cluster."""
        name = f"perdure-operator.{self.settings.namespace}.svc"
        port = self.settings.webhook_port
        _, writer = await asyncio.open_connection(
            HOST, port, ssl=self.trust(), server_hostname=name
        )
        der = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.close()
        await writer.wait_closed()
        return x509.load_der_x509_certificate(der)


@pytest.fixture
async def admission(api_server, tmp_path):
    async with connect(api_server.kubeconfig) as kube:
        admission = Admission(api_server, kube, tmp_path)
        await kube.create(MUTATING_WEBHOOKS, None, admission.configuration())
        yield admission
        await kube.request("DELETE", path_of(MUTATING_WEBHOOKS, None, WEBHOOK))


async def test_a_restricted_namespace_admits_injected_pods(admission):
    async with admission.serving():
        for annotations in ({}, EVERYTHING, {"enabled": "Yes", "enable-native-sidecar": "false"}):
            pod = await admission.create(pod_with(annotations))
            anchors = variables_of(container_named("daprd", pod))["PERDURE_TRUST_ANCHORS"]
            assert anchors.encode() == admission.pki.trust_bundle

            # As a restore from a backup makes it: with the sidecar, and the server's defaults.
            metadata = {key: pod["metadata"][key] for key in ("generateName", "annotations")}
            copy = await admission.create({"metadata": metadata, "spec": pod["spec"]})
            assert copy["spec"] == pod["spec"]

        with pytest.raises(KubeError, match="violates PodSecurity"):
            await admission.create(pod_with({"sidecar-seccomp-profile-type": "Unconfined"}))


async def test_kubectl_shows_refusals_and_warnings(admission, api_server):
    def create(annotations):
        pod = pod_with(annotations) | {"apiVersion": "v1", "kind": "Pod"}
        flags = ("-n", admission.namespace, "--warnings-as-errors", "--validate=false")
        with pytest.raises(RuntimeError) as failed:
            api_server.kubectl("create", *flags, "-f", "-", input=pod)
        return str(failed.value)

    async with admission.serving():
        refused = await asyncio.to_thread(create, {"sidecar-memory-limit": "lots"})
        assert "dapr.io/sidecar-memory-limit: 'lots' is not a size" in refused
        warned = await asyncio.to_thread(create, {"enable-profiling": "true"})
        assert "created" in warned
        assert "Warning: 'dapr.io/enable-profiling' is ignored" in warned


async def test_only_annotated_pods_depend_on_the_webhook(admission):
    async with admission.serving():
        pass
    await admission.until(lambda outcome: "failed calling webhook" in outcome)
    plain = pod_with()
    del plain["metadata"]["annotations"]
    for pod in (plain, pod_with({"enabled": "false"})):
        assert "initContainers" not in (await admission.create(pod))["spec"]
    async with admission.serving():
        assert container_named("daprd", await admission.create(pod_with()))


async def test_a_cleared_bundle_is_restored_and_nothing_else_changes(admission):
    async def webhooks():
        return (await admission.kube.get(MUTATING_WEBHOOKS, None, WEBHOOK))["webhooks"]

    async with admission.serving():
        before = await webhooks()
        clear = [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
        await admission.kube.patch(path_of(MUTATING_WEBHOOKS, None, WEBHOOK), clear, JSON_PATCH)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while await webhooks() != before:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


async def test_no_pod_is_refused_while_the_certificate_changes(admission):
    async def until_renewed(old):
        while await admission.served_certificate() == old:
            assert container_named("daprd", await admission.create(pod_with()))

    async with admission.serving(), asyncio.timeout(TIMEOUT_SECONDS):
        old = await admission.served_certificate()
        admission.clock.behind = timedelta()
        await asyncio.gather(*(until_renewed(old) for _ in range(3)))
        assert (await admission.served_certificate()).not_valid_after_utc > old.not_valid_after_utc
        assert container_named("daprd", await admission.create(pod_with()))


async def test_what_is_not_a_review_is_a_bad_request(admission):
    async with admission.serving(), aiohttp.ClientSession() as session:
        for body in (b"", b"\xff", b"[]", b'{"request": 1}', b'{"request": {}}'):
            async with session.post(admission.url, data=body, ssl=admission.trust()) as response:
                assert response.status == 400
