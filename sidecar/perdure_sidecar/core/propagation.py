"""History propagation: the part of a caller's history that an activity or a child asked for."""

import hashlib
from collections.abc import Mapping, Sequence

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail

SIGNING_PURPOSE = "propagated history"


def propagated_history(
    scope: "pb.HistoryPropagationScope.ValueType",
    events: Sequence[bytes],
    details: Mapping[int, bytes],
    *,
    app_id: str,
    instance_id: str,
    name: str,
) -> pb.PropagatedHistory:
    """Builds the history to pass on. `events` ends with the scheduling event."""
    history = pb.PropagatedHistory()
    if scope == pb.HISTORY_PROPAGATION_SCOPE_LINEAGE:
        history.ParseFromString(details.get(Detail.PROPAGATED, b""))
    history.scope = scope
    history.chunks.add(rawEvents=events, appId=app_id, instanceId=instance_id, workflowName=name)
    return history


def history_in(command: st.Command) -> pb.PropagatedHistory:
    """Its last chunk, if it has any, is that of the workflow which sent the command."""
    return command.start.propagated if command.HasField("start") else command.activity.propagated


def digest_of(chunk: pb.PropagatedHistoryChunk) -> bytes:
    """What its app signs. Raises `DecodeError`.

    Each event is serialized afresh, since an app that offloads and restores its payloads on the
    way may change its bytes.
    """
    names = (name.encode() for name in (chunk.appId, chunk.instanceId, chunk.workflowName))
    events = map(pb.HistoryEvent.FromString, chunk.rawEvents)
    digest = hashlib.sha256()
    for part in (*names, *(event.SerializeToString(deterministic=True) for event in events)):
        digest.update(len(part).to_bytes(8) + part)
    return digest.digest()


def attach(chunk: pb.PropagatedHistoryChunk, signature: st.Signature) -> None:
    chunk.signingCertChains[:] = signature.certificates
    signature.ClearField("certificates")
    chunk.rawSignatures[:] = [signature.SerializeToString()]


def signature_of(chunk: pb.PropagatedHistoryChunk) -> st.Signature:
    """For a chunk that has one. Raises `DecodeError`."""
    signature = st.Signature.FromString(chunk.rawSignatures[0])
    signature.certificates[:] = chunk.signingCertChains
    return signature
