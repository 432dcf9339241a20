"""For tests of workflows: a sidecar of the test's own, which skips time.

It imports only the standard library. `sidecar_fixture` alone needs pytest.
"""

import http.client
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self

__all__ = ["Sidecar", "SidecarError", "sidecar_fixture"]

_START_TIMEOUT_SECONDS = 60
_CALL_TIMEOUT_SECONDS = 120
_SHOWN_LOG_CHARACTERS = 20_000


class SidecarError(Exception):
    """A `Sidecar` did not start, or refused a call. The message gives the cause and the remedy."""


class Sidecar:
    """A sidecar process on free loopback ports, with state that lasts for one `with` block.

    Inside the block, this process's environment leads Dapr's SDKs to it. An exception that leaves
    the block carries the sidecar's log as a note. The process ends with the block, or with this
    process if that is killed.

    `config` is the path of a Configuration, or its `spec` as a dictionary. `flags` are further
    flags of `perdure sidecar`.
    """

    host = "127.0.0.1"
    grpc_port: int
    http_port: int

    def __init__(
        self,
        *,
        app_id: str = "app",
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        skip_time: bool = True,
        flags: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self.app_id = app_id
        self._config = config
        self._flags = [*(["--skip-time"] if skip_time else []), *map(str, flags)]
        self._cleanup = ExitStack()
        self._log: Path | None = None
        self._last_log = ""

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._start(cleanup)
            for name, value in self.environment.items():
                cleanup.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._cleanup.close()
        if error:
            error.add_note(f"The sidecar's log:\n{self.log[-_SHOWN_LOG_CHARACTERS:]}")

    @property
    def environment(self) -> dict[str, str]:
        """The variables through which Dapr's SDKs find it, for an app in another process."""
        return {
            "APP_ID": self.app_id,
            "DAPR_GRPC_PORT": str(self.grpc_port),
            "DAPR_HTTP_PORT": str(self.http_port),
            "DAPR_GRPC_ENDPOINT": f"{self.host}:{self.grpc_port}",
            "DAPR_HTTP_ENDPOINT": f"http://{self.host}:{self.http_port}",
        }

    @property
    def log(self) -> str:
        """All that it has logged. It can still be read after the block."""
        return self._log.read_text(errors="replace") if self._log else self._last_log

    def now(self) -> datetime:
        """The sidecar's time, in UTC. Use it in place of `datetime.now` for a start time."""
        return datetime.fromisoformat(self._call("GET", "clock")["now"])

    def advance(self, by: timedelta = timedelta(0)) -> None:
        """Moves the clock forward, and returns once nothing is due, queued or running."""
        self._call("POST", "advance-clock", {"by": f"{by.total_seconds():f}s"})

    def pause(self) -> None:
        """From now on, waiting for a workflow's completion does not move the clock."""
        self._call("POST", "pause-skipping", {})

    def resume(self) -> None:
        self._call("POST", "resume-skipping", {})

    def _start(self, cleanup: ExitStack) -> None:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="perdure-")))
        reader, writer = os.pipe()
        ready = cleanup.enter_context(os.fdopen(reader))
        with os.fdopen(writer, "w"), (directory / "log").open("w") as log:
            process = subprocess.Popen(
                [*self._command(directory), f"--ready-fd={writer}", *self._flags],
                env={name: text for name, text in os.environ.items() if name != "DAPR_API_TOKEN"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                start_new_session=True,  # Ctrl-C in a debugger must not end it.
            )
        self._log = directory / "log"
        cleanup.callback(self._keep_log)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)  # All that it has acknowledged is stored.
        poll = select.poll()
        poll.register(ready, select.POLLIN)
        if not poll.poll(_START_TIMEOUT_SECONDS * 1000):
            raise SidecarError(f"The sidecar was not ready in time. Its log:\n{self.log}")
        if not (line := ready.readline()):
            process.wait(_START_TIMEOUT_SECONDS)
            raise SidecarError(f"The sidecar did not start. Its log:\n{self.log}")
        ports = json.loads(line)
        self.grpc_port, self.http_port = ports["grpc_port"], ports["http_port"]

    def _command(self, directory: Path) -> list[str]:
        config = self._config
        if isinstance(config, Mapping):
            kind = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration"}
            manifest = {**kind, "metadata": {"name": "test"}, "spec": dict(config)}
            config = directory / "config.yaml"
            config.write_text(json.dumps(manifest))
        return [
            *(sys.executable, "-P", "-m", "perdure_cli", "sidecar", f"--app-id={self.app_id}"),
            *("--dapr-grpc-port=0", "--dapr-http-port=0", "--enable-metrics=false"),
            *(f"--data-dir={directory / 'data'}", "--stop-with-stdin"),
            *([] if config is None else [f"--config={os.fspath(config)}"]),
        ]

    def _keep_log(self) -> None:
        self._last_log, self._log = self.log, None

    def _call(self, method: str, route: str, fields: object = None) -> Any:
        if self._log is None:
            raise SidecarError("The sidecar is not running. Use it inside its `with` block.")
        body = None if fields is None else json.dumps(fields)
        connection = http.client.HTTPConnection(self.host, self.http_port, _CALL_TIMEOUT_SECONDS)
        with closing(connection):
            headers = {"Content-Type": "application/json"}
            connection.request(method, f"/perdure/v1/{route}", body, headers)
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            raise SidecarError(answer["message"])
        return answer


def sidecar_fixture(
    *,
    scope: Literal["function", "class", "module", "package", "session"] = "function",
    **options: Any,
) -> Any:
    """Makes a pytest fixture that gives a running `Sidecar`, which takes the `options`.

    Write `sidecar = sidecar_fixture()` in a test module or in conftest.py. A test can change the
    options with `@pytest.mark.parametrize("sidecar", [{"skip_time": False}], indirect=True)`.
    """
    import pytest

    @pytest.fixture(scope=scope)
    def sidecar(request: pytest.FixtureRequest) -> Iterator[Sidecar]:
        with Sidecar(**{**options, **getattr(request, "param", {})}) as running:
            yield running
        # pytest shows either of these only for a test that failed.
        log = running.log[-_SHOWN_LOG_CHARACTERS:]
        if isinstance(request.node, pytest.Item):
            request.node.add_report_section("teardown", "sidecar log", log)
        else:
            print(log)

    return sidecar


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
