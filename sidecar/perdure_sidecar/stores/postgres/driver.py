"""Connects to PostgreSQL, and says what its errors mean."""

import asyncio
import socket
import ssl
from typing import Any
from urllib.parse import urlencode

import asyncpg

from perdure_sidecar.stores.postgres.settings import Settings
from perdure_sidecar.stores.protocol import StoreFull, StoreUnavailable, StoreUnusable

_STANDBY = "Point the Component at the primary, or list every host."
_RETRY = "Check that it is running and can be reached; work goes on when it is back."
_PERMANENT = {
    "28": "Correct the Component's user and password, or the server's pg_hba.conf.",
    "3D": "Create the database, or correct its name in the Component.",
    "3F": "Create the schema, or name another in tableName or tablePrefix.",
    "42501": "Let this user create tables in the schema and use Perdure's tables there.",
    "42704": "Remove that setting from the connectionString.",
    "22023": "Correct that setting in the connectionString.",
    "42": "Perdure's tables are missing or altered. Restore them from a backup.",
    "XX": "The database may be corrupt. See the server's log, and restore from a backup.",
}
_TRANSIENT = {
    "53300": "Lower maxConns in the Component, or raise max_connections on the server.",
    "55P03": "Another session holds a lock on Perdure's tables. End its transaction.",
    "25006": _STANDBY,
}
"""Remedies by SQLSTATE or by its class."""
_POOLER_REFUSALS = {
    "unsupported startup parameter": (
        "PgBouncer does not pass that setting on. Remove it from the connectionString, and set it "
        "with ALTER ROLE. To choose a schema, name it in tableName or tablePrefix."
    ),
    "authentication failed": "Correct the Component's user and password, or PgBouncer's auth_file.",
    "no such database": "Correct its name in the Component, or add it to PgBouncer's databases.",
}
"""Remedies by PgBouncer's words, since it gives all of its errors one SQLSTATE."""
_ARRAY_TYPES = "SELECT " + ", ".join(
    f"NULL::{element}[]"
    for element in ("bytea", "smallint", "integer", "bigint", "boolean", "record")
)


class Rejected(StoreUnavailable):
    """PostgreSQL refused a value, so the statement changed nothing.

    `PostgresStore` then repeats the batch's writes one by one, so that only the one at fault fails.
    """


