"""Certificate files for mutual TLS.

All three files are PEM. A process's certificate must hold:

- exactly one `spiffe://` URI among its subject alternative names:
  `spiffe://<trust domain>/ns/<namespace>/<app id>` for a sidecar, and
  `spiffe://<trust domain>/ns/perdure.system/scheduler` for a scheduler. Servers read it.
- the DNS name `<app id>.<namespace>.perdure.internal`, or `scheduler.perdure.internal`. Clients
  check it, in place of the address. A name that is not a lower-case DNS label is spelled as a
  digest (`Identity.dns_name`); the error for a certificate without the name spells it out.
- no other name under `perdure.internal`, and no wildcard.
- both `serverAuth` and `clientAuth`, if it lists extended key usages at all.
- an RSA, P-256 or P-384 key, whose file has no passphrase.

Intermediates follow the certificate in its file. The CA file may hold several roots, which is how
one is replaced. Whoever they sign is trusted, whatever the trust domain: use a CA of their own.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from perdure.transport.identity import Identity

log = logging.getLogger(__name__)

T = TypeVar("T")

_PEM = serialization.Encoding.PEM
_MAX_FILE_BYTES = 1024 * 1024


class BadCertificate(Exception):
    """A certificate, key or CA file cannot be used. The message names the file, cause and remedy.

    `load` raises it. A process that is starting exits, and one that runs keeps its last good files.
    """


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """The paths of a process's certificate, key and trusted CAs, which `load` reads and checks."""

    cert: Path
    key: Path
    ca: Path


@dataclass(frozen=True, slots=True, repr=False)
class ServedCertificate:
    """What a gRPC server needs for a handshake, as PEM. Its `repr` never shows the key.

    `roots` are the CAs that clients are checked against, or None if clients are not checked.
    """

    chain: bytes
    key: bytes
    roots: bytes | None


@dataclass(frozen=True, slots=True, repr=False)
class Credentials(ServedCertificate):
    """The contents of `TlsFiles` that passed every check, for the transport's server and client."""

    roots: bytes
    identity: Identity
    expiry: datetime


def identity_among(names: Iterable[str]) -> Identity | None:
    uris = [name for name in names if name.startswith("spiffe://")]
    return Identity.from_uri(uris[0]) if len(uris) == 1 else None


def load(files: TlsFiles, identity: Identity | None = None) -> Credentials:
    """Raises `BadCertificate` for files that a peer would reject, or that name someone else."""
    chain = _read(files.cert, "a PEM certificate", x509.load_pem_x509_certificates)
    roots = _read(files.ca, "a PEM CA certificate", x509.load_pem_x509_certificates)
    key = _read(files.key, "a PEM private key without a passphrase", _parse_key)
    _check_key(files, chain[0], key)
    _check_chain(files, chain, roots)
    _check_usage(files.cert, chain[0])
    return Credentials(
        identity=_check_names(files.cert, chain[0], identity),
        chain=b"".join(certificate.public_bytes(_PEM) for certificate in chain),
        key=key_pem(key),
        roots=b"".join(root.public_bytes(_PEM) for root in roots),
        expiry=chain[0].not_valid_after_utc,
    )


def read_retired_roots(path: Path) -> tuple[x509.Certificate, ...]:
    """The CAs that only verify signed history. The file may be empty. Raises `BadCertificate`."""
    return _read(
        path,
        "a PEM CA certificate",
        lambda pem: tuple(x509.load_pem_x509_certificates(pem)) if pem.strip() else (),
    )


class WatchedFiles:
    """Gives the transport the latest usable contents of certificate files that may be replaced.

    If new files are unusable or name another identity, it warns and keeps the previous ones. It is
    safe to call from any thread, because gRPC asks from threads of its own.
    """

    def __init__(self, files: TlsFiles, identity: Identity | None) -> None:
        self.files = files
        self._lock = threading.Lock()
        self._stamps = self._stat()
        self._credentials = load(files, identity)
        self._last_error = ""

    def current(self) -> Credentials:
        with self._lock:
            stamps = self._stat()
            # Files that were refused may only have been early: not valid yet by this clock.
            if stamps != self._stamps or self._last_error:
                self._stamps = stamps
                self._reload()
            return self._credentials

    def _reload(self) -> None:
        try:
            self._credentials = load(self.files, self._credentials.identity)
        except BadCertificate as error:
            # The three files are not replaced in one step, so this is often temporary.
            if str(error) != self._last_error:
                log.warning("keeping the previous certificate: %s", error)
            self._last_error = str(error)
        else:
            self._last_error = ""
            log.info("loaded a new certificate", extra={"path": str(self.files.cert)})

    def _stat(self) -> list[tuple[int, int, int]]:
        stamps = []
        for path in (self.files.cert, self.files.key, self.files.ca):
            with suppress(OSError):
                status = path.stat()
                stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        return stamps


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _parse_key(pem: bytes) -> PrivateKeyTypes:
    return serialization.load_pem_private_key(pem, password=None)


