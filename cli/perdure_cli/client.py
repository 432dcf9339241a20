"""Calls to a sidecar's management API, for one command."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import aiohttp
import typer

from perdure_cli.connect.base import CannotConnect
from perdure_cli.connect.target import Address, AppId, Kubernetes, Namespace, connect
from perdure_cli.terminal import note

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

_REQUEST_TIMEOUT_SECONDS = 120.0
"""It is long because purging a large tree of workflows takes a single call."""
_PAGE = 1000
_LONGEST_URL_PART = 8000


class Refused(Exception):
    """A call to the management API failed, or got no answer.

    `code` is the API's error code, which bulk actions use to decide what to skip. `Target.run`
    prints the message and exits with status 1.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Target(NamedTuple):
    """The flags that choose a sidecar: `--address`, `-k`, `-n` and `-a`.

    Each workflow and reminder command takes one and calls `run`, which connects before any work is
    done.
    """

    address: Address = None
    kubernetes: Kubernetes = False
    namespace: Namespace = None
    app_id: AppId = None

    def flags(self) -> list[str]:
        return [
            *(["--address", self.address] if self.address else []),
            *(["-k"] if self.kubernetes else []),
            *(["-n", self.namespace] if self.namespace else []),
            *(["-a", self.app_id] if self.app_id else []),
        ]

    def run(self, work: Callable[["Client"], Awaitable[T]]) -> T:
        """Ends the command with status 1 if the sidecar is out of reach or refuses."""

        async def connected() -> T:
            async with self._client() as client:
                return await work(client)

        try:
            return asyncio.run(connected())
        except (CannotConnect, Refused) as error:
            note(f"Error: {error}")
            raise typer.Exit(1) from None

    @asynccontextmanager
    async def _client(self) -> AsyncIterator["Client"]:
        async with (
            connect(*self) as connection,
            aiohttp.ClientSession(
                f"{connection.base_url}/perdure/v1/",
                headers=connection.headers,
                timeout=aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_SECONDS),
            ) as session,
        ):
            yield Client(session)


class Client:
    """Calls the management API of one sidecar, for the command that `Target.run` gave it to.

    Every method raises `Refused` on failure. Arguments that are None are not sent.
    """

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def get(self, route: str, **parameters: object) -> Json:
        query = {name: str(value) for name, value in _given(parameters).items()}
        if sum(map(len, query.values())) > _LONGEST_URL_PART:
            raise Refused("ERR_MALFORMED_REQUEST", "No ID or name is that long. Check it.")
        return await self._call("GET", route, params=query)

    async def post(self, route: str, **fields: object) -> Json:
        return await self._call("POST", route, json=_given(fields))

    async def pages(self, route: str, most: int, **parameters: object) -> AsyncIterator[Json]:
        """Yields pages until there are `most` rows, or all rows if `most` is 0."""
        cursor, seen = None, 0
        while not most or seen < most:
            limit = min(_PAGE, most - seen) if most else _PAGE
            page = await self.get(route, limit=limit, cursor=cursor, **parameters)
            yield page
            cursor, seen = page["next"], seen + len(page[route])
            if cursor is None:
                return

    async def _call(self, method: str, route: str, **options: Any) -> Json:
        try:
            async with self._session.request(
                method, route, allow_redirects=False, **options
            ) as response:
                body: Json = await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError):
            caveat = ", so the change may or may not have been made" if method == "POST" else ""
            message = (
                f"The sidecar gave no answer{caveat}. Check that it is running, and try again."
            )
            raise Refused("ERR_NO_ANSWER", message) from None
        if not response.ok:
            raise Refused(body.get("errorCode", ""), body.get("message", f"HTTP {response.status}"))
        return body


def _given(values: Mapping[str, object]) -> Json:
    given = {name: value for name, value in values.items() if value is not None}
    try:
        # A URL would drop the stray bytes, and so name another instance.
        json.dumps(given, ensure_ascii=False).encode()
    except UnicodeError:
        message = "An argument is not UTF-8. Check it, and the terminal's encoding."
        raise Refused("ERR_MALFORMED_REQUEST", message) from None
    return given
