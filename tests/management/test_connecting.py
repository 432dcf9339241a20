"""How commands find a sidecar. e2e/test_cli.py has -k against a real cluster."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from perdure_cli.connect import discovery, target
from perdure_cli.connect.discovery import LocalSidecar
from perdure_cli.connect.kubectl import forwarded
from perdure_cli.dashboard.apps import covered
from tests.support.http import call
from tests.support.proxy import Proxy
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually

pytestmark = pytest.mark.xdist_group("management")

LIST = ("wf", "list", "--limit=1")


@pytest.fixture
def closed():
    """An address that is ours, where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_the_app_id_chooses_among_local_sidecars(cli, sidecar, closed, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(sidecar.directory))
    with discovery.announced(LocalSidecar("billing", "default", closed)):
        assert f"billing at {closed}, orders at" in cli(*LIST, status=1).stderr
        assert "No sidecar of 'other'" in cli(*LIST, "-a", "other", status=1).stderr
        assert f"answers at {closed}" in cli(*LIST, "-a", "billing", status=1).stderr
        cli("wf", "-a", "orders", "list")
        cli(*LIST, env={"DAPR_HTTP_PORT": str(sidecar.http_port)})
        cli(*LIST, "-a", "orders", env={"DAPR_HTTP_PORT": closed.partition(":")[2]})
    cli(*LIST)


