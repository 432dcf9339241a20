"""Each test has a sidecar of its own, in which days pass in milliseconds."""

import importlib
import json
import time
from datetime import timedelta
from pathlib import Path

import agent
import pytest
from dapr.ext.workflow import DaprWorkflowClient

from perdure.testing import sidecar_fixture

sidecar = sidecar_fixture(config=Path(__file__).with_name("config.yaml"))


@pytest.fixture
def client(sidecar):
    importlib.reload(agent)  # The SDK reads the sidecar's address when a runtime is made.
    agent.runtime.start()
    client = DaprWorkflowClient()
    yield client
    client.close()
    agent.runtime.shutdown()


def start(client, **task):
    return client.schedule_new_workflow("research", input={"topic": "tides", **task})


def result(client, instance_id):
    state = client.wait_for_workflow_completion(instance_id, timeout_in_seconds=60)
    return json.loads(state.serialized_output)


def test_a_report_is_published_if_it_is_approved_on_the_last_day(sidecar, client):
    instance_id = start(client, sources=4)
    sidecar.advance(timedelta(days=29, hours=23))
    assert "awaiting review" in client.get_workflow_state(instance_id).serialized_custom_status

    client.raise_workflow_event(instance_id, "review", data="approve")

    published = "published: tides (source 1, source 2, source 3, source 4)"
    assert result(client, instance_id) == published
    state = client.get_workflow_state(instance_id)
    assert (state.last_updated_at - state.created_at).days == 29


def test_a_revised_report_is_dropped_if_nobody_reviews_it_for_30_days(sidecar, client):
    began, instance_id = sidecar.now(), start(client, sources=1)
    sidecar.advance(timedelta(days=10))

    client.raise_workflow_event(instance_id, "review", data="shorter")

    assert result(client, instance_id) == "dropped: nobody reviewed it"
    assert "the reviewer said: shorter" in (
        client.get_workflow_state(instance_id).serialized_custom_status
    )
    assert (sidecar.now() - began).days == 40


def test_agents_share_the_rate_of_the_model(sidecar, client, monkeypatch):
    calls, complete = [], agent.complete
    monkeypatch.setattr(agent, "complete", lambda task: calls.append(task) or complete(task))
    began = time.monotonic()

    for _ in range(5):
        start(client, sources=4)
    sidecar.advance()

    # Rates keep real time. The first 10 calls may go at once, and then 10 go each second.
    assert len(calls) == 25
    assert time.monotonic() - began >= 1.5
