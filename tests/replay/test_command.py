"""Histories that the stock SDK made on a real sidecar, exported and then replayed."""

import json
import os
import sys
from pathlib import Path

import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb

from perdure_cli.replay import checking, lines
from tests.importing.dapr_stores import INSTANCES, Sqlite
from tests.importing.test_command import perdure_import
from tests.offload.lab import THRESHOLD, blobs, folder, offloading
from tests.replay import app
from tests.support.cluster import state_store
from tests.support.deployment import Deployment
from tests.support.hub import Hub
from tests.support.operating import Commands
from tests.support.replaying import counts, differences, replay, replay_as_json
from tests.support.sdk import workers
from tests.support.sidecar import Sidecar

pytestmark = pytest.mark.xdist_group("replay")

ROOT = Path(__file__).resolve().parents[2]
APP = [sys.executable, ROOT / "tests/replay/app.py"]
ODD_ID = "odd \u202e/ü?&"
FINISHING = {
    "echo": 1,
    "fail": "by its own exception",
    "chain": 0,
    "retry": 2,
    "compensate": None,
    "call_all": [["add_one", 1], ["repeat", 2], ["add_one", 3]],
    "race_timers": [0.01, 1000],
    "chat": [0.01],
    "clock_readings": None,
    "count_down": 2,
    "mixed_steps": 1,
    "retry_child": {"workflow": "fail", "input": "again"},
    "misspelt": None,
    "long": None,
    "pass_on": THRESHOLD,
}


def release(name="recorded", **more):
    return {"RELEASE": name, "PYTHONPATH": str(ROOT), **more}


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    store = state_store("state.sqlite", connectionString="state.db", primaryEncryptionKey="ab" * 32)
    settings = offloading(folder(), store, acknowledgeUnencrypted=True)
    with (
        Sidecar(tmp_path_factory.mktemp("replay"), fast_path=True, **settings) as sidecar,
        Hub(sidecar.grpc_address) as hub,
    ):
        deployment = Deployment([sidecar])
        with workers(deployment, app.register):
            _record(hub)
        with workers(deployment, lambda runtime: app.register(runtime, "changed")):
            hub.raise_event("stalled", "go")
            hub.reaches("stalled", "STALLED")
            hub.start("patched", instance_id="patched-new")
            hub.raise_event("patched-new", "go")
            hub.output("patched-new")
        hub.terminate("stalled")
        hub.start("echo", instance_id="pending")
        hub.terminate(hub.start("echo", instance_id="never-begun"))
        yield sidecar


def _record(hub):
    for name, value in FINISHING.items():
        hub.finished(hub.start(name, value, name))
    waiting = {f"{name}-{state}": name for name in app.CHANGES for state in ("waiting", "done")}
    waiting |= dict.fromkeys(("suspended", "resumed", "terminated", "stalled", ODD_ID), "added")
    for instance, name in (waiting | {"guarded": "guarded"}).items():
        hub.start(name, instance_id=instance)
        hub.records(instance, "timerCreated")
    hub.suspend("suspended")
    hub.suspend("resumed")
    hub.resume("resumed")
    hub.terminate("terminated")
    for instance in ("resumed", *(f"{name}-done" for name in app.CHANGES)):
        hub.raise_event(instance, "go")
        hub.output(instance)
    for source, step in (("call_all", 1), ("call_all", 3), ("chain", 3)):
        request = pb.RerunWorkflowFromEventRequest(sourceInstanceID=source, eventID=step)
        hub.output(hub.call("RerunWorkflowFromEvent", request).newInstanceID)


@pytest.fixture(scope="module")
def exported(sidecar):
    """Each instance's line."""
    text = Commands(sidecar)("export").stdout
    return {json.loads(line)["instanceId"]: line + "\n" for line in text.splitlines()}


@pytest.fixture
def file_of(exported, tmp_path):
    def write(instances):
        (path := tmp_path / "histories.jsonl").write_text("".join(map(exported.get, instances)))
        return path

    return write


