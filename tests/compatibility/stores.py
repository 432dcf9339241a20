"""Each kind of state store on its real server, saved to a fixture and restored from one.

A store is a context manager that works in `directory`. With `fixture`, it starts from that.
"""

import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import redis

from tests.support import servers
from tests.support.server_install import program

FIXTURES = Path(__file__).with_name("fixtures")


class _Store(ExitStack):
    def __init__(self, directory, fixture=None):
        super().__init__()
        self.directory = directory
        self.blobs = directory / "blobs"
        self._restored = fixture is not None
        if fixture:
            shutil.copytree(fixture, directory, dirs_exist_ok=True)
            shutil.unpack_archive(directory / "blobs.zip", self.blobs)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def save(self, fixture):
        fixture.mkdir(parents=True)
        # As files, the blobs would have paths too long to check out on Windows.
        shutil.make_archive(fixture / "blobs", "zip", self.blobs)
        self._save(fixture)


class Sqlite(_Store):
    component_type = "state.sqlite"
    _FILES = ("state.db", "embedded/state.db")

    def _start(self):
        self.settings = {"connectionString": str(self.directory / "state.db")}

    def _save(self, fixture):
        (fixture / "embedded").mkdir()
        for name in self._FILES:
            self._sql(name, "PRAGMA wal_checkpoint(TRUNCATE)")
            shutil.copyfile(self.directory / name, fixture / name)

    def set_format(self, version):
        for name in self._FILES:
            self._sql(name, f"UPDATE perdure_format SET version = {version}")

    def _sql(self, name, statement):
        with closing(sqlite3.connect(self.directory / name)) as database:
            database.executescript(statement)


class Postgres(_Store):
    component_type = "state.postgresql"

    def _start(self):
        self._server = self.enter_context(servers.Postgres(self.directory / "server"))
        self.settings = {"connectionString": self._server.connection_string}
        if self._restored:
            self._run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", self.directory / "dump.sql")

    def _save(self, fixture):
        self._run("pg_dump", "--no-owner", "-f", fixture / "dump.sql")

    def set_format(self, version):
        self._server.sql(f"UPDATE perdure_format SET version = {version}")

    def _run(self, name, *arguments):
        command = [program("postgresql", name), *arguments, self._server.connection_string]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class Redis(_Store):
    component_type = "state.redis"

    def _start(self):
        # With no append-only file, the server loads dump.rdb from its directory.
        server = self.enter_context(servers.Redis(self.directory, appendonly="no"))
        self._client = self.enter_context(redis.Redis(servers.HOST, server.port))
        self.settings = {"redisHost": server.address}

    def _save(self, fixture):
        self._client.save()
        shutil.copyfile(self.directory / "dump.rdb", fixture / "dump.rdb")

    def set_format(self, version):
        for key in self._client.keys("perdure:*:meta"):
            self._client.hset(key, "format", version)


KINDS = {"sqlite": Sqlite, "postgres": Postgres, "redis": Redis}
