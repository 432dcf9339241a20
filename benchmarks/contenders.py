"""Everything whose throughput is measured: its servers, and the app that drives them."""

import json
import select
import socket
import subprocess
import sys

from benchmarks import installs
from benchmarks.bench import ROOT
from benchmarks.usage import cpu_seconds, settled_cpu_seconds
from tests.support.cluster import Cluster, await_even_placement
from tests.support.server_install import program
from tests.support.servers import HOST, _Server, free_port
from tests.support.sidecar import clean_environment, sum_of

PYTHON_SDK = (sys.executable, "-m", "benchmarks.drivers.dapr_app")
UNREACHED_LIMITS = {
    "globalMaxConcurrentWorkflowInvocations": 10_000,
    "globalMaxConcurrentActivityInvocations": 10_000,
}
TIMEOUT_SECONDS = 150
"""Seconds that a batch may overrun."""


class Contender:
    def __init__(self, bench, command, servers=(), sidecar=None):
        """`servers` are what durability costs, and `sidecar` is the one of them that is ours."""
        self.sidecar = sidecar
        self._scraped = sidecar and not bench.profiling  # Scrapes would clutter a profile.
        self._commits = 0
        self._pids = [server.pid for server in servers]
        with (bench.directory() / "app.log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            app = subprocess.Popen(command, cwd=ROOT, env=clean_environment(), bufsize=0, **pipes)
        self._app = bench.enter_context(app)
        bench.callback(self.stop_app)

    def stop_app(self):
        self._app.kill()

    def measure(self, shape, users, seconds):
        servers, app = cpu_seconds(*self._pids), cpu_seconds(self._app.pid)
        batch = self._batch(shape, users, seconds)
        count = batch["workflows"]
        figures = {
            "workflows a second": count / batch["seconds"],
            "median ms": batch["p50_ms"],
            "app CPU ms each": (cpu_seconds(self._app.pid) - app) / count * 1000,
        }
        if self._pids:
            used = settled_cpu_seconds(*self._pids) - servers
            figures["server CPU ms each"] = used / count * 1000
        if self._scraped:
            figures["commits each"] = self._new_commits() / count
        return figures

    def _batch(self, shape, users, seconds):
        self._app.stdin.write(f"{shape} {users} {seconds}\n".encode())
        if not select.select([self._app.stdout], [], [], seconds + TIMEOUT_SECONDS)[0]:
            raise TimeoutError(f"A batch of {shape} overran by {TIMEOUT_SECONDS} s.")
        if not (line := self._app.stdout.readline()):
            raise RuntimeError(f"The app exited in a batch of {shape}.")
        return json.loads(line)

    def _new_commits(self):
        samples = self.sidecar.samples()
        if bool(sum_of(samples, "local_activity_count", {})) != self.sidecar.fast_path:
            raise RuntimeError("The sidecar did not take the path that was to be measured.")
        before, self._commits = self._commits, sum_of(samples, "state_commit_count", {})
        return self._commits - before


class _Listening(_Server):
    def _serving(self):
        socket.create_connection((HOST, self.port), timeout=2).close()
        return True


class _Ceiling(_Listening):
    def _command(self):
        return [sys.executable, ROOT / "benchmarks" / "ceiling.py", self.port]


class _Temporal(_Listening):
    def _command(self):
        return [
            *("env", "TEMPORAL_VERSION_CHECK_DISABLED=1", program("temporalio-cli", "temporal")),
            *("server", "start-dev", "--headless", "--disable-config-file", "--disable-config-env"),
            *(f"--ip={HOST}", f"--port={self.port}", f"--metrics-port={free_port()}"),
            f"--db-filename={self.directory / 'temporal.db'}",
            "--dynamic-config-value=frontend.enableServerVersionCheck=false",
        ]


def ceiling(bench, sdk=PYTHON_SDK):
    server = bench.enter_context(_Ceiling(bench.directory()))
    return Contender(bench, [*sdk, server.address], [server])


def on_sqlite(bench, sdk=PYTHON_SDK, *, fast_path=True):
    name = "the fast path" if fast_path else "the default path"
    sidecar = bench.start(bench.sidecar(fast_path=fast_path), name)
    return Contender(bench, [*sdk, sidecar.grpc_address], [sidecar], sidecar)


def in_cluster(bench, *, limited=False):
    cluster = bench.enter_context(Cluster(bench.directory()))
    limits = {"features": ["WorkflowsFastPathWithLimits"], "workflow": UNREACHED_LIMITS}
    sidecar = cluster.sidecar(fast_path=True, **(limits if limited else {}))
    bench.start(sidecar, "the cluster with limits" if limited else "the cluster")
    await_even_placement([sidecar])
    servers = [sidecar, cluster.postgres, cluster.etcd, *cluster.schedulers]
    return Contender(bench, [*PYTHON_SDK, sidecar.grpc_address], servers, sidecar)


def dbos(bench):
    app = [installs.peers_python(), "-m", "benchmarks.drivers.dbos_app"]
    return Contender(bench, [*app, bench.directory() / "dbos.db"])


def temporal(bench):
    app = [installs.peers_python(), "-m", "benchmarks.drivers.temporal_app"]
    server = bench.enter_context(_Temporal(bench.directory()))
    return Contender(bench, [*app, server.address], [server])
