"""`perdure import dapr` as a user runs it, and what a sidecar and the stock SDK then do."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from perdure.transport import Identity
from perdure.wire import taskhub_pb2 as pb
from tests.importing.dapr_stores import INSTANCES, KINDS, Sqlite, key
from tests.importing.finishing import check_end, nudge, worker
from tests.support.certificates import Authority
from tests.support.cluster import state_store
from tests.support.deployment import Deployment
from tests.support.operating import Commands
from tests.support.scale import sized
from tests.support.sdk import Client
from tests.support.sidecar import PERDURE, Sidecar, clean_environment
from tests.support.waiting import TIMEOUT_SECONDS

HURRIED = (sys.executable, Path(__file__).with_name("hurried.py"))
UNRECORDED = [
    "mid-activity slow 2",
    "mid-activity slow 4",
    "retrying flaky 3",
    "scheduled-past double 1",
    "timer-past double 3",
]
"""The activities that have no outcome in the dumps."""


def perdure_import(directory, components, *flags, stderr=subprocess.PIPE, **variables):
    (resources := directory / "resources").mkdir(exist_ok=True)
    (resources / "components.yaml").write_text(yaml.safe_dump_all(components))
    return subprocess.run(
        [*HURRIED, "import", "dapr", "--app-id", "shop", "--resources-path", resources, *flags],
        cwd=directory,
        env=clean_environment() | variables,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def finish_all(client, runs, instances=INSTANCES):
    for instance in instances:
        nudge(client, instance)
    for instance in instances:
        check_end(client, instance)
    assert sorted(runs.read_text().splitlines()) == UNRECORDED


@pytest.fixture
def sqlite(tmp_path):
    return Sqlite(tmp_path / "dapr.db")


@pytest.mark.parametrize("dapr", sized(usual=["sqlite"], full=KINDS), indirect=True)
def test_the_dumps_reach_the_ends_that_daprd_reached(dapr, tmp_path):
    before, components = dapr.rows(), [dapr.manifest()]

    done = perdure_import(tmp_path, components)

    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [
        *("STATUS", "COUNT", "RUNNING", "15", "COMPLETED", "3", "FAILED", "1", "TERMINATED", "2"),
        *("PENDING", "2", "SUSPENDED", "1", "STALLED", "1", "Imported", "25", "workflows."),
    ]
    with (
        Sidecar(tmp_path, app_id="shop", components=components) as sidecar,
        Client(sidecar.grpc_address) as client,
    ):
        for instance in INSTANCES:
            state = client.get_workflow_state(instance["id"])
            status = instance["statusInDump"]
            if instance["id"] == "inbox-terminate":
                status = "TERMINATED"  # Perdure needs no worker for that.
            assert (state.name, state.runtime_status.name) == (instance["workflow"], status)
            assert (state.serialized_custom_status or None) == instance["customStatusInDump"]
            assert f"{state.created_at:%Y-%m-%d %H}" == "2026-12-29 03"
        with worker(sidecar.grpc_port, runs := tmp_path / "runs"):
            finish_all(client, runs)
    assert dapr.rows() == before


@pytest.mark.full_only
@pytest.mark.parametrize("dapr", ["sqlite"], indirect=True)
def test_an_import_is_signed_if_the_app_signs(dapr, tmp_path):
    files = Authority(tmp_path / "ca").issue(Identity("default", "shop"))
    flags = ["--tls-cert", files.cert, "--tls-key", files.key, "--tls-ca", files.ca]
    settings = {"components": [dapr.manifest()], "features": ["WorkflowHistorySigning"]}
    sidecar = Sidecar(tmp_path, app_id="shop", flags=flags, **settings)
    sidecar.reconfigure()
    done = perdure_import(tmp_path, sidecar.components, "--config", sidecar.config, *flags)
    assert done.returncode == 0, done.stderr
    with sidecar:
        assert "25 valid, 0 not valid" in Commands(sidecar)("verify", "--all").stdout


@pytest.mark.sampled
def test_an_import_that_was_killed_goes_on_and_revives_nothing(dapr, tmp_path):
    before, components = dapr.rows(), [dapr.manifest()]
    killed = perdure_import(tmp_path, components, KILL_AFTER="12")
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    sidecar = Sidecar(tmp_path, app_id="shop", components=components, fast_path=True)
    runs = tmp_path / "runs"
    with sidecar, worker(sidecar.grpc_port, runs), Client(sidecar.grpc_address) as client:
        early = [instance for instance in INSTANCES if client.status(instance["id"])]
        assert len(early) == 12
        # The parent may be waiting for a child that is not here yet.
        purged = [i for i in early if i["finalStatus"] == "COMPLETED" and i["id"] != "parent"]
        for instance in purged:
            nudge(client, instance)
        for instance in purged:
            check_end(client, instance)
            client.purge_workflow(instance["id"])

    done = perdure_import(tmp_path, components)

    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("Imported 13 workflows.\nSkipped 12: imported before.\n")
    with sidecar, worker(sidecar.grpc_port, runs), Client(sidecar.grpc_address) as client:
        assert {client.status(instance["id"]) for instance in purged} == {None}
        finish_all(client, runs, [instance for instance in INSTANCES if instance not in purged])
    assert dapr.rows() == before


@pytest.mark.parametrize("dapr", ["postgres-v2"], indirect=True)
def test_a_sidecar_that_is_running_takes_up_what_is_imported(dapr, tmp_path):
    components, runs = [dapr.manifest()], tmp_path / "runs"
    periods = {"sweep_interval": "200ms"}
    with (
        Sidecar(tmp_path, app_id="shop", components=components, periods=periods) as sidecar,
        worker(sidecar.grpc_port, runs),
        Client(sidecar.grpc_address) as client,
    ):
        Deployment([sidecar]).await_workers(1)

        assert perdure_import(tmp_path, components).returncode == 0

        # A stalled one is tried again only when the next worker connects.
        finish_all(client, runs, [each for each in INSTANCES if each["id"] != "stalled"])


@pytest.mark.parametrize("dapr", ["redis"], indirect=True)
def test_it_encrypts_and_offloads_into_another_store_as_configured(dapr, tmp_path):
    source = dapr.manifest()
    source["metadata"]["name"] = "old"
    source["spec"]["metadata"] = [
        item for item in source["spec"]["metadata"] if item["name"] != "actorStateStore"
    ]
    target = state_store("state.sqlite", connectionString="new.db", primaryEncryptionKey="ab" * 16)
    blobs = state_store("state.sqlite")
    blobs["metadata"]["name"] = "blobs"
    blobs["spec"]["metadata"] = [
        {"name": "connectionString", "value": "blobs.db"},
        {"name": "primaryEncryptionKey", "value": "cd" * 16},
    ]
    large = '"' + "secret " * 50_000 + '"'
    with dapr.client() as client:
        event = pb.HistoryEvent.FromString(client.hget(key("inbox", "inbox-000001"), "data"))
    event.eventRaised.input.value = large
    dapr.put({key("inbox", "inbox-000001"): event.SerializeToString()})
    sidecar = Sidecar(
        tmp_path,
        app_id="shop",
        components=[source, target, blobs],
        features=["WorkflowPayloadOffload"],
        workflow={"payloadOffload": {"component": "blobs"}},
    )
    sidecar.reconfigure()

    done = perdure_import(tmp_path, sidecar.components, "--from", "old", "--config", sidecar.config)

    assert done.returncode == 0, done.stderr
    assert (
        (tmp_path / "new.db").stat().st_size < len(large) < (tmp_path / "blobs.db").stat().st_size
    )
    for file in tmp_path.glob("*.db*"):
        assert b"secret" not in file.read_bytes()
        assert "waiting ✓".encode() not in file.read_bytes()
    with (
        sidecar,
        worker(sidecar.grpc_port, tmp_path / "runs"),
        Client(sidecar.grpc_address) as client,
    ):
        assert client.output("inbox") == ["a", "b", large.strip('"')]
        refused = perdure_import(tmp_path, sidecar.components, "--from", "old")
    assert refused.returncode == 1
    assert "is in use by another sidecar" in refused.stderr


def test_an_unreadable_instance_can_be_given_up(sqlite, tmp_path):
    sqlite.put({key("event", "history-000000"): None})
    components = [sqlite.manifest(disableWAL="true")]
    done = perdure_import(tmp_path, components)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Imported 24 workflows.")

    with Sidecar(tmp_path, app_id="shop", components=components) as sidecar:
        purge = ("workflow", "purge", "event", "--force", "--address", sidecar.http_url)
        subprocess.run([*PERDURE, *purge], env=clean_environment(), check=True)

    done = perdure_import(tmp_path, components)
    assert done.returncode == 0
    assert "Skipped 1: given up with a forced purge." in done.stdout


def test_a_dry_run_writes_nothing_and_reports_ids_as_text(sqlite, tmp_path):
    sqlite.put({key("[red]\x1b[2J\n", "metadata"): b"\xff"})
    before = sqlite.path.read_bytes()

    done = perdure_import(tmp_path, [sqlite.manifest()], "--dry-run")

    assert done.returncode == 1
    assert done.stdout.endswith("Would import 25 workflows. Nothing was written.\n")
    assert done.stderr.splitlines() == [
        r"Not imported: '[red]\x1b[2J\n'. In Dapr's store, its row metadata cannot be decoded. "
        "Repair it, and import again.",
        "Error: 1 workflow could not be imported. See above.",
    ]
    assert sqlite.path.read_bytes() == before
    assert not list(tmp_path.glob("*.lock"))


def test_a_terminal_gets_a_progress_bar_and_an_empty_source_a_warning(sqlite, tmp_path):
    ours, theirs = pty.openpty()
    variables = {"TERM": "xterm", "NAMESPACE": "other"}
    done = perdure_import(tmp_path, [sqlite.manifest()], stderr=theirs, **variables)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while some := terminal.read(4096):
            shown += some

    assert (done.returncode, done.stdout) == (0, "Imported 0 workflows.\n")
    assert b"Importing" in shown
    assert b"no workflow of app 'shop' in the namespace 'other'" in shown


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        (None, (), "no Component of this app is marked actorStateStore"),
        ({"connectionString": "dapr.db"}, ("--from", "typo"), "no state store 'typo'"),
        ({"connectionString": "typo.db"}, (), "There is no database at"),
        ({"connectionString": "new.db"}, (), "name it with --from"),
    ],
)
def test_a_wrong_source_is_explained(sqlite, tmp_path, settings, flags, expected):
    components = [state_store("state.sqlite", **settings)] if settings else []

    done = perdure_import(tmp_path, components, *flags)

    assert done.returncode in (1, 2)
    assert expected in " ".join(done.stderr.split())
    assert {path.name for path in tmp_path.iterdir()} == {"dapr.db", "resources"}
