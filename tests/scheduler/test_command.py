"""`perdure scheduler` as a process, on real etcd and real gRPC."""

import asyncio
import http.client
import json
import socket
import subprocess
import sys
from contextlib import closing, suppress
from random import Random

import psutil
import pytest
from typer import Typer
from typer.testing import CliRunner

from perdure.clock import SystemClock
from perdure.jobs import Job, JobKey, SchedulerUnavailable
from perdure.placement import ALL_SHARDS
from perdure.transport import SCHEDULER
from perdure.transport.grpc import GrpcTransport
from perdure_cli.scheduler import scheduler
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from tests.support.certificates import Authority
from tests.support.schedulers import ORDERS, Listener, until
from tests.support.servers import HOST, Etcd, free_port
from tests.support.waiting import eventually


class Process:
    def __init__(self, log, *flags, program=("-m", "perdure_cli")):
        self.log = log
        self.port, self.healthz_port, self.metrics_port = (free_port() for _ in range(3))
        self.address = f"{HOST}:{self.port}"
        command = [
            *(sys.executable, *program, "scheduler", f"--port={self.port}"),
            *(f"--healthz-port={self.healthz_port}", f"--metrics-port={self.metrics_port}", *flags),
        ]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def get(self, port, path):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=30)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode()
        return None, ""

    def health(self):
        return self.get(self.healthz_port, "/healthz")


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*flags, **options):
        started.append(Process(tmp_path / f"scheduler-{len(started)}.log", *flags, **options))
        return started[-1]

    yield launch
    for each in started:
        each.process.kill()
        each.process.wait()


async def test_jobs_survive_a_kill_with_tls_on_every_link(tmp_path, launch):
    authority = Authority(tmp_path / "authority")
    ours = authority.issue(SCHEDULER)
    with Etcd(tmp_path, tls=True) as etcd:
        flags = [
            *(f"--listen-address={HOST}", "--replica-count=2", "--log-as-json"),
            *(f"--tls-cert={ours.cert}", f"--tls-key={ours.key}", f"--tls-ca={ours.ca}"),
            f"--etcd-endpoints={HOST}:{free_port()}, https://{etcd.endpoints[0]}",
            *(f"--etcd-cert={etcd.tls.client_cert}", f"--etcd-key={etcd.tls.client_key}"),
            f"--etcd-ca={etcd.tls.ca}",
        ]
        killed, survivor = launch(*flags), launch(*flags)
        transport, listener = GrpcTransport(authority.issue(ORDERS)), Listener()
        jobs = RemoteJobs(ORDERS, [killed.address, survivor.address], transport, Random(0))
        running = asyncio.create_task(jobs.run(listener))
        try:
            ids = {f"order-{n}" for n in range(300)}
            timers = [Job(JobKey(each, "timer"), "first", SystemClock().now()) for each in ids]
            while timers:
                await until(lambda: len(jobs.connected_addresses) == 2)
                with suppress(SchedulerUnavailable):
                    timers = await jobs.write(timers, [])
            killed.process.kill()
            jobs.serve(ALL_SHARDS)
            await until(lambda: set(listener.ids) == ids)
            assert killed.address not in jobs.connected_addresses
        finally:
            running.cancel()
            await asyncio.wait([running])
            await transport.close()

        eventually(lambda: survivor.health() == (200, "ready\n"))
        _, metrics = survivor.get(survivor.metrics_port, "/metrics")
        assert "# TYPE dapr_scheduler_jobs_triggered_total counter" in metrics
        assert 'dapr_scheduler_jobs_triggered_total{type="actor"}' in metrics
        survivor.process.terminate()
        assert survivor.process.wait(60) == 0
    assert all(json.loads(line)["msg"] for line in survivor.log.read_text().splitlines())


def test_without_etcd_it_says_so_keeps_to_loopback_and_still_stops(launch):
    nowhere = f"{HOST}:{free_port()}"
    process = launch(f"--etcd-endpoints={nowhere}")
    eventually(lambda: nowhere in process.health()[1])
    assert process.health()[0] == 503
    sockets = psutil.Process(process.process.pid).net_connections()
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [address.removeprefix("::ffff:") for address in listening] == [HOST] * 3
    process.process.terminate()
    assert process.process.wait(60) == 0


WITH_A_BUG_IN_THE_ENGINE = """
import runpy
from perdure_scheduler.engine import Engine
Engine._promote = lambda *_: 1 // 0
runpy.run_module("perdure_cli", run_name="__main__")
"""


def test_a_failed_loop_ends_the_process_with_its_traceback_and_a_message(launch):
    flags = f"--etcd-endpoints={HOST}:{free_port()}", "--log-as-json"
    broken = launch(*flags, program=("-c", WITH_A_BUG_IN_THE_ENGINE))
    assert broken.process.wait(60) == 1
    *logged, message = broken.log.read_text().splitlines()
    assert any("ZeroDivisionError" in json.loads(line).get("traceback", "") for line in logged)
    assert message.startswith("The background task 'jobs' failed, so this process has stopped.")


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_port_in_use_is_named_with_its_flag(launch, flag):
    with socket.create_server((HOST, port := free_port())):
        refused = launch(f"--etcd-endpoints={HOST}:{free_port()}", f"{flag}={port}")
        assert refused.process.wait(60) == 1
    assert refused.log.read_text() == (
        f"Cannot listen on {HOST}:{port}: Address already in use. "
        f"Choose another {flag} or --listen-address.\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--etcd-endpoints=localhost"], "HOST:PORT"),
        (["--etcd-endpoints="], "HOST:PORT"),
        (["--etcd-endpoints=localhost:70000"], "HOST:PORT"),
        (["--etcd-endpoints=http://localhost:1", f"--etcd-ca={__file__}"], "http://"),
        ([f"--etcd-ca={__file__}"], "PEM"),
        ([f"--etcd-cert={__file__}", f"--etcd-key={__file__}"], "PEM"),
        ([f"--etcd-cert={__file__}"], "--etcd-key"),
        ([f"--tls-cert={__file__}"], "--tls-ca"),
        (["--etcd-client-username=root"], "PERDURE_ETCD_PASSWORD"),
        (["--etcd-client-password=s3cret"], "--etcd-client-username"),
        (["--replica-count=0"], "--replica-count"),
        (["--log-level=loud"], "debug"),
    ],
)
def test_bad_flags_are_explained(flags, message):
    (app := Typer()).command()(scheduler)
    result = CliRunner().invoke(app, [f"--etcd-endpoints={HOST}:{free_port()}", *flags])
    assert result.exit_code == 2
    assert message in result.output
