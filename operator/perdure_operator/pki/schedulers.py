"""Calls a scheduler's pod, with a certificate that names the operator."""

from datetime import timedelta

from perdure import control
from perdure.files import replace_private_file
from perdure.transport import SCHEDULER, Unreachable
from perdure.transport.grpc import GrpcTransport
from perdure.transport.tls import TlsFiles, key_pem
from perdure_operator import pods
from perdure_operator.kube import Object
from perdure_operator.pki.authority import new_key
from perdure_operator.pki.keeper import Pki
from perdure_operator.settings import OperatorSettings

_LIFETIME = timedelta(hours=1)


class Schedulers:
    """Makes the calls of `perdure.control`, for the CA's replacement and for deleted namespaces.

    They are rare, so each gets a new certificate and a new connection. An answer therefore also
    shows that the scheduler accepts the authority that signs now.
    """

    def __init__(self, pki: Pki, settings: OperatorSettings) -> None:
        self._pki = pki
        directory = settings.work_dir / "control"
        self._files = TlsFiles(directory / "tls.crt", directory / "tls.key", directory / "ca.crt")

    async def call(self, pod: Object, method: str, request: bytes, timeout: float) -> bytes:
        """Raises `TransportError`."""
        if not (found := pods.address_of(pod, "grpc")):
            raise Unreachable("It has not started.")
        host, port = found
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        key = new_key()
        certificate = self._pki.issue(control.OPERATOR, key.public_key(), _LIFETIME)
        replace_private_file(self._files.key, key_pem(key))
        replace_private_file(self._files.ca, self._pki.trust_bundle)
        replace_private_file(self._files.cert, certificate)
        transport = GrpcTransport(self._files)
        try:
            return await transport.call(address, method, request, expect=SCHEDULER, timeout=timeout)
        finally:
            await transport.close()
