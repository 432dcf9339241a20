"""Works out which blobs a commit adds, and which it stops referring to.

A blob belongs to one instance. It is stored before the commit that first refers to it, and deleted
after the commit that drops the last reference.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import StringValue

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import envelopes
from perdure_sidecar.core.envelopes import Ref, refs_in_raw
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.instance import Message as OutboxMessage
from perdure_sidecar.core.ledger import Ledger, Task
from perdure_sidecar.core.policy import Offload

_DETAILS_WITH_PAYLOADS: tuple[tuple[int, type[Message]], ...] = (
    (Detail.START, pb.HistoryEvent),
    (Detail.END, pb.HistoryEvent),
    (Detail.PROPAGATED, pb.PropagatedHistory),
    (Detail.EARLY_OUTCOMES, st.Events),
)


class Upload(NamedTuple):
    """An offloaded payload and the reference that replaced it.

    A `Draft` collects these, and the instance cache stores them before it commits the draft.
    """

    ref: Ref
    payload: bytes


def displace(message: Message, offload: Offload, new_key: Callable[[], str]) -> list[Upload]:
    """Swaps each large payload for an envelope."""
    uploads = []

    def swap(value: StringValue) -> bool:
        payload = value.value.encode()
        if len(payload) < offload.threshold or envelopes.ref_of(value):
            return False
        digest = hashlib.sha256(payload).hexdigest()
        ref = Ref(offload.component, new_key(), len(payload), digest, offload.crypto)
        envelopes.enclose(value, ref)
        uploads.append(Upload(ref, payload))
        return True

    envelopes.rewrite(message, swap)
    return uploads


def outside_history_and_inbox(
    ledger: Ledger, outbox: Mapping[int, OutboxMessage], details: Mapping[int, bytes]
) -> Iterator[Ref]:
    yield from of_stragglers(ledger.stragglers().values())
    yield from of_details(details)
    yield from refs_in_raw(st.OutboxEntry, (message.entry for message in outbox.values()))


def of_stragglers(tasks: Collection[Task]) -> Iterator[Ref]:
    yield from refs_in_raw(pb.HistoryEvent, (task.scheduled for task in tasks))
    yield from refs_in_raw(pb.PropagatedHistory, (task.propagated or b"" for task in tasks))


def of_details(details: Mapping[int, bytes]) -> Iterator[Ref]:
    for detail, kind in _DETAILS_WITH_PAYLOADS:
        if (raw := details.get(detail)) and envelopes.may_hold_one(raw):
            yield from envelopes.refs_in(kind.FromString(raw))


def of_instance(instance: Instance) -> dict[str, Ref]:
    """Every blob that the instance refers to, by key."""
    refs = chain(
        instance.ledger.blobs.values(),
        refs_in_raw(pb.HistoryEvent, instance.inbox.values()),
        outside_history_and_inbox(instance.ledger, instance.outbox, instance.details),
    )
    return {ref.key: ref for ref in refs}


def discard(refs: Iterable[Ref]) -> st.Command:
    blobs = [st.Discard.Blob(component=ref.component, key=ref.key) for ref in refs]
    return st.Command(discard=st.Discard(blobs=blobs))
