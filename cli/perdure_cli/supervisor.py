"""Runs an app beside its sidecar. The sidecar is the first to start and the last to stop."""

import json
import logging
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from perdure import logs

log = logging.getLogger(__name__)

APP_STOP_TIMEOUT_SECONDS = 20.0
"""Seconds from asking the app to stop to killing it."""
_LEFTOVER_TIMEOUT_SECONDS = 2.0
"""The same, for processes that the app started and left behind."""
_DUPLICATE_SIGNAL_SECONDS = 0.5
"""A second signal within this time is ignored, because wrappers such as `timeout` send two."""

# -P keeps the app's own modules, in the working directory, from shadowing ours.
_PERDURE = (sys.executable, "-P", "-m", "perdure_cli")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# SDKs prefer these to the port variables.
_STALE_VARIABLES = (
    *("DAPR_GRPC_ENDPOINT", "DAPR_HTTP_ENDPOINT", "DAPR_RUNTIME_HOST", "DAPR_HOST"),
    *("DAPR_SIDECAR_IP", "DAPR_METRICS_PORT"),
)
# A shell that reads process ids. Its input ends only if this process is killed, and it then stops
# those processes, which would otherwise be orphans.
_WATCHDOG = 'while read -r target; do set -- "$target" "$@"; done; kill -s TERM -- "$@" 2>/dev/null'


def run_app(flags: Sequence[str], command: Sequence[str], dashboard_port: int | None) -> int:
    """Runs the sidecar, the app and, given a port, the dashboard. Returns the exit status."""
    if not shutil.which(command[0]) and not os.path.exists(command[0]):
        return _cannot_run(command[0], FileNotFoundError(), _print)
    with ExitStack() as stack:
        return _Supervisor(stack).run(flags, command, dashboard_port)


class _Supervisor:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._duplicates_until = 0.0
        self._info: Callable[[str], None] = _print
        self._error: Callable[[str], None] = _print
        # Each signal, a child's exit included, arrives as a byte in a pipe.
        self._signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS, signal.SIGCHLD):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, lambda *_: None)
        # In another process group, an app could not read the terminal.
        self._on_terminal = os.isatty(0)
        self._watchdog = stack.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
                stdin=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        )
        stack.callback(self._watchdog.kill)
        self._optional = {"watchdog": self._watchdog}
        """The running children that the app can do without, by the name to report them under."""

    def run(self, flags: Sequence[str], command: Sequence[str], dashboard_port: int | None) -> int:
        sidecar, announcements = self._start_sidecar(flags)
        while announcements not in select.select([announcements, self._signals], [], [])[0]:
            if (number := self._next_signal()) in _STOP_SIGNALS:
                return 128 + number
        with open(announcements, "rb") as pipe:
            announced = pipe.read()
        if not announced:  # The sidecar has exited, and has printed the reason.
            return _status(sidecar.wait()) or 1
        about = json.loads(announced)
        variables = _environment(os.environ, about)
        if about["as_json"]:  # These lines share the sidecar's stream, and so its format.
            logs.configure("info", True, app_id=about["app_id"], namespace=about["namespace"])
            self._info, self._error = log.info, log.error
        address = variables.get("DAPR_HTTP_ENDPOINT") or f"127.0.0.1:{variables['DAPR_HTTP_PORT']}"
        if dashboard_port is None:
            self._info(
                f"To see workflows, add --dashboard or run: perdure dashboard --address {address}"
            )
        else:
            self._start_dashboard(address, dashboard_port, about["as_json"])
        try:
            app = subprocess.Popen(
                command, env=variables, process_group=None if self._on_terminal else 0
            )
        except OSError as error:
            return _cannot_run(command[0], error, self._error)
        # A negative id names a process group, which also holds what the app starts.
        target = app.pid if self._on_terminal else -app.pid
        self._add_to_watchdog(target)
        if self._on_terminal:
            self._stack.callback(app.terminate)  # It is still running only if this process fails.
        else:
            self._stack.callback(_end_leftovers, target)
        return self._watch(app, target, sidecar)

    def _start_sidecar(self, flags: Sequence[str]) -> tuple[subprocess.Popen[bytes], int]:
        reader, writer = os.pipe()
        sidecar = subprocess.Popen(
            [*_PERDURE, "sidecar", f"--ready-fd={writer}", *flags],
            stdin=subprocess.DEVNULL,
            pass_fds=[writer],
            start_new_session=True,  # Ctrl-C must not reach it before the app has stopped.
        )
        os.close(writer)
        self._add_to_watchdog(sidecar.pid)
        self._stack.callback(self._stop_sidecar, sidecar)
        return sidecar, reader

    def _start_dashboard(self, address: str, port: int, as_json: bool) -> None:
        """The dashboard prints its address, or why it could not start. The app runs either way."""
        flags = [f"--address={address}", f"--dashboard-port={port}"]
        dashboard = subprocess.Popen(
            [*_PERDURE, "dashboard", *flags, *(["--log-as-json"] if as_json else [])],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # Standard output is the app's alone.
            start_new_session=True,
        )
        self._add_to_watchdog(dashboard.pid)
        self._optional["dashboard"] = dashboard
        self._stack.callback(dashboard.wait)
        self._stack.callback(dashboard.kill)  # It holds nothing worth waiting for.

    def _watch(
        self, app: subprocess.Popen[bytes], target: int, sidecar: subprocess.Popen[bytes]
    ) -> int:
        kill_at: float | None = None
        sidecar_died = False
        while app.poll() is None:
            for name, child in list(self._optional.items()):
                if child.poll() is not None:
                    status = _status(self._optional.pop(name).wait())
                    self._error(
                        f"The {name} ended with status {status}. That does not stop the app."
                    )
            if not sidecar_died and sidecar.poll() is not None:
                sidecar_died = True
                status = _status(sidecar.wait())
                self._error(f"The sidecar ended with status {status}. Stopping the app.")
                _send(target, signal.SIGTERM)
                kill_at = kill_at or time.monotonic() + APP_STOP_TIMEOUT_SECONDS
            number = self._next_signal(kill_at)
            if number in _OTHER_SIGNALS:
                app.send_signal(number)
            elif number in _STOP_SIGNALS and kill_at is None:
                if not self._typed(number):
                    _send(target, number)
                kill_at = time.monotonic() + APP_STOP_TIMEOUT_SECONDS
            elif number != signal.SIGCHLD:  # A second signal, or the timeout.
                self._error("The app has not stopped. Killing it.")
                _send(target, signal.SIGKILL)
                app.wait()
        return 1 if sidecar_died else _status(app.wait())

    def _stop_sidecar(self, sidecar: subprocess.Popen[bytes]) -> None:
        """Waits with no timeout, because the sidecar enforces its own shutdown deadline."""
        sidecar.terminate()
        while sidecar.poll() is None:
            if self._next_signal() in _STOP_SIGNALS:
                sidecar.kill()

    def _next_signal(self, until: float | None = None) -> int:
        """Returns the number of the next signal, or zero if none arrives in time."""
        while True:
            timeout = None if until is None else max(until - time.monotonic(), 0)
            if not select.select([self._signals], [], [], timeout)[0]:
                return 0
            if (number := os.read(self._signals, 1)[0]) not in _STOP_SIGNALS:
                return number
            if time.monotonic() >= self._duplicates_until:
                self._duplicates_until = time.monotonic() + _DUPLICATE_SIGNAL_SECONDS
                return number

    def _typed(self, number: int) -> bool:
        """Whether the terminal has sent the app this signal too."""
        if self._on_terminal and number in (signal.SIGINT, signal.SIGQUIT):
            with suppress(OSError):
                return os.tcgetpgrp(0) == os.getpgrp()
        return False

    def _add_to_watchdog(self, target: int) -> None:
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(b"%d\n" % target)


