"""The sidecar's private key, and the files from which its transport reads its certificate."""

from collections.abc import Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure.files import replace_private_file
from perdure.transport.tls import TlsFiles, key_pem
from perdure.wire import operator_pb2 as wire
from perdure_sidecar.options import BadOption

TRUST_ANCHORS = "PERDURE_TRUST_ANCHORS"


def retired_roots_file(files: TlsFiles) -> Path:
    return files.ca.with_name("retired-ca.crt")


class PodCredentials:
    """Generates a pod's private key, and writes the certificates that `OperatorLink` receives.

    One key lasts as long as the process and each file is replaced atomically, so the transport
    never reads a certificate that does not match the key.
    """

    def __init__(self, files: TlsFiles, environ: Mapping[str, str]) -> None:
        self._files = files
        self.roots = environ.get(TRUST_ANCHORS, "").encode(errors="replace")
        """What the operator's certificate is checked against."""
        self.generation = ""
        """Tells the operator which step of replacing its authority these files are from."""
        try:
            x509.load_pem_x509_certificates(self.roots)
        except ValueError:
            raise BadOption(
                f"{TRUST_ANCHORS} holds no PEM certificate, so the operator cannot be recognised. "
                'Let the operator add the sidecar, by annotating the pod dapr.io/enabled: "true".'
            ) from None
        key = ec.generate_private_key(ec.SECP256R1())
        self.public_key = key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        try:
            files.cert.unlink(missing_ok=True)  # An earlier container left it, for another key.
            replace_private_file(files.key, key_pem(key))
        except OSError as error:
            raise BadOption(
                f"Cannot write to {files.key.parent}: {error.strerror}. Mount an in-memory "
                "emptyDir there."
            ) from None

    def install(self, certificate: wire.Certificate) -> None:
        # Roots first: while a CA is being replaced, only the new bundle covers both certificates.
        replace_private_file(retired_roots_file(self._files), certificate.retired_roots)
        replace_private_file(self._files.ca, certificate.trust_bundle)
        replace_private_file(self._files.cert, certificate.chain)
        self.roots, self.generation = certificate.trust_bundle, certificate.generation
