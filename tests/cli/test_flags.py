import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from perdure_cli.daprd_flags import flags_of, translate
from perdure_cli.main import app

SWITCHES = {"log-as-json": ["--no-log-as-json"], "insecure": []}
OURS = {"values": ["app-id", "config", "seconds"], "switches": SWITCHES}


@pytest.mark.parametrize(
    ("given_", "arguments", "unused"),
    [
        ("-app-id a --app-id=b -app-id=c=d", "--app-id=a --app-id=b --app-id=c=d", ""),
        ("-seconds -1 --app-id -config", "--seconds=-1 --app-id=-config", ""),
        ("-log-as-json --log-as-json=True", "--log-as-json", ""),
        ("-insecure --app-id a", "--insecure --app-id=a", ""),
        ("--insecure --insecure=false", "", ""),
        ("--log-as-json=false --no-log-as-json", "--no-log-as-json --no-log-as-json", ""),
        ("--config= --app-id=", "--app-id=", ""),
        ("-app-port 80 --app-ssl --app-id a", "--app-id=a", "--app-port --app-ssl"),
        ("--enable-mtls=false", "", "--enable-mtls"),
        ("--unknown x", "--unknown x", ""),
    ],
)
def test_daprds_spellings(given_, arguments, unused):
    assert translate(given_.split(), **OURS) == (arguments.split(), unused.split())


@pytest.mark.parametrize(
    "given_",
    [
        *("--enable-mtls", "-enable-mtls=true", "--unix-domain-socket /tmp"),
        *("--log-as-json=maybe", "--app-port", "--app-id --config x"),
    ],
)
def test_flags_that_cannot_be_ignored_are_refused(given_):
    with pytest.raises(typer.BadParameter):
        translate(given_.split(), **OURS)


DAPRD_SWITCHES = """app-ssl build-info disable-builtin-k8s-secret-store enable-api-logging
enable-app-health-check enable-metrics enable-mtls enable-profiling log-as-json version wait"""
DAPRD_VALUES = """actors-disseminate-timeout actors-service allowed-origins
app-binding-options-timeout app-channel-address app-health-check-path app-health-probe-interval
app-health-probe-timeout app-health-threshold app-id app-max-concurrency app-port app-protocol
components-path config control-plane-address control-plane-namespace control-plane-trust-domain
dapr-block-shutdown-duration dapr-graceful-shutdown-seconds dapr-grpc-port
dapr-http-max-request-size dapr-http-port dapr-http-read-buffer-size
dapr-internal-grpc-listen-address dapr-internal-grpc-port dapr-listen-addresses
dapr-public-listen-address dapr-public-port disable-init-endpoints hot-reload-reconcile-interval
log-file log-file-compression log-file-max-age log-file-max-backups log-file-max-size log-level
log-outputs log-timestamp-format max-body-size metrics-listen-address metrics-port mode
placement-host-address profile-port read-buffer-size reminders-service resources-path
scheduler-host-address scheduler-job-streams sentry-address sentry-request-jwt-audiences
unix-domain-socket"""


def test_every_flag_of_daprd_is_taken_ignored_or_refused_with_a_reason():
    flags = flags_of(typer.main.get_command(app).commands["sidecar"])
    refused = set()
    for name in (*DAPRD_SWITCHES.split(), *DAPRD_VALUES.split()):
        given_ = [f"-{name}"] if name in DAPRD_SWITCHES.split() else [f"-{name}", "1"]
        try:
            arguments, unused = translate(given_, *flags)
        except typer.BadParameter:
            refused.add(name)
        else:
            assert [flag.partition("=")[0] for flag in arguments + unused] == [f"--{name}"]
    assert refused == {"enable-mtls", "unix-domain-socket", "version", "build-info", "wait"}


@settings(derandomize=True, deadline=None)
@given(st.text().filter(lambda text: not text.startswith("--")), st.sampled_from(["-", "--"]))
def test_a_value_is_left_alone(value, dashes):
    for arguments in ([f"{dashes}app-id", value], [f"{dashes}app-id={value}"]):
        assert translate(arguments, **OURS) == ([f"--app-id={value}"], [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing option '--app-id'"),
        (["--app-id", ""], "--app-id: give 1 to 253 bytes"),
        (["--insecure", "--app-id", "a.b"], "has a dot"),
        (["--app-id=a", "--dapr-grcp-port", "0"], "--dapr-grpc-port"),
        (["--app-id=a", "--dapr-http-port", "70000"], "65535"),
        (["--app-id=a", "--max-body-size", "4 MB"], "--max-body-size: '4 MB' is not a size"),
        (["--app-id=a", "--log-level", "loud"], "Use debug, info, warn, error or fatal"),
        (["--app-id=a", "--dapr-block-shutdown-duration", "5"], "it has no unit"),
        (
            ["--app-id=a", "--daprd-grpc-address=a:1"],
            "--daprd-http-address: give daprd's HOST:PORT",
        ),
        (
            ["--app-id=a", "--dapr-grpc-port=9", "--daprd-grpc-address=localhost:9"],
            "that is this sidecar's own port",
        ),
        (["--app-id=a", "--data-dir", ""], "--data-dir: it is empty"),
        (["--app-id=a", "--enable-mtls"], "--enable-mtls: Perdure has no Sentry"),
        (["--app-id=a", "--mode", "swarm"], "Use standalone or kubernetes"),
        (["--app-id=a", "--mode", "kubernetes"], "--control-plane-address: give the operator's"),
        (
            ["--app-id=a", "-mode=kubernetes", "-control-plane-address=a:1", "--resources-path=."],
            "--resources-path: in Kubernetes mode",
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_flag_is_explained(perdure, tmp_path, arguments, message):
    ports = ["--dapr-grpc-port=0", "--dapr-http-port=0", "--metrics-port=0"]
    done = perdure("sidecar", *ports, *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_version(perdure):
    assert perdure("--version").stdout == f"perdure {version('perdure')}\n"


def test_help():
    def perdure(*arguments):
        return CliRunner().invoke(app, arguments)

    assert {"run", "sidecar", "validate"} <= set(perdure("--help").stdout.split())
    assert "[default: 50001" in " ".join(perdure("sidecar", "-h").stdout.split())
    assert "-- COMMAND" in perdure("run", "--help").stdout


def test_the_command_loads_no_server_until_one_is_needed():
    script = "import sys, perdure_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"aiohttp", "grpc", "pydantic", "perdure_sidecar", "uvloop"}.isdisjoint(loaded)


def test_an_in_memory_scheduler_cannot_be_one_of_several():
    result = CliRunner().invoke(app, ["scheduler", "--in-memory", "--replica-count=3"])
    assert result.exit_code == 2
    assert "--in-memory: it runs one replica" in result.output
