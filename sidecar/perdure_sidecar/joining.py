"""Starts a sidecar as one replica of a cluster, on real sockets."""

import asyncio
import logging
import socket
from contextlib import AsyncExitStack
from random import Random

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.transport import CannotListen, Identity
from perdure.transport.addresses import ip_of
from perdure.transport.grpc import BadCertificate, GrpcTransport
from perdure_sidecar.cluster.membership import RemoteMembership
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from perdure_sidecar.cluster.replica import Replica
from perdure_sidecar.core.instance import CommitWatcher
from perdure_sidecar.options import BadOption, ClusterOptions
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.signing.store import SignedStore
from perdure_sidecar.stores.protocol import Store

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


async def join_cluster(
    options: ClusterOptions,
    settings: Settings,
    stack: AsyncExitStack,
    *,
    grace: float,
    store: Store,
    blob_stores: BlobStores,
    watcher: CommitWatcher | None,
    signed_store: SignedStore | None,
    clock: Clock,
    rng: Random,
    registry: Registry,
) -> Replica:
    """Returns before any scheduler has answered. `stack` stops the replica within `grace`."""
    app = Identity(settings.policy.namespace, settings.policy.app_id)
    try:
        transport = GrpcTransport(options.tls, identity=app, insecure=options.insecure)
    except BadCertificate as error:
        raise BadOption(str(error)) from None
    stack.push_async_callback(transport.close)

    membership = RemoteMembership(
        options.schedulers,
        namespace=app.namespace,
        app_id=app.app_id,
        store_identity=store.identity,
        transport=transport,
        clock=clock,
        rng=rng,
    )
    replica = Replica(
        settings,
        store=store,
        blob_stores=blob_stores,
        watcher=watcher,
        signed_store=signed_store,
        jobs=RemoteJobs(app, options.schedulers, transport, rng),
        transport=transport,
        membership=membership,
        clock=clock,
        rng=rng,
        registry=registry,
    )
    stack.push_async_callback(replica.stop, grace)
    advertised = _bracketed(await _advertised_host(options))
    listen = _bracketed(options.listen_host) or advertised
    try:
        member = await replica.start(f"{listen}:{options.port}", advertised)
    except CannotListen as error:
        raise BadOption(f"--dapr-internal-grpc-port: {error}") from None
    log.info("joining the cluster", extra={"address": member.address, "tls": bool(options.tls)})
    return replica


async def _advertised_host(options: ClusterOptions) -> str:
    if options.host_ip:
        return options.host_ip
    ip = ip_of(options.listen_host)
    if options.listen_host and not (ip and ip.is_unspecified):
        return options.listen_host
    if not (options.tls or options.insecure):
        return _LOOPBACK
    for scheduler in options.schedulers:
        if source := await _source_towards(scheduler):
            return source
    raise BadOption(
        "Cannot tell which address the other sidecars should call, as no scheduler's address "
        "resolves. Check --scheduler-host-address, or set DAPR_HOST_IP."
    )


async def _source_towards(address: str) -> str | None:
    """Connecting a datagram socket asks the routing table, and sends nothing."""
    host, _, port = address.rpartition(":")
    try:
        targets = await asyncio.get_running_loop().getaddrinfo(
            host.strip("[]"), int(port), type=socket.SOCK_DGRAM
        )
        family, kind, _, _, target = targets[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _bracketed(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
