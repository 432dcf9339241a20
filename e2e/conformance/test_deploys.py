"""A release that lacks code, or has other code, meets workflows that are running."""

import pytest

from e2e.conformance.apps import App, running
from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, only
from tests.support.waiting import eventually

POLICIES = [{"name": "charge", "onMissing": "stall"}, {"name": "slow", "timeout": "2s"}]


class Releases:
    """Replaces the app, and reads what the SDKs' clients cannot: some fail on a stalled status."""

    def __init__(self, app, hub):
        self.app, self.hub = app, hub
        self.workers = Deployment([app.sidecar])

    def deploy(self, **release):
        self.app.kill()
        self.workers.await_workers(0)
        self.app.launch(**release)

    def waiting_order(self, **job):
        """Starts an order, and returns once it has taken the steps before its wait."""
        instance = self.app.start("order", job)
        self.hub.records(instance, "taskCompleted")
        return instance

    def stall(self, instance, reason, words=""):
        def check():
            failure = self.hub.reaches(instance, "STALLED").failureDetails
            assert (failure.errorType, words in failure.errorMessage) == (reason, True), failure
            return True

        eventually(check)

    def activities(self, instance):
        return [task.name for task in only(self.hub.history(instance), "taskScheduled")]

    def check_a_rollback_saves_it(self, reason, words="", **release):
        self.deploy()
        instance = self.waiting_order()
        before = kinds(self.hub.history(instance))
        self.deploy(**release)
        self.app.send(instance, 1)
        self.stall(instance, reason, words)
        assert kinds(self.hub.history(instance)) == [*before, "executionStalled"]

        self.deploy()
        self.hub.reaches(instance, "COMPLETED")
        assert self.activities(instance) == ["reserve", "charge"]


@pytest.fixture(scope="module")
def releases(column, tmp_path_factory):
    directory, workflow = tmp_path_factory.mktemp("deploys"), {"activityPolicies": POLICIES}
    with (
        running(*column, directory, workflow=workflow) as app,
        Hub(app.sidecar.grpc_address) as hub,
    ):
        yield Releases(app, hub)


def test_work_goes_to_the_worker_that_has_the_code(releases):
    releases.deploy(WITHOUT="order")
    app, other = releases.app, App(releases.app.sdk, releases.app.sidecar)
    try:
        other.launch(WITHOUT="reserve", STEPS="reserve")
        releases.workers.await_workers(2)
        for instance in [app.start("order", {}) for _ in range(20)]:
            assert app.output(instance) == "done"
    finally:
        other.kill()


def test_a_new_workflow_fails_if_no_worker_has_its_code(releases):
    releases.deploy(WITHOUT="reserve")
    app = releases.app
    assert "misspelt" in app.failure(app.start("misspelt"))
    assert "misspelt" in app.failure(app.start("parent", {"child": "misspelt"}))
    assert "reserve" in app.failure(app.start("order", {}))


def test_a_missing_workflow_stalls_until_it_is_back(releases):
    releases.check_a_rollback_saves_it("CODE_NOT_AVAILABLE", "'order'", WITHOUT="order")


def test_a_step_added_first_stalls_until_a_rollback(releases):
    releases.check_a_rollback_saves_it("REPLAY_DIVERGED", STEPS="audit,reserve,wait,charge")


def test_a_step_added_before_the_wait_stalls_until_a_rollback(releases):
    releases.check_a_rollback_saves_it("REPLAY_DIVERGED", STEPS="reserve,audit,wait,charge")


@pytest.mark.sdks("js", "go")
def test_a_removed_step_stalls_until_a_rollback(releases):
    releases.check_a_rollback_saves_it("REPLAY_DIVERGED", "The SDK says", STEPS="wait,charge")


@pytest.mark.sdks("java")
def test_a_removed_step_stalls_if_a_later_one_takes_a_recorded_id(releases):
    """Java discards its own report of a removed step, so nothing else shows."""
    releases.deploy(STEPS="audit,wait,reserve,wait,charge")
    instance = releases.waiting_order()
    releases.app.send(instance, 1)
    releases.hub.records(instance, "taskCompleted", 2)
    releases.deploy(STEPS="wait,reserve,wait,charge")
    releases.app.send(instance, 1)
    releases.stall(instance, "REPLAY_DIVERGED")

    releases.deploy(STEPS="audit,wait,reserve,wait,charge")
    releases.hub.reaches(instance, "COMPLETED")
    assert releases.activities(instance) == ["audit", "reserve", "charge"]


@pytest.mark.sdks("go")
def test_code_that_swallows_the_mismatch_stalls_too(releases):
    release = {"STEPS": "audit,reserve,wait,charge", "SWALLOW": "yes"}
    releases.check_a_rollback_saves_it("REPLAY_DIVERGED", "On replay", **release)


def test_a_release_that_changes_only_later_steps_goes_on_and_can_still_fail(releases):
    releases.deploy()
    app, good, bad = releases.app, releases.waiting_order(), releases.waiting_order()
    releases.deploy(STEPS="reserve,wait,audit,charge")
    app.send(good, 1)
    app.send(bad, -1)
    assert (app.output(good), releases.activities(good)) == ("done", ["reserve", "audit", "charge"])
    assert "no such item" in app.failure(bad)


def test_a_missing_activity_stalls_under_its_policy(releases):
    releases.deploy(WITHOUT="charge")
    instance = releases.waiting_order()
    releases.app.send(instance, 1)
    releases.stall(instance, "CODE_NOT_AVAILABLE", "'charge'")

    releases.deploy()
    releases.hub.reaches(instance, "COMPLETED")
    assert "taskFailed" not in kinds(releases.hub.history(instance))


def test_a_timeout_is_retried_like_any_failure(releases, gates):
    releases.deploy(STEPS="slow")
    gate = gates[0]
    instance = releases.app.start("order", {"gate": gate.path})
    eventually(lambda: gate.entered >= 2)
    gate.open()

    assert releases.app.output(instance) == "done"
    history = releases.hub.history(instance)
    assert {e.failureDetails.errorType for e in only(history, "taskFailed")} == {"ActivityTimeout"}
    assert len(only(history, "taskCompleted")) == 1


def test_a_stall_describes_its_present_cause(releases):
    reason, good = "PATCH_MISMATCH", "patch-a,reserve,wait"
    wrong = {patch: f"reserve,wait,{patch}" for patch in ("patch-b", "patch-c")}
    if releases.app.sdk == "js":  # It has no patches.
        reason, good = "REPLAY_DIVERGED", "reserve,wait"
        wrong = {step: f"{step},wait" for step in ("audit", "charge")}
    releases.deploy(STEPS=good)
    instance = releases.waiting_order()
    for number, (words, steps) in enumerate(wrong.items()):
        releases.deploy(STEPS=steps)
        if number == 0:  # With a second event after it, Go would take the patch for an old check.
            releases.app.send(instance, 1)
        releases.stall(instance, reason, words)

    releases.deploy(STEPS=good)
    releases.hub.reaches(instance, "COMPLETED")


@pytest.mark.sdks("java")
def test_a_workflow_sends_an_event_once(releases):
    releases.deploy(STEPS="send,reserve,send,charge,audit")
    app = releases.app
    collector = app.start("collect", {"count": 3})
    assert app.run("order", {"child": collector}) == "done"
    releases.hub.records(collector, "eventRaised", 2)
    app.send(collector, 1)
    assert app.output(collector) == [7, 7, 1]
