"""Connects to Redis, and says what its errors mean.

It uses bare connections, since a client that repeated a committed write would see a conflict.
"""

import asyncio
import logging
import ssl
import uuid
from typing import Any, TypeAlias
from urllib.parse import quote

from redis import exceptions
from redis.asyncio.connection import Connection, SSLConnection

from perdure_sidecar.stores.protocol import StoreFull, StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.redis import scripts
from perdure_sidecar.stores.redis.settings import NO_CLUSTER, Login, Settings
from perdure_sidecar.stores.rows import check_format

log = logging.getLogger(__name__)

Argument: TypeAlias = bytes | str | int

SENTINEL_POLL_INTERVAL = 0.5

_RETRY = "Check that it is running and can be reached; work goes on when it is back."
_NO_PROXY = "and that no proxy in front of it refuses scripts that declare no keys"
_AT_RISK = "so a crash can lose workflow steps that were acknowledged"


class RedisDriver:
    """Opens connections to Redis for `Pool`, runs scripts on them, and explains errors.

    Each new connection checks the stored format. With sentinels, it follows the master that they
    name and drops its connections to the previous one.
    """

    def __init__(self, settings: Settings, namespace: str, app_id: str) -> None:
        self._settings = settings
        self._sentinels = list(settings.hosts)
        self._master = settings.hosts[0]
        # Quoting keeps ':' out of both names, so no app's prefix begins another's.
        self.prefix = f"perdure:{quote(namespace, safe='')}:{quote(app_id, safe='')}:"
        self.where = f"Redis at {', '.join(f'{host}:{port}' for host, port in settings.hosts)}"
        self.identity = ""

    async def connect(self) -> Connection:
        settings = self._settings
        if settings.master_name and not self.identity:
            self._master = await self._ask_sentinels()
        connection = self._connection(self._master, settings.login, settings.database)
        try:
            async with asyncio.timeout(settings.connect_timeout):
                await connection.connect()  # type: ignore[no-untyped-call]
            await self._prepare(connection)
        except BaseException:
            await self.drop(connection)
            raise
        return connection

    async def follow_sentinels(self) -> None:
        """A former master goes on taking writes for a while, so no error would tell us."""
        failing = False
        while True:
            await asyncio.sleep(SENTINEL_POLL_INTERVAL)
            try:
                self._master, failing = await self._ask_sentinels(), False
            except Exception as error:
                if not failing:
                    message = "no sentinel names the master, so a fail-over would go unnoticed: %s"
                    log.warning(message, self.explain(error) or repr(error))
                failing = True

    async def is_open(self, connection: Connection) -> bool:
        if (connection.host, connection.port) != self._master:
            return False
        try:
            return connection.is_connected and not await connection.can_read()
        except exceptions.RedisError:
            return False

    async def drop(self, connection: Connection) -> None:
        await connection.disconnect(nowait=True)

    async def evaluate(
        self, connection: Connection, script: scripts.Script, *argv: Argument
    ) -> Any:
        try:
            return await _command(connection, "EVALSHA", script.digest, 0, self.prefix, *argv)
        except exceptions.NoScriptError:
            return await _command(connection, "EVAL", script.source, 0, self.prefix, *argv)

    def explain(self, error: Exception) -> StoreUnavailable | StoreUnusable | None:
        where = self.where
        if isinstance(error, TimeoutError | exceptions.TimeoutError):
            return StoreUnavailable(f"{where} did not answer in time. {_RETRY}")
        if not isinstance(error, exceptions.RedisError | OSError):
            return None
        # Redis quotes the arguments of a command that it does not know.
        cause = str(error).partition(", with args")[0].partition(" script:")[0][:200].rstrip(".")
        if isinstance(error, exceptions.AuthenticationError):
            return StoreUnusable(
                f"{where} refused the login. Correct redisUsername and redisPassword, or "
                "sentinelUsername and sentinelPassword."
            )
        if isinstance(error.__cause__ or error.__context__, ssl.SSLCertVerificationError):
            return StoreUnusable(
                f"The certificate of {where} is not trusted ({cause}). Put its authority in the "
                "file that SSL_CERT_FILE names, and use a name that it lists as redisHost."
            )
        if isinstance(error, exceptions.NoPermissionError) or "ACL" in cause or "NOPERM" in cause:
            return StoreUnusable(
                f"{where} denies a command ({cause}). Allow this user scripts, reads and writes "
                "on the keys perdure:*, and +select if redisDB is above 0."
            )
        if "undeclared key" in str(error) or "without any input keys" in str(error):
            return StoreUnusable(
                f"{where} runs only scripts that declare their keys, and Perdure's cannot. Use a "
                "plain Redis or Valkey, start Dragonfly with "
                "--default_lua_flags=allow-undeclared-keys, or use state.postgresql."
            )
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM " in cause:
            return StoreFull(
                f"{where} failed ({cause}). It is out of memory: raise maxmemory, or purge "
                "finished workflows."
            )
        if isinstance(error, exceptions.ReadOnlyError) or "READONLY" in cause:
            remedy = "It is a replica: point redisHost at the master."
        elif "MISCONF" in cause:
            remedy = "It cannot write to its disk, which may be full: free some space."
        elif "WRONGTYPE" in cause:
            remedy = f"Another program has overwritten a key under {self.prefix}. Restore it."
        elif "DB index" in cause or "SELECT" in cause or "unknown command" in cause:
            return StoreUnusable(
                f"{where} failed ({cause}). Check redisDB, and that it is a plain Redis that "
                "runs scripts. For a sentinel, set failover and sentinelMasterName."
            )
        elif isinstance(error, exceptions.ConnectionError | exceptions.InvalidResponse):
            remedy = f"{_RETRY} If it never answers, check enableTLS and clientCert, {_NO_PROXY}."
        else:
            remedy = _RETRY
        return StoreUnavailable(f"{where} failed ({cause}). {remedy}")

    def _connection(self, address: tuple[str, int], login: Login, database: int = 0) -> Connection:
        options: dict[str, Any] = {
            "host": address[0],
            "port": address[1],
            "db": database,
            "username": login.username,
            "password": login.password,
            "protocol": 2,
            "socket_timeout": None,
            "socket_connect_timeout": self._settings.connect_timeout,
            "socket_keepalive": True,
        }
        if self._settings.tls is None:
            return Connection(**options)
        connection = SSLConnection(**options)
        connection.ssl_context.context = self._settings.tls
        return connection

    async def _ask_sentinels(self) -> tuple[str, int]:
        settings, sentinels = self._settings, self._sentinels
        assert settings.master_name
        failure: Exception | None = None
        for position, address in enumerate(sentinels):
            connection = self._connection(address, settings.sentinel_login)
            try:
                async with asyncio.timeout(settings.connect_timeout):
                    question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", settings.master_name)
                    master = await _command(connection, *question)
            except Exception as error:  # The next sentinel may still answer.
                failure = error
                continue
            finally:
                await self.drop(connection)
            if master:
                self._sentinels = sentinels[position:] + sentinels[:position]
                return master[0].decode(), int(master[1])
        raise failure or StoreUnusable(
            f"{self.where} knows no master called {settings.master_name!r}. "
            "Correct sentinelMasterName."
        )

    async def _prepare(self, connection: Connection) -> None:
        """Runs on every connection: a server that restarted empty gets our identity back."""
        if not self.identity:
            await self._review(connection)
        offer = self.identity or str(uuid.uuid4())
        version, identity = await self.evaluate(connection, scripts.REGISTER, offer)
        check_format(int(version) if version.isdigit() else None, scripts.FORMAT, self.where)
        self.identity = self.identity or identity.decode()

    async def _review(self, connection: Connection) -> None:
        lines = (await _if_allowed(connection, "INFO") or b"").decode(errors="replace").split()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        if info.get("cluster_enabled") == "1":
            raise StoreUnusable(f"{self.where} is part of a cluster. {NO_CLUSTER}")
        synced = await _if_allowed(connection, "CONFIG", "GET", "appendfsync")
        remedy = "Set appendonly yes and appendfsync always"
        if info.get("aof_enabled") == "0":
            log.warning("%s has appendonly off, %s. %s", self.where, _AT_RISK, remedy)
        elif not synced or "aof_enabled" not in info:
            log.warning("%s does not say whether it syncs its writes. %s", self.where, remedy)
        elif synced[1] != b"always":
            policy = synced[1].decode()
            log.warning("%s has appendfsync %s, %s. %s", self.where, policy, _AT_RISK, remedy)
        if info.get("maxmemory_policy", "").startswith("allkeys") and info.get("maxmemory") != "0":
            log.warning(
                "%s may evict workflows when its memory is full. Set maxmemory-policy noeviction",
                self.where,
            )
        if self._settings.master_name:
            log.warning(
                "%s replicates after it acknowledges, so a fail-over can lose the last workflow "
                "steps",
                self.where,
            )


async def _command(connection: Connection, *arguments: Argument) -> Any:
    await connection.send_command(*arguments)
    return await connection.read_response()


async def _if_allowed(connection: Connection, *arguments: Argument) -> Any:
    try:
        return await _command(connection, *arguments)
    except exceptions.ResponseError:
        return None
