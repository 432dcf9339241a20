"""Signs bytes with the sidecar's key, and checks which app signed them."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from perdure.clock import Clock
from perdure.transport import Identity, tls
from perdure.wire import state_pb2 as st

log = logging.getLogger(__name__)

FORMAT = 1
RELOAD_INTERVAL_SECONDS = 1.0
MAX_CHAIN_LENGTH = 8

_ECDSA = ec.ECDSA(hashes.SHA256())
_PSS = (padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256())
_MALFORMED = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class BadSignature(Exception):
    """`Signer.verify` refuses a signature. The message is a clause that says why."""


class UntrustedSigner(BadSignature):
    """The signature may be true, but no CA that this sidecar knows issued its certificate."""


class Signer:
    """Signs with the sidecar's current certificate, and verifies what any sidecar has signed.

    It follows the certificate files as they are replaced. A signature is judged by the roots of
    today and the retired ones, and never by dates: whoever holds a key chooses the time that it
    signs, so a date would keep out no forger, and would make true history fail. `purpose` keeps
    a signature that was made for one use from passing for another.
    """

    def __init__(
        self, files: tls.TlsFiles, retired: Path | None, identity: Identity, clock: Clock
    ) -> None:
        """Raises `BadCertificate` if the files cannot be used."""
        self.identity = identity
        self._clock = clock
        self._files = tls.WatchedFiles(files, identity)
        self._retired_file = retired
        self._retired = tls.read_retired_roots(retired) if retired else ()
        self._last_error = ""
        self._credentials: tls.Credentials | None = None
        self._reload()

    def sign(self, purpose: str, data: bytes) -> st.Signature:
        if self._clock.monotonic() >= self._reload_at:
            self._reload()
        now = self._clock.now()
        signed, key = _signed_bytes(purpose, now, data), self._key
        value = (
            key.sign(signed, *_PSS)
            if isinstance(key, rsa.RSAPrivateKey)
            else key.sign(signed, _ECDSA)
        )
        return st.Signature(format=FORMAT, certificates=self._chain, signed_at=now, value=value)

    def verify(self, purpose: str, data: bytes, signature: st.Signature, by: Identity) -> None:
        """Raises `BadSignature` unless a sidecar of the app `by` signed `data` for `purpose`."""
        if signature.format != FORMAT:
            raise BadSignature(
                f"its signature is in format {signature.format}, and this release of Perdure "
                f"reads format {FORMAT}"
            )
        if self._clock.monotonic() >= self._reload_at:
            self._reload()
        chain = tuple(signature.certificates)
        try:
            leaf, identity = _certified(chain, self._roots)
        except UntrustedSigner:
            self._reload()  # Another replica may have been given a new CA a moment earlier.
            leaf, identity = _certified(chain, self._roots)
        if identity != by:
            raise BadSignature(f"it was not signed by a sidecar of {by}")
        signed, key = _signed_bytes(purpose, signature.signed_at, data), leaf.public_key()
        try:
            if isinstance(key, rsa.RSAPublicKey):
                key.verify(signature.value, signed, *_PSS)
            elif isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature.value, signed, _ECDSA)
            else:
                raise InvalidSignature
        except InvalidSignature:
            raise BadSignature("its signature does not match it") from None

    def _reload(self) -> None:
        self._reload_at = self._clock.monotonic() + RELOAD_INTERVAL_SECONDS
        credentials = self._files.current()
        if credentials is not self._credentials:
            key = serialization.load_pem_private_key(credentials.key, password=None)
            assert isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey)
            self._credentials, self._key = credentials, key
            self._chain = _der(x509.load_pem_x509_certificates(credentials.chain))
            self._current_roots = _der(x509.load_pem_x509_certificates(credentials.roots))
        try:
            if self._retired_file:
                self._retired = tls.read_retired_roots(self._retired_file)
            self._last_error = ""
        except tls.BadCertificate as error:
            if str(error) != self._last_error:
                log.warning("keeping the previous retired roots: %s", error)
            self._last_error = str(error)
        self._roots = self._current_roots + _der(self._retired)


def _signed_bytes(purpose: str, at: int, data: bytes) -> bytes:
    return b"perdure %d %b %d\0%b" % (FORMAT, purpose.encode(), at, data)


def _der(certificates: Sequence[x509.Certificate]) -> tuple[bytes, ...]:
    return tuple(each.public_bytes(serialization.Encoding.DER) for each in certificates)


@lru_cache(maxsize=1024)
def _certified(
    chain: tuple[bytes, ...], roots: tuple[bytes, ...]
) -> tuple[x509.Certificate, Identity | None]:
    """The first certificate and whom it names, if the chain leads to one of the roots."""
    try:
        if not 0 < len(chain) <= MAX_CHAIN_LENGTH:
            raise ValueError
        certificates = [x509.load_der_x509_certificate(each) for each in chain]
        if not _leads_to(certificates, [x509.load_der_x509_certificate(each) for each in roots]):
            raise UntrustedSigner("no CA that this sidecar trusts issued its signer's certificate")
        names = certificates[0].extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except (*_MALFORMED, x509.ExtensionNotFound):
        raise BadSignature("its signer's certificate cannot be read") from None
    uris = names.value.get_values_for_type(x509.UniformResourceIdentifier)
    return certificates[0], tls.identity_among(uris)


def _leads_to(chain: list[x509.Certificate], roots: list[x509.Certificate]) -> bool:
    certificate = chain[0]
    for below in range(len(chain)):
        if any(tls.issued_by(certificate, root) for root in roots):
            return True
        issuers = (c for c in chain[1:] if tls.issued_by(certificate, c) and _may_issue(c, below))
        if (issuer := next(issuers, None)) is None:
            break
        certificate = issuer
    return False


def _may_issue(certificate: x509.Certificate, cas_below: int) -> bool:
    """Without this check, one app could use its own certificate to issue another app's."""
    limits = certificate.extensions.get_extension_for_class(x509.BasicConstraints).value
    return limits.ca and (limits.path_length is None or cas_below <= limits.path_length)
