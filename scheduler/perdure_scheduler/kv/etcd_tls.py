"""The certificates for etcd, which may be renewed while the scheduler runs."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, repr=False)
class EtcdTls:
    """PEM texts. With no `ca` the system's authorities are trusted."""

    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None

    def current(self) -> "EtcdTls":
        return self


class EtcdTlsFiles:
    """The latest contents of the files that were usable. Raises `ValueError` if they are not."""

    def __init__(self, ca: Path | None, cert: Path | None, key: Path | None) -> None:
        self._paths = ca, cert, key
        self._check()
        self._tls = self._read()
        self._complaint = ""

    def current(self) -> EtcdTls:
        try:
            if (tls := self._read()) != self._tls:
                self._check()
                self._tls, self._complaint = tls, ""
                log.info("loaded new certificates for etcd")
        except (OSError, ValueError) as error:
            # The files are not replaced in one step, so this often passes by itself.
            if str(error) != self._complaint:
                log.warning("keeping the previous certificates for etcd: %s", error)
            self._complaint = str(error)
        return self._tls

    def _read(self) -> EtcdTls:
        return EtcdTls(*(path.read_bytes() if path else None for path in self._paths))

    def _check(self) -> None:
        # Given bad files, gRPC would only fail to connect, for ever, and not say why.
        ca, cert, key = self._paths
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            problem = f"{ca} is not a PEM CA certificate."
            if ca:
                context.load_verify_locations(ca)
            problem = (
                f"{cert} and {key} are not a PEM certificate and its key, without a passphrase."
            )
            if cert:
                context.load_cert_chain(cert, key, password="")
        except OSError:
            raise ValueError(problem) from None
