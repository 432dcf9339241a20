import grpc
import pytest

from tests.offload.lab import (
    THRESHOLD,
    app,
    blobs,
    collected,
    component,
    ended,
    folder,
    offloading,
    restart,
)
from tests.offload.workflows import PLAINTEXT, digest, text
from tests.support.cluster import state_store
from tests.support.sidecar import Sidecar

OLD, NEW = "ab" * 32, "cd" * 16
FIRST = text(THRESHOLD, "input")


def keys(*values):
    return dict(zip(("primaryEncryptionKey", "secondaryEncryptionKey"), values, strict=False))


def encrypted_store(*values):
    return state_store("state.sqlite", connectionString="state.db", **keys(*values))


def encrypted_pair(*values):
    target = component("blobs", "state.sqlite", connectionString="blobs.db", **keys(*values))
    return offloading(target, encrypted_store(*values))


def in_plaintext(sidecar):
    """Of all that it wrote: databases with their journals, blobs and the log."""
    files = (path for path in sidecar.directory.rglob("*") if path.is_file())
    return sorted(path for path in files if PLAINTEXT.encode() in path.read_bytes())


def begin(sidecar):
    """Leaves a workflow waiting, with two large payloads, small ones and a custom status."""
    with app(sidecar) as client:
        instance_id = client.start("collect", FIRST)
        orders = [THRESHOLD, PLAINTEXT], [100, PLAINTEXT]
        return instance_id, [digest(FIRST), *collected(client, instance_id, *orders)]


def refusal(directory, settings):
    sidecar = Sidecar(directory, **settings)
    sidecar.launch()
    try:
        assert sidecar.wait() == 1
    finally:
        sidecar.kill()
    assert "Traceback" not in sidecar.logs
    return sidecar.logs


def test_a_target_that_cannot_hold_payloads_is_refused_at_load(tmp_path):
    told = refusal(tmp_path, offloading(component("bus", "bindings.kafka")))
    assert "payloadOffload.component" in told
    assert "cannot hold payloads" in told


def test_an_unprotected_target_is_refused_until_that_is_acknowledged(tmp_path):
    components = folder(), encrypted_store(OLD)
    told = refusal(tmp_path, offloading(*components))
    for way_out in "primaryEncryptionKey", ".crypto", "acknowledgeUnencrypted":
        assert way_out in told
    assert OLD not in told

    with Sidecar(tmp_path, **offloading(*components, acknowledgeUnencrypted=True)) as sidecar:
        begin(sidecar)
        assert len(blobs(sidecar)) == 2
        assert in_plaintext(sidecar) == blobs(sidecar)


def test_a_crypto_component_protects_the_target_and_its_missing_key_only_stalls(tmp_path):
    (tmp_path / "keys").mkdir()
    (key := tmp_path / "keys" / "payloads").write_text(NEW)
    vault = component("vault", "crypto.dapr.localstorage", path="keys")
    crypto = {"component": "vault", "keyName": "payloads"}
    settings = offloading(folder(), vault, encrypted_store(OLD), crypto=crypto)
    with Sidecar(tmp_path, fast_path=True, **settings) as sidecar:
        instance_id, digests = begin(sidecar)
        assert len(blobs(sidecar)) == 2
        key.unlink()
        with app(sidecar) as client:
            client.raise_workflow_event(instance_id, "more", data=[])
            assert "The key 'payloads'" in client.stall(instance_id, "PAYLOAD_UNAVAILABLE")
            key.write_text(NEW)
            client.reaches(instance_id, "COMPLETED")
            assert client.output(instance_id) == digests
        assert in_plaintext(sidecar) == []


def test_an_encrypted_state_target_through_a_botched_rotation_and_a_good_one(tmp_path):
    with Sidecar(tmp_path, **encrypted_pair(OLD)) as sidecar:
        instance_id, digests = begin(sidecar)
        assert sum(path.stat().st_size for path in tmp_path.glob("blobs.db*")) > 2 * THRESHOLD
        assert in_plaintext(sidecar) == []

        restart(sidecar, **encrypted_pair(NEW))
        more = [THRESHOLD, "m"]
        with app(sidecar) as client, pytest.raises(grpc.RpcError, match="secondaryEncryptionKey"):
            client.raise_workflow_event(instance_id, "more", data=more)

        restart(sidecar, **encrypted_pair(NEW, OLD))
        with app(sidecar) as client:
            client.raise_workflow_event(instance_id, "more", data=more)
            assert ended(client, instance_id) == [*digests, digest(text(*more))]
        assert in_plaintext(sidecar) == []
        assert OLD not in sidecar.logs
        assert NEW not in sidecar.logs
