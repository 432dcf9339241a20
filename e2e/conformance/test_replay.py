"""`perdure replay` checks other releases of each app against the histories that it made."""

import pytest

from e2e.conformance.apps import command, running
from tests.support.hub import Hub, pb
from tests.support.operating import Commands
from tests.support.replaying import counts, differences, replay_as_json

STATES = ("waiting", "done", "failed", "suspended", "terminated")


class Histories:
    """The exports of one app, whose `order` took the steps `reserve,wait,charge`."""

    def __init__(self, app, directory):
        self.sdk, self.directory = app.sdk, directory
        self._sidecar = app.sidecar

    def export(self, name, *filters):
        (self.directory / name).write_text(Commands(self._sidecar)("export", *filters).stdout)

    def replay(self, name, status, **release):
        return replay_as_json(self.directory / name, command(self.sdk), status=status, env=release)

    def differences(self, steps, **release):
        return differences(self.replay("orders", 1, STEPS=steps, **release))


@pytest.fixture(scope="module")
def histories(column, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    with running(*column, directory) as app, Hub(app.sidecar.grpc_address) as hub:
        histories = Histories(app, directory)
        for state in STATES:
            hub.records(app.start("order", {}, state), "taskCompleted")
        app.send("done", 1)
        app.send("failed", -1)
        hub.suspend("suspended")
        hub.terminate("terminated")
        app.output("done")
        app.failure("failed")
        histories.export("orders")

        _run_the_other_workflows(app, hub)
        histories.export("all")
        if app.sdk != "js":
            app.launch(STEPS="patch-a,reserve,patched-audit,wait,timer,charge")
            hub.records(app.start("order", {}, "patched"), "taskCompleted", 2)
            app.send("patched", 1)
            app.output("patched")
            histories.export("patched", "--filter-id-prefix", "patched")
    return histories


def _run_the_other_workflows(app, hub):
    names = ["chain", "fanOut", "doomed", "echo", *(["retry"] if app.sdk != "js" else [])]
    started = [app.start(name, {"start": 0, "count": 3}) for name in names]
    started += [app.start("parent", {"child": child, "count": 2}) for child in ("chain", "doomed")]
    started.append(app.start("nap", 1))
    for name in ("collect", "relay"):
        started.append(instance := app.start(name, {"count": 2}))
        hub.records(instance, "executionStarted")
        hub.suspend(instance)
        app.send(instance, 1, 2)
        hub.resume(instance)
    for instance in started:
        hub.finished(instance)
    for source in started[:2]:
        request = pb.RerunWorkflowFromEventRequest(sourceInstanceID=source, eventID=1)
        hub.output(hub.call("RerunWorkflowFromEvent", request).newInstanceID)


def test_a_replay_passes_unchanged_code(histories):
    found = counts(histories.replay("all", 0))
    assert list(found) == ["passed"]
    assert found["passed"] >= 18


def test_a_replay_catches_an_added_step(histories):
    found = histories.differences("reserve,audit,wait,charge")
    assert found == dict.fromkeys(STATES, ("no further step", "activity 'audit'"))


def test_a_replay_catches_a_removed_step(histories):
    found = histories.differences("wait,charge")
    assert found == dict.fromkeys(STATES, ("activity 'reserve'", "no further step"))


def test_a_replay_catches_reordered_steps(histories):
    found = histories.differences("charge,wait,reserve")
    assert found == dict.fromkeys(STATES, ("activity 'reserve'", "activity 'charge'"))


def test_a_replay_catches_a_removed_wait(histories):
    found = histories.differences("reserve")
    assert found == dict.fromkeys(STATES, ("no further step", "the workflow to end as COMPLETED"))


def test_a_replay_reports_a_missing_workflow(histories):
    assert counts(histories.replay("orders", 1, WITHOUT="order")) == {"missing": len(STATES)}


@pytest.mark.sdks("go", "java")
def test_a_replay_passes_a_patched_step_and_catches_a_removed_patch(histories):
    report = histories.replay("orders", 0, STEPS="reserve,patched-audit,wait,patched-audit,charge")
    assert counts(report) == {"passed": len(STATES)}

    steps = "reserve,patched-audit,wait,timer,charge"
    assert counts(histories.replay("patched", 0, STEPS=f"patch-a,{steps}")) == {"passed": 1}
    [(_, got)] = differences(histories.replay("patched", 1, STEPS=steps)).values()
    assert "Patch mismatch" in got
