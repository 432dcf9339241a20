"""Replacing the authorities, with a real API server, a real etcd and both ends of delivery.

No kubelet runs, so the tests bring Secrets to the pods and restart the members that are evicted.
"""

import asyncio
import secrets
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from random import Random
from types import SimpleNamespace

import pytest

from perdure import control
from perdure.clock import SystemClock
from perdure.files import replace_private_file
from perdure.metrics import Registry
from perdure.tasks import Tasks
from perdure.transport import SCHEDULER, Handlers, Identity, Refused, Unreachable
from perdure.transport.grpc import GrpcTransport
from perdure.transport.tls import TlsFiles
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.service import Delivery
from perdure_operator.kube import connect
from perdure_operator.pki.evidence import unready_members
from perdure_operator.pki.keeper import ETCD_CLIENT_SECRET, ETCD_SECRET, SCHEDULER_SECRET, Pki
from perdure_operator.pki.replacement import PROGRESS, REQUEST, Replacement
from perdure_operator.pki.stored import CA_SECRET, Authorities, Step, data_of
from perdure_operator.settings import OperatorSettings
from perdure_scheduler.control import ControlService
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
from perdure_scheduler.kv.protocol import Unavailable
from perdure_sidecar.options import PodOptions
from perdure_sidecar.pod.credentials import retired_roots_file
from perdure_sidecar.pod.link import OperatorLink
from tests.support.chart import IMAGE, pod_of, render
from tests.support.control_plane import mounted, running_pod, set_status
from tests.support.delivery import component, make_pod, token_for
from tests.support.schedulers import until
from tests.support.server_install import program
from tests.support.servers import HOST, _Server, free_port
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.xdist_group("kubernetes")


class Member(_Server):
    def __init__(self, directory, files):
        super().__init__(directory)
        self._files, self._peer = files, f"http://{HOST}:{free_port()}"

    def _command(self):
        url, files = f"https://{self.address}", self._files
        return [
            *(program("etcd", "etcd"), f"--data-dir={self.directory}/data", "--client-cert-auth"),
            *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
            *(f"--listen-peer-urls={self._peer}", f"--initial-advertise-peer-urls={self._peer}"),
            *(f"--initial-cluster=default={self._peer}", "--enable-grpc-gateway=false"),
            *("--heartbeat-interval=10", "--election-timeout=100"),
            *(f"--trusted-ca-file={files.ca}", f"--cert-file={files.cert}"),
            f"--key-file={files.key}",
        ]

    def _serving(self):
        return True  # The tests wait for it through the scheduler's client.


class Plane:
    def __init__(self, api, kube, directory, opened):
        self.api, self.kube, self.directory, self.opened = api, kube, directory, opened
        self.home, self.shop = api.namespace(), api.namespace()
        self.core = f"/api/v1/namespaces/{self.home}"
        self.catalog = Catalog()
        self.catalog.serve_only(frozenset([self.shop]))
        self.catalog.put_component(component(self.shop, settings={"redisHost": "redis:6379"}))
        self.catalog.mark_synced()

    async def operator(self, name, port=None):
        settings = OperatorSettings(
            namespace=self.home, pod_name=name, work_dir=self.directory / name
        )
        settings, clock = replace(settings, delivery_port=port or free_port()), SystemClock()
        if not port:
            running_pod(self.api, self.home, name, "operator")
        pki, tasks = Pki(self.kube, settings, clock), Tasks()
        await pki.start()
        delivery = Delivery(self.kube, self.catalog, pki, settings, clock)
        tasks.spawn_critical(delivery.run(), "delivery")
        self.opened.push_async_callback(tasks.close)
        await asyncio.wait_for(delivery.listening.wait(), TIMEOUT_SECONDS)
        replacement = Replacement(
            self.kube, pki, self.catalog, delivery.installed, settings, clock, Registry()
        )
        port = settings.delivery_port
        return SimpleNamespace(pki=pki, check=replacement.check, stop=tasks.close, port=port)

    def pod(self, name):
        pod = make_pod(self.api, self.shop, name, injected=True)
        set_status(self.api, pod, "daprd")
        return pod

    async def sidecar(self, pod, operator, anchors):
        directory = self.directory / secrets.token_hex(4)
        replace_private_file(token := directory / "token", token_for(self.api, pod).encode())
        files = TlsFiles(*(directory / name for name in ("tls.crt", "tls.key", "ca.crt")))
        link = OperatorLink(
            SimpleNamespace(app_id="orders", namespace=self.shop, daprd=None),
            PodOptions(
                operator=f"{HOST}:{operator.port}", configuration="", token_file=token, tls=files
            ),
            {"PERDURE_TRUST_ANCHORS": anchors.decode()},
            Random(1),
        )
        self.opened.push_async_callback(link.close)
        await link.start()
        return SimpleNamespace(link=link, files=files)

    def secret(self, name):
        return self.api.request("GET", f"{self.core}/secrets/{name}")[1]

    def mount(self, name):
        return mounted(self.api, self.home, name, self.directory)

    def ask(self, value="true"):
        patch = {"metadata": {"annotations": {REQUEST: value}}}
        assert self.api.request("PATCH", f"{self.core}/secrets/{CA_SECRET}", patch)[0] == 200

    def stored(self):
        return Authorities.read(self.secret(CA_SECRET), datetime.now(UTC))

    def progress(self):
        found = self.api.request("GET", f"{self.core}/configmaps/{PROGRESS}")[1]
        return found.get("data", {}).get("progress", "")

    async def check_until(self, operators, condition):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while True:
                for operator in operators:
                    await operator.check()
                    if condition():
                        return
                await asyncio.sleep(0.05)

    async def held_up(self, operators, step, why):
        """The reason shows, and further checks leave the step as it is."""
        await self.check_until(operators, lambda: why in self.progress())
        for operator in operators:
            await operator.check()
        assert self.stored().step == step