class PostgresDriver:
    """Opens connections to PostgreSQL for `Pool`, and turns its errors into advice.

    It tries each host in turn, and connects only to one that accepts writes. Its messages quote no
    stored data. Behind a pooler such as PgBouncer, where each transaction may get another session,
    it leaves nothing in a session: no named statement, setting or lock.
    """

    suitable = "current_setting('transaction_read_only') = 'off'"
    """What the server has to offer. A standby would serve stale reads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._hosts = list(settings.hosts)
        self._pooled = False
        self.where = f"PostgreSQL at {', '.join(f'{host}:{port}' for host, port in self._hosts)}"

    async def connect(self) -> Any:
        hosts = self._hosts
        for position, (host, port) in enumerate(hosts):
            try:
                connection = await self._connect_to(host, port)
            except Exception as error:
                if position + 1 == len(hosts) or isinstance(self.explain(error), StoreUnusable):
                    raise
            else:
                self._hosts = hosts[position:] + hosts[:position]
                return connection
        raise AssertionError("there is always a host")

    async def is_open(self, connection: Any) -> bool:
        return not connection.is_closed()

    async def drop(self, connection: Any) -> None:
        connection.terminate()

    def explain(self, error: Exception) -> StoreUnavailable | StoreUnusable | None:
        where = self.where
        if isinstance(error, StoreUnavailable | StoreUnusable):
            return error
        if isinstance(error, TimeoutError):
            return StoreUnavailable(f"{where} did not answer in time. {_RETRY}")
        if isinstance(error, ssl.SSLCertVerificationError):
            return StoreUnusable(
                f"The certificate of {where} is not trusted ({error.verify_message}). Set "
                "sslrootcert to its authority's certificate, and host to a name that it lists."
            )
        if isinstance(error, asyncpg.ClientConfigurationError):
            return StoreUnusable(f"The settings for {where} are wrong: {error}. Correct them.")
        if isinstance(error, asyncpg.PostgresError):
            return self._explain_refusal(error)
        if isinstance(error, ConnectionError) and "rejected SSL" in str(error):
            return StoreUnusable(f"{where} does not offer TLS. Turn it on, or change sslmode.")
        if isinstance(error, OSError):
            return StoreUnavailable(f"{where} cannot be reached ({error}). {_RETRY}")
        if isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError):
            return StoreUnavailable(
                f"The link to {where} failed ({type(error).__name__}). {_RETRY}"
            )
        return None

    def _explain_refusal(self, error: Any) -> StoreUnavailable | StoreUnusable:
        state = error.sqlstate or ""
        # Only the server's first line: its details, and the driver's messages, can quote data.
        said = f"{self.where} failed ({error.message or type(error).__name__}; SQLSTATE {state})."
        if state in ("42P05", "26000"):
            self._pooled = True
            return StoreUnavailable(
                f"{said} A pooler such as PgBouncer is moving prepared statements between "
                "sessions, so this sidecar has stopped using them. To start that way, set "
                "queryExecMode to exec, or raise the pooler's max_prepared_statements."
            )
        if state == "53100":
            return StoreFull(
                f"{said} Its disk is full. Free some space, and work goes on without a restart."
            )
        for words, advice in _POOLER_REFUSALS.items():
            if state == "08P01" and words in said:
                return StoreUnusable(f"{said} {advice}")
        if remedy := _PERMANENT.get(state) or _PERMANENT.get(state[:2]):
            return StoreUnusable(f"{said} {remedy}")
        if state[:2] in ("22", "23", "54"):
            return Rejected(f"{said} A value is too large or malformed for it.")
        return StoreUnavailable(f"{said} {_TRANSIENT.get(state, _RETRY)}")

    async def _connect_to(self, host: str, port: int) -> Any:
        async with asyncio.timeout(self._settings.connect_timeout):
            while True:
                pooled = self._pooled
                connection = await self._open(host, port)
                try:
                    if await self._prepare(connection, pooled):
                        return connection
                except BaseException:
                    connection.terminate()
                    raise
                connection.terminate()
                self._pooled = True

    async def _prepare(self, connection: Any, pooled: bool) -> bool:
        """False if it was opened as a direct connection, and turns out to lead to a pooler."""
        # asyncpg has no keep-alive setting, and no public way to reach its socket.
        self._keep_alive(connection._transport.get_extra_info("socket"))  # noqa: SLF001
        if not await holds(connection, self.suitable):
            raise StoreUnavailable(f"{self.where} is read-only. {_STANDBY}")
        if not self._settings.named_statements:
            return True
        if not pooled:
            # A pooler makes up the process ID that it gives a client at the start.
            return await holds(connection, f"pg_backend_pid() = {connection.get_server_pid():d}")
        # asyncpg changes a setting while it looks up a type. One transaction has one session.
        await connection.execute("BEGIN")
        await connection.fetch(_ARRAY_TYPES)
        await connection.execute("ROLLBACK")
        return True

    def _keep_alive(self, link: socket.socket) -> None:
        if link.family == socket.AF_UNIX:
            return
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(self._settings.keepalive))
        for name, value in self._settings.tcp_options.items():
            try:
                if hasattr(socket, name):  # Only Linux has them all.
                    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            except OSError as error:
                raise StoreUnusable(
                    f"This system refuses {value} for {name} ({error.strerror}). Lower that "
                    "keepalives setting in the connectionString."
                ) from None

    async def _open(self, host: str, port: int) -> Any:
        settings = self._settings
        try:
            return await asyncpg.connect(
                f"postgresql://?{urlencode(settings.options)}",
                host=host,
                port=port,
                target_session_attrs="any",
                statement_cache_size=100 if settings.named_statements and not self._pooled else 0,
                max_cached_statement_lifetime=0,
                max_cacheable_statement_size=0,
            )
        except (FileNotFoundError, IsADirectoryError, PermissionError, ssl.SSLError) as error:
            # A missing socket file is a server that is down; a handshake's errors have a reason.
            handshake = isinstance(error, ssl.SSLError) and not _is_about_a_file(error)
            if host.startswith("/") or handshake:
                raise
            raise StoreUnusable(
                f"A certificate or key for {self.where} cannot be loaded ({error.strerror}). "
                "Check sslrootcert, sslcert and sslkey, which are paths of PEM files."
            ) from None


async def holds(connection: Any, condition: str) -> bool:
    """Evaluates an SQL condition without preparing a statement."""
    return bool(await connection.execute(f"SELECT WHERE {condition}") == "SELECT 1")


def _is_about_a_file(error: ssl.SSLError) -> bool:
    return getattr(error, "library", None) in ("X509", "PEM") or "PEM lib" in str(error)
