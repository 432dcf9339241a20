"""The delivery port's certificate, taken from its files again at every handshake."""

import logging
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import serialization

log = logging.getLogger(__name__)


def server_credentials(certificate_file: Path, key_file: Path) -> grpc.ServerCredentials:
    served = key_file.read_bytes(), certificate_file.read_bytes()

    def renewed() -> Any:
        nonlocal served
        try:
            latest = key, chain = key_file.read_bytes(), certificate_file.read_bytes()
            if latest == served or not _belong_together(key, chain):
                return None
        except (OSError, ValueError) as error:
            log.warning("keeping the previous certificate: %s", error)
            return None
        served = latest
        return grpc.ssl_server_certificate_configuration([served])

    return grpc.dynamic_ssl_server_credentials(
        grpc.ssl_server_certificate_configuration([served]), renewed
    )


def _belong_together(key: bytes, chain: bytes) -> bool:
    """They may not, between the writing of one file and the other."""
    public_key = serialization.load_pem_private_key(key, password=None).public_key()
    return public_key == x509.load_pem_x509_certificate(chain).public_key()
