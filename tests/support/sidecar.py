"""The real `perdure sidecar` process on free loopback ports.

    with Sidecar(tmp_path, fast_path=True, workflow={"maxConcurrentActivityInvocations": 2}) as s:
        ...

`fast_path`, `features`, `workflow`, `spec`, `components`, `flags`, `periods`, `env` and `program`
are read at each start, so a test may change them before `restart()`. Ports and data stay.
"""

import http.client
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually

METRIC_PREFIX = "dapr_runtime_workflow_"
PERDURE = (sys.executable, "-m", "perdure_cli")
"""The `perdure` command of the working tree."""


def clean_environment():
    """This process's environment, without what would configure a sidecar or an SDK."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("DAPR_", "OTEL_")) and name != "NAMESPACE"
    }
    # `perdure run` would otherwise find the daprd and the manifests in the home directory.
    return kept | {"DAPR_RUNTIME_PATH": os.devnull}


class Sidecar:
    _own_session = False

    def __init__(
        self,
        directory,
        *,
        app_id="orders",
        fast_path=False,
        features=(),
        workflow=None,
        spec=None,
        components=(),
        flags=(),
        periods=None,
        env=None,
        program=PERDURE,
    ):
        """`features` names further gates, `workflow` is the Configuration's `spec.workflow` and
        `spec` the rest of it, `components` are manifests as dictionaries, `periods` maps
        fields of `Periods` to Go durations, and `program` is the `perdure` command to run."""
        self.directory = Path(directory).absolute()
        self.data_dir = self.directory / "data"
        self.config = self.directory / "config.yaml"
        self.app_id = app_id
        self.fast_path = fast_path
        self.features = list(features)
        self.workflow = dict(workflow or {})
        self.spec = dict(spec or {})
        self.components = list(components)
        self.flags = list(flags)
        self.periods = dict(periods or {})
        self.env = dict(env or {})
        self.program = program
        self.grpc_port, self.http_port, self.metrics_port = free_port(), free_port(), free_port()
        self.grpc_address = f"{HOST}:{self.grpc_port}"
        self.http_url = f"http://{HOST}:{self.http_port}"
        self._log = self.directory / f"sidecar-{self.grpc_port}.log"
        self._process = None
        self._children = []

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        # pytest shows this only for a test that failed.
        print(f"--- {self._log}\n{self.logs[-6000:]}")

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    @property
    def logs(self):
        """Everything printed by every run so far."""
        return self._log.read_text(errors="replace")

    def start(self):
        """Returns once the sidecar is healthy."""
        self.launch()
        eventually(self._healthy)
        return self

    def launch(self):
        """Starts the process and does not wait for it."""
        assert not self.running
        self.kill()
        self.directory.mkdir(parents=True, exist_ok=True)
        periods = {f"DAPR_WORKFLOW_{name.upper()}": value for name, value in self.periods.items()}
        self._process = subprocess.Popen(
            self._command(),
            cwd=self.directory,
            env=clean_environment() | periods | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=self._own_session,
        )
        # The log goes through a pipe, so that a limit on the sidecar's file sizes spares it.
        with self._log.open("ab") as log, self._process.stdout as output:
            copier = subprocess.Popen(["cat"], stdin=output, stdout=log)
        # However the test process ends, this pipe closes and the watchdog ends the sidecar.
        watchdog = subprocess.Popen(
            ["sh", "-c", f"read _; kill -KILL {self.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=self._own_session,
        )
        self._children = [watchdog, copier]

    def wait(self, timeout=TIMEOUT_SECONDS):
        """Waits for the process to end, and returns its exit status."""
        status = self._process.wait(timeout)
        if self._children:
            watchdog, copier = self._children
            self._children = []
            watchdog.kill()
            watchdog.communicate()
            copier.wait(timeout)
        return status

    def stop(self, timeout=TIMEOUT_SECONDS):
        """Sends SIGTERM, and returns the exit status."""
        self._process.send_signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self.wait()

    def restart(self):
        """Kills the sidecar, if it is running, and starts it again."""
        self.kill()
        return self.start()

    def samples(self):
        return samples_at(self.metrics_port)

    def metric(self, name, /, **labels):
        """The sum of the matching series, or None if there is none. The prefix is optional."""
        return sum_of(self.samples(), name, labels)

    def reconfigure(self, **settings):
        """Changes attributes such as `workflow`, and rewrites the Configuration file."""
        vars(self).update(settings)
        gates = self.features + (["WorkflowsFastPath"] if self.fast_path else [])
        spec = {"features": [{"name": gate, "enabled": True} for gate in gates]} | self.spec
        if self.workflow:
            spec["workflow"] = self.workflow
        header = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration"}
        self.config.write_text(
            yaml.safe_dump(header | {"metadata": {"name": "test"}, "spec": spec})
        )

    def _command(self):
        self.reconfigure()
        command = [
            *(*self.program, "sidecar", "--app-id", self.app_id),
            *("--dapr-grpc-port", self.grpc_port, "--dapr-http-port", self.http_port),
            *(
                "--metrics-port",
                self.metrics_port,
                "--data-dir",
                self.data_dir,
                "--config",
                self.config,
            ),
        ]
        if self.components:
            resources = self.directory / "resources"
            resources.mkdir(exist_ok=True)
            (resources / "components.yaml").write_text(yaml.safe_dump_all(self.components))
            command += ["--resources-path", resources]
        return [str(part) for part in command + self.flags]

    def _healthy(self):
        if not self.running:
            raise RuntimeError(f"The sidecar exited with status {self.wait()}:\n{self.logs}")
        try:
            return self._get(self.http_port, "/v1.0/healthz")[0] == 204
        except (OSError, http.client.HTTPException):
            return False

    @staticmethod
    def _get(port, path):
        with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()


def samples_at(port):
    """Every exported sample, as (name, labels, value)."""
    status, text = Sidecar._get(port, "/metrics")
    assert status == 200
    # Without its TYPE line, the parser leaves a counter's name as it is on the wire.
    lines = "".join(line for line in text.splitlines(True) if not line.startswith("#"))
    families = text_string_to_metric_families(lines)
    return [sample[:3] for family in families for sample in family.samples]


def sum_of(samples, name, labels):
    values = [
        value
        for found, its_labels, value in samples
        if found in (name, METRIC_PREFIX + name) and labels.items() <= its_labels.items()
    ]
    return sum(values) if values else None
