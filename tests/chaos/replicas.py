"""An app under chaos: three replicas, each a sidecar, a worker process and a client."""

import itertools
import json
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from perdure.placement import shard_of
from tests.support.cluster import await_even_placement
from tests.support.deployment import Deployment
from tests.support.sdk import Client
from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually


def each(action, items, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(action, items))


class Body(NamedTuple):
    """One start of an activity."""

    task_id: int
    host: str
    at: float


class Replica:
    def __init__(self, sidecar):
        self.sidecar = sidecar
        self.name = sidecar.directory.name
        self.client = None
        """None while it takes no calls."""
        self.calls = 0
        self._worker = None

    def start(self):
        """Starts whichever of the sidecar and the worker is not running."""
        if not self.sidecar.running:
            self.sidecar.start()
        if self._worker is None:
            arguments = [self.sidecar.grpc_address, self.sidecar.directory.parent, self.name]
            self._worker = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.worker", *arguments],
                cwd=Path(__file__).parents[2],
                env=clean_environment(),
                stdin=subprocess.PIPE,
                start_new_session=True,  # For a fair share of the CPU, like the sidecars.
            )
        Deployment([self.sidecar]).await_workers(1)
        self.client = self.client or Client(self.sidecar.grpc_address)

    def kill_sidecar(self):
        client, self.client = self.client, None
        self.sidecar.kill()
        if client:
            client.close()

    def kill_worker(self):
        if worker := self._worker:
            self._worker = None
            worker.kill()
            worker.communicate()

    def kill(self):
        self.kill_sidecar()
        self.kill_worker()


class App:
    def __init__(self, cluster, path):
        self.path = path
        self.directory = cluster.directory / path
        self.directory.mkdir()
        (self.directory / "journal").touch()
        self.replicas = [
            Replica(cluster.sidecar(self.directory / name, app_id=path, fast_path=path == "fast"))
            for name in "abc"
        ]
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def start(self):
        each(Replica.start, self.replicas)
        self.settle()

    def settle(self):
        await_even_placement([each.sidecar for each in self.replicas if each.sidecar.running])

    def stop(self, replica):
        """As a pod stops: callers leave first. Returns the sidecar's exit status."""
        with self._lock:
            client, replica.client = replica.client, None
        eventually(lambda: not replica.calls)
        client.close()
        status = replica.sidecar.stop(TIMEOUT_SECONDS)
        replica.kill_worker()
        return status

    def close(self):
        for replica in self.replicas:
            replica.kill()

    @contextmanager
    def client(self, choice=0):
        """That of a replica which takes calls. It may be frozen, or cut off."""
        with self._lock:
            serving = [(each, client) for each in self.replicas if (client := each.client)]
            replica, client = serving[choice % len(serving)]
            replica.calls += 1
        try:
            yield client
        finally:
            with self._lock:
                replica.calls -= 1

    def ids_on(self, shards, prefix):
        """One new instance id for each of these shards."""
        wanted, ids = set(shards), []
        while wanted:
            if shard_of(instance_id := f"{prefix}-{next(self._numbers)}") in wanted:
                wanted.remove(shard_of(instance_id))
                ids.append(instance_id)
        return ids

    def bodies(self):
        """By instance id."""
        found = defaultdict(list)
        for line in (self.directory / "journal").read_text().split("\n")[:-1]:
            instance_id, *body = json.loads(line)
            found[instance_id].append(Body(*body))
        return found