@pytest.fixture
async def plane(api_server, tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.delivery.HEARTBEAT_PERIOD", 0.1)
    async with AsyncExitStack() as opened:
        kube = await opened.enter_async_context(connect(api_server.kubeconfig))
        yield Plane(api_server, kube, tmp_path, opened)


async def reaches(files, address, expect, method="hello"):
    """On a new connection, since an open one would prove nothing about certificates."""
    transport = GrpcTransport(files)
    try:
        return await transport.call(address, method, b"", expect=expect, timeout=TIMEOUT_SECONDS)
    finally:
        await transport.close()


async def listening(plane, files, mount=lambda transport, handlers: None):
    async def hello(_request, _caller):
        return b"hello"

    transport, handlers = GrpcTransport(files), Handlers()
    plane.opened.push_async_callback(transport.close)
    handlers.add_unary("hello", hello)
    mount(transport, handlers)
    return (await transport.serve(f"{HOST}:0", handlers)).address


async def test_each_step_waits_for_every_part_and_no_link_ever_breaks(plane):
    a, b = await plane.operator("a"), await plane.operator("b")
    old_root, old = a.pki.trust_bundle, plane.stored()
    assert plane.secret(CA_SECRET)["data"]["format"] == data_of({"format": b"1"})["format"]
    member = Member(plane.directory / "etcd", plane.mount(ETCD_SECRET))
    plane.opened.enter_context(member)
    client = plane.mount(ETCD_CLIENT_SECRET)
    etcd_tls = EtcdTlsFiles(client.ca, client.cert, client.key)
    kv = EtcdKeyValue([member.address], etcd_tls)
    plane.opened.push_async_callback(kv.close)
    scheduler = await listening(
        plane,
        scheduler_files := plane.mount(SCHEDULER_SECRET),
        lambda transport, to: ControlService(kv, transport.certificates, etcd_tls).mount(to),
    )
    volumes = [{"name": "etcd", "secret": {"secretName": ETCD_CLIENT_SECRET}}]
    running_pod(plane.api, plane.home, "scheduler-0", "scheduler", scheduler, volumes=volumes)
    running_pod(plane.api, plane.home, "etcd-0", "etcd", member.address)
    pods = plane.pod("orders-0"), plane.pod("orders-1")
    first, second = [
        await plane.sidecar(*pair, old_root) for pair in zip(pods, (a, b), strict=True)
    ]
    peer, orders = await listening(plane, first.files), Identity(plane.shop, "orders")
    stolen = TlsFiles(plane.directory / "crt", plane.directory / "key", first.files.ca)
    stolen.cert.write_bytes(first.files.cert.read_bytes())
    stolen.key.write_bytes(first.files.key.read_bytes())

    async def etcd_answers():
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while True:
                try:
                    return await kv.range(b"key")
                except Unavailable:
                    await asyncio.sleep(0.05)

    async def every_link_works():
        assert await reaches(second.files, peer, orders) == b"hello"
        assert await reaches(second.files, scheduler, SCHEDULER) == b"hello"
        assert await reaches(scheduler_files, peer, orders) == b"hello"
        await etcd_answers()

    def evicted():
        return plane.api.request("GET", f"{plane.core}/pods/etcd-0")[0] == 404

    async def restart_etcd_once_evicted():
        await plane.check_until([a, b], evicted)
        member.kill()
        plane.mount(ETCD_SECRET)
        member.start()
        await etcd_answers()
        running_pod(plane.api, plane.home, "etcd-0", "etcd", member.address)
        await every_link_works()

    def bring_the_schedulers_secrets():
        plane.mount(SCHEDULER_SECRET), plane.mount(ETCD_CLIENT_SECRET)

    await every_link_works()
    plane.ask()
    await plane.held_up([a], Step.TRUSTING, "The operator b has not reported")
    await plane.held_up([a, b], Step.TRUSTING, "scheduler-0 has yet to get its changed Secret")
    plane.mount(SCHEDULER_SECRET)
    await plane.held_up([a, b], Step.TRUSTING, "scheduler-0 has yet to get its changed Secret")
    await every_link_works()
    assert not evicted()
    bring_the_schedulers_secrets()
    plane.mount(ETCD_SECRET)  # The file is new, and etcd goes on with the old roots.
    await restart_etcd_once_evicted()

    await b.stop()
    b = await plane.operator("b", b.port)
    await plane.check_until([a, b], lambda: plane.stored().step == Step.SIGNING)
    await plane.held_up([a, b], Step.SIGNING, "etcd-0 has yet to get its changed Secret")
    await every_link_works()
    bring_the_schedulers_secrets()
    plane.mount(ETCD_SECRET)
    await plane.check_until([a, b], lambda: plane.stored().step == Step.RETIRING)
    await every_link_works()

    await plane.held_up([a, b], Step.RETIRING, "etcd-0 has yet to restart")
    bring_the_schedulers_secrets()
    await restart_etcd_once_evicted()
    await plane.check_until([a, b], lambda: "Done" in plane.progress())
    await every_link_works()

    new = plane.stored()
    assert REQUEST not in plane.secret(CA_SECRET)["metadata"].get("annotations", {})
    assert not {old.mesh.signer.pem, old.etcd.signer.pem} & {new.mesh.bundle, new.etcd.bundle}
    assert not {old.files()["mesh.key"], old.files()["etcd.key"]} & set(new.files().values())
    assert first.files.ca.read_bytes() == new.mesh.bundle == new.mesh.signer.pem
    assert retired_roots_file(first.files).read_bytes() == old_root
    for address, expected in (scheduler, SCHEDULER), (peer, orders):
        with pytest.raises(Unreachable):
            await reaches_trusting(stolen, old_root + new.mesh.bundle, address, expected)
    with pytest.raises(Refused, match="Only Perdure's operator"):
        await reaches(first.files, scheduler, SCHEDULER, control.FORGET)


def test_a_member_of_etcd_that_has_no_pod_counts_as_not_ready():
    spec = pod_of(render(IMAGE)["StatefulSet/perdure-etcd"])

    def members(*states):
        return [
            {"metadata": {"name": f"perdure-etcd-{number}"}, "spec": spec}
            | {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}}
            for number, ready in enumerate(states)
        ]

    assert unready_members(members(True, True, True)) == []
    assert unready_members(members(True, False, True)) == ["perdure-etcd-1"]
    assert unready_members(members(True, True)) == ["perdure-etcd-2"]


