"""Keeps the control plane's certificates: two authorities, three Secrets and the webhooks' bundle.

Every replica runs this, with no leader. What is stored is the truth, a write names the version it
replaces, and nothing that is still good is written again, so replicas cannot undo each other.
"""

import asyncio
import logging
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from kubernetes.aio.dynamic import Resource

from perdure.clock import Clock
from perdure.files import replace_private_file
from perdure.instants import SECOND
from perdure.transport.identity import SCHEDULER, Identity
from perdure.transport.tls import ServedCertificate, key_pem
from perdure_operator.kube import (
    MUTATING_WEBHOOKS,
    SECRETS,
    STRATEGIC_PATCH,
    VALIDATING_WEBHOOKS,
    Conflict,
    Kube,
    KubeError,
    Object,
    path_of,
)
from perdure_operator.pki.authority import (
    CLIENT,
    SERVER,
    Subject,
    half_life,
    names_in,
    new_key,
    pems_in,
)
from perdure_operator.pki.stored import (
    CA_SECRET,
    Authorities,
    DamagedAuthority,
    Roots,
    data_of,
    files_in,
)
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

SCHEDULER_SECRET = "perdure-scheduler-tls"
ETCD_CLIENT_SECRET = "perdure-scheduler-etcd-tls"
ETCD_SECRET = "perdure-etcd-tls"
WEBHOOK = "perdure-sidecar-injector"
VALIDATOR = "perdure-validator"
TRUST_DOMAIN = "perdure.internal"
ETCD_CLIENT = Subject("perdure-scheduler", [x509.DNSName("perdure-scheduler")], [CLIENT])

CONTROL_PLANE_LIFETIME = timedelta(days=90)
"""Renewed at half, which leaves 45 days for an operator that is down and for a slow kubelet."""

