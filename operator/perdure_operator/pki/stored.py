"""The contents of the Secret that holds the two authorities, and each step of replacing them."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Self

from perdure.transport.tls import key_pem
from perdure_operator.kube import Object
from perdure_operator.pki.authority import Authority, pems_in

CA_SECRET = "perdure-ca"

_FORMAT = 2
"""Written from the first replacement on. Until then it is 1, which the first release reads."""
_MAX_ENDORSEMENTS = 8


class DamagedAuthority(Exception):
    """The Secret with the certificate authorities is unusable, and is never overwritten.

    `Pki` raises it with the cause and the remedy. A starting replica exits, and a running one goes
    on with the authorities that it has.
    """


class Step(StrEnum):
    """The steps of a replacement, in order. Each ends when every part has been seen to take it."""

    TRUSTING = "trusting"
    """Both roots are trusted, and the old one signs."""
    SIGNING = "signing"
    """Both roots are trusted, and the new one signs."""
    RETIRING = "retiring"
    """Only the new root is trusted."""


@dataclass(frozen=True, slots=True, repr=False)
class Roots:
    """One authority and, while it is being replaced, its successor."""

    current: Authority
    successor: Authority | None = None
    step: Step | None = None

    @property
    def signer(self) -> Authority:
        return self.successor if self.successor and self.step != Step.TRUSTING else self.current

    @property
    def trusted(self) -> list[Authority]:
        if self.successor and self.step != Step.RETIRING:
            return [self.current, self.successor]
        return [self.signer]

    @property
    def bundle(self) -> bytes:
        return b"".join(authority.pem for authority in self.trusted)

    def advanced(self, now: datetime) -> "Roots":
        if self.successor is None:
            return Roots(self.current, self.current.successor(now), Step.TRUSTING)
        if self.step == Step.RETIRING:
            return Roots(self.successor)
        return replace(self, step=Step.SIGNING if self.step == Step.TRUSTING else Step.RETIRING)


@dataclass(frozen=True, slots=True, repr=False)
class Authorities:
    """What the Secret holds. `Pki` signs with it, and `Replacement` stores each next step."""

    mesh: Roots
    etcd: Roots
    """Separate, because etcd admits whoever its authority has signed."""
    retired: bytes = b""
    """The mesh's earlier roots. They verify signed history, and no connection."""
    endorsements: bytes = b""
    """Each later root of the mesh as signed by the one before it, newest first.

    A pod's spec holds the roots of the day it was created. These let its sidecar recognise the
    operator after a restart, or after it was cut off, however often they were replaced since.
    """

    @classmethod
    def create(cls, now: datetime) -> Self:
        mesh, etcd = Authority.create("Perdure mesh", now), Authority.create("Perdure etcd", now)
        return cls(Roots(mesh), Roots(etcd))

    @classmethod
    def read(cls, secret: Object, now: datetime) -> Self:
        files = files_in(secret)
        where = f"The Secret {secret['metadata']['namespace']}/{CA_SECRET}"

        def damaged(cause: str) -> DamagedAuthority:
            return DamagedAuthority(
                f"{where} is damaged: {cause}. Restore it from a backup. Or delete it to get new "
                "authorities, and then restart etcd, the schedulers and every pod with a sidecar."
            )

        def authority(name: str) -> Authority:
            certificate, key = f"{name}.crt", f"{name}.key"
            try:
                return Authority.load(files.get(certificate, b""), files.get(key, b""), now)
            except ValueError as error:
                raise damaged(f"{certificate} and {key} {error}") from None

        def roots(name: str) -> Roots:
            return Roots(authority(name), authority(f"new-{name}") if step else None, step)

        def certificates(name: str) -> bytes:
            try:
                return b"".join(pems_in(files.get(name, b"")))
            except ValueError:
                raise damaged(f"{name} is not a list of PEM certificates") from None

        version = files.get("format", b"").strip()
        if not version.isdigit() or len(version) > 9:
            raise damaged("its `format` is missing or is not a number")
        if int(version) > _FORMAT:
            raise DamagedAuthority(
                f"{where} has format {int(version)}, and this operator reads up to {_FORMAT}. "
                "Run the newer version of Perdure that wrote it."
            )
        try:
            step = Step(files["step"].decode()) if "step" in files else None
        except ValueError:
            raise damaged(f"its `step` is not one of {', '.join(Step)}") from None
        lists = certificates("retired.crt"), certificates("endorsements.crt")
        return cls(roots("mesh"), roots("etcd"), *lists)

    @property
    def step(self) -> Step | None:
        return self.mesh.step

    @property
    def generation(self) -> str:
        """Changes with whatever a sidecar is sent about the authority."""
        parts = self.mesh.signer.pem, self.mesh.bundle, self.retired
        return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]

    def advanced(self, now: datetime) -> "Authorities":
        """The next step. With no replacement under way, it is the first step of one."""
        mesh, retired, endorsements = self.mesh.advanced(now), self.retired, self.endorsements
        if mesh.step == Step.SIGNING:
            newest = mesh.current.endorse(mesh.signer)
            endorsements = b"".join([newest, *pems_in(endorsements)][:_MAX_ENDORSEMENTS])
        elif mesh.step == Step.RETIRING:
            retired += mesh.current.pem
        return Authorities(mesh, self.etcd.advanced(now), retired, endorsements)

    def files(self) -> dict[str, bytes]:
        files = {
            "format": b"%d" % (_FORMAT if self.step or self.endorsements else 1),
            "step": (self.step or "").encode(),
            "retired.crt": self.retired,
            "endorsements.crt": self.endorsements,
        }
        for name, roots in ("mesh", self.mesh), ("etcd", self.etcd):
            for stem, authority in (name, roots.current), (f"new-{name}", roots.successor):
                if authority:
                    files |= {f"{stem}.crt": authority.pem, f"{stem}.key": key_pem(authority.key)}
        return {name: content for name, content in files.items() if content}


def data_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {key: b64encode(content).decode() for key, content in files.items()}


def files_in(secret: Object) -> dict[str, bytes]:
    return {key: b64decode(text or "") for key, text in (secret.get("data") or {}).items()}
