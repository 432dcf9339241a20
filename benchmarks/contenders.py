"""Everything whose throughput is measured: its servers, and the app that drives them."""

import json
import select
import socket
import subprocess
import sys

from benchmarks import installs
from benchmarks.bench import ROOT
from benchmarks.isolation import is_isolated
from benchmarks.usage import cpu_seconds, settled_cpu_seconds
from perdure.transport import Identity
from tests.compatibility.trees import program_of, tree_of
from tests.support.certificates import Authority
from tests.support.cluster import (
    Cluster,
    ClusterSidecar,
    SchedulerProcess,
    await_even_placement,
    state_store,
)
from tests.support.dapr_cluster import DaprCluster
from tests.support.server_install import program
from tests.support.servers import HOST, Etcd, Postgres, Redis, _Server, free_port
from tests.support.sidecar import PERDURE, Sidecar, clean_environment, samples_at, sum_of

PYTHON_SDK = (sys.executable, "-m", "benchmarks.drivers.dapr_app")
UNREACHED_LIMITS = {
    "globalMaxConcurrentWorkflowInvocations": 10_000,
    "globalMaxConcurrentActivityInvocations": 10_000,
}
TIMEOUT_SECONDS = 150
"""Seconds that a batch may overrun."""


class Contender:
    def __init__(self, bench, command, servers=(), sidecar=None):
        """`servers` are what durability costs, and the first of them is what the app calls.

        `sidecar` is that one again, if it is Perdure's.
        """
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
        first = cpu_seconds(*self._pids[:1])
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
            figures["sidecar CPU ms each"] = (cpu_seconds(self._pids[0]) - first) / count * 1000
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
        _check_path(samples, self.sidecar.fast_path)
        before, self._commits = self._commits, sum_of(samples, "state_commit_count", {})
        return self._commits - before


def _check_path(samples, fast_path):
    if bool(sum_of(samples, "local_activity_count", {})) != fast_path:
        raise RuntimeError("The sidecar did not take the path that was to be measured.")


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


def signing(bench):
    files = Authority(bench.directory()).issue(Identity("default", "orders"))
    flags = ["--tls-cert", files.cert, "--tls-key", files.key, "--tls-ca", files.ca]
    sidecar = bench.sidecar(fast_path=True, features=["WorkflowHistorySigning"], flags=flags)
    bench.start(sidecar, "the fast path with signing")
    return Contender(bench, [*PYTHON_SDK, sidecar.grpc_address], [sidecar], sidecar)


def in_cluster(bench, *, limited=False):
    cluster = bench.enter_context(Cluster(bench.directory()))
    limits = {"features": ["WorkflowsFastPathWithLimits"], "workflow": UNREACHED_LIMITS}
    sidecar = cluster.sidecar(fast_path=True, **(limits if limited else {}))
    bench.start(sidecar, "the cluster with limits" if limited else "the cluster")
    await_even_placement([sidecar])
    servers = [sidecar, cluster.postgres, cluster.etcd, *cluster.schedulers]
    return Contender(bench, [*PYTHON_SDK, sidecar.grpc_address], servers, sidecar)


def perdure(bench, sdk, store, fast_path, tree=None):
    """On SQLite it runs alone, and otherwise in a cluster. `tree` holds another revision."""
    command, directory = program_of(tree) if tree else PERDURE, bench.directory()
    component, servers = _store(bench, store)
    settings = {"fast_path": fast_path, "program": command, "components": [component]}
    if store == "sqlite":
        sidecar = Sidecar(directory, **settings)
    else:
        etcd = bench.enter_context(Etcd(directory))
        scheduler = SchedulerProcess(directory / "scheduler", etcd.endpoints)
        scheduler.program = command
        servers += [etcd, bench.enter_context(scheduler)]
        sidecar = ClusterSidecar(directory, [scheduler.address], **settings)
    bench.callback(sidecar.kill)
    if not tree:
        bench.start(sidecar, "the working tree")
    elif tree_of(sidecar.start()) != tree:
        raise RuntimeError("The other revision lacks some of Perdure's packages.")
    if store != "sqlite":
        await_even_placement([sidecar])
    return Contender(bench, [*sdk, sidecar.grpc_address], [sidecar, *servers], sidecar)


def daprd(bench, sdk, store, fast_path):
    if not is_isolated():
        raise RuntimeError("daprd is only run where loopback is the only network.")
    component, servers = _store(bench, store)
    dapr = bench.enter_context(DaprCluster(bench.directory(), bench.daprd))
    dapr.start(component, ["WorkflowsFastPath"] if fast_path else [])
    sidecar = bench.enter_context(dapr.sidecar("orders"))
    servers += [dapr.scheduler, dapr.placement]
    contender = Contender(bench, [*sdk, sidecar.address], [sidecar, *servers])
    # A daprd that is too old for the fast path ignores the feature.
    contender.measure("chain", 1, 0.25)
    _check_path(samples_at(sidecar.metrics_port), fast_path)
    return contender


def _store(bench, kind):
    """A Component for a new store that syncs every commit, and its server if it has one."""
    directory = bench.directory()
    if kind == "sqlite":
        return state_store("state.sqlite", connectionString=str(directory / "state.db")), []
    if kind == "redis":
        redis = bench.enter_context(Redis(directory))
        return state_store("state.redis", redisHost=redis.address), [redis]
    server = bench.enter_context(Postgres(directory, max_connections=300))
    component = state_store("state.postgresql", "v2", connectionString=server.connection_string)
    return component, [server]


def dbos(bench):
    app = [installs.peers_python(), "-m", "benchmarks.drivers.dbos_app"]
    return Contender(bench, [*app, bench.directory() / "dbos.db"])


def temporal(bench):
    app = [installs.peers_python(), "-m", "benchmarks.drivers.temporal_app"]
    server = bench.enter_context(_Temporal(bench.directory()))
    return Contender(bench, [*app, server.address], [server])
