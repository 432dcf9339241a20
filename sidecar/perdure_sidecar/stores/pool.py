"""Connections to a database server, lent for one bounded call at a time.

The drivers' own pools talk to the server when a connection comes back or a call is cancelled, which
hangs if the server has gone silent, and they may repeat a command. This one drops any connection
on which a call did not succeed, and repeats nothing.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Generic, Protocol, TypeVar

from perdure_sidecar.stores.group_commit import CLOSED
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnreachable, StoreUnusable

DEFAULT_MAX_IDLE = 300.0

C = TypeVar("C")
T = TypeVar("T")


class Driver(Protocol[C]):
    """What `Pool` needs to know about one kind of database: PostgreSQL or Redis."""

    async def connect(self) -> C: ...

    async def is_open(self, connection: C) -> bool:
        """Judges without waiting for the server."""

    async def drop(self, connection: C) -> None:
        """Closes without waiting for the server."""

    def explain(self, error: Exception) -> StoreUnavailable | StoreUnusable | None:
        """None for an error that is no fault of the server or the network."""


class Pool(Generic[C]):
    """A bounded set of connections, through which the PostgreSQL and Redis stores make every call.

    A call ends within the timeout and is never repeated. Faults of the server or the network are
    raised as `StoreUnavailable`, or as `StoreUnusable` while the store is opening. A connection
    that has been idle for `max_idle` seconds is dropped, as a firewall may have forgotten it.
    """

    def __init__(
        self, driver: Driver[C], size: int, timeout: float, max_idle: float = DEFAULT_MAX_IDLE
    ) -> None:
        self._max_idle = max_idle
        self._driver = driver
        self._timeout = timeout
        self._slots = asyncio.Semaphore(size)
        self._low_priority_slots = asyncio.Semaphore(max(1, size // 4))
        self._idle: deque[tuple[C, float]] = deque()
        """Each with the time at which it expires, soonest first."""
        self._closed = False
        self.opening = True
        """Once the store is open, callers expect `StoreUnavailable` whatever the cause."""

    async def run(self, call: Callable[[C], Awaitable[T]], *, low_priority: bool = False) -> T:
        """Calls of `low_priority` share a quarter of the connections, so they delay no others."""
        share = self._low_priority_slots if low_priority else nullcontext()
        connected = False
        try:
            async with asyncio.timeout(self._timeout), share, self._slots:
                connection = await self._take()
                connected = True
                return await self._lend(connection, call)
        except Exception as error:
            failure = self._explain(error, connected and not isinstance(error, TimeoutError))
            if failure is None:
                raise
        # The idle ones most likely share the fault, and each would cost a caller its deadline.
        await self._drop_idle()
        raise failure

    async def close(self) -> None:
        self._closed = True
        await self._drop_idle()

    async def _lend(self, connection: C, call: Callable[[C], Awaitable[T]]) -> T:
        reusable = False
        try:
            result = await call(connection)
            reusable = not self._closed
            return result
        finally:
            if reusable:
                self._idle.append((connection, asyncio.get_running_loop().time() + self._max_idle))
            else:
                await self._driver.drop(connection)

    async def _take(self) -> C:
        if self._closed:
            raise StoreUnavailable(CLOSED)
        while self._idle and self._idle[0][1] <= asyncio.get_running_loop().time():
            await self._driver.drop(self._idle.popleft()[0])
        while self._idle:
            connection, _ = self._idle.pop()
            if await self._driver.is_open(connection):
                return connection
            await self._driver.drop(connection)
        return await self._driver.connect()

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._driver.drop(self._idle.pop()[0])

    def _explain(self, error: Exception, reached: bool) -> Exception | None:
        ours = isinstance(error, StoreUnavailable | StoreUnusable)
        failure = error if ours else self._driver.explain(error)
        if failure is None or self.opening:
            return failure
        if not reached and not self._closed:
            return StoreUnreachable(*failure.args)
        return StoreUnavailable(*failure.args) if isinstance(failure, StoreUnusable) else failure
