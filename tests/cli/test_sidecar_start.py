import json
import socket

import psutil
import pytest
from google.protobuf.empty_pb2 import Empty

from tests.support.http import call
from tests.support.hub import Hub, refused
from tests.support.servers import HOST, free_port
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually


def failure(sidecar):
    """What a sidecar says when it cannot start."""
    sidecar.launch()
    try:
        assert sidecar.wait() == 1
    finally:
        sidecar.kill()
    assert "Traceback" not in sidecar.logs
    return sidecar.logs


def listening(sidecar):
    sockets = psutil.Process(sidecar.pid).net_connections()
    return {(s.laddr.ip.removeprefix("::ffff:"), s.laddr.port) for s in sockets if not s.raddr}


def store(kind, **metadata):
    items = [{"name": k, "value": v} for k, v in {"actorStateStore": "true", **metadata}.items()]
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": "state"},
        "spec": {"type": kind, "version": "v1", "metadata": items},
    }


def test_a_daprd_command_line_on_free_ports(tmp_path):
    flags = [
        *("-app-id", "billing", "-dapr-grpc-port", "0", "-dapr-http-port=0", "-metrics-port", "0"),
        *("--log-as-json=true", "--app-port", "8080", "--placement-host-address", ""),
        *("--dapr-graceful-shutdown-seconds", "-1", "--dapr-http-max-request-size", "1"),
        *("--mode", "standalone", "--dapr-internal-grpc-port", "0", "--scheduler-host-address", ""),
    ]
    sidecar = Sidecar(tmp_path, flags=flags, env={"NAMESPACE": "shop"})
    sidecar.launch()
    try:
        eventually(lambda: "sidecar is ready" in sidecar.logs and sidecar.logs.endswith("\n"))
        ignored, ready = map(json.loads, sidecar.logs.splitlines())
        assert ignored["msg"].endswith("--app-port, --placement-host-address")
        assert (ready["level"], ready["app_id"], ready["namespace"]) == ("info", "billing", "shop")

        ports = {ready[f"{kind}_port"] for kind in ("grpc", "http", "metrics")}
        hosts = {host for host, _ in listening(sidecar)}
        assert HOST in hosts
        assert hosts <= {HOST, "::1"}
        assert listening(sidecar) == {(host, port) for host in hosts for port in ports}

        assert 'app_id="billing",namespace="shop"' in call(ready["metrics_port"], "GET", "/").body
        with Hub(f"{HOST}:{ready['grpc_port']}") as hub, refused("RESOURCE_EXHAUSTED", "1048576"):
            hub.start("order", "x" * (1 << 20))
    finally:
        sidecar.kill()


def test_listen_addresses_metrics_off_and_no_body_limit(tmp_path):
    flags = ["--dapr-listen-addresses", f"{HOST}, {HOST}", "--enable-metrics=false"]
    flags += ["--max-body-size", "0", "--dapr-http-max-request-size", "1"]
    with Sidecar(tmp_path, flags=flags) as sidecar:
        assert listening(sidecar) == {(HOST, sidecar.grpc_port), (HOST, sidecar.http_port)}
        start = call(sidecar.http_port, "POST", "/v1.0/workflows/dapr/w/start", b"1" * (5 << 20))
        assert start.status == 202


def test_manifests_take_effect(tmp_path):
    overlay = tmp_path / "overlay.yaml"
    overlay.write_text("kind: Configuration\nspec:\n  metrics:\n    enabled: false\n")
    database = tmp_path / "chosen.db"
    with Sidecar(
        tmp_path,
        fast_path=True,
        workflow={"globalMaxConcurrentActivityInvocations": 2},
        components=[store("state.sqlite", connectionString=str(database))],
        flags=["--config", overlay],
    ) as sidecar:
        metadata = call(sidecar.http_port, "GET", "/v1.0/metadata").body
        assert metadata["components"] == [
            {"name": "state", "type": "state.sqlite", "version": "v1"}
        ]
        assert database.exists()
        assert not sidecar.data_dir.exists()
        assert sidecar.metrics_port not in {port for _, port in listening(sidecar)}
        eventually(lambda: "fast_path=false" in sidecar.logs)
        assert "disabling the fast path so the limits are enforced" in sidecar.logs


@pytest.mark.parametrize("flag", ["--dapr-grpc-port", "--metrics-port"])
def test_a_port_in_use(tmp_path, flag):
    # With SO_REUSEPORT on both sides, the two would share the port and say nothing.
    with socket.create_server((HOST, 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        (message,) = failure(Sidecar(tmp_path, flags=[flag, port])).splitlines()
    assert message.startswith(f"Error: Port {port} is already in use")
    assert flag in message


def test_a_malformed_file(tmp_path):
    broken = tmp_path / "broken.yaml"
    broken.write_text("kind: Configuration\nspec:\n  features: [\n")
    sidecar = Sidecar(tmp_path, flags=["--config", broken, "--log-as-json"])
    record = json.loads(failure(sidecar))
    assert record["level"] == "fatal"
    assert record["msg"].startswith(f"{broken}:")
    assert not sidecar.data_dir.exists()


def test_a_data_directory_in_use(tmp_path):
    with Sidecar(tmp_path) as first:
        assert str(first.data_dir) in failure(Sidecar(tmp_path))
        assert call(first.http_port, "POST", "/v1.0/workflows/dapr/w/start").status == 202


def test_while_the_store_is_down_it_is_retried_and_nothing_is_served(tmp_path):
    down = store("state.redis", redisHost=f"{HOST}:{free_port()}")
    sidecar = Sidecar(tmp_path, components=[down])
    sidecar.launch()
    try:
        eventually(lambda: sidecar.logs.count("waiting for the state store") >= 2)
        for route, refusal in {
            "GET /v1.0/healthz": (500, "ERR_HEALTH_NOT_READY"),
            "GET /v1.0/healthz/outbound": (500, "ERR_OUTBOUND_HEALTH_NOT_READY"),
            "POST /v1.0/workflows/dapr/w/start": (503, "ERR_START_WORKFLOW"),
        }.items():
            assert call(sidecar.http_port, *route.split()).refusal == refusal
        with Hub(sidecar.grpc_address) as hub, refused("UNAVAILABLE", "not ready"):
            hub.stub.Hello(Empty(), timeout=TIMEOUT_SECONDS)
        assert sidecar.stop() == 0
    finally:
        sidecar.kill()


def test_a_store_that_stays_down_ends_the_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import perdure_sidecar.process as process\nprocess.STORE_TIMEOUT_SECONDS = 0.1\n"
    )
    down = store("state.redis", redisHost=f"{HOST}:{free_port()}")
    sidecar = Sidecar(tmp_path, components=[down], env={"PYTHONPATH": str(tmp_path)})
    assert "Error: The state store was still unavailable after 0.1 s." in failure(sidecar)
