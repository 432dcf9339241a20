"""What `perdure run` makes of its flags and of a run file. Nothing is started."""

import json
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from perdure.manifests import ManifestError
from perdure_cli.main import app
from perdure_cli.run import run_file, supervisor
from perdure_cli.run.daprd import Daprd
from perdure_cli.run.environment import environment

STORE = "apiVersion: dapr.io/v1alpha1\nkind: Component\nspec: {type: state.redis}\n"
ONE_APP = "version: 1\napps:\n- appDirPath: .\n  appID: orders\n"
"""Further fields of the app start on line 5."""


class Project:
    """A working directory, with a home directory of its own in `home`."""

    def __init__(self, root, monkeypatch):
        self.root = root
        monkeypatch.chdir(root)
        monkeypatch.setenv("HOME", str(root / "home"))
        for name in ("DAPR_RUNTIME_PATH", "DAPR_HOST_IP", "NAMESPACE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(supervisor, "run_apps", self._record)

    def _record(self, plans, *_, **__):
        self._plans = plans
        return 0

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return str(path)

    def invoke(self, line, **options):
        arguments = line.split() if isinstance(line, str) else line
        result = CliRunner().invoke(app, ["run", *arguments], catch_exceptions=False, **options)
        self.said = result.stderr.replace(f"{self.root}/", "")
        return result.exit_code

    def plans(self, line, **options):
        assert self.invoke(line, **options) == 0, self.said
        return self._plans

    def relative(self, plan, flag):
        return [str(path.relative_to(self.root)) for path in plan.paths(flag)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def daprd_flags(plan):
    return dict(word[2:].split("=", 1) for word in Daprd("daprd", plan).command[1:])


def test_the_short_flags_of_dapr_run(project):
    line = "-a shop -p3000 -P=grpc -H 3510 -G -1 -I 7 -M 9 -c c.yaml -d one,two -- sh -c -a"
    [plan] = project.plans(line)
    assert plan.command == ["sh", "-c", "-a"]
    assert {name: " ".join(values) for name, values in plan.flags.items()} == {
        "app-id": "shop",
        "app-port": "3000",
        "app-protocol": "grpc",
        "config": "c.yaml",
        "dapr-http-port": "3510",
        "dapr-grpc-port": "0",
        "dapr-internal-grpc-port": "7",
        "metrics-port": "9",
        "resources-path": "one two",
    }


def test_a_short_flag_may_be_joined_to_any_value(project):
    [plan] = project.plans("-ashop -Pgrpc -d./res -config c.yaml -- sh")
    expected = {"app-id": "shop", "app-protocol": "grpc", "resources-path": "./res"}
    assert {name: value for name, [value] in plan.flags.items()} == expected | {"config": "c.yaml"}


def test_released_spellings_keep_their_meaning(project):
    project.write("a,b/store.yaml")
    [plan] = project.plans("-app-id -p --no-enable-metrics --components-path a,b -- sh")
    assert plan.flags == {"app-id": ["-p"], "enable-metrics": ["false"], "resources-path": ["a,b"]}


def test_as_in_dapr_the_dashes_or_the_command_may_be_left_out(project):
    assert project.plans("-a shop node app.js")[0].command == ["node", "app.js"]
    assert project.plans("-a shop")[0].command == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "after --"),
        ("-a shop --", "after --"),
        ("node -a shop app.js", "after --"),
        ("python -m shop", "after --"),
        ("--app-idd shop -- sh", "No such option"),
        ("-app-idd=shop -- sh", "No such option"),
        ("--scheduler-host-address localhost -- sh", "--daprd-scheduler-host-address"),
        ("-H many -- sh", "--dapr-http-port"),
        ("-f . -- sh", "either -f or the command"),
        ("-f . -k", "Helm chart"),
        ("-u /tmp -- sh", "only on TCP"),
        ("--daprd nowhere -- sh", "'nowhere' is not a program"),
        ("--daprd sh --no-daprd -- sh", "Leave out --no-daprd"),
    ],
)
def test_a_wrong_command_line(project, line, message):
    assert project.invoke(line) == 2
    assert message in project.said


