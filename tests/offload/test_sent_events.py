"""A large event that a workflow sends is offloaded by its sender and again by its receiver."""

import pytest

from tests.offload.lab import THRESHOLD, blobs
from tests.support.hub import only, payload
from tests.support.raw_worker import DOTNET, RawWorker, continue_as_new, finish, send_event
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("offload")

LARGE = "x" * THRESHOLD


def test_it_outlives_its_sender_and_leaves_no_blob_behind(offloader):
    with RawWorker(offloader.grpc_address, **DOTNET) as worker:
        (target := worker.begin()).answer()
        worker.suspend(target.instance_id)
        sender = worker.begin()
        own, other = sender.instance_id, target.instance_id
        sender.answer(send_event(0, other, LARGE), send_event(1, own, LARGE))
        turn = worker.turn(own)
        assert [sent.input for sent in only(turn.past, "eventSent")] == [payload(LARGE)] * 2
        turn.answer(send_event(2, other, LARGE), send_event(3, own, LARGE), continue_as_new())
        turn = worker.turn(own)
        assert [raised.input for raised in only(turn.new, "eventRaised")] == [payload(LARGE)]
        turn.answer(finish())
        worker.finished(own)
        worker.purge(own)
        eventually(lambda: not blobs(offloader, own) and len(blobs(offloader, other)) == 2)

        worker.resume(other)
        received = []
        while len(received) < 2:
            (turn := worker.turn(other)).answer()
            received += [raised.input for raised in only(turn.new, "eventRaised")]
        assert received == [payload(LARGE)] * 2
        worker.terminate(other)
        worker.purge(other)
        eventually(lambda: not blobs(offloader, other))