async def reaches_trusting(files, roots, address, expect):
    replace_private_file(ca := files.cert.with_name("both.crt"), roots)
    return await reaches(replace(files, ca=ca), address, expect)


async def test_sidecars_hold_it_up_by_name_and_old_pods_still_find_the_operator(plane, monkeypatch):
    operator = await plane.operator("a")
    first_root = operator.pki.trust_bundle
    make_pod(plane.api, plane.shop, "not-started", injected=True)
    cut_off, released = plane.pod("cut-off"), plane.pod("released")
    link = (await plane.sidecar(released, operator, first_root)).link
    request = link._request

    def as_the_first_release():
        (sent := request()).ClearField("installed")
        return sent

    monkeypatch.setattr(link, "_request", as_the_first_release)
    plane.ask("soon")
    await plane.held_up([operator], None, "Nothing was replaced")
    plane.ask()
    await plane.held_up([operator], Step.TRUSTING, "/released is of an earlier release")
    assert f"{plane.shop}/cut-off has not confirmed" in plane.progress()
    assert "not-started" not in plane.progress()
    await link.close()

    for _ in range(2):
        plane.ask("force")
        await plane.check_until([operator], lambda: "Done" in plane.progress())
        await plane.check_until([operator], lambda: plane.stored().step is None)
        await operator.check()
    # Its spec holds only a root that is two replacements old.
    sidecar = await plane.sidecar(cut_off, operator, first_root)
    assert first_root not in sidecar.files.ca.read_bytes()
    retired = retired_roots_file(sidecar.files)
    assert retired.read_bytes().count(b"BEGIN CERTIFICATE") == 2

    emptied = {"data": {"retired.crt": None}}
    assert plane.api.request("PATCH", f"{plane.core}/secrets/{CA_SECRET}", emptied)[0] == 200
    await operator.pki.refresh()
    await until(lambda: not retired.read_bytes())
