"""A throwaway authority for the internal links.

A certificate must hold the URI `spiffe://<trust domain>/ns/<namespace>/<app id>` and the DNS name
`<app id>.<namespace>.perdure.internal`; a scheduler's holds
`spiffe://<trust domain>/ns/perdure.system/scheduler` and `scheduler.perdure.internal`. It must be
fit for both servers and clients. `perdure.transport.tls` has the full rules.
"""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from perdure.transport.tls import TlsFiles

PEM = serialization.Encoding.PEM
BOTH_USAGES = (ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH)


class Authority:
    """Writes its files in `directory`. With a `parent`, it is an intermediate."""

    def __init__(self, directory, parent=None):
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=authority {x509.random_serial_number()}")
        self._issued = 0
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        pem = (parent or self)._sign(self._name, self._key, [constraints], days=(-30, 30))
        self._intermediates = pem + parent._intermediates if parent else b""
        self.ca = parent.ca if parent else directory / "ca.crt"
        if not parent:
            self.ca.write_bytes(pem)

    def issue(self, identity, *, uris=None, hosts=None, days=(-1, 7), usages=BOTH_USAGES, key=None):
        """Returns `TlsFiles`. The options are for making certificates that are wrong."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        uris = [identity.uri("example.test")] if uris is None else uris
        hosts = [identity.dns_name] if hosts is None else hosts
        names = [*map(x509.UniformResourceIdentifier, uris), *map(x509.DNSName, hosts)]
        extensions = [x509.SubjectAlternativeName(names), x509.ExtendedKeyUsage(usages)]
        pem = self._sign(x509.Name.from_rfc4514_string("CN=perdure"), key, extensions, days)
        self._issued += 1
        stem = self._directory / str(self._issued)
        files = TlsFiles(stem.with_suffix(".crt"), stem.with_suffix(".key"), self.ca)
        files.cert.write_bytes(pem + self._intermediates)
        files.key.touch(mode=0o600)
        files.key.write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return files

    def _sign(self, subject, key, extensions, days):
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now + timedelta(days=days[0]))
            .not_valid_after(now + timedelta(days=days[1]))
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)
