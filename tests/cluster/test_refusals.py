"""Who may be a replica, and who may call one."""

import pytest

from perdure.placement import SHARD_COUNT
from perdure.transport import Identity, Refused, TransportError
from perdure.transport.grpc import GrpcTransport
from perdure.wire import peers_pb2 as wire
from perdure_sidecar.cluster.forwarding import FORWARD, RELAY
from tests.support.certificates import Authority
from tests.support.cluster import state_store
from tests.support.hub import Hub
from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS, eventually

ALONE = (SHARD_COUNT, 1)


@pytest.fixture(scope="module")
def member(cluster):
    [member] = cluster.start_sidecars(1, app_id="orders")
    return member


def last_words(sidecar):
    sidecar.launch()
    assert sidecar.wait() == 1
    assert "Traceback" not in sidecar.logs
    assert sidecar.placement is None
    return sidecar.logs.splitlines()[-1]


@pytest.mark.parametrize("store", ["another database", "a file of its own"])
def test_a_replica_on_another_store_is_refused(cluster, member, replica, tmp_path, store):
    if store == "another database":
        stranger = replica(app_id="orders", database=cluster.postgres.new_database())
    else:
        own = state_store("state.sqlite", connectionString=str(tmp_path / "state.db"))
        stranger = replica(app_id="orders", components=[own])
    message = last_words(stranger)
    assert "Replicas must share one state store" in message
    assert f"{HOST}:{stranger.internal_port}" in message
    assert f"{HOST}:{member.internal_port}" in message
    assert member.placement == ALONE
    with Hub(member.grpc_address) as hub:
        assert hub.status(hub.start("echo")) == "PENDING"


def test_another_apps_certificate_is_refused(cluster, replica):
    message = last_words(replica(app_id="orders", tls=cluster.certificate("billing")))
    assert "is the certificate of default/billing, but this process is default/orders" in message


def test_a_configuration_that_asks_for_mutual_tls_needs_certificates(replica):
    message = last_words(replica(tls=None, spec={"mtls": {"enabled": True}}))
    assert "spec.mtls" in message
    assert "--tls-cert" in message


def test_without_the_clusters_certificate_a_sidecar_never_joins(member, replica, tmp_path):
    foreign = Authority(tmp_path).issue(Identity("default", "orders"))
    outsiders = [replica(app_id="orders", tls=tls) for tls in (None, foreign)]
    for outsider in outsiders:
        outsider.launch()
    for outsider in outsiders:
        eventually(lambda o=outsider: "all or none use TLS" in o.logs)
        assert outsider.placement is None
        assert not outsider._healthy()
    assert member.placement == ALONE


async def test_the_internal_port_takes_commands_from_its_namespace_and_answers_from_its_app(
    cluster, member
):
    async def call(tls, method=FORWARD):
        transport = GrpcTransport(tls)
        try:
            await transport.call(
                f"{HOST}:{member.internal_port}",
                method,
                wire.Forward(member_id="nobody").SerializeToString(),
                expect=Identity("default", "orders"),
                timeout=TIMEOUT_SECONDS,
            )
        except TransportError as error:
            return error
        finally:
            await transport.close()

    assert "has stopped" in str(await call(cluster.certificate("orders")))
    assert "has stopped" in str(await call(cluster.certificate("billing")))
    assert "Only the sidecars of this app" in str(await call(cluster.certificate("billing"), RELAY))
    assert "across namespaces" in str(await call(cluster.certificate("orders", "elsewhere")))
    assert not isinstance(await call(None), Refused | None)
