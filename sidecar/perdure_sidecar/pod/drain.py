"""Lets the app's workers finish what they have, before Kubernetes tells the app to stop.

When a pod ends, the kubelet starts every container's preStop hook at once, a native sidecar's too,
and signals a container only after its hook has returned. The sidecar's own hook starts the drain,
through a socket that only its container has. The hooks of the app's containers only wait for it.
So the port that they call can change nothing, and neither can the restart of one such container.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web

from perdure.pre_stop import WAIT_PATH
from perdure.tasks import Tasks
from perdure.together import wait_at_most

log = logging.getLogger(__name__)

BEGIN_TIMEOUT_SECONDS = 5.0
"""If the sidecar's hook has not run by then, only the caller's container is being restarted."""


class PodDrain:
    """Serves both kinds of preStop hook. `Sidecar` has one if the operator gave its pod the hooks.

    No hook waits for the workers for longer than `seconds` from the start of the drain.
    """

    def __init__(self, seconds: float, socket_path: Path) -> None:
        self._seconds = seconds
        self._socket_path = socket_path
        self._listening = False
        self._begun = asyncio.Event()
        self._over = asyncio.Event()

    def route(self) -> web.RouteDef:
        return web.get(WAIT_PATH, self._hold_app)

    async def listen(
        self, finish_work: Callable[[], Awaitable[None]], stack: AsyncExitStack
    ) -> None:
        """`finish_work` stops the handing out of work, and returns when the workers are idle."""
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        stack.callback(self._over.set)
        tasks.spawn(self._drain_when_asked(finish_work), "drain")
        server = await asyncio.start_unix_server(self._hold_sidecar, str(self._socket_path))
        stack.callback(server.close)
        self._listening = True

    async def _drain_when_asked(self, finish_work: Callable[[], Awaitable[None]]) -> None:
        await self._begun.wait()
        log.info("the pod is ending: workers get no new work, and %g s to finish", self._seconds)
        try:
            async with asyncio.timeout(self._seconds):
                await finish_work()
        except TimeoutError:
            log.warning(
                "activities are still running after %g s, and may run again on another replica: "
                "raise the pod's terminationGracePeriodSeconds, and perdure.io/drain-seconds if "
                "that is set",
                self._seconds,
            )
        finally:
            self._over.set()

    async def _hold_sidecar(self, _: asyncio.StreamReader, hook: asyncio.StreamWriter) -> None:
        self._begun.set()
        try:
            await self._over.wait()
        finally:
            hook.close()

    async def _hold_app(self, request: web.Request) -> web.Response:
        """`sleep` is the length of the app's own hook, which this one has taken the place of."""
        sleep = request.query.get("sleep", "0")
        if not (sleep.isascii() and sleep.isdecimal() and len(sleep) < 10):
            return web.Response(status=400, text="Give sleep as a whole number of seconds.\n")
        await asyncio.gather(asyncio.sleep(int(sleep)), self._until_over())
        return web.Response(status=204)

    async def _until_over(self) -> None:
        if self._listening:
            await wait_at_most(min(BEGIN_TIMEOUT_SECONDS, self._seconds), self._begun.wait())
        if self._begun.is_set():
            await self._over.wait()
