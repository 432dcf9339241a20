import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.app import probe
from tests.support.hub import new_id, only

VALUES = [0, False, "", [], {"ünï": ["😀", "\x00", "'; DROP TABLE--", 2**70, None]}]


def test_a_chain_runs_each_activity_once_and_in_order(client):
    instance_id = client.start("chain", 10)
    assert client.output(instance_id) == 15
    assert probe.inputs(instance_id) == [10, 11, 12, 13, 14]


def test_a_fan_out_runs_side_by_side(client, gate):
    instance_id = client.start("call_all", [["held", gate]] * 4 + [["add_one", 1]])
    probe.holds(gate, 4)
    probe.open(gate)
    assert client.output(instance_id) == [gate] * 4 + [2]


def test_payloads_come_back_unchanged(client):
    assert client.run("call_each", [["repeat", value] for value in VALUES]) == VALUES


def test_no_input_and_no_output_stay_absent(client):
    state = client.finished(client.start("echo"))
    assert (state.serialized_input, state.serialized_output) == (None, None)


def test_a_retry_policy_retries_until_success(client, hub):
    instance_id = client.start("retry", 2)
    assert client.output(instance_id) == 3
    history = hub.history(instance_id)
    attempts = only(history, "taskScheduled")
    outcomes = only(history, "taskFailed") + only(history, "taskCompleted")
    assert len(attempts) == len(outcomes) == 3
    assert len({event.taskExecutionId for event in attempts + outcomes}) == 1


def test_exhausted_retries_fail_the_workflow(client):
    instance_id = client.start("retry", 99)
    state = client.finished(instance_id)
    assert state.runtime_status.name == "FAILED"
    assert "attempt 3 failed" in state.failure_details.message
    assert len(probe.inputs(instance_id)) == 3


def test_a_workflow_can_catch_a_failed_activity(client):
    assert client.run("compensate") == ["ValueError", "attempt 1 failed"]


def test_long_errors_are_cut_and_the_workflow_still_handles_them(sync_client, hub):
    instance_id = sync_client.start("outlast_long_errors", 1_400_000)
    failure = sync_client.finished(instance_id).failure_details
    assert failure.message.startswith("gave up: ")
    assert "Perdure cut" in failure.message
    assert "raise ValueError" in failure.stack_trace
    attempts = [each.failureDetails for each in only(hub.history(instance_id), "taskFailed")]
    assert len(attempts) == 5
    for attempt in attempts:
        assert re.fullmatch(r"declinedx+\n\[... Perdure cut .*\nx+end", attempt.errorMessage)
        assert attempt.ByteSize() < 70_000


def test_a_failed_workflow_reports_its_exception(client):
    failure = client.finished(client.start("fail", "out of stock")).failure_details
    assert (failure.error_type, failure.message) == ("ValueError", "out of stock")
    assert "raise ValueError" in failure.stack_trace


@pytest.mark.parametrize(("name", "value"), [("missing", None), ("call", ["missing", None])])
def test_an_unregistered_name_fails_the_workflow(client, name, value):
    state = client.finished(client.start(name, value))
    assert state.runtime_status.name == "FAILED"
    assert "missing" in state.failure_details.message


def test_the_state_describes_the_instance(client):
    before = datetime.now(UTC).replace(tzinfo=None) - timedelta(milliseconds=1)
    instance_id = new_id()
    assert client.start("chain", 1, instance_id=instance_id) == instance_id
    state = client.finished(instance_id)
    assert (state.instance_id, state.name) == (instance_id, "chain")
    assert (state.serialized_input, state.serialized_output) == ("1", "6")
    after = datetime.now(UTC).replace(tzinfo=None)
    assert before <= state.created_at < state.last_updated_at <= after


def test_payloads_are_left_out_unless_asked_for(client):
    instance_id = client.start("echo", "secret")
    for state in (
        client.wait_for_workflow_completion(instance_id, fetch_payloads=False),
        client.get_workflow_state(instance_id, fetch_payloads=False),
    ):
        assert state.runtime_status.name == "COMPLETED"
        assert (state.serialized_input, state.serialized_output) == (None, None)


def test_custom_status_follows_the_workflow(client):
    instance_id = client.start("report_progress")
    assert client.get_workflow_state(instance_id).serialized_custom_status == "waiting"
    client.raise_workflow_event(instance_id, "go")
    assert client.finished(instance_id).serialized_custom_status == "done"


def test_replay_sees_the_same_clock_and_uuids(client):
    replayed, original = client.run("clock_readings")
    assert replayed == original


def test_no_payload_reaches_the_logs_or_the_metrics(deployment, sync_client):
    secret = new_id("card")
    assert sync_client.run("call", ["repeat", secret]) == secret
    sync_client.finished(sync_client.start("fail", secret))
    assert secret not in deployment.logs + json.dumps(deployment.samples())


@pytest.mark.sampled
def test_one_oversized_history_leaves_its_neighbours_alone(sync_client):
    big = sync_client.start("gather_text_at_once", [20 * 1024] * 300)
    small = [sync_client.start("call", ["add_one", number]) for number in range(100)]
    assert [sync_client.output(instance_id) for instance_id in small] == list(range(1, 101))
    assert "--max-body-size" in sync_client.reaches(big, "STALLED").failure_details.message
    sync_client.terminate_workflow(big)
    assert sync_client.status(big) == "TERMINATED"
    sync_client.purge_workflow(big)
