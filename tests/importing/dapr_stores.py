"""Dapr's four kinds of state store on their real servers, each loaded with its dump."""

import base64
import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import redis

from perdure.manifests import ResolvedComponent
from tests.support.cluster import state_store
from tests.support.servers import HOST

KINDS = ["sqlite", "postgres-v1", "postgres-v2", "redis"]
DUMPS = Path(__file__).with_name("dumps")
INSTANCES = json.loads((DUMPS / "instances.json").read_text(encoding="utf-8"))


def key(instance_id, leaf, app_id="shop", namespace="default"):
    return f"{app_id}||dapr.internal.{namespace}.{app_id}.workflow||{instance_id}||{leaf}"


def dump(name):
    return (DUMPS / name).read_text(encoding="utf-8")


class _Store:
    """`put` takes the bytes that daprd saved, or None to delete. `rows` is all that daprd wrote."""

    version = "v1"

    def manifest(self, **more):
        manifest = state_store(self.type, **self.settings, **more)
        manifest["spec"]["version"] = self.version
        return manifest

    def component(self, **more):
        metadata = {name.lower(): str(value) for name, value in (self.settings | more).items()}
        return ResolvedComponent("store", self.type, self.version, None, metadata)


class Sqlite(_Store):
    type = "state.sqlite"

    def __init__(self, path, table="state"):
        self.path, self._table = path, table
        self.settings = {"connectionString": f"file:{path}"}
        self.settings |= {} if table == "state" else {"tableName": table}
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(dump("daprd-sqlite.sql"))
            if table != "state":
                database.execute(f"ALTER TABLE state RENAME TO {table}")

    def put(self, values, binary=True):
        with closing(sqlite3.connect(self.path)) as database, database:
            for name, value in values.items():
                database.execute(f"DELETE FROM {self._table} WHERE key = ?", (name,))
                if value is not None:
                    text = (base64.b64encode(value) if binary else value).decode()
                    database.execute(
                        f"INSERT INTO {self._table} (key, value, is_binary, etag) "
                        "VALUES (?, ?, ?, hex(randomblob(8)))",
                        (name, text, binary),
                    )

    def rows(self):
        with closing(sqlite3.connect(self.path)) as database:
            return database.execute(f"SELECT * FROM {self._table} ORDER BY key").fetchall()


class Postgres(_Store):
    type = "state.postgresql"

    def __init__(self, server, version, table="state"):
        self.version, self._server, self._table = version, server, table
        self.settings = {"connectionString": server.connection_string}
        statements = "DROP SCHEMA IF EXISTS public, shop CASCADE; CREATE SCHEMA public;"
        statements += "GRANT USAGE ON SCHEMA public TO PUBLIC;"
        statements += dump(f"daprd-postgres-{version}.sql")
        if table != "state":
            schema, name = table.split(".")
            statements += f"CREATE SCHEMA {schema}; ALTER TABLE state SET SCHEMA {schema};"
            statements += f"ALTER TABLE {schema}.state RENAME TO {name};"
            prefix = {"tablePrefix": table.removesuffix("state")}
            self.settings |= {"tableName": table} if version == "v1" else prefix
        self.sql(statements)

    def put(self, values, binary=True):
        statements = []
        for name, value in values.items():
            quoted = "'" + name.replace("'", "''") + "'"
            statements.append(f"DELETE FROM {self._table} WHERE key = {quoted}")
            if value is None:
                continue
            if self.version == "v2":
                row = rf"(key, value) VALUES ({quoted}, '\x{value.hex()}')"
            else:
                text = f'"{base64.b64encode(value).decode()}"' if binary else value.decode()
                row = f"(key, value, isbinary) VALUES ({quoted}, '{text}', {binary})"
            statements.append(f"INSERT INTO {self._table} {row}")
        self.sql(";".join(statements))

    def rows(self):
        return self.sql(f"SELECT xmin, * FROM {self._table} ORDER BY key")

    def sql(self, statements):
        return self._server.sql(statements)


class Redis(_Store):
    type = "state.redis"
    _databases = itertools.cycle(range(1, 16))

    def __init__(self, server):
        self.settings = {"redisHost": server.address, "redisDB": next(self._databases)}
        self._port = server.port
        with self.client() as client:
            client.flushdb()
            for name, fields in json.loads(dump("daprd-redis.json"))["hashes"].items():
                client.hset(name, mapping=fields | {"data": base64.b64decode(fields["data"])})

    def put(self, values, binary=True):
        with self.client() as client, client.pipeline() as together:
            for name, value in values.items():
                if value is None:
                    together.delete(name)
                else:
                    together.hset(name, "data", value).hincrby(name, "version")
            together.execute()

    def rows(self):
        with self.client() as client:
            names = [name for name in client.scan_iter() if not name.startswith(b"perdure:")]
            return {name: (client.hgetall(name), client.ttl(name)) for name in names}

    def client(self):
        return redis.Redis(HOST, self._port, self.settings["redisDB"])
