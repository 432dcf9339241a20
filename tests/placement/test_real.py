"""Placement over gRPC with mutual TLS, on a real etcd."""

import asyncio
from contextlib import AsyncExitStack
from random import Random

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.placement import Member, MembershipRefused, PlacementSettings
from perdure.transport import SCHEDULER, Handlers
from perdure.transport.grpc import GrpcTransport
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.placement import PlacementService
from perdure_sidecar.cluster.membership import RemoteMembership
from tests.support.certificates import Authority
from tests.support.placement_cluster import ORDERS, Listener, settled, until
from tests.support.servers import Etcd
from tests.support.waiting import TIMEOUT_SECONDS

SETTINGS = PlacementSettings(lease=3, heartbeat_period=0.2)


async def stop(task):
    task.cancel()
    await asyncio.wait([task])


async def test_joining_fail_over_refusal_and_leaving(tmp_path):
    authority = Authority(tmp_path / "authority")

    def parts(identity):
        transport = GrpcTransport(authority.issue(identity))
        stack.push_async_callback(transport.close)
        return transport, {"clock": SystemClock(), "rng": Random(), "settings": SETTINGS}

    def spawn(work):
        task = asyncio.create_task(work)
        stack.push_async_callback(stop, task)
        return task

    async def scheduler(name):
        (transport, common), handlers = parts(SCHEDULER), Handlers()
        kv = EtcdKeyValue(etcd.endpoints)
        stack.push_async_callback(kv.close)
        service = PlacementService(name, kv=kv, registry=Registry(), **common)
        service.register(handlers)
        service.server = await transport.serve("127.0.0.1:0", handlers)
        service.task = spawn(service.run())
        return service

    def sidecar(name, store="one"):
        (transport, common), listener = parts(ORDERS), Listener(Member(name, f"{name}:1"))
        listener.membership = RemoteMembership(
            [each.server.address for each in schedulers],
            namespace=ORDERS.namespace,
            app_id=ORDERS.app_id,
            store_identity=store,
            transport=transport,
            **common,
        )
        listener.task = spawn(listener.membership.run(listener.member, listener))
        return listener

    async with AsyncExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path / "etcd"))
        schedulers = [await scheduler("one"), await scheduler("two")]
        a, b = sidecar("a"), sidecar("b")
        await until(lambda: settled([a, b]) and any(s.leading for s in schedulers), TIMEOUT_SECONDS)
        assert len(a.shards) == len(b.shards) == 128

        leader = max(schedulers, key=lambda each: each.leading)
        await leader.server.close()
        await stop(leader.task)
        c = sidecar("c")
        await until(lambda: settled([a, b, c]), TIMEOUT_SECONDS)

        other_store = sidecar("other_store", store="other")
        await until(other_store.task.done, TIMEOUT_SECONDS)
        assert isinstance(other_store.task.exception(), MembershipRefused)

        await a.membership.leave()
        await stop(b.task)
        await until(lambda: settled([c]), TIMEOUT_SECONDS)
        assert a.breaches + b.breaches + c.breaches == []