def test_when_a_daprd_is_started(project):
    def chosen(flags):
        return project.plans(f"{flags} -- sh")[0].daprd

    project.write("resources/store.yaml", STORE)
    project.write("home/.dapr/components/store.yaml", STORE)
    assert chosen("-d resources") is None
    installed = project.write("home/.dapr/bin/daprd")
    other = project.write("other/.dapr/bin/daprd")
    assert chosen("-d resources") == installed
    assert chosen("-d resources --runtime-path other") == other
    assert chosen("--daprd other/.dapr/bin/daprd") == other
    for flags in ("", "-d resources --no-daprd", "-d resources --daprd-grpc-address h:1"):
        assert chosen(flags) is None


def test_the_manifests_at_home_go_to_daprd_alone_so_that_state_stays_where_it_was(project):
    store = project.write("home/.dapr/components/store.yaml", STORE)
    [plan] = project.plans("--daprd sh -- sh")
    assert "resources-path" not in plan.flags
    assert daprd_flags(plan)["resources-path"] == str(Path(store).parent)


def test_the_two_schedulers_are_kept_apart(project):
    def services(*flags):
        flags = daprd_flags(project.plans(["--daprd=sh", "-I7", *flags, "--", "sh"])[0])
        own_port = flags["dapr-internal-grpc-port"] == "7"
        return flags.get("scheduler-host-address"), flags.get("placement-host-address"), own_port

    assert services() == ("localhost:50006", "localhost:50005", True)
    assert services("--scheduler-host-address=ours:1") == (*services()[:2], False)
    assert services("--scheduler-host-address=")[0] is None
    theirs = "--daprd-scheduler-host-address=theirs", "--placement-host-address="
    assert services(*theirs) == ("theirs:50006", None, True)
    assert services("--scheduler-host-address=", *theirs) == services(*theirs)


def test_daprd_follows_a_configuration_that_enables_mtls(project):
    project.write("c.yaml", "spec: {mtls: {enabled: true}}")
    assert daprd_flags(project.plans("--daprd sh -c c.yaml -- sh")[0])["enable-mtls"] == "true"


def test_every_field_reaches_the_program_that_uses_it(project):
    project.write("shop/orders/start")
    project.write(
        "shop/dapr.yaml",
        """
        version: 1
        name: shop
        common:
          env: {REGION: eu, TIER: 1}
          logLevel: debug
          appProtocol: grpc
          appSSL: true
          appMaxConcurrency: 3
          maxBodySize: 1Ki
          readBufferSize: 2Ki
          apiListenAddresses: 127.0.0.2
          enableApiLogging: true
          enableProfiling: true
          enableAppHealthCheck: true
          appHealthCheckPath: /up
          appHealthProbeInterval: 4
          appHealthProbeTimeout: 5
          appHealthThreshold: 6
          placementHostAddress: there
          schedulerHostAddress: there
          daprdLogDestination: console
        apps:
        - appDirPath: orders/
          command: [./start, 007, "a b", ""]
          env: {TIER: gold, EMPTY: }
          logLevel: warn
          appMaxConcurrency: -1
          schedulerHostAddress: ""
          appLogDestination: file
          appPort: 8001
          appChannelAddress: 127.0.0.3
          daprHTTPPort: 8002
          daprGRPCPort: 8003
          daprInternalGRPCPort: 8004
          metricsPort: 8005
          profilePort: 8006
          containerImage: orders
        """,
    )
    [plan] = project.plans("-f shop --daprd sh")
    assert project.said == ""
    assert (plan.app_id, plan.directory) == ("orders", project.root / "shop" / "orders")
    assert plan.command == ["./start", "007", "a b", ""]
    assert (plan.app_log, plan.sidecar_log) == ("file", "console")
    assert project.relative(plan, "data-dir") == ["shop/orders/.perdure/orders"]
    ours = ("dapr-http-port", "dapr-grpc-port", "metrics-port", "dapr-listen-addresses")
    assert list(map(plan.flag, ours)) == ["8002", "8003", "8005", "127.0.0.2"]
    theirs = daprd_flags(plan)
    assert not {theirs.pop(flag) for flag in ours} & set(map(plan.flag, ours))
    assert theirs == {
        "app-id": "orders",
        "app-port": "8001",
        "app-protocol": "grpc",
        "app-ssl": "true",
        "app-channel-address": "127.0.0.3",
        "app-max-concurrency": "3",
        "log-level": "warn",
        "max-body-size": "1024",
        "read-buffer-size": "2048",
        "enable-api-logging": "true",
        "enable-profiling": "true",
        "profile-port": "8006",
        "enable-metrics": "true",
        "enable-app-health-check": "true",
        "app-health-check-path": "/up",
        "app-health-probe-interval": "4",
        "app-health-probe-timeout": "5",
        "app-health-threshold": "6",
        "placement-host-address": "there:50005",
        "dapr-internal-grpc-port": "8004",
        "dapr-internal-grpc-listen-address": "127.0.0.1",
        "metrics-listen-address": "127.0.0.1",
    }
    assert environment({"REGION": "us"}, plan, {"app_id": "orders", "hosts": []}) == {
        "APP_ID": "orders",
        "APP_PORT": "8001",
        "APP_PROTOCOL": "grpcs",
        "APP_CHANNEL_ADDRESS": "127.0.0.3",
        "REGION": "eu",
        "TIER": "gold",
        "EMPTY": "",
    }


