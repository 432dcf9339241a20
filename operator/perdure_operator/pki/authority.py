"""Certificate authorities and what they sign. The caller always passes in the time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from perdure.transport.tls import key_pem

SERVER = ExtendedKeyUsageOID.SERVER_AUTH
CLIENT = ExtendedKeyUsageOID.CLIENT_AUTH

_PEM = serialization.Encoding.PEM
_AUTHORITY_LIFETIME = timedelta(days=30 * 365)
_AUTHORITY_BACKDATING = timedelta(days=1)
_CLOCK_SKEW = timedelta(minutes=5)
_UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True, slots=True)
class Subject:
    """The names and key usages that `Authority.sign` puts in a certificate. `Pki` chooses them."""

    common_name: str
    names: Sequence[x509.GeneralName]
    usages: Sequence[x509.ObjectIdentifier]


@dataclass(frozen=True, slots=True, repr=False)
class Authority:
    """A certificate authority with its private key, which `Pki` signs certificates with.

    `load` accepts only an unexpired CA certificate with its own key. The `repr` never shows the
    key.
    """

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls, common_name: str, now: datetime) -> Self:
        return cls._named(_name(common_name), now)

    @classmethod
    def _named(cls, name: x509.Name, now: datetime) -> Self:
        key = new_key()
        builder = (
            _builder(name, key.public_key(), now - _AUTHORITY_BACKDATING, is_authority=True)
            .issuer_name(name)
            .not_valid_after(now + _AUTHORITY_LIFETIME)
        )
        return cls(builder.sign(key, hashes.SHA256()), key)

    def successor(self, now: datetime) -> Self:
        """A root may have no intermediate below it, unless that has the root's own name."""
        return self._named(self.certificate.subject, now)

    def endorse(self, successor: "Authority") -> bytes:
        """The intermediate certificate that leads from this root to what its successor signs."""
        root = successor.certificate
        builder = (
            _builder(root.subject, root.public_key(), root.not_valid_before_utc, is_authority=True)
            .issuer_name(self.certificate.subject)
            .not_valid_after(root.not_valid_after_utc)
            .add_extension(self._identifier, critical=False)
        )
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)

    @classmethod
    def load(cls, certificate_pem: bytes, private_pem: bytes, now: datetime) -> Self:
        """Raises `ValueError`, whose message quotes neither."""
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            key = serialization.load_pem_private_key(private_pem, password=None)
        except _UNREADABLE:
            raise ValueError("are not a PEM certificate and a PEM key") from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("do not hold an elliptic curve key")
        if key.public_key() != certificate.public_key():
            raise ValueError("do not belong together")
        if not _is_authority(certificate):
            raise ValueError("are not those of a certificate authority")
        if now >= certificate.not_valid_after_utc:
            raise ValueError(f"expired on {certificate.not_valid_after_utc:%F}")
        return cls(certificate, key)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def created(self) -> datetime:
        return self.certificate.not_valid_before_utc + _AUTHORITY_BACKDATING

    @property
    def _identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())

    def sign(
        self,
        subject: Subject,
        public_key: CertificatePublicKeyTypes,
        now: datetime,
        lifetime: timedelta,
    ) -> bytes:
        # Backdated for slower clocks, but never so far that it is due for renewal at once.
        start = now - min(_CLOCK_SKEW, lifetime / 4)
        builder = (
            _builder(_name(subject.common_name), public_key, start, is_authority=False)
            .issuer_name(self.certificate.subject)
            .not_valid_after(now + lifetime)
            .add_extension(self._identifier, critical=False)
            .add_extension(x509.SubjectAlternativeName(subject.names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(subject.usages), critical=False)
        )
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)

    def issue_files(self, subject: Subject, now: datetime, lifetime: timedelta) -> dict[str, bytes]:
        """A TLS Secret's certificate, with a new key."""
        key = new_key()
        certificate = self.sign(subject, key.public_key(), now, lifetime)
        return {"tls.crt": certificate, "tls.key": key_pem(key)}

    def issued(self, certificate_pem: bytes) -> bool:
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            certificate.verify_directly_issued_by(self.certificate)
        except (*_UNREADABLE, InvalidSignature):
            return False
        return True

    def leaf_in(self, files: Mapping[str, bytes]) -> x509.Certificate | None:
        """The certificate in a TLS Secret, if it has its key and is from this authority."""
        try:
            certificate = x509.load_pem_x509_certificate(files["tls.crt"])
            key = serialization.load_pem_private_key(files["tls.key"], password=None)
        except (*_UNREADABLE, KeyError):
            return None
        is_pair = key.public_key() == certificate.public_key()
        return certificate if is_pair and self.issued(files["tls.crt"]) else None


def pems_in(text: bytes) -> list[bytes]:
    """Each certificate on its own. Raises `ValueError`."""
    try:
        found = x509.load_pem_x509_certificates(text) if text.strip() else []
    except x509.InvalidVersion as error:
        raise ValueError(str(error)) from None
    return [certificate.public_bytes(_PEM) for certificate in found]


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def half_life(certificate: x509.Certificate) -> datetime:
    start = certificate.not_valid_before_utc
    return start + (certificate.not_valid_after_utc - start) / 2


def names_in(certificate: x509.Certificate) -> list[x509.GeneralName]:
    return [
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]


def _is_authority(certificate: x509.Certificate) -> bool:
    values = (extension.value for extension in certificate.extensions)
    return any(isinstance(value, x509.BasicConstraints) and value.ca for value in values)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(
    name: x509.Name, public_key: CertificatePublicKeyTypes, start: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )
