import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.run import is_alive
from tests.support.servers import free_port
from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually

WORKFLOW_APP = """
import json, os, sys
from dapr.ext.workflow import DaprWorkflowClient, WorkflowRuntime

runtime = WorkflowRuntime()

@runtime.activity
def double(ctx, number):
    return number * 2

@runtime.workflow
def order(ctx, number):
    return (yield ctx.call_activity(double, input=number))

runtime.start()
client = DaprWorkflowClient()
state = client.wait_for_workflow_completion(client.schedule_new_workflow(order, input=21))
runtime.shutdown()
print(json.dumps([state.serialized_output, sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""

# Says which signals it gets, and whether its sidecar was still serving at the time.
LISTENING_APP = """
import os, signal, subprocess, sys, urllib.request

numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
helper = subprocess.Popen(["sleep", "600"])
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while True:
    number = signal.sigwait(numbers)
    url = f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/v1.0/healthz"
    print(number.name, urllib.request.urlopen(url).status, flush=True)
    if number != signal.SIGUSR1 and "stubborn" not in sys.argv:
        sys.exit(5)
"""


class Run:
    """`perdure run` in the background, once its app has said that it is ready."""

    def __init__(self, directory, command, wrapper=(), stdin=subprocess.DEVNULL, flags=()):
        self._errors = directory / "stderr"
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "perdure_cli", "run", *flags, "--", *command],
                cwd=directory,
                env=clean_environment(),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.descendants = []

    def __enter__(self):
        assert self.line() == "ready", self.errors
        self.descendants = psutil.Process(self.process.pid).children(recursive=True)
        (self.sidecar,) = (p for p in self.descendants if "sidecar" in p.cmdline())
        return self

    def __exit__(self, *_):
        self.process.kill()
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()

    @property
    def errors(self):
        return self._errors.read_text()

    def line(self):
        return self.process.stdout.readline().strip()

    def status(self):
        """Also checks that nothing is left behind."""
        status = self.process.wait(TIMEOUT_SECONDS)
        eventually(lambda: not any(map(is_alive, self.descendants)))
        return status


def test_a_stock_app_runs_a_workflow(perdure, tmp_path):
    (tmp_path / "app.py").write_text(WORKFLOW_APP)
    (tmp_path / "uvloop.py").write_text("raise SystemExit('the sidecar imported from the app')")
    elsewhere = f"127.0.0.1:{free_port()}"
    stale = {"DAPR_GRPC_ENDPOINT": elsewhere, "DAPR_HTTP_ENDPOINT": f"http://{elsewhere}"}
    stale |= {"DAPR_RUNTIME_HOST": "localhost", "DAPR_API_TOKEN": "token"}
    port, arguments = free_port(), ["--help", "-app-id", "--", "a b"]
    done = perdure(
        *("run", "--dapr-http-port", port, "--", sys.executable, "app.py", *arguments), env=stale
    )
    assert done.returncode == 7, done.stderr
    output, received, environment = json.loads(done.stdout)
    assert (output, received) == ("42", arguments)
    assert (environment["APP_ID"], environment["DAPR_HTTP_PORT"]) == ("app", str(port))
    assert stale.keys() & environment.keys() == {"DAPR_API_TOKEN"}
    assert "sidecar has stopped" in done.stderr
    assert (tmp_path / ".perdure").is_dir()


def test_the_app_has_standard_input_and_its_signal_is_reported(perdure):
    script = 'read -r word; echo "$word $APP_ID"; kill -KILL $$'
    flags = ["-app-id", "billing", "-log-as-json=true"]
    done = perdure("run", *flags, "--", "sh", "-c", script, input="hello\n")
    assert (done.returncode, done.stdout) == (128 + signal.SIGKILL, "hello billing\n")
    # The supervisor's own lines follow the format of the sidecar's log.
    logged = [json.loads(line)["msg"] for line in done.stderr.splitlines()]
    assert any("perdure dashboard --address 127.0.0.1:" in line for line in logged)


def test_a_command_that_cannot_run(perdure, tmp_path):
    done = perdure("run", "--", "no-such-program")
    assert done.returncode == 127
    assert "'no-such-program': command not found" in done.stderr
    (tmp_path / "app.py").touch()
    done = perdure("run", "--", "./app.py")
    assert done.returncode == 126
    assert "Make it executable" in done.stderr
    done = perdure("run", "python", "app.py", "--app-id", "whose")
    assert done.returncode == 2
    assert "perdure run -- python app.py" in done.stderr


def test_the_app_is_not_started_without_a_sidecar(perdure):
    done = perdure("run", "--config", "missing.yaml", "--", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "missing.yaml" in done.stderr


def test_signals_reach_the_app_while_its_sidecar_still_serves(tmp_path):
    with Run(tmp_path, [sys.executable, "-c", LISTENING_APP]) as run:
        for sent in (signal.SIGUSR1, signal.SIGINT):
            run.process.send_signal(sent)
            assert run.line() == f"{sent.name} 204"
        assert run.status() == 5
        assert "sidecar has stopped" in run.errors


def test_a_later_signal_kills_an_app_that_will_not_stop(tmp_path):
    with Run(tmp_path, [sys.executable, "-c", LISTENING_APP, "stubborn"]) as run:
        run.process.terminate()
        assert run.line() == "SIGTERM 204"
        eventually(lambda: run.process.terminate() or "Killing it" in run.errors, timeout=15)
        assert run.status() == 128 + signal.SIGKILL


def test_what_the_app_leaves_behind_is_ended(tmp_path):
    script = "(trap '' TERM; echo ready; exec sleep 600) & read -r _"
    with Run(tmp_path, ["sh", "-c", script], stdin=subprocess.PIPE) as run:
        print(file=run.process.stdin, flush=True)
        assert run.status() == 0


def test_the_app_ends_with_its_sidecar(tmp_path):
    with Run(tmp_path, ["sh", "-c", "sleep 600 & echo ready; wait"]) as run:
        run.sidecar.kill()
        assert run.status() == 1
        assert "The sidecar ended with status 137" in run.errors


def test_the_end_of_the_dashboard_or_watchdog_is_reported_and_the_app_goes_on(tmp_path):
    with Run(tmp_path, [sys.executable, "-c", LISTENING_APP], flags=["--dashboard"]) as run:
        for name, argument in (("dashboard", "dashboard"), ("watchdog", "/bin/sh")):
            (child,) = (p for p in run.descendants if is_alive(p) and argument in p.cmdline())
            child.kill()
            eventually(lambda name=name: f"The {name} ended with status 137" in run.errors)
        run.process.terminate()
        assert (run.line(), run.status()) == ("SIGTERM 204", 5)
        assert run.errors.count("ended with status") == 2


def test_an_unexpected_error_in_the_supervisor_does_not_leave_the_app_behind(tmp_path):
    # On a terminal, the app has no process group of its own that would be ended.
    faulty = (
        "import sys; from perdure_cli import main; from perdure_cli.run import supervisor; "
        "del sys.argv[1:4]; supervisor.was_typed = None; main.main()"
    )
    keyboard, terminal = pty.openpty()
    app = ["sh", "-c", "echo ready; exec sleep 600"]
    with Run(tmp_path, app, [sys.executable, "-c", faulty], terminal) as run:
        run.process.terminate()
        assert run.status() == 1
        assert "TypeError" in run.errors
    os.close(keyboard)
    os.close(terminal)


def test_nothing_outlives_a_killed_run(tmp_path):
    app = "trap '' USR1; sleep 600 & trap 'touch heard' USR1; echo ready; while :; do wait; done"
    with Run(tmp_path, ["sh", "-c", app]) as run:
        # An app can be ready before its id has reached the supervisor. A signal shows that it has.
        eventually(lambda: run.process.send_signal(signal.SIGUSR1) or (tmp_path / "heard").exists())
        run.process.kill()
        assert run.status() == -signal.SIGKILL


def test_on_a_terminal_the_app_reads_it_and_gets_ctrl_c_once(tmp_path):
    take_terminal = (
        "import fcntl, os, sys, termios; os.setsid(); fcntl.ioctl(0, termios.TIOCSCTTY); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    app = LISTENING_APP.replace('print("ready"', "print(input()")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"ready\n")
    wrapper = [sys.executable, "-c", take_terminal]
    with Run(tmp_path, [sys.executable, "-c", app, "stubborn"], wrapper, terminal) as run:
        os.write(keyboard, b"\x03")
        assert run.line() == "SIGINT 204"
        run.process.send_signal(signal.SIGUSR1)
        assert run.line() == "SIGUSR1 204"
    os.close(keyboard)
    os.close(terminal)
