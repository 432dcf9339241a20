import json

import pytest

from perdure.workflow import SUGGESTION_EVENT
from tests.offload.lab import THRESHOLD, app, blobs, offloading, restart
from tests.offload.workflows import KIB, digest, seen, text
from tests.support.hub import Hub, new_id, only
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("offload")


def suggestions(sidecar, instance_id):
    with Hub(sidecar.grpc_address) as hub:
        raised = only(hub.history(instance_id), "eventRaised")
    return [json.loads(event.input.value) for event in raised if event.name == SUGGESTION_EVENT]


def step(client, instance_id, count, total):
    client.raise_workflow_event(instance_id, "steps", data=count)
    client.shows(instance_id, str(total))


def answers(client, instance_id):
    client.raise_workflow_event(instance_id, "steps", data=0)
    final = client.output(instance_id)
    assert all(earlier == final[: len(earlier)] for earlier in seen[instance_id])
    return final


def test_it_comes_at_half_the_limit_and_shows_in_the_metrics_before_any_stall(plain):
    def figures():
        ratios = {"workflow_name": "endless", "app_id": "orders"}
        return [
            plain.metric("continue_as_new_suggested_total", reason="HISTORY_SIZE_TOO_LARGE") or 0,
            *(
                plain.metric("history_size_ratio_bucket", le=bound, **ratios) or 0
                for bound in ("0.25", "0.5", "0.75", "+Inf")
            ),
            plain.metric("history_event_count_count", **ratios) or 0,
            plain.metric("payload_size_ratio_count", **ratios) or 0,
        ]

    before = figures()
    with app(plain) as client:
        instance_id = client.start("endless", {"steps": [], "last": 2, "size": 256 * KIB})
        client.shows(instance_id, "resting")
        client.raise_workflow_event(instance_id, "carried", data="event")
        client.raise_workflow_event(instance_id, "stop")
        assert client.output(instance_id)[0] == [8, 8]
    told, quarter, half, three_quarters, turns, *others = (
        now - then for now, then in zip(figures(), before, strict=True)
    )
    assert told == 2
    assert 0 < quarter < half < three_quarters == turns
    assert others == [turns, turns]


def test_a_branch_on_it_replays_the_same_after_a_kill_and_under_other_limits(tmp_path):
    with Sidecar(tmp_path) as sidecar:
        with app(sidecar) as client:
            told, untold = client.start("branching"), client.start("branching")
            step(client, told, 9, 9)
            step(client, untold, 5, 5)
        [suggestion] = suggestions(sidecar, told)
        assert 0.5 <= suggestion.pop("historySizeRatio") < 0.51
        assert suggestion == {"suggested": True, "reasons": ["HISTORY_SIZE_TOO_LARGE"]}

        restart(sidecar, flags=["--max-body-size", "64Mi"])
        with app(sidecar) as client:
            step(client, told, 1, 10)
            assert answers(client, told) == [False] * 7 + [True] * 3
        assert len(suggestions(sidecar, told)) == 1

        # Under this limit the fourth step would have been told.
        restart(sidecar, flags=["--max-body-size", "2Mi"])
        with app(sidecar) as client:
            step(client, untold, 1, 6)
            assert answers(client, untold) == [False] * 5 + [True]


def test_it_is_not_carried_into_the_next_generation_as_other_events_are(plain):
    with app(plain) as client:
        instance_id = client.start("heedless")
        client.raise_workflow_event(instance_id, "kept", data="carried")
        eventually(lambda: suggestions(plain, instance_id))
        client.raise_workflow_event(instance_id, "go")
        assert client.output(instance_id) == ["carried", False]
    assert suggestions(plain, instance_id) == []


def test_without_a_limit_there_is_no_suggestion_and_no_size_metric(tmp_path):
    sidecar = Sidecar(tmp_path, fast_path=True, flags=["--max-body-size", "0"])
    with sidecar, app(sidecar) as client:
        instance_id = client.start("branching")
        step(client, instance_id, 17, 17)
        assert answers(client, instance_id) == [False] * 17
        recorded = {name for name, _, value in sidecar.samples() if value}
        assert "dapr_runtime_workflow_execution_count" in recorded
        words = "size_ratio", "history_event_count", "suggested"
        assert [name for name in recorded if any(word in name for word in words)] == []


def test_continue_as_new_deletes_the_old_generations_blobs_without_the_sweeper(offloader):
    first, second, carried = (text(THRESHOLD, seed) for seed in "abc")
    with app(offloader) as client:
        instance_id = client.start("renew", first)
        client.raise_workflow_event(instance_id, "go", data=carried)
        old = eventually(lambda: len(found := blobs(offloader, instance_id)) == 2 and found)
        client.raise_workflow_event(instance_id, "renew", data=second)
        client.shows(instance_id, "renewed")
        eventually(lambda: len(blobs(offloader, instance_id)) == 2)
        new = blobs(offloader, instance_id)
        assert not {path.parent for path in old} & {path.parent for path in new}
        kept = sorted(digest(path.read_text()) for path in new)
        assert kept == sorted(digest(json.dumps(value)) for value in ([second], carried))
        client.terminate_workflow(instance_id)


def test_an_endless_workflow_outlives_kills_and_keeps_only_its_current_blobs(tmp_path):
    sweeper = {"interval": "500ms", "gracePeriod": "4s"}
    settings = offloading(maxDispatchSize="4Mi", sweeper=sweeper)
    instance_id, carried = new_id(), text(THRESHOLD, "carried")
    state = {"steps": [], "last": 20, "size": 512 * KIB, "memory": text(THRESHOLD, "memory")}

    with Sidecar(tmp_path, fast_path=True, **settings) as sidecar, app(sidecar) as client:
        client.start("endless", state, instance_id=instance_id)
        client.raise_workflow_event(instance_id, "carried", data=carried)
        for generation in 5, 12:
            eventually(lambda generation=generation: generation in seen[instance_id])
            sidecar.restart()
        with Hub(sidecar.grpc_address) as hub:
            eventually(lambda: hub.state(instance_id).customStatus.value == "resting")
            [start] = only(hub.history(instance_id), "executionStarted")

        # A kill leaves an orphan only now and then, so here is one for certain.
        execution_id = start.workflowInstance.executionId.value
        blobs(sidecar, execution_id)[0].with_name("00000099-orphan").write_text("{}")
        eventually(lambda: len(blobs(sidecar)) == 4)
        kept = [carried, json.loads(start.input.value), *(text(512 * KIB, f"20-{n}") for n in "01")]
        found = [json.loads(path.read_text()) for path in blobs(sidecar)]
        assert all(value in found for value in kept)
        assert {path.parent.name for path in blobs(sidecar)} == {execution_id}
        eventually(lambda: sidecar.metric("payload_sweeper_deleted_total", component="blobs"))

        client.raise_workflow_event(instance_id, "stop")
        steps, last_event = client.output(instance_id)
        assert (steps[1:], last_event) == ([3] * 19, digest(carried))
        assert "a workflow stalled" not in sidecar.logs
