"""Connects to PostgreSQL, and says what its errors mean."""

import asyncio
import ssl
from typing import Any
from urllib.parse import urlencode

import asyncpg

from perdure_sidecar.stores.postgres.settings import Settings
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable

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
    "53100": "Its disk is full. Free some space, and work goes on without a restart.",
    "53300": "Lower maxConns in the Component, or raise max_connections on the server.",
    "55P03": "Another session holds a lock on Perdure's tables. End its transaction.",
    "25006": _STANDBY,
}
"""Remedies by SQLSTATE or by its class."""


class Rejected(StoreUnavailable):
    """PostgreSQL refused a value, so the statement changed nothing.

    `PostgresStore` then repeats the batch's writes one by one, so that only the one at fault fails.
    """


class PostgresDriver:
    """Opens connections to PostgreSQL for `Pool`, and turns its errors into advice.

    It tries each host in turn, and connects only to one that accepts writes. Its messages quote no
    stored data.
    """

    session = "read-write"
    """What the server has to offer. A standby would serve stale reads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._hosts = list(settings.hosts)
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
        if isinstance(error, TimeoutError):
            return StoreUnavailable(f"{where} did not answer in time. {_RETRY}")
        if isinstance(error, ssl.SSLCertVerificationError):
            return StoreUnusable(
                f"The certificate of {where} is not trusted ({error.verify_message}). Set "
                "sslrootcert to its authority's certificate, and host to a name that it lists."
            )
        if isinstance(error, asyncpg.ClientConfigurationError):
            return StoreUnusable(f"The settings for {where} are wrong: {error}. Correct them.")
        if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
            return StoreUnavailable(f"{where} is read-only. {_STANDBY}")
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
        if remedy := _PERMANENT.get(state) or _PERMANENT.get(state[:2]):
            return StoreUnusable(f"{said} {remedy}")
        if state[:2] in ("22", "23", "54"):
            return Rejected(f"{said} A value is too large or malformed for it.")
        return StoreUnavailable(f"{said} {_TRANSIENT.get(state, _RETRY)}")

    async def _connect_to(self, host: str, port: int) -> Any:
        settings = self._settings
        try:
            async with asyncio.timeout(settings.connect_timeout):
                return await asyncpg.connect(
                    f"postgresql://?{urlencode(settings.options)}",
                    host=host,
                    port=port,
                    target_session_attrs=self.session,
                    statement_cache_size=100 if settings.named_statements else 0,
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


def _is_about_a_file(error: ssl.SSLError) -> bool:
    return getattr(error, "library", None) in ("X509", "PEM") or "PEM lib" in str(error)
