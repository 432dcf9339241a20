"""Each of Perdure's processes, on the lowest version of every dependency that it declares.

Only those processes run there. The tests, their clients and the servers use the usual versions.
"""

import json
import subprocess

import pytest

from tests.offload.lab import component, offloading
from tests.operator.test_reconcile_process import health, operator
from tests.support import lowest
from tests.support.blob_servers import SeaweedFS
from tests.support.cluster import Cluster, state_store
from tests.support.crds import install_crds
from tests.support.raw_worker import RawWorker, finish, task, timer
from tests.support.servers import HOST, Redis
from tests.support.sidecar import Sidecar, clean_environment
from tests.support.trace_receiver import Receiver
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(600)]

KEY = "ab" * 16


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return lowest.install(tmp_path_factory.mktemp("lowest") / "venv")


@pytest.fixture
def program(python):
    """Nothing is compiled yet, and each process would otherwise do that again."""
    return "env", "-u", "PYTHONDONTWRITEBYTECODE", python.with_name("perdure")


def run_a_workflow(sidecar, value="small"):
    with RawWorker(sidecar.grpc_address) as worker:
        turn = worker.begin()
        turn.answer(task(1, value))
        activity = worker.activity()
        assert json.loads(activity.request.input.value) == value
        activity.answer()
        worker.turn().answer(timer(2, 0.05))
        worker.turn().answer(finish(value))
        assert worker.output(turn.instance_id) == value
    assert sidecar.metric("state_commit_count") >= 4
    return turn.instance_id


def stop_quietly(sidecar):
    assert sidecar.stop() == 0
    assert "Warning" not in sidecar.logs
    assert "Traceback" not in sidecar.logs


def traced_to(receiver, protocol):
    address = receiver.grpc_address if protocol == "grpc" else receiver.http_url
    tracing = {
        "samplingRate": "1",
        "otel": {"endpointAddress": address, "protocol": protocol, "isSecure": False},
        "zipkin": {"endpointAddress": receiver.http_url},
    }
    return {"spec": {"tracing": tracing}, "env": {"OTEL_BSP_SCHEDULE_DELAY": "50"}}


def await_workflow_span(receiver, route):
    eventually(lambda: any(each.name.startswith("orchestration") for each in receiver.via(route)))


def test_every_lower_bound_can_be_installed_with_the_others(python):
    """Otherwise uv takes a later version, and the declared one goes untested."""
    installed, declared = lowest.installed(python), lowest.declared()
    assert {name: installed[name] for name in declared} == declared


def test_sqlite_with_a_bucket_traces_and_the_commands(program, tmp_path):
    with SeaweedFS(tmp_path / "s3") as s3, Receiver() as receiver:
        bucket = component("blobs", s3.kind, **s3.component_metadata())
        settings = offloading(bucket, threshold="1Ki") | traced_to(receiver, "grpc")
        with Sidecar(tmp_path, program=program, fast_path=True, **settings) as sidecar:
            instance_id = run_a_workflow(sidecar, "x" * 2000)
            assert s3.keys()
            await_workflow_span(receiver, "grpc")
            await_workflow_span(receiver, "/api/v2/spans")

            address = f"--address={HOST}:{sidecar.http_port}"
            for arguments, printed in (
                (["workflow", "list", address], instance_id),
                (["validate", sidecar.config, tmp_path / "resources"], "No problems found"),
                (["run", "--help"], "--run-file"),
                (["sidecar"], "Missing option '--app-id'"),
            ):
                command = [*program, *arguments]
                done = subprocess.run(command, env=clean_environment(), capture_output=True)
                assert printed in (done.stdout + done.stderr).decode()
            stop_quietly(sidecar)


def test_postgresql_and_encrypted_redis_with_a_scheduler_on_etcd_over_tls(program, tmp_path):
    with (
        Cluster(tmp_path, tls=True, program=program) as cluster,
        Redis(tmp_path / "redis") as redis,
        Receiver() as receiver,
    ):
        on_redis = [state_store("state.redis", redisHost=redis.address, primaryEncryptionKey=KEY)]
        for settings in (traced_to(receiver, "http"), {"app_id": "mail", "components": on_redis}):
            with cluster.sidecar(**settings) as sidecar:
                run_a_workflow(sidecar)
                await_workflow_span(receiver, "/v1/traces")
                stop_quietly(sidecar)
        assert "dapr_scheduler_jobs_created_total" in cluster.schedulers[0].metrics()


def test_the_operator_writes_the_status_of_a_configuration(program, api_server, tmp_path):
    install_crds(api_server)
    home = api_server.namespace()
    path = f"/apis/dapr.io/v1alpha1/namespaces/{api_server.namespace(labels={'served': home})}"
    selector = f"--namespace-selector=served={home}"
    with operator(api_server.kubeconfig, home, tmp_path, selector, program=program) as (_, ports):
        eventually(lambda: (reply := health(ports)) and reply.status == 200)
        header = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration"}
        api_server.create(
            f"{path}/configurations", header | {"metadata": {"name": "c"}, "spec": {}}
        )
        eventually(lambda: api_server.request("GET", f"{path}/configurations/c")[1].get("status"))