def test_an_export_has_every_instance_with_its_payloads(sidecar, exported):
    with Hub(sidecar.grpc_address) as hub:
        assert sorted(exported) == sorted(hub.ids())
        assert len(json.loads(exported["long"])["events"]) == len(hub.history("long"))
    assert blobs(sidecar)
    assert "x" * THRESHOLD in exported["pass_on"]
    assert "__daprPayloadRef" not in "".join(exported.values())
    assert all(line.isascii() and line.startswith('{"format":1,') for line in exported.values())


def test_an_export_takes_the_filters_of_a_listing(sidecar):
    def chosen(*flags):
        done = Commands(sidecar)("export", *flags)
        return [json.loads(line)["instanceId"] for line in done.stdout.splitlines()]

    assert chosen("-w", "removed", "-s", "RUNNING") == ["removed-waiting"]
    assert chosen("--limit", 2) == ["never-begun", "pending"]
    assert chosen("-w", "absent") == []


def test_an_instance_that_cannot_be_exported_is_named_and_the_rest_are_written(sidecar, exported):
    kept = {path: path.read_bytes() for path in blobs(sidecar)}
    try:
        for path in kept:
            path.unlink()
        done = Commands(sidecar)("export", "-s", "COMPLETED", status=1)
    finally:
        for path, data in kept.items():
            path.write_bytes(data)

    assert "could not export pass_on: Offloaded payload" in done.stderr
    assert "could not export heir: Offloaded payload" in done.stderr
    assert "left out 2" in done.stderr
    assert exported["chain"] in done.stdout


def test_unchanged_code_passes_and_the_apps_own_calls_are_refused(exported, file_of, capfd):
    instances = exported.keys() - {"patched-new"}
    done = replay(file_of(instances), APP, status=0, env=release(OWN_CALLS="1"))

    # One is pending, one was terminated before its first turn, and no code has the third.
    passed = len(instances) - 3
    assert (
        done.stdout == f"{len(instances)} histories: {passed} passed, 3 with no turn to replay.\n"
    )
    assert "were refused: StartInstance, GET /v1.0/state/a/b." in done.stderr
    printed = capfd.readouterr().err
    assert "gRPC: FAILED_PRECONDITION `perdure replay` only replays" in printed
    assert 'HTTP: {"errorCode": "ERR_REPLAY_ONLY"' in printed


def test_each_changed_step_is_caught_and_a_patched_one_passes(exported, file_of):
    changed = [each for each in exported if each.partition("-")[0] in app.CHANGES]
    file = file_of([*changed, "long", "guarded"])
    report = replay_as_json(file, APP, status=1, env=release("changed"))

    found, both = differences(report), {
        "added": ("activity 'charge'", "activity 'audit'"),
        "removed": ("activity 'charge'", "no further step"),
        "reordered": ("activity 'reserve'", "activity 'charge'"),
        "unwaited": ("no further step", "activity 'ship'"),
        "delayed": ("activity 'charge'", "a timer"),
        "raising": ("activity 'charge'", "the exception 'KeyError'"),
    }  # fmt: skip
    assert found.pop("long") == both["added"]  # It is in the middle, which is only bisected.
    assert "Patch mismatch: history has the patches ['audit']" in found.pop("guarded")[1]
    assert found == {
        **{f"{name}-{state}": each for name, each in both.items() for state in ("waiting", "done")},
        "appended-done": ("the workflow to end as COMPLETED", "activity 'audit'"),
    }
    findings = {each["instanceId"]: each for each in report["findings"]}
    assert (findings["added-done"]["step"], findings["long"]["step"]) == (2, 61)
    assert findings["dropped-waiting"]["outcome"] == "missing"
    # The three of `patched` pass, and so does the one that has not reached the appended step.
    assert counts(report) == {"passed": 4, "diverged": 15, "missing": 2}