def test_files_of_dead_sidecars_and_open_directories_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    for name in ("DAPR_HTTP_PORT", "DAPR_HTTP_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    alive = LocalSidecar("orders", "default", "127.0.0.1:1")
    with discovery.announced(alive):
        [file] = tmp_path.glob("*/*")
        file.with_name("dead" + file.name).write_text(file.read_text())
        assert (discovery.running(), list(tmp_path.glob("*/*"))) == ([alive], [file])
        file.parent.chmod(0o777)
        assert target._local_address("default", None) == "127.0.0.1:3500"


def test_a_wrong_address_is_told_apart(cli, sidecar):
    def error(address, *flags):
        return cli(*LIST, "--address", address, *flags, status=1).stderr

    assert "is a gRPC port" in error(sidecar.grpc_address)
    assert "not the HTTP API" in error(f"127.0.0.1:{sidecar.metrics_port}")
    assert "not 'billing'" in error(sidecar.http_url, "-a", "billing")
    assert "-k for Kubernetes" in error(sidecar.http_url, "-n", "production")
    assert "is empty" in error(sidecar.http_url, "-a", "")
    assert "only one of them" in error(sidecar.http_url, "-k")
    for address in ("", "127.0.0.1", "127.0.0.1:http", f"{sidecar.http_url}/v1.0"):
        assert "not HOST:PORT" in error(address)


def test_the_default_namespace_is_checked_like_any_other_if_it_is_named(cli, monkeypatch):
    async def in_production(_):
        return "orders", "production"

    monkeypatch.setattr("perdure_cli.connect.probe.probe", in_production)

    cli(*LIST)
    assert "not 'orders' in 'default'" in cli(*LIST, "-n", "default", status=1).stderr


def pod(name, app_id, *, serving=True, app_ready=True, secret="api"):
    token = {"secretKeyRef": {"name": secret, "key": "token"}}
    sidecar = {
        "name": "daprd",
        "args": ["sidecar", f"--app-id={app_id}"],
        "ports": [{"name": "dapr-http", "containerPort": 3600}],
        "env": [{"name": "DAPR_API_TOKEN", "valueFrom": token}],
    }
    return {
        "metadata": {"name": name},
        "spec": {"initContainers": [sidecar], "containers": [{"name": "app"}]},
        "status": {
            "initContainerStatuses": [{"name": "daprd", "ready": serving}],
            "containerStatuses": [{"name": "app", "ready": app_ready}],
        },
    }


@pytest.fixture
def kubectl(tmp_path, sidecar, monkeypatch):
    """A script in kubectl's place, whose every forward leads to the tests' sidecar."""
    items = [
        pod("starting", "orders", serving=False),
        pod("crashing", "orders", app_ready=False),
        pod("well", "orders"),
        pod("down", "billing", serving=False),
    ]
    secret = {"data": {"token": base64.b64encode(b"sesame").decode()}}
    (tmp_path / "kubectl").write_text(f"""#!/bin/sh
case "$1 $2 $3" in
"--namespace=default get pods") echo '{json.dumps({"items": items})}' ;;
"--namespace=default get secret/api") echo '{json.dumps(secret)}' ;;
*port-forward*)
  echo "$$ $4 $5" > {tmp_path}/forward
  echo "Forwarding from 127.0.0.1:{sidecar.http_port} -> 3600"
  exec /bin/sleep 600 ;;
*) echo "Error from server (Forbidden)" >&2; exit 1 ;;
esac
""")
    (tmp_path / "kubectl").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    return {"PATH": str(tmp_path)}


async def test_a_ready_pod_is_forwarded_to_with_its_token(kubectl, sidecar, tmp_path):
    async with forwarded("default", "orders") as (address, _, token, _):
        assert (address, token) == (f"127.0.0.1:{sidecar.http_port}", "sesame")

    pid, *arguments = (tmp_path / "forward").read_text().split()
    assert arguments == ["pod/well", ":3600"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


class Namespace:
    """A script in kubectl's place. Each pod has its own Secret, and its own link to a sidecar."""

    def __init__(self, directory):
        self.directory, self.pods = directory, {}
        (directory / "forwards").touch()
        (directory / "kubectl").write_text(f"""#!/bin/sh
cd {directory}
case "$2" in
get) /bin/cat "$3" ;;
port-forward) echo "$$ $4" >> forwards; /bin/cat "$4"; exec /bin/sleep 600 ;;
esac
""")
        (directory / "kubectl").chmod(0o700)

    def add(self, name, app_id, port, token="none"):
        self.pods[name] = pod(name, app_id, secret=name)
        secret = {"data": {"token": base64.b64encode(token.encode()).decode()}}
        self._write(f"secret/{name}", json.dumps(secret))
        self._write(f"pod/{name}", f"Forwarding from 127.0.0.1:{port} -> 3600\n")
        self.remove()

    def remove(self, name=None):
        self.pods.pop(name, None)
        self._write("pods", json.dumps({"items": list(self.pods.values())}))

    def forwards(self):
        """The process ID of the last kubectl for each pod."""
        lines = map(str.split, (self.directory / "forwards").read_text().splitlines())
        return {target.removeprefix("pod/"): int(pid) for pid, target in lines}

    def _write(self, name, text):
        (self.directory / name).parent.mkdir(exist_ok=True)
        (self.directory / "draft").write_text(text)
        (self.directory / "draft").rename(self.directory / name)


def test_a_dashboard_covers_a_namespace_and_outlives_its_pods(sidecar, tmp_path):
    namespace = Namespace(tmp_path)
    with ExitStack() as stack:
        guarded = Sidecar(tmp_path / "billing", app_id="billing", env={"DAPR_API_TOKEN": "sesame"})
        namespace.add("billing", "billing", stack.enter_context(guarded).http_port, "sesame")
        link = stack.enter_context(Proxy(sidecar.http_port))
        namespace.add("first", "orders", link.port)
        dashboard = subprocess.Popen(
            [sys.executable, "-m", "perdure_cli", "dashboard", "-k", "--port=0"],
            env={"PATH": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(dashboard)
        stack.callback(dashboard.terminate)
        port = urlsplit(dashboard.stdout.readline().split()[-1]).port

        def ask(route, app_id="orders", body=None):
            headers = {"X-Perdure-Dashboard": "1", "X-Perdure-App": app_id}
            headers["Content-Type"] = "application/json"
            return call(port, "POST" if body else "GET", f"/api/{route}", body, headers).body

        assert (ask("apps"), namespace.forwards()) == (["billing", "orders"], {})
        assert [ask("overview", each)["appId"] for each in ask("apps")] == ["billing", "orders"]

        # The pod goes and kubectl stays. An action is not sent again, since it may have arrived.
        namespace.remove("first")
        namespace.add("second", "orders", sidecar.http_port)
        link.close()
        assert "pod first does not answer" in ask("start", body='{"name": "echo"}')["message"]
        assert ask("overview")["appId"] == "orders"

        # Now kubectl ends, and for a while the app has no pod.
        namespace.remove("second")
        os.kill(namespace.forwards()["second"], signal.SIGKILL)
        eventually(lambda: "has no pod of 'orders'" in ask("overview").get("message", ""))
        namespace.add("third", "orders", sidecar.http_port)
        eventually(lambda: ask("overview").get("appId") == "orders")
        assert list(namespace.forwards()) == ["billing", "first", "second", "third"]

        os.killpg(dashboard.pid, signal.SIGINT)  # A terminal sends it to kubectl as well.
        assert dashboard.communicate(timeout=TIMEOUT_SECONDS)[1] == ""
        assert dashboard.returncode == 0


async def test_a_listing_finds_new_apps_and_leaves_a_stopping_pod(sidecar, tmp_path, monkeypatch):
    namespace = Namespace(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    namespace.add("old", "orders", sidecar.http_port)
    async with covered((), True, None, None) as apps, apps.connected("orders") as old:
        namespace.pods["old"]["metadata"]["deletionTimestamp"] = "2030-01-31T09:00:00Z"
        namespace.add("new", "orders", sidecar.http_port)
        namespace.add("other", "billing", sidecar.http_port)

        await apps.list_pods()

        assert apps.names() == ["orders", "billing"]
        async with apps.connected("orders") as new:
            assert (old.pod, new.pod) == ("old", "new")
        assert not old.lost.done()  # Its call is still on its way.
    for pid in namespace.forwards().values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_reason_that_no_pod_can_be_reached_is_named(cli, kubectl):
    def error(*flags, env=kubectl):
        return cli(*LIST, "-k", *flags, env=env, status=1).stderr

    cli("wf", "-k", "-a", "orders", "list", env=kubectl)
    assert "Give -a one of: billing, orders" in error()
    assert "has a ready sidecar" in error("-a", "billing")
    assert "Forbidden" in error("-n", "other")
    assert "-k needs kubectl" in error(env={})
