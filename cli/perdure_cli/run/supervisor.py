"""Runs apps beside their sidecars.

daprd starts first, then the sidecar, then the app, and they stop in the opposite order.
"""

import asyncio
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from math import inf
from random import Random

from perdure.randomness import Backoff
from perdure.tasks import Tasks, supervise
from perdure.together import until_one_ends, wait_at_most
from perdure_cli.run.app import App, CannotStart, check_command
from perdure_cli.run.children import PERDURE, Child, Children
from perdure_cli.run.cluster import form_cluster
from perdure_cli.run.locks import AlreadyRunning, lock_app
from perdure_cli.run.output import labelled_output
from perdure_cli.run.plan import AppPlan
from perdure_cli.run.report import Report
from perdure_cli.run.signals import was_typed, watch_signals

STOP_TIMEOUT_SECONDS = 20.0
"""Seconds from asking an app or a daprd to stop to killing it."""
_LONGEST_PAUSE_SECONDS = 30.0
"""Between the restarts of a process that keeps ending."""


def run_apps(plans: Sequence[AppPlan], dashboard_port: int | None, *, from_file: bool) -> int:
    """Runs the apps and, given a port, the dashboard. Returns the exit status."""
    fields = {} if from_file else {"app_id": plans[0].app_id}
    report = Report(plans[0].flag("log-as-json") == "true", **fields)
    with ExitStack() as files:
        supervisor = (_RunFile if from_file else _OneApp)(files, report, dashboard_port)
        return asyncio.run(supervisor.run(plans))


class _Supervisor(ABC):
    """Starts and stops everything. Its subclasses decide what the end of a process means."""

    def __init__(self, files: ExitStack, report: Report, dashboard_port: int | None) -> None:
        self._files = files
        self._report = report
        self._dashboard_port = dashboard_port
        self._json_flag = ["--log-as-json"] if report.as_json else []
        self._children = Children()
        self._tasks = Tasks()
        self._apps: list[App] = []
        self._helpers: list[Child] = []
        """The watchdog, the scheduler and the dashboard, which hold nothing worth waiting for."""
        self._signals = asyncio.Queue[int]()
        self._stopped_by = 0
        self._on_terminal = False
        self._status: int | None = None
        """Set once the exit status no longer depends on how the apps end."""

    async def run(self, plans: Sequence[AppPlan]) -> int:
        async def await_signal() -> None:
            self._stopped_by = await self._signals.get()

        watch_signals(self._signals.put_nowait, self._pass_on)
        try:
            await supervise(until_one_ends(self._run(plans), await_signal()))
        except CannotStart as failure:
            return failure.status
        finally:
            await self._tasks.close()
            await self._stop_everything()
        return self._final_status() if self._status is None else self._status

    @abstractmethod
    async def _run(self, plans: Sequence[AppPlan]) -> None: ...

    @abstractmethod
    def _final_status(self) -> int: ...

    def _signal_for_apps(self) -> int:
        return signal.SIGTERM

    async def _start(self) -> None:
        # One at a time, since daprds that share a new SQLite file would collide in setting it up.
        for app in self._apps:
            await app.start_daprd()

        async def start_sidecar(app: App) -> None:
            if not await app.start_sidecar():
                assert app.sidecar
                raise CannotStart(await app.sidecar.wait() or 1)

        starts = [asyncio.create_task(start_sidecar(app)) for app in self._apps]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
        await self._start_dashboard()
        for app in self._apps:
            await app.start_process(on_terminal=self._on_terminal)

    async def _start_dashboard(self) -> None:
        """The dashboard prints its address, or why it could not start. The apps run either way."""
        flags = [word for app in self._apps for word in ("--address", app.address)]
        if self._dashboard_port is None:
            command = " ".join(["perdure dashboard", *flags])
            self._report.info(f"To see workflows, add --dashboard or run: {command}")
            return
        port = f"--dashboard-port={self._dashboard_port}"
        self._do_without("dashboard", await self._start_helper("dashboard", port, *flags))

    async def _start_helper(self, *arguments: str) -> Child:
        helper = await self._children.start(
            [*PERDURE, *arguments, *self._json_flag],
            stops_first=False,
            stdin=subprocess.DEVNULL,
            stdout=2,  # Standard output is the apps' alone.
            start_new_session=True,
        )
        self._helpers.append(helper)
        return helper

    async def _start_watchdog(self, held: Sequence[int] = ()) -> None:
        self._helpers.append(watchdog := await self._children.start_watchdog(held))
        self._do_without("watchdog", watchdog)

    def _do_without(self, name: str, helper: Child) -> None:
        async def report_end() -> None:
            status = await helper.wait()
            self._report.error(
                f"The {name} ended with status {status}. That does not stop the app."
            )

        self._tasks.spawn_critical(report_end(), name)

    def _keep_running(
        self, name: str, child: Child, start: Callable[[], Awaitable[Child]]
    ) -> asyncio.Task[None]:
        async def keep(child: Child) -> None:
            restarts = _Restarts(name, self._report)
            while True:
                await restarts.pause(await child.wait())
                try:
                    child = await start()
                except OSError as error:
                    self._report.error(f"{name} cannot be started: {error}")

        return self._tasks.spawn_critical(keep(child), name)

    def _keep_daprd(self, app: App) -> Callable[[], object]:
        """Returns the function that stops restarting it."""
        if app.daprd is None:
            return lambda: None
        return self._keep_running(app.name("The daprd"), app.daprd, app.launch_daprd).cancel

    def _pass_on(self, number: int) -> None:
        for app in self._apps:
            if app.process:
                app.process.send(number, to_group=False)

    async def _stop_everything(self) -> None:
        await self._stop("The app", (app.process for app in self._apps), self._signal_for_apps())
        # A sidecar enforces its own deadline.
        await self._stop("The sidecar", (app.sidecar for app in self._apps), timeout=inf)
        await self._stop("The daprd", (app.daprd for app in self._apps))
        await self._stop("A helper", self._helpers, signal.SIGKILL)

    async def _stop(
        self,
        name: str,
        children: Iterable[Child | None],
        number: int = signal.SIGTERM,
        timeout: float = STOP_TIMEOUT_SECONDS,
    ) -> None:
        """Kills those that are left when the time is up, or when another signal arrives."""
        stopping = list(filter(None, children))

        async def all_end() -> None:
            for child in stopping:
                await child.wait()

        for child in stopping:
            child.send(number)
        if any(child.is_running for child in stopping):
            await wait_at_most(timeout, until_one_ends(all_end(), self._signals.get()))
        if any(child.is_running for child in stopping):
            self._report.error(f"{name} has not stopped. Killing it.")
            for child in stopping:
                child.send(signal.SIGKILL)
        await all_end()


