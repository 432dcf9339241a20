"""A real cluster on loopback: etcd members, `perdure scheduler` processes, PostgreSQL and sidecars.

    with Cluster(tmp_path, etcd_members=3, schedulers=3, tls=True) as cluster:
        sidecars = cluster.start_sidecars(3, app_id="orders", fast_path=True)
        cluster.schedulers[0].kill()

Every process has `kill()`, `start()`, `freeze()` and `thaw()`. With `proxied=True` every link that
a sidecar or a scheduler opens passes through a `Proxy`, which a test can break.
"""

import http.client
import itertools
import re
import signal
from contextlib import ExitStack, closing
from pathlib import Path

from perdure.placement import SHARD_COUNT
from perdure.transport import SCHEDULER, Identity
from tests.support.certificates import Authority
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Etcd, Postgres, _Server, free_port
from tests.support.sidecar import PERDURE, Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually

PROXY_HOST = "127.0.0.2"
"""A sidecar advertises the port that it listens on, so its proxy needs another address."""

_PLACEMENT = re.compile(r"joining the cluster|placement changed.* shards=(\d+) replicas=(\d+)")


def state_store(kind, version="v1", **metadata):
    items = [{"name": name, "value": value} for name, value in metadata.items()]
    items.append({"name": "actorStateStore", "value": "true"})
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": "statestore"},
        "spec": {"type": kind, "version": version, "metadata": items},
    }


def _tls_flags(files):
    if not files:
        return []
    return [f"--tls-cert={files.cert}", f"--tls-key={files.key}", f"--tls-ca={files.ca}"]


class SchedulerProcess(_Server):
    """`start()` returns once it is ready, which takes etcd. `launch()` does not wait."""

    def __init__(self, directory, etcd_endpoints, *, replica_count=1, tls=None, flags=()):
        super().__init__(directory)
        self.etcd_endpoints = list(etcd_endpoints)
        self.replica_count = replica_count
        self.tls = tls
        self.flags = list(flags)
        self.program = PERDURE
        self.healthz_port, self.metrics_port = free_port(), free_port()
        self.etcd_links = []

    @property
    def logs(self):
        return self.log.read_text(errors="replace")

    def stop(self, timeout=TIMEOUT_SECONDS):
        """Sends SIGTERM, and returns the exit status."""
        self._process.terminate()
        status = self._process.wait(timeout)
        self.kill()
        return status

    def restart(self):
        self.kill()
        self.start()

    def metrics(self):
        return self._get(self.metrics_port, "/metrics")[1]

    def _serving(self):
        return self._get(self.healthz_port, "/healthz")[0] == 200

    def _command(self):
        return [
            *(*self.program, "scheduler", f"--id={self.directory.name}"),
            *(f"--listen-address={HOST}", f"--port={self.port}"),
            *(f"--healthz-port={self.healthz_port}", f"--metrics-port={self.metrics_port}"),
            f"--etcd-endpoints={','.join(self.etcd_endpoints)}",
            f"--replica-count={self.replica_count}",
            *_tls_flags(self.tls),
            *self.flags,
        ]

    @staticmethod
    def _get(port, path):
        with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()


class ClusterSidecar(Sidecar):
    """`schedulers` (addresses) and `tls` (`TlsFiles`) are read at each start, like the rest."""

    # Linux shares the CPU out by session, so a busy test cannot starve it out of its lease.
    _own_session = True

    def __init__(self, directory, schedulers, *, tls=None, **settings):
        super().__init__(directory, **settings)
        self.schedulers = list(schedulers)
        self.tls = tls
        self.internal_port = free_port()
        self.env.setdefault("DAPR_HOST_IP", HOST)
        self.scheduler_links, self.store_link, self.peer_link = [], None, None
        """In a proxied cluster. `peer_link` carries the calls that other sidecars make to it."""

    @property
    def placement(self):
        """(its shards, the app's replicas) by this run's last table, or None before the first."""
        shards, replicas = (_PLACEMENT.findall(self.logs) or [("", "")])[-1]
        return (int(shards), int(replicas)) if shards else None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _command(self):
        return [
            *super()._command(),
            f"--scheduler-host-address={','.join(self.schedulers)}",
            f"--dapr-internal-grpc-listen-address={HOST}",
            f"--dapr-internal-grpc-port={self.internal_port}",
            *_tls_flags(self.tls),
        ]


