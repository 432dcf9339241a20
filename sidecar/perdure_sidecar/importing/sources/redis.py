"""Reads the hashes that Dapr's `state.redis` writes."""

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from redis import exceptions
from redis.asyncio.connection import Connection

from perdure_sidecar.importing.sources.protocol import (
    KEYS_PER_SCAN,
    UNDECODABLE,
    Row,
    key_bytes,
    key_text,
)
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.redis import settings
from perdure_sidecar.stores.redis.driver import Argument, RedisDriver


class _Driver(RedisDriver):
    async def _prepare(self, connection: Connection) -> None:
        """Leaves out the store's registration, which would write."""

    def explain(self, error: Exception) -> StoreUnavailable | StoreUnusable | None:
        if isinstance(error, exceptions.NoPermissionError):
            return StoreUnusable(
                f"{self.where} does not let this user read Dapr's keys. Allow it SCAN and HGET."
            )
        if isinstance(error, exceptions.MovedError):
            return StoreUnusable(f"{self.where} is part of a cluster. {settings.NO_CLUSTER}")
        return super().explain(error)


class RedisSource:
    """The `Source` for `state.redis`. It sends no commands but SCAN and HGET."""

    def __init__(self, metadata: Metadata) -> None:
        server = settings.read(metadata)
        driver = _Driver(server, "", "")
        self.where = f"database {server.database} of {driver.where}"
        self._pool: Pool[Connection] = Pool(driver, server.pool_size, server.timeout)

    async def scan(self, prefix: str, suffix: str) -> AsyncIterator[Sequence[Row]]:
        pattern = b"*".join(
            re.sub(rb"[*?\[\]\\]", rb"\\\g<0>", key_bytes(p)) for p in (prefix, suffix)
        )
        cursor = b"0"
        while True:
            [(cursor, keys)] = await self._send(
                [("SCAN", cursor, "MATCH", pattern, "COUNT", KEYS_PER_SCAN)]
            )
            found = await self._send([("HGET", k, f) for k in keys for f in ("data", "version")])
            yield [
                Row(key_text(key), data or b"", version or b"")
                for key, data, version in zip(keys, found[::2], found[1::2], strict=True)
            ]
            if cursor == b"0":
                return

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return await self._send([("HGET", key_bytes(key), "data") for key in keys])

    async def close(self) -> None:
        await self._pool.close()

    async def _send(self, commands: Sequence[tuple[Argument, ...]]) -> list[Any]:
        async def send(connection: Connection) -> list[Any]:
            await connection.send_packed_command(connection.pack_commands(commands))
            return [await _answer(connection) for _ in commands]

        return await self._pool.run(send)


async def _answer(connection: Connection) -> Any:
    try:
        return await connection.read_response()
    except exceptions.ResponseError as error:
        if "WRONGTYPE" in str(error):
            return UNDECODABLE
        raise
