"""Envelopes and the keys that they name."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import blob_keys, blobs, envelopes
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.policy import Offload
from perdure_sidecar.payloads.targets.keys import is_key
from tests.core import driver as do
from tests.core.driver import Core

ROOT = "prefix/store/default/orders/"
OFFLOAD = Offload("blobs", threshold=1000, crypto=("vault", "first"))


def start_input(core):
    return pb.HistoryEvent.FromString(next(iter(core["w"].inbox.values()))).executionStarted.input


@pytest.mark.parametrize(("size", "offloaded"), [(999, False), (1000, True)])
def test_the_threshold_counts_the_payloads_bytes(size, offloaded):
    core, command = Core(offload=OFFLOAD), do.start()
    command.start.event.input.value = "é" * (size // 2) + "x" * (size % 2)
    core.apply(command)
    assert (envelopes.ref_of(start_input(core)) is not None) == offloaded
    assert envelopes.ref_of(command.start.event.input) is None, "a retry would find no payload"


def test_the_envelope_of_version_1():
    core, payload = Core(offload=OFFLOAD, store_id="s1"), json.dumps("x" * 2000).encode()
    core.apply(do.start(plan="x" * 2000))
    assert json.loads(start_input(core).value) == {
        "__daprPayloadRef": {
            "v": 1,
            "component": "blobs",
            "key": "dapr-wf-payloads/s1/default/orders/w/execution-0/00000000-execution-1",
            "size": 2002,
            "sha256": hashlib.sha256(payload).hexdigest(),
            "encoding": "identity",
            "crypto": {"component": "vault", "keyName": "first"},
        }
    }
    assert start_input(core).SerializeToString().endswith(b"\x78\x01")
    assert blobs.of_instance(core.restored("w")) == blobs.of_instance(core["w"]) != {}


def test_text_that_looks_like_an_envelope_is_not_one():
    core = Core(offload=OFFLOAD)
    core.apply(do.start(plan="x" * 2000))
    assert envelopes.ref_of(text(start_input(core).value)) is None


def test_a_newer_envelope_is_refused():
    marked = st.MarkedValue(value='{"__daprPayloadRef": {"v": 2}}', offloaded=True)
    with pytest.raises(Unsupported, match="Upgrade"):
        envelopes.ref_of(type(text("")).FromString(marked.SerializeToString()))


IDS = some.text(min_size=1, max_size=300) | some.sampled_from([".", "..", "a/b", "A", "_41"])


@settings(derandomize=True, deadline=None)
@given(IDS, IDS)
def test_any_id_gives_a_valid_key_that_leads_back_to_it_alone(one, other):
    key = blob_keys.key(ROOT, one, other, 7, "fresh")
    assert is_key(key)
    assert key == key.lower()
    spelled_out = "." not in key.split("/")[4]
    assert blob_keys.instance_of(ROOT, key) == (one if spelled_out else None)
    assert (key == blob_keys.key(ROOT, other, other, 7, "fresh")) == (one == other)


@pytest.mark.parametrize("key", ["other/w/e/1", ROOT + "w/1", ROOT + "W/e/1", ROOT + "w/e/x/1"])
def test_a_key_that_is_not_ours_belongs_to_no_instance(key):
    assert blob_keys.instance_of(ROOT, key) is None
