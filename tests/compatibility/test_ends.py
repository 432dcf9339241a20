"""Workflows are found by when they ended, whichever release ended or purged them."""

from urllib.parse import urlencode

import pytest

from tests.compatibility.stores import KINDS
from tests.compatibility.trees import program_of, released_tree
from tests.support.cluster import state_store
from tests.support.http import call
from tests.support.hub import Hub
from tests.support.scale import sized
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


def get(sidecar, route, **parameters):
    reply = call(sidecar.http_port, "GET", f"/perdure/v1/{route}?{urlencode(parameters)}")
    assert reply.status == 200, reply.body
    return reply.body


def ended(sidecar):
    since = {"endedAfter": "2020-01-01T00:00:00Z"}
    ids = [row["id"] for row in get(sidecar, "instances", **since)["instances"]]
    assert get(sidecar, "total", **since)["total"] == len(ids)
    return ids


@pytest.mark.parametrize("kind", sized(usual=["redis"], full=list(KINDS)))
def test_ends_survive_going_back_to_the_release_and_forward_again(tmp_path, kind):
    def end(hub, *ids):
        for instance_id in ids:
            hub.terminate(instance_id)
            hub.reaches(instance_id, "TERMINATED")

    with KINDS[kind](tmp_path) as store:
        components = [state_store(store.component_type, **store.settings)]
        old = Sidecar(tmp_path / "old", components=components, program=program_of(released_tree()))
        new = Sidecar(tmp_path / "new", components=components)
        with old, Hub(old.grpc_address) as hub:
            a, b, c, d, _ = (hub.start("wait") for _ in range(5))
            end(hub, d)
        with new, Hub(new.grpc_address) as hub:
            end(hub, c, b)
            assert ended(new) == [b, c, d]
            if kind == "postgres":
                eventually(lambda: "had already finished" in new.logs)
        with old, Hub(old.grpc_address) as hub:
            counts = get(old, "counts")
            assert (counts["byStatus"]["TERMINATED"], counts["byStallReason"]) == (3, {})
            end(hub, a)
            assert hub.purge(c) == 1  # The number of finished workflows is what it was.
        with new:
            assert ended(new) == [a, b, d]