def start_together(sidecars):
    for sidecar in sidecars:
        sidecar.launch()
    for sidecar in sidecars:
        eventually(sidecar._healthy)


def await_even_placement(sidecars):
    """Waits until these sidecars are all of their app's replicas, and share its shards evenly."""

    def check():
        placements = [sidecar.placement or (0, 0) for sidecar in sidecars]
        assert {replicas for _, replicas in placements} == {len(sidecars)}, placements
        assert sum(shards for shards, _ in placements) == SHARD_COUNT, placements
        assert min(placements)[0] == SHARD_COUNT // len(sidecars), placements
        return True

    eventually(check)


class Cluster(ExitStack):
    def __init__(
        self, directory, *, etcd_members=1, schedulers=1, tls=False, proxied=False, program=PERDURE
    ):
        """`program` is the `perdure` command that schedulers and sidecars are first given."""
        super().__init__()
        self.directory = Path(directory).absolute()
        self.authority = Authority(self.directory / "authority") if tls else None
        self.etcd = Etcd(self.directory, etcd_members)
        self.postgres = Postgres(self.directory / "postgres", max_connections=300)
        self.schedulers = []
        self.sidecars = []
        self._scheduler_count = schedulers
        self._proxied = proxied
        self._program = program
        self._numbers = itertools.count()

    def __enter__(self):
        try:
            self.enter_context(self.etcd)
            for number in range(self._scheduler_count):
                self._add_scheduler(f"scheduler-{number}").launch()
            self.enter_context(self.postgres)
            for scheduler in self.schedulers:
                scheduler.start()
        except BaseException:
            self.close()
            raise
        return self

    def certificate(self, app_id, namespace="default"):
        return self.authority and self.authority.issue(Identity(namespace, app_id))

    def sidecar(self, directory=None, *, app_id="orders", database=None, **settings):
        """A sidecar that is not started yet, and ends with the cluster at the latest.

        All share one database, unless `database` is another's connection string or `components`
        has a state store. `tls` replaces its certificate, and the other settings are `Sidecar`'s.
        """
        namespace = settings.get("env", {}).get("NAMESPACE", "default")
        settings.setdefault("tls", self.certificate(app_id, namespace))
        settings.setdefault("program", self._program)
        sidecar = ClusterSidecar(
            directory or self.directory / f"{app_id}-{next(self._numbers)}",
            [scheduler.address for scheduler in self.schedulers],
            app_id=app_id,
            **settings,
        )
        database = database or self.postgres.connection_string
        if self._proxied:
            sidecar.scheduler_links = [self._proxy(each.port) for each in self.schedulers]
            sidecar.schedulers = [link.address for link in sidecar.scheduler_links]
            port = sidecar.internal_port
            sidecar.peer_link = self._proxy(port, host=PROXY_HOST, port=port)
            sidecar.env["DAPR_HOST_IP"] = PROXY_HOST
            sidecar.store_link = self._proxy(self.postgres.port)
            database = database.replace(self.postgres.address, sidecar.store_link.address)
        if not any(each["spec"]["type"].startswith("state.") for each in sidecar.components):
            sidecar.components.append(
                state_store("state.postgresql", "v2", connectionString=database)
            )
        self.sidecars.append(sidecar)
        self.callback(sidecar.kill)
        return sidecar

    def start_sidecars(self, count, **settings):
        """All the replicas of one app. Returns once they share its shards."""
        sidecars = [self.sidecar(**settings) for _ in range(count)]
        start_together(sidecars)
        await_even_placement(sidecars)
        return sidecars

    def _add_scheduler(self, name):
        links = [self._proxy(member.port) for member in self.etcd.members if self._proxied]
        scheduler = SchedulerProcess(
            self.directory / name,
            [each.address for each in links or self.etcd.members],
            replica_count=self._scheduler_count,
            tls=self.authority and self.authority.issue(SCHEDULER),
        )
        scheduler.etcd_links = links
        scheduler.program = self._program
        self.schedulers.append(scheduler)
        self.callback(scheduler.close)
        return scheduler

    def _proxy(self, target_port, **where):
        return self.enter_context(Proxy(target_port, **where))
