"""The certificates for etcd, which may be renewed while the scheduler runs."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, repr=False)
class EtcdTls:
    """The PEM texts with which `EtcdKeyValue` connects, which never appear in a `repr`.

    With no `ca`, the system's authorities are trusted.
    """

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


class EtcdTlsFiles:
    """The etcd certificate files, which `EtcdKeyValue` reads again when a call fails.

    The constructor raises `ValueError` if they are unusable. After that, `current` returns the last
    contents that were usable.
    """

    def __init__(self, ca: Path | None, cert: Path | None, key: Path | None) -> None:
        self._paths = ca, cert, key
        self._check()
        self._tls = self._read()
        self._last_error = ""

    def current(self) -> EtcdTls:
        try:
            if (tls := self._read()) != self._tls:
                self._check()
                self._tls, self._last_error = tls, ""
                log.info("loaded new certificates for etcd")
        except (OSError, ValueError) as error:
            # The files are not replaced in one step, so this often passes by itself.
            if str(error) != self._last_error:
                log.warning("keeping the previous certificates for etcd: %s", error)
            self._last_error = str(error)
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
