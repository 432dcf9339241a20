"""Real operator, scheduler and sidecar processes, around a real API server."""

import base64
import http.client
import json
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
from dapr.ext.workflow import WorkflowRuntime

from perdure.transport.tls import TlsFiles
from tests.importing.dapr_stores import dump
from tests.support import app
from tests.support.cluster import SchedulerProcess
from tests.support.crds import install_crds
from tests.support.delivery import (
    PodSidecar,
    component,
    make_pod,
    make_secret,
    resource,
    token_for,
)
from tests.support.http import call
from tests.support.sdk import Client, endpoint
from tests.support.servers import HOST, Etcd, Redis, _Server, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually

pytestmark = pytest.mark.xdist_group("kubernetes")

PASSWORD, ROTATED = "correct-horse", "correct-horse-2"
POD = "orders-0"


class Operator(_Server):
    """`address` is its delivery port. It serves only the namespaces made by `namespace()`."""

    def __init__(self, directory, api_server):
        super().__init__(directory)
        self.api, self.home, self.healthz_port = api_server, api_server.namespace(), free_port()

    def namespace(self):
        return self.api.namespace(labels={"served-by": self.home})

    def secret(self, name):
        data = self.api.request("GET", f"/api/v1/namespaces/{self.home}/secrets/{name}")[1]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _command(self):
        return [
            *("env", f"NAMESPACE={self.home}", sys.executable, "-m", "perdure_cli", "operator"),
            *(f"--kubeconfig={self.api.kubeconfig}", f"--work-dir={self.directory}"),
            *("--sidecar-image=unused", f"--scheduler-host-address={HOST}:1"),
            f"--namespace-selector=served-by={self.home}",
            *(f"--delivery-port={self.port}", f"--healthz-port={self.healthz_port}"),
            *(f"--webhook-port={free_port()}", f"--metrics-port={free_port()}"),
        ]

    def _serving(self):
        with closing(
            http.client.HTTPConnection(HOST, self.healthz_port, timeout=TIMEOUT_SECONDS)
        ) as link:
            link.request("GET", "/healthz")
            return link.getresponse().status == 200


@pytest.fixture(scope="module")
def cluster(api_server, tmp_path_factory):
    install_crds(api_server)
    operator = Operator(tmp_path_factory.mktemp("operator"), api_server)
    namespace = operator.namespace()
    with operator:
        files = operator.secret("perdure-scheduler-tls")

        def sidecar(directory, app_id, config="", **options):
            pod = make_pod(api_server, namespace, f"{app_id}-0", True, app_id=app_id, config=config)
            return PodSidecar(
                directory,
                operator=operator.address,
                trust=files["ca.crt"],
                namespace=namespace,
                token=token_for(api_server, pod),
                app_id=app_id,
                config=config,
                **options,
            )

        yield SimpleNamespace(
            operator=operator, namespace=namespace, scheduler_files=files, sidecar=sidecar
        )


