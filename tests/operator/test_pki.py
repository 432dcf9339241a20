"""The authorities and their Secrets, on a real API server."""

import asyncio
import ssl
from base64 import b64decode, b64encode
from dataclasses import replace
from datetime import timedelta

import pytest
from cryptography import x509

from perdure.clock import SystemClock
from perdure.instants import after
from perdure.transport import tls
from perdure.transport.identity import SCHEDULER, Identity
from perdure.transport.tls import key_pem
from perdure_operator.kube import connect
from perdure_operator.pki.authority import names_in, new_key
from perdure_operator.pki.keeper import (
    ETCD_CLIENT_SECRET,
    ETCD_SECRET,
    SCHEDULER_SECRET,
    Pki,
)
from perdure_operator.pki.stored import CA_SECRET, DamagedAuthority
from perdure_operator.settings import OperatorSettings

pytestmark = pytest.mark.xdist_group("kubernetes")

LEAVES = (SCHEDULER_SECRET, ETCD_CLIENT_SECRET, ETCD_SECRET)


class AdjustableClock(SystemClock):
    days = 0

    def now(self):
        return after(super().now(), self.days * 86400)


class ControlPlane:
    def __init__(self, api_server, kube, directory):
        self._server, self._kube, self._directory = api_server, kube, directory
        self.settings = OperatorSettings(namespace=api_server.namespace())
        self.clock = AdjustableClock()
        self._secrets = f"/api/v1/namespaces/{self.settings.namespace}/secrets"
        self._replicas = 0

    async def replica(self, **changes):
        self._replicas += 1
        directory = self._directory / f"replica-{self._replicas}"
        pki = Pki(self._kube, replace(self.settings, work_dir=directory, **changes), self.clock)
        await pki.start()
        return pki

    def secrets(self):
        items = self._server.request("GET", self._secrets)[1]["items"]
        return {secret["metadata"]["name"]: secret for secret in items}

    def change(self, name, key, content):
        patch = {"data": {key: content and b64encode(content).decode()}}
        assert self._server.request("PATCH", f"{self._secrets}/{name}", patch)[0] == 200

    def delete(self, name):
        assert self._server.request("DELETE", f"{self._secrets}/{name}")[0] == 200

    def mount(self, name):
        directory = self._directory / name
        directory.mkdir(exist_ok=True)
        for key, text in self.secrets()[name]["data"].items():
            (directory / key).write_bytes(b64decode(text))
        return tls.TlsFiles(directory / "tls.crt", directory / "tls.key", directory / "ca.crt")


@pytest.fixture
async def plane(api_server, tmp_path):
    async with connect(api_server.kubeconfig) as kube:
        yield ControlPlane(api_server, kube, tmp_path)


