"""What a workflow can do, and what a client can do to it."""

import time

import pytest

from e2e.conformance.apps import CallFailed
from tests.support.hub import Hub, only
from tests.support.waiting import eventually


def test_chain(app):
    assert app.run("chain", {"start": 10, "count": 5}) == 15


def test_fan_out_of_500(app):
    assert app.run("fanOut", {"count": 500}) == list(range(1, 501))


def test_timer(app):
    began = time.monotonic()
    assert app.run("nap", 1) >= 1000
    assert time.monotonic() - began >= 1


def test_events(app):
    instance = app.start("collect", {"count": 3})
    app.send(instance, 7, 7)
    assert app.status(instance) == "RUNNING"
    app.send(instance, 9)
    assert app.output(instance) == [7, 7, 9]


def test_child(app):
    assert app.run("parent", {"child": "chain", "start": 1, "count": 3}) == 4


def test_failure_of_an_activity_and_a_child(app):
    assert "out of stock" in app.failure(app.start("doomed"))
    assert "out of stock" in app.failure(app.start("parent", {"child": "doomed"}))


@pytest.mark.sdks("go", "java")
def test_retry_policy(app):
    assert app.run("retry") == 3


def test_suspend_and_resume(app, gates):
    gate = gates[0]
    instance = app.start("chain", {"start": 0, "count": 4, "gate": gate.path})
    eventually(lambda: gate.entered)
    app.call("suspend", instance)
    app.call("suspend", instance)
    gate.open()
    eventually(lambda: gate.left)
    assert app.run("chain", {"start": 0, "count": 5}) == 5  # Time enough to have gone on.
    assert (app.status(instance), gate.entered) == ("SUSPENDED", 1)
    app.call("resume", instance)
    app.call("resume", instance)
    assert app.output(instance) == 4
    assert gate.entered == 2


def test_terminate(app):
    instance = app.start("collect", {"count": 1})
    app.call("terminate", instance, value="cancelled")
    assert app.output(instance, "TERMINATED") == "cancelled"


def test_a_terminated_child_fails_its_parent(app):
    parent = app.start("parent", {"child": "collect", "count": 1})
    with Hub(app.sidecar.grpc_address) as hub:
        [child] = only(hub.history(parent), "childWorkflowInstanceCreated")
        hub.reaches(child.instanceId, "RUNNING")
    app.call("terminate", child.instanceId, value="cancelled")
    assert "was terminated" in app.failure(parent)


def test_purge(app):
    instance = app.start("collect", {"count": 1})
    with pytest.raises(CallFailed, match="not yet completed"):
        app.call("purge", instance)
    app.send(instance, 1)
    assert app.output(instance) == [1]
    assert app.call("purge", instance) is True
    assert app.status(instance) is None


@pytest.mark.sdks("go")
def test_list_by_prefix(app):
    for instance in ("eu-1", "eu-2", "us-1"):
        app.start("collect", {"count": 1}, instance)
    assert sorted(app.call("list", "eu-")) == ["eu-1", "eu-2"]


def test_an_id_in_use_is_refused(app):
    instance = app.start("collect", {"count": 1})
    with pytest.raises(CallFailed, match="already exists"):
        app.start("chain", {"start": 0, "count": 1}, instance)
    app.send(instance, 1)
    assert app.output(instance) == [1]


def test_continue_as_new_keeps_events(app):
    instance = app.start("relay", {"count": 8})
    # These reach the workflow in one turn, so all but the first have to be carried over.
    app.call("suspend", instance)
    app.send(instance, 1, 2, 3, 4)
    app.call("resume", instance)
    app.send(instance, 5, 6, 7, 8)
    assert app.output(instance) == [1, 2, 3, 4, 5, 6, 7, 8]
