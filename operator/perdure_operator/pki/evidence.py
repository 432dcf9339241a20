"""Asks the schedulers and etcd's members which roots they trust, and whose certificate they use.

A Secret says only what they will have once the kubelet has brought it, or they have restarted.
"""

import asyncio
import ssl
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from perdure import control
from perdure.files import replace_private_file
from perdure.transport import TransportError, UnknownMethod
from perdure.wire import control_pb2 as wire
from perdure_operator import pods
from perdure_operator.kube import Object
from perdure_operator.pki.authority import Authority
from perdure_operator.pki.keeper import ETCD_CLIENT, ETCD_CLIENT_SECRET
from perdure_operator.pki.schedulers import Schedulers
from perdure_operator.pki.stored import Authorities, Roots

_PROBE_TIMEOUT_SECONDS = 5.0
_WAITS_FOR_KUBELET = (
    "has yet to get its changed Secret from the kubelet, which takes a minute or two"
)


class Lag(NamedTuple):
    """Why a pod has not taken the present step, as the end of a sentence about it."""

    why: str
    needs_restart: bool = False


async def scheduler_lag(pod: Object, wanted: Authorities, schedulers: Schedulers) -> Lag | None:
    try:
        answer = await schedulers.call(pod, control.CERTIFICATES, b"", _PROBE_TIMEOUT_SECONDS)
    except UnknownMethod:
        return Lag("runs an earlier release. Finish upgrading Perdure")
    except TransportError as error:
        return Lag(f"cannot be asked. {str(error).rstrip('.')}")
    loaded = wire.Certificates.FromString(answer)
    links = [(loaded.mesh, wanted.mesh)]
    mounted = {
        volume.get("secret", {}).get("secretName") for volume in pod["spec"].get("volumes", ())
    }
    if ETCD_CLIENT_SECRET in mounted:  # Otherwise etcd and its authority are the user's.
        links.append((loaded.etcd, wanted.etcd))
    if all(has.roots == roots.bundle and roots.signer.issued(has.chain) for has, roots in links):
        return None
    return Lag(_WAITS_FOR_KUBELET)


async def etcd_lag(pod: Object, wanted: Roots, directory: Path, now: datetime) -> Lag | None:
    """etcd reads its certificate at each handshake, and its roots only when it starts."""
    if not (address := pods.address_of(pod, "client")):
        return Lag("has not started")
    accepted, served = [], b""
    try:
        for authority in filter(None, (wanted.current, wanted.successor)):
            if certificate := await _handshake(address, authority, directory, now):
                accepted.append(authority)
                served = certificate
    except OSError as error:
        return Lag(f"cannot be asked: {str(error) or 'it did not answer'}")
    if not accepted:
        return Lag("accepts neither authority. Delete the pod")
    if accepted != wanted.trusted:
        return Lag("has yet to restart, which is when etcd reads its roots", needs_restart=True)
    return None if wanted.signer.issued(served) else Lag(_WAITS_FOR_KUBELET)


def unready_members(members: list[Object]) -> list[str]:
    """By name. That includes a member whose pod is missing, which the others' arguments name."""
    expected = set(map(pods.name_of, members))
    for container in (each for pod in members for each in pod["spec"]["containers"]):
        for flag, _, value in (each.partition("=") for each in container.get("args", ())):
            if flag == "--initial-cluster":
                expected.update(entry.partition("=")[0] for entry in value.split(","))
    return sorted(expected - {pods.name_of(pod) for pod in members if pods.is_ready(pod)})


async def _handshake(
    address: tuple[str, int], authority: Authority, directory: Path, now: datetime
) -> bytes | None:
    """The server's certificate, or None if it refuses a client that this authority has signed."""
    files = authority.issue_files(ETCD_CLIENT, now, timedelta(hours=1))
    replace_private_file(path := directory / "probe.pem", files["tls.crt"] + files["tls.key"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_cert_chain(path)
    # Nothing is sent, and the caller checks the certificate.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    # From 1.3, a handshake ends before the server has judged the client.
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(*address, ssl=context)
    except ssl.SSLError as error:
        if "ALERT" in (error.reason or ""):
            return None
        raise
    with closing(writer):
        der = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        return ssl.DER_cert_to_PEM_cert(der).encode()
