"""Where the dashboard listens, and how `perdure run` starts it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from perdure_cli.dashboard.guard import Guard
from perdure_cli.main import app
from tests.support.servers import free_port
from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS

LOOKING_APP = """
import json, os, sys, time, urllib.error, urllib.request

def get(url):
    request = urllib.request.Request(url, headers={"X-Perdure-Dashboard": "1"})
    while True:
        try:
            return json.load(urllib.request.urlopen(request))["appId"]
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            time.sleep(0.05)

print(get(f"http://127.0.0.1:{sys.argv[1]}/api/overview"))
print(get(f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/perdure/v1/overview"))
"""


def test_run_serves_a_dashboard_that_holds_the_token(tmp_path):
    port = str(free_port())
    flags = ["--dashboard-port", port, "--app-id", "shop", "--log-as-json"]
    python = sys.executable
    # It returns only when all that hold its output have ended, the dashboard among them.
    done = subprocess.run(
        [python, "-m", "perdure_cli", "run", *flags, "--", python, "-c", LOOKING_APP, port],
        cwd=tmp_path,
        env=clean_environment() | {"DAPR_API_TOKEN": "sesame"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (done.returncode, done.stdout) == (0, "shop\n401\n"), done.stderr
    said = [json.loads(line)["msg"] for line in done.stderr.splitlines()]
    assert f"The dashboard is at http://127.0.0.1:{port}/" in said


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--listen-address=0.0.0.0", "can read every payload"),
        ("--listen-address=127.0.0.1:80", "not an IP address"),
        ("--allow-host=http://ops.example", "not a host name"),
    ],
)
def test_an_unsafe_or_malformed_address_is_refused_before_anything_listens(flag, message):
    result = CliRunner().invoke(app, ["dashboard", f"--address=127.0.0.1:{free_port()}", flag])
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    ("host", "on_loopback", "exposed"),
    [
        ("LOCALHOST:8080", True, True),
        ("[::1]:8080", True, True),
        ("192.0.2.7:8080", False, True),
        ("ops.example", False, True),
        ("ops.example.shop.example", False, False),
        ("localhost@shop.example", False, False),
        ("", False, False),
    ],
)
def test_which_hosts_are_answered(host, on_loopback, exposed):
    guards = Guard(), Guard(frozenset({"ops.example"}), any_ip=True)
    answered = [guard.refusal({"Host": host}, api=False) is None for guard in guards]
    assert answered == [on_loopback, exposed]
