from datetime import UTC, datetime, timedelta

import pytest

from tests.support.app import probe
from tests.support.hub import new_id, only, refused
from tests.support.scale import sized
from tests.support.waiting import eventually


def test_a_timer_does_not_fire_early(client):
    assert client.run("sleep", 0.3) >= 0.3


def test_a_timer_in_the_past_fires(client):
    instance_id = client.start("sleep", -3600)
    client.output(instance_id)
    assert client.kinds(instance_id).count("timerFired") == 1


def test_the_earliest_timer_wins_wherever_it_was_created(client):
    assert client.run("race_timers", [3600, 0.1, 86400 * 365 * 300]) == 0.1


def test_an_event_wakes_the_workflow_with_its_data(client):
    instance_id = client.start("wait")
    assert client.status(instance_id) == "RUNNING"
    client.raise_workflow_event(instance_id, "GO", data={"by": "Ada"})
    assert client.output(instance_id) == {"by": "Ada"}


def test_early_events_are_kept_in_order_and_equal_ones_are_not_merged(client, gate):
    instance_id = client.start("hold_then_collect", [gate, 4])
    for value in "abba":
        client.raise_workflow_event(instance_id, "item", data=value)
    probe.open(gate)
    assert client.output(instance_id) == list("abba")


def test_a_wait_times_out(client):
    assert client.run("chat", [0.1]) == ["timeout"]


def test_an_event_to_a_finished_instance_is_discarded(client):
    instance_id = client.start("echo", 1)
    client.output(instance_id)
    before = client.kinds(instance_id)
    client.raise_workflow_event(instance_id, "late")
    assert client.kinds(instance_id) == before


def test_an_event_to_an_unknown_instance_is_refused_and_not_kept(client):
    instance_id = new_id()
    with refused("UNKNOWN", "no such instance exists"):
        client.raise_workflow_event(instance_id, "go", data="early")
    client.start("wait", instance_id=instance_id)
    client.raise_workflow_event(instance_id, "go", data="on time")
    assert client.output(instance_id) == "on time"


def test_a_scheduled_start_waits_for_its_time_and_keeps_events(client, hub):
    start_at = datetime.now(UTC) + timedelta(seconds=0.5)
    instance_id = client.start("wait", start_at=start_at)
    client.raise_workflow_event(instance_id, "go", data="early")
    assert client.output(instance_id) == "early"
    assert hub.history(instance_id)[0].timestamp.ToDatetime(UTC) >= start_at


def test_a_start_scheduled_for_later_returns_at_once_as_pending(client):
    instance_id = client.start("echo", 7, start_at=datetime.now(UTC) + timedelta(days=30))
    state = client.get_workflow_state(instance_id)
    assert state.runtime_status.name == "PENDING"
    assert (state.name, state.serialized_input) == ("echo", "7")
    assert abs(state.created_at.replace(tzinfo=UTC) - datetime.now(UTC)) < timedelta(hours=1)
    assert client.get_workflow_history(instance_id) == []
    with pytest.raises(TimeoutError):
        client.wait_for_workflow_start(instance_id, timeout_in_seconds=0.1)


def test_a_start_scheduled_in_the_past_runs(client):
    assert client.run("echo", 7, start_at=datetime(2001, 1, 1, tzinfo=UTC)) == 7


def test_waiting_for_the_start_ends_with_the_first_turn(client):
    instance_id = client.start("wait", start_at=datetime.now(UTC) + timedelta(seconds=0.2))
    state = client.wait_for_workflow_start(instance_id, timeout_in_seconds=60)
    assert state.runtime_status.name == "RUNNING"


@pytest.mark.sampled
def test_a_chat_loop_times_out_only_where_nobody_answered(sync_client, hub):
    # Each turn replays all the earlier ones, so the cost grows with the square of this.
    waits = sized(usual=40, full=200)
    instance_id = sync_client.start("chat", [3600] * (waits - 1) + [0.2])
    for number in range(1, waits):
        sync_client.raise_workflow_event(instance_id, "message", data=number)
        eventually(lambda n=number: int(hub.state(instance_id).customStatus.value or 0) >= n)
    assert sync_client.output(instance_id) == [*range(1, waits), "timeout"]
    history = hub.history(instance_id)
    assert len(only(history, "timerCreated")) == waits
    assert [fired.timerId for fired in only(history, "timerFired")] == [waits]