class _OneApp(_Supervisor):
    """The app and its sidecar end together, and the app's status is ours."""

    async def _run(self, plans: Sequence[AppPlan]) -> None:
        [plan] = plans
        check_command(plan.command, self._report)
        self._on_terminal = os.isatty(0)
        await self._start_watchdog()
        self._apps.append(app := App(plan, self._children, self._report, {}))
        await self._start()
        await until_one_ends(
            self._watch_sidecar(app), *([app.process.wait()] if app.process else [])
        )

    async def _watch_sidecar(self, app: App) -> None:
        let_daprd_end = self._keep_daprd(app)
        if await app.sidecar_was_shut_down():
            let_daprd_end()
            await app.finish_shutdown()
        elif app.sidecar:
            status = await app.sidecar.wait()
            self._report.error(f"The sidecar ended with status {status}. Stopping the app.")
            self._status = 1

    def _signal_for_apps(self) -> int:
        """The app gets the signal that we got, once. Zero sends nothing."""
        number = self._stopped_by or signal.SIGTERM
        return 0 if self._on_terminal and was_typed(number) else number

    def _final_status(self) -> int:
        process = self._apps[0].process if self._apps else None
        if process:
            return process.ended.result()
        return 128 + self._stopped_by if self._stopped_by else 0


class _RunFile(_Supervisor):
    """Each app's sidecar outlives it, and is started again if it ends without being asked to."""

    _an_app_failed = False

    async def _run(self, plans: Sequence[AppPlan]) -> None:
        scheduler: list[str] = []
        try:
            locks = [await lock_app(plan, self._files, self._report.info) for plan in plans]
            if len(plans) > 1 and not plans[0].flag("scheduler-host-address"):
                scheduler, plans = form_cluster(plans)
            self._apps += map(self._app_of, plans)
        except AlreadyRunning as error:
            self._report.error(str(error))
            raise CannotStart(1) from None
        except OSError as error:
            self._report.error(
                f"Cannot write to {error.filename}: {error.strerror}. Correct that, or use "
                "--data-dir for state and the log destination console for logs."
            )
            raise CannotStart(1) from None
        await self._start_watchdog(locks)
        if scheduler:
            first = await self._start_helper(*scheduler, "--first-start")
            self._keep_running("The scheduler", first, lambda: self._start_helper(*scheduler))
        await self._start()
        for app in self._apps:
            beside = ", beside a daprd" if app.daprd else ""
            self._report.info(
                f"Started {app.plan.app_id} with its sidecar at {app.address}{beside}."
            )
        await asyncio.wait(
            [self._tasks.spawn_critical(self._watch(app), "app") for app in self._apps]
        )

    def _app_of(self, plan: AppPlan) -> App:
        sources = {"perdure": True, "app": plan.command, "daprd": plan.daprd}
        outputs = {
            source: self._files.enter_context(labelled_output(plan, source))
            for source, runs in sources.items()
            if runs
        }
        return App(plan, self._children, self._report, outputs)

    async def _watch(self, app: App) -> None:
        """Returns once the app's sidecar has been shut down through its API."""
        reporting = self._tasks.spawn_critical(self._report_end(app), "app")
        let_daprd_end = self._keep_daprd(app)
        restarts = _Restarts(app.name("The sidecar"), self._report)
        while app.sidecar and not await app.sidecar_was_shut_down():
            await restarts.pause(await app.sidecar.wait())
            await app.start_sidecar()
        let_daprd_end()
        await app.finish_shutdown()
        if app.process and app.process.is_running:
            reporting.cancel()
            app.process.send(signal.SIGTERM)

    async def _report_end(self, app: App) -> None:
        if app.process:
            status = await app.process.wait()
            self._an_app_failed |= status != 0
            (self._report.error if status else self._report.info)(
                f"The app {app.plan.app_id} ended with status {status}. That does not stop its "
                "sidecar."
            )

    def _final_status(self) -> int:
        return int(self._an_app_failed)


class _Restarts:
    def __init__(self, name: str, report: Report) -> None:
        self._name = name
        self._report = report
        self._backoff = Backoff(Random(), shortest=0.2, longest=_LONGEST_PAUSE_SECONDS)
        self._started = time.monotonic()

    async def pause(self, status: int) -> None:
        if time.monotonic() - self._started > _LONGEST_PAUSE_SECONDS:
            self._backoff.reset()
        self._report.error(f"{self._name} ended with status {status}. Starting it again.")
        await asyncio.sleep(self._backoff.next())
        self._started = time.monotonic()