def _environment(inherited: Mapping[str, str], sidecar: Mapping[str, Any]) -> dict[str, str]:
    variables = {name: value for name, value in inherited.items() if name not in _STALE_VARIABLES}
    variables["APP_ID"] = sidecar["app_id"]
    for kind in ("grpc", "http", "metrics"):
        if port := sidecar.get(f"{kind}_port"):
            variables[f"DAPR_{kind.upper()}_PORT"] = str(port)
    hosts = sidecar["hosts"]
    if hosts and {"127.0.0.1", "localhost", "0.0.0.0", "::"}.isdisjoint(hosts):
        host = f"[{hosts[0]}]" if ":" in hosts[0] else hosts[0]
        variables["DAPR_GRPC_ENDPOINT"] = f"{host}:{sidecar['grpc_port']}"
        variables["DAPR_HTTP_ENDPOINT"] = f"http://{host}:{sidecar['http_port']}"
    return variables


def _end_leftovers(group: int) -> None:
    kill_at = time.monotonic() + _LEFTOVER_TIMEOUT_SECONDS
    _send(group, signal.SIGTERM)
    while _send(group, 0) and time.monotonic() < kill_at:
        time.sleep(0.02)  # They are not our children, so no signal reports their exit.
    _send(group, signal.SIGKILL)


def _send(target: int, number: int) -> bool:
    """Whether anything was there to receive it."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)
        return True
    return False


def _status(returncode: int) -> int:
    """As a shell reports it."""
    return 128 - returncode if returncode < 0 else returncode


def _cannot_run(program: str, error: OSError, say: Callable[[str], None]) -> int:
    if isinstance(error, FileNotFoundError):
        say(f"Cannot run {program!r}: command not found. Check its spelling and PATH.")
        return 127
    say(f"Cannot run {program!r}: {error.strerror}. Make it executable, or name its interpreter.")
    return 126


def _print(message: str) -> None:
    with suppress(OSError):  # The terminal may be gone, and the children still need stopping.
        print(f"perdure run: {logs.printable(message)}", file=sys.stderr, flush=True)