def test_a_limit_a_policy_and_a_password_change_with_no_restart(api_server, cluster, tmp_path):
    namespace, operator = cluster.namespace, cluster.operator

    def apply_limit(count):
        spec = {"workflow": {"maxConcurrentActivityInvocations": count}}
        api_server.kubectl(
            "apply", "-f", "-", input=resource("Configuration", namespace, "flows", spec=spec)
        )

    for name, text in cluster.scheduler_files.items():
        (tmp_path / name).write_text(text)
    tls = TlsFiles(*(tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt")))
    with ExitStack() as stack:
        server = stack.enter_context(Redis(tmp_path / "redis", requirepass=PASSWORD))
        make_secret(api_server, namespace, "redis", password=PASSWORD)
        settings = {"redisHost": server.address, "redisPassword": ("redis", "password")}
        state = component(namespace, settings=settings, scopes=["orders"])
        api_server.kubectl("apply", "-f", "-", input=state)
        apply_limit(3)
        etcd = stack.enter_context(Etcd(tmp_path / "etcd"))
        scheduler = SchedulerProcess(tmp_path / "scheduler", etcd.endpoints, tls=tls)
        stack.enter_context(scheduler)
        flags = ["--scheduler-host-address", scheduler.address, "--log-level", "debug"]
        sidecar = cluster.sidecar(tmp_path / "pod", "orders", "flows", flags=flags)
        sidecar.env["DAPR_HOST_IP"] = HOST
        sidecar.flags += ["--dapr-public-port", public_port := free_port()]
        sidecar.env["PERDURE_DRAIN_SECONDS"] = str(TIMEOUT_SECONDS)
        sidecar.certificates = Path("certificates")  # A socket's path has to be short.
        stack.enter_context(sidecar)
        statuses = [call(public_port, "GET", f"/v1.0/{x}").status for x in ("healthz", "metadata")]
        assert statuses[0] == 204
        assert statuses[1] >= 400
        worker = WorkflowRuntime(**endpoint(sidecar.grpc_address), maximum_thread_pool_workers=8)
        app.register(worker)
        worker.start()
        stack.callback(worker.shutdown)
        client = stack.enter_context(Client(sidecar.grpc_address))

        def most_at_once(gate, expected):
            with app.probe.closed(gate):
                instance = client.start("call_all", [["held", gate]] * 4)
                app.probe.holds(gate, expected)
                # A whole workflow later, whatever the limit lets through has had time to start.
                assert client.run("sleep", 0.2) > 0
                most = app.probe.most_inside[gate]
            assert client.output(instance) == [gate] * 4
            return most

        assert most_at_once(f"{namespace}-loose", 3) == 3
        apply_limit(1)
        eventually(lambda: "applied the changed Configuration" in sidecar.logs)
        assert most_at_once(f"{namespace}-tight", 1) == 1

        policy = 'perdure.io/workflow=activityPolicies: [{name: "abs*", onMissing: stall}]'
        client.reaches(client.start("call", ["absent", 0]), "FAILED")
        api_server.kubectl("annotate", "-n", namespace, "configuration/flows", policy)
        eventually(lambda: sidecar.logs.count("applied the changed Configuration") == 2)
        client.reaches(client.start("call", ["absent", 0]), "STALLED")

        def status():
            path = f"/apis/dapr.io/v1alpha1/namespaces/{namespace}/configurations/flows"
            return api_server.request("GET", path)[1].get("status", {}).get("sidecars")

        # The server changes first here, and shuts the sidecar out until the Secret follows.
        with redis.Redis(HOST, server.port, password=PASSWORD) as admin:
            admin.config_set("requirepass", ROTATED)
            admin.client_kill_filter(_type="normal", skipme=True)
        secret = json.dumps({"stringData": {"password": ROTATED}})
        api_server.kubectl("patch", "-n", namespace, "secret/redis", "--patch", secret)
        eventually(lambda: "took the new credentials of the Component 'state'" in sidecar.logs)
        # Calls are refused until the sidecar's next probe has found the store again.
        eventually(lambda: call(sidecar.http_port, "GET", "/perdure/v1/instances").status == 200)
        assert client.run("chain", 0) == 5
        assert status() == {"running": 1, "needRestart": 0, "podsToRestart": []}

        larger = component(namespace, settings=settings | {"poolSize": "9"}, scopes=["orders"])
        api_server.kubectl("apply", "-f", "-", input=larger)
        eventually(lambda: status() == {"running": 1, "needRestart": 1, "podsToRestart": [POD]})
        events = api_server.request("GET", f"/api/v1/namespaces/{namespace}/events")[1]["items"]
        assert [each["message"] for each in events if each["involvedObject"]["name"] == POD] == [
            "Restart this pod to apply the change to the Component 'state'."
        ]
        api_server.kubectl("apply", "-f", "-", input=state)
        eventually(lambda: status() == {"running": 1, "needRestart": 0, "podsToRestart": []})

        issued = sidecar.logs.count("the operator issued a certificate")
        operator.kill()
        eventually(lambda: "waiting for the operator" in sidecar.logs)
        assert client.run("chain", 0) == 5
        operator.start()
        eventually(lambda: sidecar.logs.count("the operator issued a certificate") > issued)

        # The returning operator issued another certificate, which the next handshake uses.
        scheduler.restart()
        eventually(lambda: "loaded a new certificate" in sidecar.logs)
        assert client.run("sleep", 0.01) > 0

        # The pod ends. Its hooks wait for a running activity, and clients are served meanwhile.
        hook = sys.executable, "-m", "perdure_sidecar.pod.pre_stop", "certificates/drain.sock"
        with app.probe.closed(gate := f"{namespace}-ending"):
            last = client.start("call", ["held", gate])
            app.probe.holds(gate, 1)
            draining = stack.enter_context(subprocess.Popen(hook, cwd=sidecar.directory))
            eventually(lambda: "the pod is ending" in sidecar.logs)
            assert call(sidecar.http_port, "GET", "/v1.0/healthz/outbound").status == 204
            assert (client.status(last), draining.poll()) == ("RUNNING", None)
        assert call(public_port, "GET", "/perdure/pre-stop").status == 204
        assert draining.wait(TIMEOUT_SECONDS) == 0

    assert sidecar.logs.count("sidecar is ready") == 1
    assert "keeping the previous certificate" not in sidecar.logs
    assert PASSWORD not in sidecar.logs + operator.log.read_text()


def test_a_pod_with_no_state_component_is_told_what_to_apply(cluster, tmp_path):
    sidecar = cluster.sidecar(tmp_path, "billing")
    sidecar.launch()
    try:
        assert sidecar.wait() == 1
    finally:
        sidecar.kill()
    reason = sidecar.termination_log.read_text()
    assert "workflows would be lost with this pod" in reason
    assert "type: state.postgresql" in reason
    assert reason.splitlines()[0] in sidecar.logs
    assert "Traceback" not in sidecar.logs
    assert not sidecar.data_dir.exists()


def test_a_pod_imports_only_once_daprs_has_gone_and_later_starts_do_not_wait(
    api_server, cluster, tmp_path
):
    namespace, public_port = cluster.namespace, free_port()
    flags = ["--import-from-dapr", "--dapr-public-port", public_port]
    sidecar = cluster.sidecar(tmp_path / "pod", "shop", flags=flags)
    make_pod(api_server, namespace, "on-dapr", app_id="shop")
    with Redis(tmp_path / "redis") as server, redis.Redis(HOST, server.port) as database:
        for name, fields in json.loads(dump("daprd-redis.json"))["hashes"].items():
            name = name.replace(".default.", f".{namespace}.")
            database.hset(name, mapping=fields | {"data": base64.b64decode(fields["data"])})
        state = component(
            namespace, "shop", settings={"redisHost": server.address}, scopes=["shop"]
        )
        api_server.kubectl("apply", "-f", "-", input=state)
        try:
            sidecar.launch()
            eventually(lambda: "strategy: Recreate" in sidecar.logs)
            assert call(public_port, "GET", "/v1.0/healthz").status >= 500
            assert not database.keys("perdure:*timer-far*")
            assert sidecar.stop() == 0

            api_server.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/on-dapr")
            sidecar.start()
            assert "imported 25 workflows" in sidecar.logs
            assert database.keys("perdure:*timer-far*")
            assert sidecar.stop() == 0

            make_pod(api_server, namespace, "stray", app_id="shop")
            sidecar.start()
            assert sidecar.logs.count("workflows from Dapr") == 1
        finally:
            sidecar.kill()
