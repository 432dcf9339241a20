"""`perdure operator` when things go wrong. The chart's tests run it when all is well."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from perdure.tasks import CriticalTaskFailed
from perdure_operator.process import CannotRun, serve
from perdure_operator.settings import OperatorSettings
from tests.support.crds import install_crds
from tests.support.http import call
from tests.support.servers import HOST, free_port
from tests.support.sidecar import PERDURE
from tests.support.waiting import TIMEOUT_SECONDS, eventually

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.fixture(scope="module")
def home(api_server):
    """The operator's namespace."""
    install_crds(api_server)
    return api_server.namespace()


@contextmanager
def operator(kubeconfig, namespace, directory, *flags, program=PERDURE):
    ports = {name: free_port() for name in ("webhook", "delivery", "healthz", "metrics")}
    command = [*program, "operator", "--sidecar-image=perdure"]
    command += [f"--{name}-port={port}" for name, port in ports.items()]
    command += [f"--kubeconfig={kubeconfig}", f"--work-dir={directory}"]
    command += [f"--scheduler-host-address={HOST}:{free_port()}", *flags]
    environment = {"PATH": os.defpath, "NAMESPACE": namespace, "POD_NAME": "operator-0"}
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stderr=log)
    try:
        yield process, ports
    finally:
        process.kill()
        process.wait()
        print((directory / "log").read_text())


def health(ports):
    with suppress(OSError):
        return call(ports["healthz"], "GET", "/healthz")


def test_with_no_api_server_it_is_not_ready_and_still_stops(api_server, tmp_path):
    config = json.loads(api_server.kubeconfig.read_text())
    with socket.socket() as refusing:
        refusing.bind((HOST, 0))
        config["clusters"][0]["cluster"]["server"] = f"https://{HOST}:{refusing.getsockname()[1]}"
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        with operator(tmp_path / "kubeconfig", "perdure", tmp_path) as (process, ports):
            eventually(lambda: (reply := health(ports)) and "did not answer" in str(reply.body))
            assert health(ports).status == 503
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--namespace-selector=a in (", "Write it like perdure.io/enabled=true."),
        ("--certificate-lifetime=1d", "Write it in hours: 24h."),
    ],
)
def test_a_bad_flag_ends_it_with_the_remedy(api_server, home, tmp_path, flag, advice):
    with operator(api_server.kubeconfig, home, tmp_path, flag) as (process, _):
        assert process.wait(TIMEOUT_SECONDS) > 0
    log = (tmp_path / "log").read_text()
    assert advice in log
    assert "Traceback" not in log


def test_a_loop_that_fails_ends_it_with_a_message(api_server, home, tmp_path):
    flags = f"--namespace-selector=served={home}", "--certificate-lifetime=2s"
    with operator(api_server.kubeconfig, home, tmp_path, *flags) as (process, ports):
        eventually(lambda: (reply := health(ports)) and reply.status == 200)
        eventually(lambda: block_renewal(tmp_path / "tls" / "tls.crt.new"))
        assert process.wait(TIMEOUT_SECONDS) == 1
    *_, last_line = (tmp_path / "log").read_text().splitlines()
    assert "failed, so this process has stopped" in last_line


def block_renewal(temporary_file):
    with suppress(FileExistsError):
        temporary_file.mkdir()
    return temporary_file.is_dir()


@pytest.fixture
def settings(api_server, home, tmp_path, monkeypatch):
    """For an operator in the test's own process, which its stop deadline must not end."""
    monkeypatch.setattr("perdure_operator.process._give_up", lambda: None)
    return OperatorSettings(
        namespace=home,
        namespace_selector=f"served={home}",
        kubeconfig=api_server.kubeconfig,
        work_dir=tmp_path / "work",
        **{f"{name}_port": free_port() for name in ("webhook", "delivery", "healthz", "metrics")},
    )


@pytest.mark.parametrize(
    ("step", "loop"),
    [
        ("reconcile.feed.Feed._read_all", "resource feed"),
        ("reconcile.watch._operate", "watches"),
        ("reconcile.reconciler.Reconciler.reconcile", "reconciler"),
        ("pki.keeper.Pki.start", "start-up"),
        ("pki.keeper.Pki._bundle_needs_repair", "Secret renewal"),
        ("inject.webhook.serve", "webhook"),
        ("delivery.service.Delivery.run", "delivery"),
        ("delivery.service.Delivery.changed", "connected sidecars"),
    ],
)
async def test_a_stray_cancellation_in_any_loop_stops_it(settings, monkeypatch, step, loop):
    """It is the failure that is easiest to miss, since it is not an `Exception`."""

    async def cancelled(*_):
        raise asyncio.CancelledError

    monkeypatch.setattr(f"perdure_operator.{step}", cancelled)
    with pytest.raises(CriticalTaskFailed, match=loop):
        await asyncio.wait_for(serve(settings), TIMEOUT_SECONDS)


async def test_a_work_directory_that_cannot_be_written_is_explained(settings):
    settings.work_dir.touch()
    with pytest.raises(CannotRun, match="Give --work-dir"):
        await asyncio.wait_for(serve(settings), TIMEOUT_SECONDS)


@pytest.mark.parametrize("text", ["", "token: [s3cret"])
async def test_an_unusable_kubeconfig_is_explained_without_quoting_it(tmp_path, text):
    (tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(CannotRun, match=r"not a kubeconfig in YAML\. Run in a pod") as caught:
        await serve(OperatorSettings(kubeconfig=tmp_path / "kubeconfig"))
    assert "s3cret" not in str(caught.value)


def test_the_other_commands_do_not_load_the_operator():
    probe = (
        "import sys, perdure_cli.main, perdure_sidecar.process;"
        "print(*{'kopf', 'kubernetes', 'perdure_operator'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == []
