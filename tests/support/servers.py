"""Real etcd, PostgreSQL, PgBouncer and Redis on loopback, as context managers.

Each has `pid`, `kill()` (SIGKILL), `start()` (same port and data; returns once it serves),
`freeze()` and `thaw()`. `tls=True` makes certificates and leaves their paths in `.tls`.
"""

import http.client
import itertools
import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support.server_certificates import Certificates
from tests.support.server_install import locked, pgbouncer, program

HOST = "127.0.0.1"
PORTS = range(20000, 32000)
"""Below the ports that Linux and macOS give to outgoing connections."""
START_DEADLINE = 90


def free_port():
    """All of this user's test processes draw from one counter, so no two get the same port."""
    with locked(Path(tempfile.gettempdir()) / f"perdure-test-ports-{os.geteuid()}") as counter:
        counter.seek(0)
        drawn = int(counter.read() or 0)
        for position in range(drawn, drawn + len(PORTS)):
            port = PORTS[position % len(PORTS)]
            with socket.socket() as probe, suppress(OSError):
                probe.bind((HOST, port))
                counter.truncate(0)
                counter.write(str(position + 1))
                return port
    raise RuntimeError(f"No port in {PORTS} is free.")


def _certificates(tls, directory):
    return Certificates.create(directory / "tls") if tls is True else tls or None


class _Context:
    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()