def test_where_manifests_come_from(project):
    def found(common="", own=""):
        text = f"version: 1\ncommon: {{{common}}}\napps: [{{appDirPath: app, {own}}}]"
        [plan] = project.plans(["-f", project.write("shop/dapr.yaml", text)])
        return project.relative(plan, "resources-path") + project.relative(plan, "config")

    for place in ("shop", "shop/app", "home"):
        for name in ("one/x", "two/x", "c.yaml"):
            project.write(f"{place}/{name}")
    fields = "resourcesPath: two, resourcesPaths: [one, ~/one], configFilePath: c.yaml"
    assert found() == []
    for place in ("home", "shop/two"):
        project.write(f"{place}/.dapr/components/x")
        project.write(f"{place}/.dapr/config.yaml")
    assert found() == ["home/.dapr/components", "home/.dapr/config.yaml"]
    assert found("runtimePath: two") == ["shop/two/.dapr/components", "shop/two/.dapr/config.yaml"]
    assert found(fields) == ["shop/one", "home/one", "shop/two", "shop/c.yaml"]
    project.write("shop/app/.dapr/resources/x")
    project.write("shop/app/.dapr/config.yaml")
    assert found(fields) == ["shop/app/.dapr/resources", "shop/app/.dapr/config.yaml"]
    assert found(fields, fields) == ["shop/app/one", "home/one", "shop/app/two", "shop/app/c.yaml"]


@pytest.mark.parametrize("reason", ["resourcesPath: resources", "appPort: 80", ""])
def test_either_all_of_a_files_apps_get_a_daprd_or_none(project, reason):
    project.write("resources/store.yaml", STORE)
    installed = project.write("home/.dapr/bin/daprd")
    project.write("dapr.yaml", f"{ONE_APP}- appDirPath: .\n  appID: mail\n  {reason}")
    assert [plan.daprd for plan in project.plans("-f .")] == [installed if reason else None] * 2


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# ours\n---\n{text}...\n---\n".encode(),
        lambda text: text.replace("80", '"80"').replace("true", '"True"').encode(),
        lambda text: text.replace("\n", " \n").rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(project, saved):
    text = ONE_APP + "  appPort: 80\n  appSSL: true\n  command: [sh]\n"
    clean = project.plans(["-f", project.write("dapr.yaml", text)])
    (project.root / "dapr.yaml").write_bytes(saved(text))
    assert project.plans("-f .") == project.plans("-f -", input=saved(text)) == clean


