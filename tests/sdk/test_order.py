"""What happened first wins, through the stock SDK."""

import time
from datetime import timedelta

import pytest
from dapr.ext.workflow import when_any

from tests.support.app import probe
from tests.support.deployment import EMBEDDED
from tests.support.hub import new_id, only
from tests.support.sdk import fresh, workers
from tests.support.waiting import eventually

DEADLINE = timedelta(seconds=2)


@pytest.fixture(params=EMBEDDED)
def layout(request):
    return request.param


@pytest.fixture
def deployment(bare):
    def register(runtime):
        for workflow in (slow_race, wait_then_fail):
            runtime.register_workflow(fresh(workflow), name=workflow.__name__)
        for activity in (gated, check):
            runtime.register_activity(fresh(activity), name=activity.__name__)

    with workers(bare, register):
        yield bare


def gated(ctx, gate):
    probe.pass_through(gate)


def check(ctx, passes):
    if not passes:
        raise ValueError("refused")


def slow_race(ctx, gates):
    work, timer = ctx.call_activity("gated", input=gates[0]), ctx.create_timer(DEADLINE)
    race = when_any([work, timer])
    yield ctx.wait_for_external_event("poke")
    probe.pass_through(gates[1])  # Holds up the turn, as no real workflow should.
    return "activity" if (yield race) is work else "timer"


def wait_then_fail(ctx, _):
    approved = ctx.wait_for_external_event("approve", timeout=DEADLINE)
    yield ctx.call_activity("check", input=False)
    return (yield approved)


def has_passed(timer):
    return timer.fireAt.ToMilliseconds() + 200 < time.time() * 1000


def test_an_activity_beats_a_later_timer_although_a_slow_turn_outlasts_both(sync_client, hub, gate):
    with probe.closed(turn_gate := new_id("gate")):
        instance_id = sync_client.start("slow_race", [gate, turn_gate])
        probe.holds(gate)
        hub.raise_event(instance_id, "poke")
        probe.holds(turn_gate)
        probe.open(gate)
        timer = first_timer(hub, instance_id)
        eventually(lambda: has_passed(timer))
    assert sync_client.output(instance_id) == "activity"


def test_a_rerun_gives_an_open_wait_the_time_that_it_had_left(sync_client, hub):
    sync_client.reaches(source := sync_client.start("wait_then_fail"), "FAILED")
    timer = first_timer(hub, source)
    eventually(lambda: has_passed(timer))
    copy = sync_client.rerun_workflow_from_event(source, 2, input=True)
    hub.raise_event(copy, "approve", "yes")
    assert sync_client.output(copy) == "yes"


def first_timer(hub, instance_id):
    return only(hub.history(instance_id), "timerCreated")[0]
