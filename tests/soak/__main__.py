"""Runs a real cluster under a steady load, and fails unless everything levels off.

One app has a sidecar on each path, with two schedulers, etcd, PostgreSQL and a directory of blobs.
A run of under 30 minutes shortens the retention, the long timers and the periods in proportion.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.usage import MIB, cpu_seconds
from tests.soak.levels import GROWTH_ALLOWED, Level
from tests.soak.load import Load
from tests.support.cluster import Cluster, await_even_placement, start_together
from tests.support.deployment import Deployment
from tests.support.sdk import Client
from tests.support.sidecar import clean_environment

FULL_MINUTES = 30
SAMPLES = 90
RETENTION, LONG_NAP = 180, 150
"""Both are further away than the two minutes within which an alarm has a reminder."""
SLACK = {"memory, MiB": 4, "size, MiB": 1, "count": 20}
POSTGRES_SLACK = 16
"""MiB. Each connection that a sidecar's pool adds is a process of about half that."""

TABLE_BYTES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


class Soak:
    def __init__(self, cluster, scale):
        self.cluster, self.blobs = cluster, cluster.directory / "blobs"
        self.blobs.mkdir()
        self.sidecars = [self._sidecar(path, scale) for path in ("fast", "default")]
        start_together(self.sidecars)
        await_even_placement(self.sidecars)
        self.pids = {"PostgreSQL": cluster.postgres.pid, "etcd": cluster.etcd.pid}
        self.pids |= {each.directory.name: each.pid for each in cluster.schedulers + self.sidecars}
        for sidecar in self.sidecars:
            self.pids[f"worker of {sidecar.directory.name}"] = self._worker(sidecar).pid
        Deployment(self.sidecars).await_workers(len(self.sidecars))
        self.clients = [cluster.enter_context(Client(s.grpc_address)) for s in self.sidecars]
        self.series = defaultdict(list)

    def _sidecar(self, path, scale):
        target = {
            "apiVersion": "dapr.io/v1alpha1",
            "kind": "Component",
            "metadata": {"name": "payloads"},
            "spec": {
                "type": "bindings.localstorage",
                "version": "v1",
                "metadata": [{"name": "rootPath", "value": str(self.blobs)}],
            },
        }
        return self.cluster.sidecar(
            self.cluster.directory / f"sidecar-{path}",
            fast_path=path == "fast",
            features=["WorkflowPayloadOffload"],
            components=[target],
            workflow={
                "payloadOffload": {"component": "payloads", "threshold": "16Ki"},
                "stateRetentionPolicy": {"anyTerminal": f"{RETENTION * scale:.0f}s"},
            },
            periods=dict.fromkeys(("sweep_interval", "reaper_idle_ttl"), f"{60 * scale:.1f}s"),
        )

    def _worker(self, sidecar):
        worker = subprocess.Popen(
            [sys.executable, "-m", "tests.soak.worker", sidecar.grpc_address],
            cwd=Path(__file__).parents[2],
            env=clean_environment(),
            stdin=subprocess.PIPE,
        )
        self.cluster.callback(worker.communicate)
        return worker

    def sample(self):
        cluster, blobs = self.cluster, list(_file_sizes(self.blobs))
        etcd = cluster.etcd.members[0]._get("/metrics").decode()
        jobs = sum(_metric(each.metrics(), "perdure_scheduler_jobs") for each in cluster.schedulers)
        found = {(name, "memory, MiB"): _memory(pid) / MIB for name, pid in self.pids.items()} | {
            ("store", "size, MiB"): int(cluster.postgres.sql(TABLE_BYTES)) / MIB,
            ("blob target", "size, MiB"): sum(blobs) / MIB,
            ("etcd", "size, MiB"): _metric(etcd, "etcd_mvcc_db_total_size_in_bytes") / MIB,
            ("stored workflows", "count"): len(list(self.clients[0].iter_workflow_instance_ids())),
            ("blob files and directories", "count"): len(blobs),
            ("jobs in etcd", "count"): jobs,
        }
        for key, value in found.items():
            self.series[key].append(value)
        return found

    def run(self, load, seconds):
        """Returns the share of a core that the cluster and its workers used."""
        began, used = time.monotonic(), cpu_seconds(*self.pids.values())
        for number in range(1, SAMPLES + 1):
            while time.monotonic() < began + seconds * number / SAMPLES:
                load.start_due()
                load.check_due()
                time.sleep(0.05)
            found = self.sample()
            if number == 1:
                print("Columns:", "; ".join(" ".join(key) for key in found))
            if number % 6 == 0:
                values = " ".join(f"{value:6.1f}" for value in found.values())
                print(f"{(time.monotonic() - began) / 60:4.1f} min {values}", flush=True)
        return (cpu_seconds(*self.pids.values()) - used) / seconds

    def problems(self):
        """Prints the table."""
        print(f"\n{'Median of each third':42}{'first':>9}{'middle':>9}{'last':>9}")
        for (name, unit), samples in self.series.items():
            level = Level.of(samples)
            holds = level.holds(POSTGRES_SLACK if name == "PostgreSQL" else SLACK[unit])
            medians = "".join(f"{value:9.1f}" for value in level)
            print(f"{f'{name}: {unit}':42}{medians}  {'level' if holds else 'GROWS'}")
            if not holds:
                yield f"{name} ({unit}) grew by over {GROWTH_ALLOWED:.0%} in the last third"
            if not level.last:
                yield f"{name} ({unit}) is zero, so the load did not reach it"
        for process in self.sidecars + self.cluster.schedulers:
            if not process.running or "Traceback" in process.logs:
                yield f"{process.directory.name} ended by itself or logged a traceback"


def _memory(pid):
    """Resident memory. For PostgreSQL it is what its processes hold besides the shared buffers."""
    parent, total = psutil.Process(pid), 0
    if not (children := parent.children(recursive=True)):
        return parent.memory_info().rss
    for process in (parent, *children):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _file_sizes(directory):
    """A directory counts as an empty file, so that leftover ones show."""
    for parent, _, names in os.walk(directory):
        yield 0
        for name in names:
            with suppress(FileNotFoundError):
                yield Path(parent, name).stat().st_size


def _metric(text, name):
    return float(re.search(rf"^{name} (\S+)", text, re.MULTILINE)[1])


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=FULL_MINUTES, help="at least 3")
    parser.add_argument("--rate", type=float, default=1, help="orders started each second")
    options = parser.parse_args()
    if options.minutes < 3:
        parser.error("Nothing has time to level off in under 3 minutes.")
    scale = min(1, options.minutes / FULL_MINUTES)
    directory = tempfile.mkdtemp(prefix="perdure-soak-")
    print(f"Logs are in {directory}, and are kept after a failure.", flush=True)
    cluster = Cluster(directory, schedulers=2)
    cluster.postgres.settings["autovacuum_naptime"] = f"{60 * scale:.0f}s"
    # As in the chart. etcd keeps this many of its latest writes in memory.
    cluster.etcd.settings["snapshot_count"] = round(10_000 * scale)
    with cluster:
        soak = Soak(cluster, scale)
        load = Load(soak.clients, options.rate, LONG_NAP * scale)
        share = soak.run(load, options.minutes * 60)
        load.finish()
        problems = [*soak.problems(), *load.problems]
    print(
        f"\n{load.completed} of {load.started} orders completed with the right output, and one "
        f"workflow ran {load.rounds} generations. The cluster used {share:.0%} of a core."
    )
    if problems:
        print(f"{len(problems)} problems:", *problems[:20], sep="\n  ")
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
