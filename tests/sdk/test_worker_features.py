"""What the SDK's worker asks for when it connects: history deltas and health pings."""

import grpc
import pytest

from tests.support import app
from tests.support.deployment import ONE_SIDECAR
from tests.support.hub import pb
from tests.support.sdk import workers
from tests.support.waiting import eventually


@pytest.fixture
def deployment(bare):
    return bare


class Tap(grpc.UnaryStreamClientInterceptor, grpc.UnaryUnaryClientInterceptor):
    """Sees what a stock worker receives and calls."""

    def __init__(self):
        self.items, self.calls = [], []

    def intercept_unary_unary(self, continuation, details, request):
        self.calls.append(details.method.rsplit("/")[-1])
        return continuation(details, request)

    def intercept_unary_stream(self, continuation, details, request):
        self.calls.append(details.method.rsplit("/")[-1])
        return _Tapped(continuation(details, request), self.items)

    def of_kind(self, kind):
        return [getattr(item, kind) for item in self.items if item.HasField(kind)]


class _Tapped:
    def __init__(self, stream, seen):
        self._stream, self._seen = stream, seen
        self.cancel = stream.cancel

    def __next__(self) -> pb.WorkItem:
        self._seen.append(item := next(self._stream))
        return item


@pytest.mark.parametrize("layout", ONE_SIDECAR, indirect=True)  # A new owner sends everything.
def test_later_turns_carry_only_what_the_worker_has_not_seen(deployment, client):
    tap = Tap()
    with workers(deployment, app.register, interceptors=[tap]):
        assert client.run("chain", 0) == 5
    turns = tap.of_kind("workflowRequest")
    assert [turn.cachedHistory.eventCount for turn in turns] == [0, 0, 3, 6, 9, 12]
    assert [len(turn.pastEvents) for turn in turns] == [0, 3, 3, 3, 3, 3]
    assert "GetInstanceHistory" not in tap.calls


def test_a_worker_that_opts_out_gets_the_whole_history(deployment, sync_client):
    tap = Tap()
    with workers(deployment, app.register, interceptors=[tap], disable_stateful_history=True):
        assert sync_client.run("chain", 0) == 5
    turns = tap.of_kind("workflowRequest")
    assert [len(turn.pastEvents) for turn in turns] == [0, 3, 6, 9, 12, 15]
    assert not any(turn.HasField("cachedHistory") for turn in turns)


def test_a_worker_that_lost_its_cache_fetches_the_history(deployment, sync_client):
    tap = Tap()
    with workers(deployment, app.register, interceptors=[tap], history_cache_max_instances=1):
        ids = [sync_client.start("collect", 4) for _ in range(2 * len(deployment.sidecars))]
        for number in range(1, 5):
            for instance_id in ids:
                sync_client.raise_workflow_event(instance_id, "item", data=number)
                eventually(
                    lambda i=instance_id, n=number: sync_client.kinds(i).count("eventRaised") == n
                )
        assert [sync_client.output(i) for i in ids] == [[1, 2, 3, 4]] * len(ids)
    assert "GetInstanceHistory" in tap.calls


def test_an_idle_worker_is_pinged_and_keeps_its_stream(deployment, client):
    tap = Tap()
    with workers(deployment, app.register, interceptors=[tap]):
        eventually(lambda: len(tap.of_kind("healthPing")) >= 2)
        assert client.run("chain", 0) == 5
    assert tap.calls.count("GetWorkItems") == len(deployment.sidecars)