def certificate_in(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


async def test_replicas_that_start_together_agree_and_then_write_nothing(plane):
    replicas = await asyncio.gather(*(plane.replica() for _ in range(3)))
    before = plane.secrets()
    assert before.keys() == {CA_SECRET, *LEAVES}
    replicas.append(await plane.replica())
    for replica in replicas:
        await replica.refresh()
        assert replica.trust_bundle == plane.mount(SCHEDULER_SECRET).ca.read_bytes()
    assert plane.secrets() == before


async def test_the_transport_accepts_what_is_issued(plane, tmp_path):
    pki = await plane.replica()
    scheduler = plane.mount(SCHEDULER_SECRET)
    assert tls.load(scheduler).identity == SCHEDULER
    key, identity = new_key(), Identity("n" * 63, "a" * 58)
    files = tls.TlsFiles(tmp_path / "crt", tmp_path / "key", scheduler.ca)
    files.key.write_bytes(key_pem(key))
    files.cert.write_bytes(pki.issue(identity, key.public_key(), timedelta(hours=1)))
    assert tls.load(files).identity == identity
    assert pki.server_files[1].stat().st_mode & 0o077 == 0


async def test_leaves_are_renewed_at_half_their_life_with_weeks_to_spare(plane):
    replicas = [await plane.replica(), await plane.replica()]
    before, old = plane.secrets(), certificate_in(plane.mount(ETCD_SECRET).cert)
    assert old.not_valid_after_utc - old.not_valid_before_utc >= timedelta(days=90)
    plane.clock.days = 44
    await replicas[0].refresh()
    assert plane.secrets() == before

    plane.clock.days = 46
    await asyncio.gather(*(replica.refresh() for replica in replicas))
    renewed = plane.secrets()
    assert {name for name in renewed if renewed[name] != before[name]} == set(LEAVES)
    new = certificate_in(plane.mount(ETCD_SECRET).cert)
    assert (new.not_valid_after_utc - old.not_valid_after_utc).days == 46
    await replicas[1].refresh()
    assert plane.secrets() == renewed


async def test_a_deleted_or_corrupt_leaf_is_issued_again(plane):
    pki = await plane.replica()
    plane.delete(ETCD_SECRET)
    plane.change(SCHEDULER_SECRET, "tls.key", key_pem(new_key()))
    plane.change(ETCD_CLIENT_SECRET, "tls.crt", b"nonsense")
    await pki.refresh()
    assert tls.load(plane.mount(SCHEDULER_SECRET)).identity == SCHEDULER
    for files in map(plane.mount, (ETCD_SECRET, ETCD_CLIENT_SECRET)):
        certificate_in(files.cert).verify_directly_issued_by(certificate_in(files.ca))


async def test_a_certificate_of_an_unknown_version_is_unreadable_like_any_other(plane):
    pki = await plane.replica()
    files = plane.mount(SCHEDULER_SECRET)
    der = ssl.PEM_cert_to_DER_cert(files.cert.read_text())
    version_3, version_9 = b"\xa0\x03\x02\x01\x02", b"\xa0\x03\x02\x01\x08"
    pem = ssl.DER_cert_to_PEM_cert(der.replace(version_3, version_9, 1)).encode()
    plane.change(SCHEDULER_SECRET, "tls.crt", pem)
    with pytest.raises(tls.BadCertificate):
        tls.load(plane.mount(SCHEDULER_SECRET))
    await pki.refresh()
    assert tls.load(plane.mount(SCHEDULER_SECRET)).identity == SCHEDULER


async def test_an_unexpected_error_with_one_secret_hurts_only_that_one(plane, monkeypatch, caplog):
    pki = await plane.replica()
    plane.delete(ETCD_SECRET)
    plane.delete(SCHEDULER_SECRET)
    create = pki._kube.create

    async def fails_for_one(kind, namespace, secret):
        if secret["metadata"]["name"] == ETCD_SECRET:
            raise ZeroDivisionError
        return await create(kind, namespace, secret)

    monkeypatch.setattr(pki._kube, "create", fails_for_one)
    await pki.refresh()
    assert SCHEDULER_SECRET in plane.secrets()
    assert f"{ETCD_SECRET}: ZeroDivisionError" in caplog.text


async def test_replicas_with_different_cluster_domains_settle(plane):
    old, new = await plane.replica(), await plane.replica(cluster_domain="example.test")
    settled = plane.secrets()
    await old.refresh()
    await new.refresh()
    assert plane.secrets() == settled
    names = [name.value for name in names_in(certificate_in(plane.mount(ETCD_SECRET).cert))]
    assert f"*.perdure-etcd.{plane.settings.namespace}.svc.example.test" in names


async def test_a_running_replica_puts_back_a_deleted_authority(plane):
    pki = await plane.replica()
    before = plane.secrets()[CA_SECRET]["data"]
    plane.delete(CA_SECRET)
    await pki.refresh()
    assert plane.secrets()[CA_SECRET]["data"] == before


async def test_a_running_replica_follows_an_authority_that_was_replaced(plane):
    old = await plane.replica()
    plane.delete(CA_SECRET)
    new = await plane.replica()
    settled = plane.secrets()
    await old.refresh()
    assert plane.secrets() == settled
    authority = x509.load_pem_x509_certificate(new.trust_bundle)
    certificate_in(old.server_files[0]).verify_directly_issued_by(authority)


@pytest.mark.parametrize(
    ("key", "content", "cause"),
    [
        ("mesh.crt", b"nonsense", "mesh.crt and mesh.key are not a PEM.*backup"),
        ("etcd.key", None, "etcd.crt and etcd.key are not a PEM"),
        ("mesh.key", key_pem(new_key()), "do not belong together"),
        ("format", None, "`format` is missing"),
        ("format", b"3", "has format 3.*newer version"),
        ("step", b"next", "`step` is not one of"),
        ("retired.crt", b"nonsense", "retired.crt is not a list"),
    ],
    ids=["garbled", "missing", "mismatched", "no format", "newer format", "step", "retired"],
)
async def test_a_damaged_authority_is_reported_and_never_replaced(
    plane, caplog, key, content, cause
):
    running = await plane.replica()
    trusted = running.trust_bundle
    plane.change(CA_SECRET, key, content)
    damaged = plane.secrets()
    with pytest.raises(DamagedAuthority, match=f"perdure-ca .*{cause}"):
        await plane.replica()
    await running.refresh()
    assert "cannot renew certificates" in caplog.text
    assert running.trust_bundle == trusted
    assert plane.secrets() == damaged