def test_what_dapr_ignores_is_a_warning(project):
    project.write("dapr.yaml", f"{ONE_APP}  appport: 80\ncommon: {{appPort: 1}}\n---\nversion: 1")
    [plan] = project.plans("-f . -H 3500 --log-level debug --data-dir state")
    assert project.said.replace("Warning: dapr.yaml", "").splitlines() == [
        ":8: as in Dapr, only the first document is read",
        ": with a run file, --dapr-http-port is ignored",
        ":6: as in Dapr, common.appPort is ignored. Put it in an app",
        ":5: as in Dapr, apps[0].appport is ignored. Did you mean appPort?",
    ]
    assert set(plan.flags) == {"app-id", "log-level", "data-dir"}
    assert project.relative(plan, "data-dir") == ["state/orders"]


def test_an_app_id_never_leads_out_of_the_data_directory(project):
    project.write("dapr.yaml", ONE_APP.replace("orders", "/etc/x"))
    assert project.relative(project.plans("-f .")[0], "data-dir") == [".perdure/%2Fetc%2Fx"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ": this run file has no apps"),
        (STORE, ":1: this run file has no apps"),
        ("apps: [{appDirPath: ., appID: a}]", ":1: version is missing"),
        ("version: 1\napps:\n- appID: a", ":3: apps[0] has no appDirPath"),
        ("version: 1\napps:\n- appDirPath: gone", ":3: apps[0].appDirPath: there is no directory"),
        (f"version: 1\napps: {[{}] * 101}", ":2: this run file has 101 apps"),
        (ONE_APP.replace("orders", "a.b"), ":4: apps[0].appID: 'a.b' has a dot"),
        (ONE_APP + "- {appDirPath: ., appID: orders}", ":5: the app ID 'orders' is already used"),
        (ONE_APP + "  daprHTTPPort: 80\n  metricsPort: 80", ":6: the port 80 is already used"),
        (ONE_APP + "  appPort: 70000", ":5: apps[0].appPort: '70000' is not a whole number"),
        (ONE_APP + "  appSSL: maybe", ":5: apps[0].appSSL: 'maybe' is neither"),
        (ONE_APP + "  maxBodySize: 4MB", ":5: apps[0].maxBodySize: '4MB' is not a size"),
        (ONE_APP + "  appLogDestination: syslog", ":5: apps[0].appLogDestination: 'syslog'"),
        (ONE_APP + "  unixDomainSocket: /tmp", ":5: apps[0].unixDomainSocket: Perdure listens"),
        (ONE_APP + "  resourcesPaths:\n  - gone", ":6: apps[0].resourcesPaths[0]: there is no"),
        (ONE_APP + "  command: sh app.sh", ":5: apps[0].command must be a list"),
        (ONE_APP + "  command: [sh app.sh]", ":5: 'sh app.sh' is not a program"),
        (ONE_APP + "  env: [A=1]", ":5: apps[0].env must be a mapping"),
        (ONE_APP + "  env: {A=1: }", ":5: 'A=1' cannot name a variable"),
        (ONE_APP + '  env: {A: "\\0"}', ":5: apps[0].env.A must be one value"),
        (ONE_APP + "  appID: again", ":5: 'appID' is already set on line 4"),
        (ONE_APP + "\tappPort: 80", ":5: YAML does not allow a tab"),
    ],
)
def test_a_mistake_is_reported_with_its_line(project, text, message):
    project.write("dapr.yaml", text)
    assert project.invoke("-f .") == 1
    assert f"dapr.yaml{message}" in project.said


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from([".", "sh", "~x", "x" * 300]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
SECTIONS = st.dictionaries(st.sampled_from(run_file._APP_FIELDS), VALUES, max_size=4)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(SECTIONS | VALUES, SECTIONS)
def test_any_file_is_either_read_or_refused_in_printable_lines(project, common, fields):
    document = {"version": 1, "common": common, "apps": [{"appDirPath": ".", **fields}]}
    path = Path(project.write("dapr.yaml", json.dumps(document)))
    try:
        _, lines = run_file.read(path, {})
    except ManifestError as error:
        lines = str(error).split("\n")
    assert all(line.startswith(str(path)) and line.isprintable() for line in lines)
