"""Whose signatures a sidecar accepts, through renewals, expiry and a change of CA."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from perdure.transport import Identity, tls
from perdure_cli.run.certificates import issue
from perdure_sidecar.signing.signer import BadSignature, Signer, UntrustedSigner
from tests.support.certificates import Authority

ORDERS, BILLING = Identity("default", "orders"), Identity("default", "billing")
DER = serialization.Encoding.DER


class Clock:
    seconds = 0.0

    def now(self):
        return int(self.seconds * 1e6)

    def monotonic(self):
        return self.seconds


@pytest.mark.parametrize("kind", ["P-256", "P-384", "RSA", "intermediate"])
def test_a_signature_holds_only_for_its_bytes_purpose_time_and_app(tmp_path, kind):
    root = Authority(tmp_path / "root")
    issuer = Authority(tmp_path / "sub", root) if kind == "intermediate" else root
    key = ec.generate_private_key(ec.SECP384R1()) if kind == "P-384" else None
    key = rsa.generate_private_key(65537, 2048) if kind == "RSA" else key
    signature = Signer(issuer.issue(ORDERS, key=key), None, ORDERS, Clock()).sign("a", b"data")
    other = Signer(root.issue(BILLING), None, BILLING, Clock())
    other.verify("a", b"data", signature, ORDERS)
    for purpose, data, by in (
        ("b", b"data", ORDERS),
        ("a", b"date", ORDERS),
        ("a", b"data", BILLING),
        ("a", b"data", Identity("other", "orders")),
    ):
        with pytest.raises(BadSignature):
            other.verify(purpose, data, signature, by)
    signature.signed_at += 1
    with pytest.raises(BadSignature, match="does not match"):
        other.verify("a", b"data", signature, ORDERS)


def test_a_certificate_that_is_no_ca_cannot_vouch_for_another(tmp_path):
    root = Authority(tmp_path)
    files = root.issue(BILLING)
    own = x509.load_pem_x509_certificate(files.cert.read_bytes())
    key, now = serialization.load_pem_private_key(files.key.read_bytes(), None), datetime.now(UTC)
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(ORDERS.uri("a"))])
    issued = x509.CertificateBuilder(
        own.subject, own.subject, key.public_key(), 1, now, now + timedelta(days=1)
    ).add_extension(names, critical=False)
    signer = Signer(files, None, BILLING, Clock())
    signature = signer.sign("a", b"")
    signature.certificates.insert(0, issued.sign(key, hashes.SHA256()).public_bytes(DER))
    with pytest.raises(BadSignature):
        signer.verify("a", b"", signature, ORDERS)


def test_signatures_outlive_their_certificate_and_a_retired_ca(tmp_path):
    old, new, clock = Authority(tmp_path / "old"), Authority(tmp_path / "new"), Clock()
    files, retired = old.issue(ORDERS), tmp_path / "retired.crt"
    retired.write_text("\n")
    signer = Signer(files, retired, ORDERS, clock)
    clock.seconds = (datetime.now(UTC) + timedelta(days=400)).timestamp()
    signature = signer.sign("a", b"")
    signer.verify("a", b"", signature, ORDERS)

    old_root, renewed = old.ca.read_bytes(), new.issue(ORDERS)
    for name in ("cert", "key", "ca"):
        getattr(files, name).write_bytes(getattr(renewed, name).read_bytes())
    clock.seconds += 1
    Signer(renewed, None, ORDERS, clock).verify("a", b"", signer.sign("a", b""), ORDERS)
    with pytest.raises(UntrustedSigner):
        signer.verify("a", b"", signature, ORDERS)
    retired.write_bytes(b"\xef\xbb\xbf" + old_root.replace(b"\n", b"\r\n"))
    signer.verify("a", b"", signature, ORDERS)

    retired.write_text("half of a file")
    clock.seconds += 1
    signer.verify("a", b"", signature, ORDERS)
    with pytest.raises(tls.BadCertificate, match=r"retired\.crt is not a PEM CA"):
        Signer(files, retired, ORDERS, clock)


def test_perdure_run_retires_a_ca_that_it_has_to_replace(tmp_path):
    def signer_of(holders):
        flags = {name: Path(path) for name, [path] in issue(holders, signs=True)[0].items()}
        files = tls.TlsFiles(flags["tls-cert"], flags["tls-key"], flags["tls-ca"])
        return Signer(files, flags["retired-ca"], ORDERS, Clock())

    holders = [(ORDERS, tmp_path / "orders"), (BILLING, tmp_path / "billing")]
    first = signer_of(holders[:1]).sign("a", b"")
    assert signer_of(holders[:1]).sign("a", b"").certificates == first.certificates
    with_another_app = signer_of(holders)
    assert with_another_app.sign("a", b"").certificates != first.certificates
    with_another_app.verify("a", b"", first, ORDERS)
