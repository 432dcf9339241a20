"""A deleted namespace's keys leave a real etcd, as a real API server's namespaces decide."""

from contextlib import AsyncExitStack

import pytest

from perdure.clock import SystemClock
from perdure.transport import Handlers, Identity
from perdure.transport.grpc import GrpcTransport
from perdure_operator.deleted_namespaces import DeletedNamespaces
from perdure_operator.kube import KubeError, connect
from perdure_operator.pki.keeper import SCHEDULER_SECRET, Pki
from perdure_operator.pki.schedulers import Schedulers
from perdure_operator.settings import OperatorSettings
from perdure_scheduler.control import ControlService
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.protocol import Delete, Put, Transaction
from perdure_scheduler.placement import records
from tests.support.control_plane import mounted, running_pod
from tests.support.schedulers import job
from tests.support.servers import HOST, Etcd

pytestmark = pytest.mark.xdist_group("kubernetes")


def delete_namespace(api_server, name):
    """With the last step that the namespace controller would take."""
    path = f"/api/v1/namespaces/{name}"
    api_server.request("DELETE", path)
    finalized = api_server.request("GET", path)[1] | {"spec": {"finalizers": []}}
    api_server.request("PUT", f"{path}/finalize", finalized)
    assert api_server.request("GET", path)[0] == 404


async def test_only_a_namespace_that_is_known_to_be_gone_loses_its_keys(
    api_server, tmp_path, monkeypatch
):
    home, shop, ending = (api_server.namespace() for _ in range(3))
    neighbour, before, recreated = api_server.namespace(f"{shop}-2"), f"{shop}-old", f"{shop}-new"
    api_server.request("DELETE", f"/api/v1/namespaces/{ending}")
    everyone = {shop, ending, neighbour, before, recreated}
    async with AsyncExitStack() as opened:
        kube = await opened.enter_async_context(connect(api_server.kubeconfig))
        settings = OperatorSettings(namespace=home, work_dir=tmp_path)
        await (pki := Pki(kube, settings, SystemClock())).start()
        kv = EtcdKeyValue(opened.enter_context(Etcd(tmp_path / "etcd")).endpoints, deadline=30)
        opened.push_async_callback(kv.close)
        transport = GrpcTransport(mounted(api_server, home, SCHEDULER_SECRET, tmp_path))
        opened.push_async_callback(transport.close)
        ControlService(kv, transport.certificates, None).mount(handlers := Handlers())
        server = await transport.serve(f"{HOST}:0", handlers)
        running_pod(api_server, home, "scheduler-0", "scheduler", server.address)

        for app in (Identity(name, "orders") for name in sorted(everyone)):
            timers = [job(f"order-{number}", 60) for number in range(20)]
            puts = [Put(layout.job_key(app, each.key), layout.encode_job(each)) for each in timers]
            await kv.commit(Transaction([], [*puts, Put(layout.fence_key(app, "f"), layout.MARK)]))
        placed = records.key_of(Identity(recreated, "orders"))
        await kv.commit(Transaction([], [Put(placed, b"a sidecar is connected")]))

        async def with_keys():
            keys = [entry.key for entry in (await kv.range(b"perdure/")).entries]
            counts = {name: sum(f"/{name}/".encode() in key for key in keys) for name in everyone}
            assert set(counts.values()) <= {0, 21, 22}
            return {name for name, count in counts.items() if count}

        deleted = DeletedNamespaces(kube, Schedulers(pki, settings), home, SystemClock())
        async with connect(api_server.kubeconfig_for(home, "default")) as forbidden:
            with pytest.raises(KubeError, match="forbidden"):
                await DeletedNamespaces(forbidden, Schedulers(pki, settings), home, None).check()
        with monkeypatch.context() as patched, pytest.raises(KubeError, match="operator's own"):  # noqa: PT012
            patched.setattr(kube, "list", nothing)
            await deleted.check()
        assert await with_keys() == everyone

        await deleted.check()
        assert await with_keys() == everyone - {before}
        await kv.commit(Transaction([], [Delete(placed)]))
        await deleted.check()
        assert await with_keys() == {shop, neighbour, ending}
        delete_namespace(api_server, shop)
        await deleted.check()
        assert await with_keys() == {neighbour, ending}


async def nothing(*_):
    return []