_BUNDLE_PERIOD = 2.0
"""Seconds between checks of the webhook's bundle. While it is wrong, annotated pods fail."""
_SECRETS_PERIOD = 30.0
_WEBHOOKS = {WEBHOOK: MUTATING_WEBHOOKS, VALIDATOR: VALIDATING_WEBHOOKS}
_LOOPBACK = (x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1")))


class Pki:
    """Holds the cluster's certificate authorities, and issues and renews certificates.

    It keeps the schedulers' and etcd's Secrets, the webhook's CA bundle and the operator's own
    certificate valid, and one that it cannot repair does not hold up the others. Delivery and the
    webhook use it once `start` has returned.
    """

    def __init__(self, kube: Kube, settings: OperatorSettings, clock: Clock) -> None:
        self._kube = kube
        self._settings = settings
        self._clock = clock
        self._authorities: Authorities | None = None
        # One key for the life of the process, so that a renewal replaces a single file in one step.
        self._server_key = new_key()
        self._served = ServedCertificate(b"", key_pem(self._server_key), None)
        self._server_due = datetime.min.replace(tzinfo=UTC)
        self._secrets_due = 0.0
        self._last_problems: list[str] = []
        self._refreshing = asyncio.Lock()
        self.generation = ""
        """Changes with the signer, the trusted roots or the retired ones."""

    @property
    def trust_bundle(self) -> bytes:
        return self._started.mesh.bundle

    @property
    def retired_roots(self) -> bytes:
        return self._started.retired

    @property
    def is_being_replaced(self) -> bool:
        return self._started.step is not None

    @property
    def server_files(self) -> tuple[Path, Path]:
        """The files of `server_certificate`, for the webhook, since `ssl` reads only files."""
        directory = self._settings.work_dir / "tls"
        return directory / "tls.crt", directory / "tls.key"

    def server_certificate(self) -> ServedCertificate:
        """The current certificate and key for the operator's Service."""
        return self._served

    def issue(
        self, identity: Identity, public_key: CertificatePublicKeyTypes, lifetime: timedelta
    ) -> bytes:
        signer = self._started.mesh.signer
        return signer.sign(_subject_of(identity), public_key, self._now(), lifetime)

    async def start(self) -> None:
        """Raises `DamagedAuthority` or `KubeError`. `keep_secrets` retries any other failure."""
        await self._load_authorities()
        replace_private_file(self.server_files[1], self._served.key)
        await self.refresh()

    async def keep_server_certificate(self) -> None:
        """Runs until cancelled. It is a loop of its own so that it never waits for the API."""
        period = min(_BUNDLE_PERIOD, self._settings.certificate_lifetime.total_seconds() / 10)
        while True:
            await asyncio.sleep(period)
            self._renew_server()

    async def keep_secrets(self) -> None:
        """Runs until cancelled, and repairs the Secrets and the webhook's bundle when needed."""
        while True:
            await asyncio.sleep(_BUNDLE_PERIOD)
            if self._clock.monotonic() >= self._secrets_due or await self._bundle_needs_repair():
                await self.refresh()

    async def refresh(self) -> list[str]:
        """Replaces whatever is missing, wrong or past half its lifetime. Returns what it cannot."""
        # One at a time, or an earlier read of the authorities could undo a later one.
        async with self._refreshing:
            return await self._refresh()

    async def _refresh(self) -> list[str]:
        self._renew_server()
        problems = []
        try:
            # A replica that wrote from a stale authority would undo the others' work.
            await self._load_authorities()
        except (KubeError, DamagedAuthority) as error:
            problems.append(str(error))
        else:
            self._renew_server()
            repairs = {leaf[0]: self._renew_secret(*leaf) for leaf in self._leaves()}
            repairs |= {name: self._restore_bundle(kind, name) for name, kind in _WEBHOOKS.items()}
            outcomes = await asyncio.gather(*repairs.values(), return_exceptions=True)
            for name, failure in zip(repairs, outcomes, strict=True):
                if failure is not None:  # Not its repr, which might quote a key.
                    cause = failure if isinstance(failure, KubeError) else type(failure).__name__
                    problems.append(f"{name}: {cause}")
        if problems and problems != self._last_problems:
            log.error("cannot renew certificates, and will keep trying: %s", "; ".join(problems))
        self._last_problems = problems
        self._secrets_due = self._clock.monotonic() + (0 if problems else _SECRETS_PERIOD)
        return problems

    async def _bundle_needs_repair(self) -> bool:
        try:
            return any([await self._bundle_patch(kind, name) for name, kind in _WEBHOOKS.items()])
        except KubeError:
            return True

    async def _load_authorities(self) -> None:
        namespace, known = self._settings.namespace, self._authorities
        while (secret := await self._kube.get(SECRETS, namespace, CA_SECRET)) is None:
            # One that is deleted while we run is put back as it was: every pod still trusts it.
            files = (known or Authorities.create(self._now())).files()
            with suppress(Conflict):
                await self._kube.create(SECRETS, namespace, _secret(CA_SECRET, "Opaque", files))
                log.info("%s the Secret %s", "restored" if known else "created", CA_SECRET)
        self._authorities = read = Authorities.read(secret, self._now())
        self.generation = read.generation
        if known and known.mesh.signer.pem != read.mesh.signer.pem:
            if not any(map(known.mesh.signer.issued, pems_in(read.endorsements))):
                log.warning("The authority has changed. Restart every pod with a sidecar.")
            self._server_due = self._now()

    def _renew_server(self) -> None:
        settings, now = self._settings, self._now()
        if now < self._server_due:
            return
        service = f"perdure-operator.{settings.namespace}.svc"
        hosts = map(x509.DNSName, (service, f"{service}.{settings.cluster_domain}"))
        subject = Subject("perdure-operator", [*hosts, *_LOOPBACK], [SERVER])
        key, lifetime = self._server_key.public_key(), settings.certificate_lifetime
        pem = self._started.mesh.signer.sign(subject, key, now, lifetime)
        replace_private_file(self.server_files[0], pem)
        self._served = replace(self._served, chain=pem + self._started.endorsements)
        self._server_due = half_life(x509.load_pem_x509_certificate(pem))

    def _leaves(self) -> list[tuple[str, Roots, Subject]]:
        service = f"perdure-etcd.{self._settings.namespace}.svc"
        hosts = (f"*.{service}", f"*.{service}.{self._settings.cluster_domain}", service)
        # A member calls its peers from a pod IP that no certificate can name in advance, so etcd
        # needs --peer-skip-client-san-verification. --peer-cert-allowed-cn=perdure-etcd then keeps
        # the scheduler's certificate from passing as a peer's.
        member = Subject("perdure-etcd", [*map(x509.DNSName, hosts), *_LOOPBACK], [SERVER, CLIENT])
        return [
            (SCHEDULER_SECRET, self._started.mesh, _subject_of(SCHEDULER)),
            (ETCD_CLIENT_SECRET, self._started.etcd, ETCD_CLIENT),
            (ETCD_SECRET, self._started.etcd, member),
        ]

    async def _renew_secret(self, name: str, roots: Roots, subject: Subject) -> None:
        namespace = self._settings.namespace
        stored = await self._kube.get(SECRETS, namespace, name)
        files = files_in(stored or {})
        leaf = roots.signer.leaf_in(files) if files.get("ca.crt") == roots.bundle else None
        now = self._now()
        if leaf and now < half_life(leaf):
            held = names_in(leaf)
            missing = [wanted for wanted in subject.names if wanted not in held]
            if not missing:
                return
            if subject.names[0] in held:
                # During an upgrade that changes a name, old and new replicas must both accept it.
                subject = Subject(subject.common_name, [*held, *missing], subject.usages)
        lifetime = max(CONTROL_PLANE_LIFETIME, 2 * self._settings.certificate_lifetime)
        files = roots.signer.issue_files(subject, now, lifetime) | {"ca.crt": roots.bundle}
        fresh = _secret(name, "kubernetes.io/tls", files)
        with suppress(Conflict):  # Another replica was first.
            if stored:
                await self._kube.replace(SECRETS, namespace, name, stored | {"data": fresh["data"]})
            else:
                await self._kube.create(SECRETS, namespace, fresh)
            log.info("issued a certificate", extra={"secret": name})

    async def _bundle_patch(self, kind: Resource, name: str) -> Object | None:
        """Returns None if the bundle is right, or the chart has not created the webhook yet."""
        configuration = await self._kube.get(kind, None, name) or {}
        bundle = b64encode(self.trust_bundle).decode()
        stale = [
            {"name": webhook["name"], "clientConfig": {"caBundle": bundle}}
            for webhook in configuration.get("webhooks") or ()
            if webhook["clientConfig"].get("caBundle") != bundle
        ]
        if not stale:
            return None
        version = configuration["metadata"]["resourceVersion"]
        return {"metadata": {"resourceVersion": version}, "webhooks": stale}

    async def _restore_bundle(self, kind: Resource, name: str) -> None:
        if patch := await self._bundle_patch(kind, name):
            with suppress(Conflict):
                await self._kube.patch(path_of(kind, None, name), patch, STRATEGIC_PATCH)
                log.info("set a webhook's caBundle", extra={"webhook": name})

    @property
    def _started(self) -> Authorities:
        assert self._authorities is not None, "start() comes first"
        return self._authorities

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now() / SECOND, UTC)


def _subject_of(identity: Identity) -> Subject:
    uri = x509.UniformResourceIdentifier(identity.uri(TRUST_DOMAIN))
    return Subject("perdure", [uri, x509.DNSName(identity.dns_name)], [SERVER, CLIENT])


def _secret(name: str, kind: str, files: Mapping[str, bytes]) -> Object:
    return {
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "perdure-operator"}},
        "type": kind,
        "data": data_of(files),
    }