class _Server(_Context):
    """One server process. Subclasses give `_command()` and `_serving()`."""

    _stop_signal = signal.SIGKILL

    def __init__(self, directory):
        self.directory = Path(directory).absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.log = self.directory / f"server-{self.port}.log"
        self._process = None
        self._run_as = {}

    @property
    def pid(self):
        return self._process.pid if self._process else None

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        self.launch()
        self._wait_until(self._serving)

    def launch(self):
        """Starts the process, unless it is running, and does not wait for it."""
        if self.running:
            return
        self.kill()
        command = [str(part) for part in self._command()]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._run_as,
            )
        # However this process ends, the pipe closes and the watchdog ends the server.
        stop = f"kill -{self._stop_signal.name[3:]} {self.pid}; kill -CONT {self.pid}"
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read _; {stop}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self):
        if self._process is None:
            return
        family = self.freeze()
        self._signal(family, signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.communicate()
        self._process.wait()
        self._process = None
        for member in family:
            with suppress(psutil.NoSuchProcess):
                while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    def freeze(self):
        # The parent first, so that it starts no child that would be missed.
        self._signal(self._family()[:1], signal.SIGSTOP)
        self._signal(family := self._family(), signal.SIGSTOP)
        return family

    def thaw(self):
        self._signal(self._family(), signal.SIGCONT)

    def close(self):
        if self.running:
            self.thaw()
            self._process.send_signal(self._stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self.kill()

    def _family(self):
        with suppress(psutil.NoSuchProcess):
            if self.running:
                parent = psutil.Process(self.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    @staticmethod
    def _signal(processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _wait_until(self, condition):
        deadline = time.monotonic() + START_DEADLINE
        while self.running and time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException):
                if condition():
                    return
            time.sleep(0.02)
        ending = self.log.read_text(errors="replace")[-3000:]
        raise RuntimeError(f"{type(self).__name__} did not start. Its log ends:\n{ending}")


class Postgres(_Server):
    """`settings` go to the server, as in `Postgres(directory, fsync="off")`."""

    user = "postgres"
    password = "test-password"
    _stop_signal = signal.SIGQUIT  # Unlike SIGKILL, it frees the shared memory.

    def __init__(self, directory, *, tls=False, **settings):
        super().__init__(directory)
        self.tls = _certificates(tls, self.directory)
        self.connection_string = self.connection_string_for("postgres")
        self.settings = settings
        self._home = None
        self._databases = itertools.count(1)

    def connection_string_for(self, database):
        return f"postgresql://{self.user}:{self.password}@{self.address}/{database}"

    def new_database(self, name=None):
        """Returns its connection string."""
        name = name or f"test_{next(self._databases)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.connection_string_for(name)

    def sql(self, statement, connection_string=None):
        """Returns what psql prints: a line for each row, with `|` between columns."""
        psql = program("postgresql", "psql")
        target = connection_string or self.connection_string
        return _run([psql, "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement, target])

    def dump(self, *options):
        """Returns what pg_dump prints. The last option is a connection string."""
        return _run([program("postgresql", "pg_dump"), "--restrict-key=test", *options])

    def restore(self, dump, connection_string):
        psql = program("postgresql", "psql")
        _run([psql, "-Xq", "-v", "ON_ERROR_STOP=1", connection_string], input=dump)

    def close(self):
        super().close()
        if self._run_as:
            shutil.rmtree(self._home)
            self._home, self._run_as = None, {}

    def _command(self):
        if self._home is None:
            self._initialise()
        settings = {
            "port": self.port,
            "listen_addresses": HOST,
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",
            "shared_buffers": "32MB",
            **({"ssl": "on"} if self.tls else {}),
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [program("postgresql", "postgres"), "-D", self._home / "data", *options]

    def _initialise(self):
        self._home = self.directory
        if os.geteuid() == 0:
            # PostgreSQL refuses root, and no other user can reach into root's test directories.
            nobody = pwd.getpwnam("nobody")
            self._home = Path(tempfile.mkdtemp(prefix="perdure-postgres-", dir="/tmp"))
            os.chown(self._home, nobody.pw_uid, nobody.pw_gid)
            self._run_as = {
                "user": nobody.pw_uid,
                "group": nobody.pw_gid,
                "extra_groups": [],
                "cwd": self._home,
            }
        data = self._home / "data"
        if data.exists():
            return
        self._give(self._home / "password", self.password)
        _run(
            [
                *(program("postgresql", "initdb"), "-D", data, "-U", self.user, "--no-sync"),
                *("--encoding=UTF8", "--locale=C", "--auth=scram-sha-256"),
                f"--pwfile={self._home / 'password'}",
            ],
            **self._run_as,
        )
        if self.tls:
            self._give(data / "server.crt", self.tls.server_cert.read_text())
            self._give(data / "server.key", self.tls.server_key.read_text())

    def _give(self, path, text):
        path.touch(mode=0o600)
        path.write_text(text)
        if self._run_as:
            os.chown(path, self._run_as["user"], self._run_as["group"])

    def _serving(self):
        lines = (self._home / "data" / "postmaster.pid").read_text().splitlines()
        return lines[:1] == [str(self.pid)] and lines[-1].strip() == "ready"


class PgBouncer(_Server):
    """In front of a `Postgres`, by default in transaction mode. It tracks no prepared statements.

    It takes its sessions in turn, so a client that relies on keeping one soon fails.
    """

    def __init__(self, directory, postgres, pool_mode="transaction"):
        super().__init__(directory)
        self._pool_mode = pool_mode
        self._postgres = postgres
        self.connection_string = self.through(postgres.connection_string)

    def through(self, connection_string):
        return connection_string.replace(self._postgres.address, self.address)

    def _command(self):
        path, environment = pgbouncer()
        self._run_as = {"env": environment}
        version = re.search(r"(\d+)\.(\d+)", _run([path, "--version"], env=environment))
        users, config = self.directory / "users.txt", self.directory / "pgbouncer.ini"
        users.write_text(f'"{Postgres.user}" "{Postgres.password}"\n')
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": users,
            "pool_mode": self._pool_mode,
            "default_pool_size": 4,
            "server_round_robin": 1,
        }
        if tuple(map(int, version.groups())) >= (1, 21):
            settings["max_prepared_statements"] = 0
        if os.geteuid() == 0:
            settings["user"] = "nobody"
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        target = f"* = host={HOST} port={self._postgres.port}"
        config.write_text(f"[databases]\n{target}\n[pgbouncer]\n{lines}")
        return [path, config]

    def _serving(self):
        return socket.create_connection((HOST, self.port), timeout=2).close() is None


class Redis(_Server):
    """Syncs every write, unless `settings` say otherwise: `Redis(directory, appendonly="no")`.

    With `tls` it also demands a client certificate. `sentinel_of` makes it a sentinel that watches
    another `Redis` under the name "main".
    """

    def __init__(self, directory, *, tls=False, sentinel_of=None, **settings):
        super().__init__(directory)
        self.tls = _certificates(tls, self.directory)
        self._role = ["--sentinel"] if sentinel_of else []
        chosen = {"bind": HOST, "port": self.port, "dir": f'"{self.directory}"'}
        if sentinel_of:
            chosen["sentinel"] = f"monitor main {HOST} {sentinel_of.port} 1"
        else:
            chosen |= {"appendonly": "yes", "appendfsync": "always", "save": '""'}
        if self.tls:
            chosen |= {
                "port": 0,
                "tls_port": self.port,
                "tls_cert_file": f'"{self.tls.server_cert}"',
                "tls_key_file": f'"{self.tls.server_key}"',
                "tls_ca_cert_file": f'"{self.tls.ca}"',
            }
        self._config = self.directory / f"redis-{self.port}.conf"
        lines = (
            f"{name.replace('_', '-')} {value}\n" for name, value in (chosen | settings).items()
        )
        self._config.write_text("".join(lines))

    def _command(self):
        return [program("redis-server", "redis-server"), self._config, *self._role]

    def _serving(self):
        with socket.create_connection((HOST, self.port), timeout=2) as plain:
            context = self.tls and self.tls.client_context()
            with context.wrap_socket(plain, server_hostname=HOST) if context else plain as link:
                link.sendall(b"PING\r\n")
                return link.recv(64).startswith((b"+PONG", b"-NOAUTH"))


class EtcdMember(_Server):
    def __init__(self, cluster, name):
        super().__init__(cluster.directory / name)
        self.name = name
        self.endpoint = self.address
        self.peer_url = f"http://{HOST}:{free_port()}"
        self._cluster = cluster

    def healthy(self):
        """Whether it can serve a read through a quorum."""
        with suppress(OSError, http.client.HTTPException):
            return json.loads(self._get("/health"))["health"] == "true"
        return False

    def _serving(self):
        # A member that has no quorum cannot get any further than listening.
        if not self._cluster.has_quorum:
            return socket.create_connection((HOST, self.port), timeout=2).close() is None
        return self.healthy()

    def _get(self, path):
        if tls := self._cluster.tls:
            context = tls.client_context()
            link = http.client.HTTPSConnection(HOST, self.port, timeout=3, context=context)
        else:
            link = http.client.HTTPConnection(HOST, self.port, timeout=3)
        with closing(link):
            link.request("GET", path)
            return link.getresponse().read()

    def _command(self):
        cluster, tls = self._cluster, self._cluster.tls
        url = f"{'https' if tls else 'http'}://{self.endpoint}"
        settings = {
            "name": self.name,
            "data_dir": self.directory / "data",
            "listen_client_urls": url,
            "advertise_client_urls": url,
            "listen_peer_urls": self.peer_url,
            "initial_advertise_peer_urls": self.peer_url,
            "initial_cluster": ",".join(f"{m.name}={m.peer_url}" for m in cluster.members),
        }
        if tls:
            settings |= {
                "cert_file": tls.server_cert,
                "key_file": tls.server_key,
                "trusted_ca_file": tls.ca,
                "client_cert_auth": "true",
            }
        settings |= cluster.settings
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return [program("etcd", "etcd"), *options]


class Etcd(_Context):
    """`endpoints` are `host:port`, and each of `members` can be killed, frozen and started.

    With `tls` it also demands a client certificate. `settings` become flags, as in
    `Etcd(directory, quota_backend_bytes=1 << 24)`.
    """

    def __init__(self, directory, members=1, *, tls=False, **settings):
        self.directory = Path(directory).absolute()
        self.tls = _certificates(tls, self.directory)
        self.settings = settings
        self.members = [EtcdMember(self, f"etcd-{number}") for number in range(members)]
        self.endpoints = [member.endpoint for member in self.members]

    @property
    def pid(self):
        """The first member's."""
        return self.members[0].pid

    @property
    def has_quorum(self):
        return 2 * sum(member.running for member in self.members) > len(self.members)

    def start(self):
        self._each(EtcdMember.launch)
        self._each(EtcdMember.start)

    def kill(self):
        self._each(EtcdMember.kill)

    def freeze(self):
        self._each(EtcdMember.freeze)

    def thaw(self):
        self._each(EtcdMember.thaw)

    def wipe(self):
        """Kills every member, deletes its data, and starts an empty cluster on the same ports."""
        self.kill()
        self._each(lambda member: shutil.rmtree(member.directory / "data"))
        self.start()

    def close(self):
        self.kill()

    def _each(self, action):
        for member in self.members:
            action(member)


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()