def test_the_report_names_each_divergence_and_keeps_text_as_text(exported):
    text = exported[ODD_ID] + exported["raising-done"] + exported["echo"]
    done = replay("-", APP, "-o", "wide", status=1, env=release("changed"), stdin=text)

    assert done.stdout.splitlines() == [
        r"DIVERGED odd \u202e/ü?& (added, line 1) at step 2, after 5 events",
        "  expected: activity 'charge'",
        "  got:      activity 'audit'",
        "DIVERGED raising-done (raising, line 2) at step 2, after 5 events",
        "  expected: activity 'charge'",
        "  got:      the exception 'KeyError'",
        '  message:  "a customer\'s \\x1b[2Jsecret"',
        "3 histories: 1 passed, 2 diverged.",
    ]


def test_a_crash_a_hang_and_a_damaged_line_leave_the_rest_checked(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "MOST_LOSSES", 1)
    chosen = [exported[each] for each in ("added-done", "added-waiting", "removed-done", "chain")]
    (file := tmp_path / "histories.jsonl").write_text("".join([*chosen, chosen[0][:99]]))
    report = replay_as_json(file, APP, "--timeout", "5s", status=3, env=release("fatal"))

    reasons = {each["line"]: each["reason"] for each in report["findings"]}
    assert "exited with status 7" in reasons[1]
    assert "Not tried" in reasons[2]
    assert "no answer within 5 s" in reasons[3]
    assert "not JSON" in reasons[5]
    assert counts(report) == {"passed": 1, "unchecked": 4}


def test_a_worker_that_cannot_receive_a_history_loses_only_that_one(file_of):
    environment = release(DAPR_GRPC_MAX_INBOUND_MESSAGE_SIZE_BYTES=str(THRESHOLD))
    report = replay_as_json(file_of(["echo", "heir"]), APP, status=3, env=environment)

    assert counts(report) == {"passed": 1, "unchecked": 1}
    assert "dropped its stream" in report["findings"][0]["reason"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", "exit 4"], "The app exited with status 4"),
        (["sh", "-c", 'echo $$ > "$PID"; exec sleep 100'], "No worker connected within 2 s"),
        (["no-such-program"], "Cannot run 'no-such-program'"),
    ],
)
def test_a_command_that_gives_no_worker_checks_nothing(file_of, tmp_path, command, words):
    file, pid = file_of(["echo", "chain"]), tmp_path / "pid"
    done = replay(file, command, "--start-timeout", "2s", status=3, env={"PID": str(pid)})

    assert words in done.stderr
    assert done.stdout == "2 histories: 2 not checked.\n"
    if pid.exists():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.read_text()), 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        (b"\n", "Check the export's filters"),
        (b"\xff\x00\n" * 1000, "Line 1: It is not JSON"),
        (b'{"format": 2}', "format 2, and this release reads up to 1"),
    ],
)
def test_a_file_with_no_history_is_refused(tmp_path, content, words):
    if content:
        (tmp_path / "file").write_bytes(content)

    assert words in replay(tmp_path / "file", ["false"], status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(exported, file_of, encoding):
    def read(path):
        with path.open("rb") as source:
            return [history for _, history in lines.histories(source)]

    clean = read(path := file_of([ODD_ID, "chain"]))
    documents = (json.dumps(json.loads(exported[e]), ensure_ascii=False) for e in (ODD_ID, "chain"))
    path.write_bytes(" \r\n\r\n\ufeff".join(documents).encode(encoding))

    assert read(path) == clean
    assert [history.instance_id for history in clean] == [ODD_ID, "chain"]


def test_what_daprd_recorded_passes_after_an_import(tmp_path):
    store = Sqlite(tmp_path / "dapr.db").manifest()
    assert perdure_import(tmp_path, [store]).returncode == 0
    with Sidecar(tmp_path, app_id="shop", components=[store]) as sidecar:
        (file := tmp_path / "histories.jsonl").write_text(Commands(sidecar)("export").stdout)
    command = [sys.executable, ROOT / "tests/importing/app.py"]

    found = counts(replay_as_json(file, command, status=0))

    assert found["passed"] + found["empty"] == len(INSTANCES)
    assert found["empty"] < 5
