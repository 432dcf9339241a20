"""The app under test: its process, and the worker in it."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from perdure.wire import taskhub_pb2 as pb
from perdure_cli.run.children import Child, Children
from perdure_cli.run.environment import environment
from perdure_cli.run.plan import AppPlan
from perdure_sidecar.api.replay_hub import ReplayHub
from perdure_sidecar.core import code
from perdure_sidecar.core.exports import Export
from perdure_sidecar.core.sdks import Traits

_EXIT_TIMEOUT_SECONDS = 2.0


class NoWorker(Exception):
    """The command gives no worker, so nothing more can be checked. The message says why."""


class WorkerLost(Exception):
    """The worker crashed or hung on a turn, and the app has been stopped. The message says how."""


class Build:
    """Has the app answer turns. It starts the app on first use, and again after a `WorkerLost`.

    The app's output goes to standard error. Its input stays open and empty, since many apps wait
    for a key before they exit.
    """

    def __init__(self, command: Sequence[str], timeout: float, start_timeout: float) -> None:
        self._plan = AppPlan(flags={}, command=command)
        self._timeout = timeout
        self._start_timeout = start_timeout
        self._children = Children()
        self._stack = AsyncExitStack()
        self._running: tuple[ReplayHub, Child] | None = None
        self.refused: Sequence[str] = ()
        """Calls of the app's own that were refused."""

    async def answer(
        self, export: Export, request_for: Callable[[Traits], list[bytes]]
    ) -> pb.WorkflowResponse | None:
        """None means that no worker has the workflow. Raises `NoWorker` or `WorkerLost`."""
        hub, app = self._running or await self._start(export.app_id)
        if not hub.workers:
            await self._await_worker(hub, app)
        for worker in list(hub.workers):
            parts = request_for(worker.traits)
            answer = hub.send(worker, export.instance_id, parts)
            await _first_of(self._timeout, answer, worker.gone, app.ended)
            if not answer.done():
                if worker.gone.done():
                    await _first_of(_EXIT_TIMEOUT_SECONDS, app.ended)
                cause = self._loss(app, worker.gone.done(), sum(map(len, parts)))
                app.send(signal.SIGKILL)
                await self.stop()
                raise WorkerLost(cause)
            if not code.lacks_workflow(answer.result(), export.name):
                return answer.result()
        return None

    async def stop(self) -> None:
        self._running = None
        await self._stack.aclose()

    async def _start(self, app_id: str) -> tuple[ReplayHub, Child]:
        # Each start has ports of its own, so nothing that an earlier one left can answer for it.
        hub = ReplayHub(app_id, os.environ.get("DAPR_API_TOKEN", ""))
        self.refused = hub.refused
        announced = await self._stack.enter_async_context(hub.serving())
        watchdog = await self._children.start_watchdog(())
        self._stack.push_async_callback(_end, watchdog)
        reader, writer = os.pipe()
        self._stack.callback(os.close, writer)
        try:
            app = await self._children.start(
                self._plan.command,
                stops_first=True,
                env=environment(os.environ, self._plan, announced),
                stdin=reader,
                stdout=2,
                process_group=0,
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise NoWorker(
                f"Cannot run {self._plan.command[0]!r}: {cause}. Check the command after the --."
            ) from None
        finally:
            os.close(reader)
        self._stack.push_async_callback(_end, app)
        self._running = hub, app
        return self._running

    async def _await_worker(self, hub: ReplayHub, app: Child) -> None:
        connected = asyncio.ensure_future(hub.has_worker.wait())
        try:
            await _first_of(self._start_timeout, connected, app.ended)
        finally:
            connected.cancel()
        if hub.workers:
            return
        cause = f"No worker connected within {self._start_timeout:g} s (--start-timeout)."
        if not app.is_running:
            cause = f"The app exited with status {await app.wait()}, and has no worker connected."
        raise NoWorker(
            f"{cause} The command must start a workflow worker on DAPR_GRPC_PORT, and keep running."
        )

    def _loss(self, app: Child, is_gone: bool, size: int) -> str:
        if app.ended.done():
            return f"The app exited with status {app.ended.result()} while it replayed this."
        if not is_gone:
            return (
                f"The worker gave no answer within {self._timeout:g} s. Look for a loop or a "
                "blocking call in the workflow's code, or raise --timeout."
            )
        return (
            f"The worker dropped its stream at a turn of {size:,} bytes. If that is over the SDK's "
            "gRPC receive limit, raise the limit. Otherwise see the app's output."
        )


async def _end(child: Child) -> None:
    child.send(signal.SIGTERM)
    await _first_of(_EXIT_TIMEOUT_SECONDS, child.ended)
    child.send(signal.SIGKILL)
    await child.wait()


async def _first_of(seconds: float, *futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
