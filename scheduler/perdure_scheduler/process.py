"""A scheduler as a process: its storage, real ports, and signals."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.status_ports import health_application, listen, metrics_application, serve_until_closed
from perdure.transport import SCHEDULER
from perdure.transport.addresses import where_to_listen
from perdure.transport.grpc import GrpcTransport, TlsFiles
from perdure_scheduler.control import ControlService
from perdure_scheduler.kv.etcd import EtcdKeyValue, EtcdUser
from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
from perdure_scheduler.kv.memory import MemoryKeyValue
from perdure_scheduler.kv.protocol import KeyValue, Put, Transaction
from perdure_scheduler.placement.records import SETTLED, SETTLED_KEY
from perdure_scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    """The checked flags of `perdure scheduler`, which the command passes to `serve`."""

    replica_id: str
    replica_count: int
    etcd_endpoints: list[str]
    """Empty for a scheduler that keeps everything in memory."""
    etcd_tls: EtcdTlsFiles | None
    host: str
    port: int
    healthz_port: int
    metrics_port: int
    tls: TlsFiles | None
    insecure: bool
    etcd_user: EtcdUser | None = None
    first_start: bool = False
    """No scheduler has had this address before, so no sidecar holds a lease from one."""


async def serve(options: Options) -> None:
    """Runs until SIGTERM or SIGINT. Raises `CannotListen` or `BadCertificate`."""
    # A full collection visits every stored job, which makes timers late: keep them rare.
    gc.set_threshold(20_000, 10, 100)
    async with AsyncExitStack() as opened:
        kv = await _open_storage(options, opened)
        registry = Registry()
        scheduler = Scheduler(
            options.replica_id, options.replica_count, kv, SystemClock(), Random(), registry
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, scheduler.stop)

        transport = GrpcTransport(options.tls, identity=SCHEDULER, insecure=options.insecure)
        opened.push_async_callback(transport.close)
        if transport.certificates:
            ControlService(kv, transport.certificates, options.etcd_tls).mount(scheduler.handlers)
        host, _ = where_to_listen(
            f"{options.host}:{options.port}", may_expose=bool(options.tls) or options.insecure
        )
        # gRPC does not say why a bind failed, so this goes ahead of it.
        listen(host, options.port, "--port").close()
        server = await transport.serve(f"{host}:{options.port}", scheduler.handlers)
        ports = {
            f"{name}_port": await serve_until_closed(opened, app, host, port, f"--{name}-port")
            for name, port, app in (
                ("healthz", options.healthz_port, health_application(lambda: scheduler.trouble)),
                ("metrics", options.metrics_port, metrics_application(registry)),
            )
        }

        log.info("the scheduler is listening", extra={"address": server.address, **ports})
        await scheduler.run()


async def _open_storage(options: Options, opened: AsyncExitStack) -> KeyValue:
    if options.etcd_endpoints:
        etcd = EtcdKeyValue(options.etcd_endpoints, options.etcd_tls, user=options.etcd_user)
        opened.push_async_callback(etcd.close)
        return etcd
    memory = MemoryKeyValue()
    if options.first_start:  # Placement would otherwise wait for such sidecars to report.
        await memory.commit(Transaction([], [Put(SETTLED_KEY, SETTLED)]))
    return memory
