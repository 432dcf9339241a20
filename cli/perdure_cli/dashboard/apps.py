"""The apps that a dashboard covers, and the connection to a sidecar of each."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from perdure.tasks import Tasks
from perdure_cli.connect.base import CannotConnect, Connection
from perdure_cli.connect.kubectl import serving_pods
from perdure_cli.connect.target import check_flags, connect, connect_to_apps, namespace_in_cluster

LISTING_SECONDS = 10.0
"""How long a listing of a namespace's pods is used. None is made while no page is open."""
RETRY_SECONDS = 1.0
"""How long a failure to connect is the answer, so that a page's calls do not each run kubectl."""


class Apps(Protocol):
    """Where `Proxy` finds a sidecar for each call."""

    def names(self) -> Sequence[str]:
        """The first is the default, and never changes."""

    def connected(self, app_id: str) -> AbstractAsyncContextManager[Connection]:
        """Lasts for one call. Raises `CannotConnect`."""

    def give_up(self, app_id: str, connection: Connection) -> bool:
        """After a call got no answer. Returns whether the next may reach another sidecar."""


@asynccontextmanager
async def covered(
    addresses: Sequence[str], kubernetes: bool, namespace: str | None, app_id: str | None
) -> AsyncIterator[Apps]:
    """The apps that the command's flags choose. Raises `CannotConnect`."""
    check_flags(next(iter(addresses), None), kubernetes, namespace, app_id)
    if not kubernetes:
        async with connect_to_apps(addresses, namespace, app_id) as connections:
            yield FixedApps(connections)
        return
    apps = NamespaceApps(namespace_in_cluster(namespace), app_id)
    try:
        await apps.start()
        yield apps
    finally:
        await apps.close()


class FixedApps:
    """The `Apps` whose sidecars have addresses that last, such as those of a run file."""

    def __init__(self, connections: Mapping[str, Connection]) -> None:
        self._connections = connections

    def names(self) -> Sequence[str]:
        return list(self._connections)

    def connected(self, app_id: str) -> AbstractAsyncContextManager[Connection]:
        return nullcontext(self._connections[app_id])

    def give_up(self, app_id: str, connection: Connection) -> bool:
        return False


@dataclass(eq=False)
class _Forward:
    """One attempt to reach a pod, and the calls that are using it."""

    settled: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Connection | CannotConnect | None = None
    calls: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)
    retired: asyncio.Event = field(default_factory=asyncio.Event)


class NamespaceApps:
    """The `Apps` of a Kubernetes namespace, or one of them, each reached through a port forward.

    A forward starts with an app's first call, and has that pod's API token. Another replaces it
    when kubectl exits, a call gets no answer, or its pod stops serving while another serves.
    """

    def __init__(self, namespace: str, only: str | None) -> None:
        self._namespace = namespace
        self._only = only
        self._names = dict.fromkeys([only] if only else [])
        """An app stays here while it has no pod, as in the middle of a deploy."""
        self._forwards: dict[str, _Forward] = {}
        self._list_at = inf
        self._tasks = Tasks()

    async def start(self) -> None:
        """Fails at once if the flags are wrong."""
        if self._only:
            async with self.connected(self._only):
                pass
        else:
            self._names = dict.fromkeys(await serving_pods(self._namespace))
        self._list_at = time.monotonic() + LISTING_SECONDS

    async def close(self) -> None:
        await self._tasks.close()

    def names(self) -> Sequence[str]:
        if time.monotonic() >= self._list_at:
            self._list_at = inf
            self._tasks.spawn(self.list_pods(), "listing pods")
        return list(self._names)

    async def list_pods(self) -> None:
        before = {app_id: forward.outcome for app_id, forward in self._forwards.items()}
        try:
            with suppress(CannotConnect):  # The calls that it affects will report it.
                for app_id, pods in (await serving_pods(self._namespace)).items():
                    if not self._only:
                        self._names.setdefault(app_id)
                    used = before.get(app_id)
                    if pods and isinstance(used, Connection) and used.pod not in pods:
                        self.give_up(app_id, used)
        finally:
            self._list_at = time.monotonic() + LISTING_SECONDS

    @asynccontextmanager
    async def connected(self, app_id: str) -> AsyncIterator[Connection]:
        forward = self._forwards.get(app_id)
        if forward is None or forward.retired.is_set():
            forward = self._forwards[app_id] = _Forward()
            self._tasks.spawn(self._hold(app_id, forward), "port forward")
        forward.calls += 1
        forward.unused.clear()
        try:
            await forward.settled.wait()
            if not isinstance(forward.outcome, Connection):
                raise CannotConnect(str(forward.outcome or "kubectl gave no usable answer."))
            yield forward.outcome
        finally:
            forward.calls -= 1
            if not forward.calls:
                forward.unused.set()

    def give_up(self, app_id: str, connection: Connection) -> bool:
        if (forward := self._forwards[app_id]).outcome is connection:
            forward.retired.set()
        return True

    async def _hold(self, app_id: str, forward: _Forward) -> None:
        try:
            async with connect(None, True, self._namespace, app_id) as connection:
                forward.outcome = connection
                forward.settled.set()
                connection.lost.add_done_callback(lambda _: forward.retired.set())
                await forward.retired.wait()
                await forward.unused.wait()  # An action that is on its way keeps its connection.
        except CannotConnect as error:
            forward.outcome = error
            forward.settled.set()
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            forward.settled.set()
            forward.retired.set()