def _read(path: Path, expected: str, parse: Callable[[bytes], T]) -> T:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return parse(file.read(_MAX_FILE_BYTES).encode())
    except OSError as error:
        raise BadCertificate(
            f"Cannot read {path}: {error.strerror}. Give the path of {expected}."
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise BadCertificate(f"{path} is not {expected}. Give the path of one.") from None


def _check_key(files: TlsFiles, certificate: x509.Certificate, key: PrivateKeyTypes) -> None:
    if key.public_key() != certificate.public_key():
        raise BadCertificate(
            f"{files.key} is not the key of the first certificate in {files.cert}. "
            "Give a certificate and the key it was issued for."
        )
    curve = key.curve.name if isinstance(key, ec.EllipticCurvePrivateKey) else None
    if not isinstance(key, rsa.RSAPrivateKey) and curve not in ("secp256r1", "secp384r1"):
        raise BadCertificate(
            f"gRPC cannot use the kind of key in {files.key}. Use an RSA, P-256 or P-384 key."
        )


def _check_chain(
    files: TlsFiles, chain: list[x509.Certificate], roots: list[x509.Certificate]
) -> None:
    """This only gives a clear error at start-up. The TLS handshake decides what peers trust."""
    for position, certificate in enumerate(chain):
        _check_dates(files.cert, certificate)
        if issuers := [root for root in roots if issued_by(certificate, root)]:
            _check_dates(files.ca, max(issuers, key=lambda root: root.not_valid_after_utc))
            return
        if not any(issued_by(certificate, issuer) for issuer in chain[position + 1 :]):
            break
    raise BadCertificate(
        f"{files.cert} was not issued by a CA in {files.ca}. Give the CA that issued it, and put "
        "any intermediate certificates after it in its file."
    )


def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _check_dates(path: Path, certificate: x509.Certificate) -> None:
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        raise BadCertificate(expired(path, certificate.not_valid_after_utc))
    if now < certificate.not_valid_before_utc:
        raise BadCertificate(
            f"{path} is not valid until {certificate.not_valid_before_utc:%F %T} UTC. "
            "Check this host's clock."
        )


def expired(path: Path, expiry: datetime) -> str:
    return f"{path} expired at {expiry:%F %T} UTC. Replace it with a new certificate."


def _check_usage(path: Path, certificate: x509.Certificate) -> None:
    with suppress(x509.ExtensionNotFound):
        usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if not {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH} <= set(usages):
            raise BadCertificate(
                f"{path} does not allow both serverAuth and clientAuth. Issue it with both "
                "extended key usages."
            )


def _check_names(path: Path, certificate: x509.Certificate, expected: Identity | None) -> Identity:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        names = x509.SubjectAlternativeName([])
    identity = identity_among(names.get_values_for_type(x509.UniformResourceIdentifier))
    if identity is None:
        wanted = "spiffe://<trust domain>/ns/<namespace>/<app id>"
        raise BadCertificate(
            f"{path} names no identity. Issue it with exactly one URI like "
            f"{expected.uri('<trust domain>') if expected else wanted} among its subject "
            "alternative names."
        )
    if expected and identity != expected:
        raise BadCertificate(
            f"{path} is the certificate of {identity}, but this process is {expected}. "
            f"Give it one for {expected.uri('<trust domain>')}."
        )
    hosts = [host.lower() for host in names.get_values_for_type(x509.DNSName)]
    ours = [host for host in hosts if host.endswith(".perdure.internal") or "*" in host]
    if ours != [identity.dns_name]:
        raise BadCertificate(
            f"{path} must have the DNS name {identity.dns_name} among its subject alternative "
            "names, no other under perdure.internal, and no wildcard. Issue it again."
        )
    return identity
