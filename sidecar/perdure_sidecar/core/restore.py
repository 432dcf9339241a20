"""Builds an `Instance` from a stored snapshot.

A damaged instance is still returned, so that it can be read, terminated and purged.
"""

from collections.abc import Mapping
from contextlib import suppress

from google.protobuf.message import DecodeError

from perdure.wire import schedules_pb2 as sc
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.backlog import Backlog
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.history import History, parse_chunks
from perdure_sidecar.core.instance import (
    FORMAT,
    OVER,
    SCHEDULE_FORMAT,
    Detail,
    Instance,
    Message,
    Receipt,
    holds_schedules,
)
from perdure_sidecar.core.ledger import Ledger
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.records import ENCRYPTED, IMPORT_ENTRY, Section, Snapshot, Status, Summary

UNDECRYPTABLE = "it is encrypted, and no key of the state store's Component decrypts it"


def is_encrypted(entry: bytes) -> bool:
    return entry.startswith(ENCRYPTED)


def read_header(summary: Summary) -> st.Header | None:
    """Returns None if the header cannot be decoded, and refuses one in a newer format."""
    try:
        header = st.Header.FromString(summary.header)
    except DecodeError:
        return None
    if header.format > FORMAT and not (
        header.format == SCHEDULE_FORMAT and holds_schedules(header)
    ):
        raise Unsupported(
            f"Instance {summary.instance_id!r} is stored in format {header.format}, and this "
            f"release of Perdure reads up to {FORMAT}. Upgrade this sidecar."
        )
    return header if header.format else None


def intact_header(summary: Summary) -> st.Header | None:
    """Returns None for a header that is damaged or in a newer format."""
    with suppress(Unsupported):
        if (header := read_header(summary)) and not header.guessed:
            return header
    return None


def restore(snapshot: Snapshot) -> Instance:
    instance = _read(snapshot)
    instance.owed = owed(instance)
    return instance


def _read(snapshot: Snapshot) -> Instance:
    header = read_header(snapshot.summary)
    if header is not None and header.tampering:
        return _damaged(snapshot, header, header.tampering)
    if header is None or header.guessed:
        return _damaged(snapshot, header or _guess_header(snapshot), "its header cannot be decoded")
    sections = snapshot.entries.values()
    if any(is_encrypted(raw) for entries in sections for raw in entries.values()):
        return _damaged(snapshot, header, UNDECRYPTABLE)
    try:
        return _restore(snapshot, header)
    except DecodeError:
        return _damaged(snapshot, header, "one of its entries cannot be decoded")
    except _Gap as gap:
        return _damaged(snapshot, header, f"its history has a gap at event {gap}")


class _Gap(Exception):
    pass


def _restore(snapshot: Snapshot, header: st.Header) -> Instance:
    summary, entries = snapshot
    ledger, backlog, outbox = Ledger(), Backlog(), {}
    for number, raw in entries[Section.OUTBOX].items():
        entry = st.OutboxEntry.FromString(raw)
        if entry.HasField("command"):
            outbox[number] = Message.of(entry.command, raw)
            backlog.entered_outbox(number, raw, entry.command.receipt)
        else:
            ledger.note_straggler(entry.straggler, number)

    # Replaying a finished execution's history would overwrite its stragglers, then drop them.
    stragglers = dict(ledger.activities)
    history = _replay(entries[Section.HISTORY], ledger, summary.execution_id)
    if history.length != header.event_count:
        raise _Gap(history.length)
    ledger.activities.update(stragglers)
    backlog.outbox_size += sum(task.size for task in stragglers.values())

    inbox = dict(entries[Section.INBOX])
    for number, raw in inbox.items():
        ledger.resolve(event := pb.HistoryEvent.FromString(raw), summary.execution_id)
        backlog.entered_inbox(number, raw, event)

    receipts = dict(_receipt(*entry) for entry in entries[Section.RECEIPTS].items())
    details = dict(entries[Section.DETAILS])
    # Detect damage now. Later, a bad start event would fail a turn, and a bad propagated history
    # would break a worker's whole stream.
    pb.HistoryEvent.FromString(details.get(Detail.START, b""))
    pb.PropagatedHistory.FromString(details.get(Detail.PROPAGATED, b""))
    st.Events.FromString(details.get(Detail.EARLY_OUTCOMES, b""))
    if header.HasField("schedule"):
        definition = sc.Definition.FromString(details.get(Detail.SCHEDULE, b""))
        if not definition.spec.schedule:
            raise DecodeError
    return Instance(summary, header, history, ledger, inbox, outbox, backlog, details, receipts)


def _receipt(number: int, raw: bytes) -> tuple[str, Receipt]:
    stored = st.Receipt.FromString(raw)
    until = stored.keep_until if stored.HasField("keep_until") else None
    return stored.key, Receipt(number, until, stored.reply.SerializeToString())


def _replay(chunks: Mapping[int, bytes], ledger: Ledger, execution_id: str) -> History:
    position = 0
    for start, chunk in chunks.items():
        if start != position:
            raise _Gap(position)
        for raw in st.Chunk.FromString(chunk).events:
            ledger.note(pb.HistoryEvent.FromString(raw), execution_id, position, raw)
            position += 1
    return History(chunks, position)


def _guess_header(snapshot: Snapshot) -> st.Header:
    status, chunks = snapshot.summary.status, snapshot.entries[Section.HISTORY]
    highest = max(max(section, default=0) for section in snapshot.entries.values())
    header = st.Header(
        phase=status if status in OVER else Status.RUNNING,
        begun=True,
        guessed=True,
        event_count=max(chunks, default=-1) + 1,
        next_number=highest + 1,
    )
    with suppress(DecodeError):
        header.event_count = max(header.event_count, len(parse_chunks(chunks.values())))
    with suppress(DecodeError):
        start = snapshot.entries[Section.DETAILS].get(Detail.START, b"")
        parent = pb.HistoryEvent.FromString(start).executionStarted.parentInstance
        if parent.HasField("workflowInstance"):
            header.origin.app_id, header.origin.action_id = parent.appID, parent.taskScheduledId
            header.origin.instance_id = parent.workflowInstance.instanceId
            header.origin.execution_id = parent.workflowInstance.executionId.value
    return header


def _damaged(snapshot: Snapshot, header: st.Header, why: str) -> Instance:
    """An instance that runs nothing. It keeps only its children and its notices, to be ended."""
    history, readable = History(length=header.event_count), Ledger()
    for chunk in snapshot.entries[Section.HISTORY].values():
        with suppress(DecodeError):
            for event in parse_chunks([chunk]):
                readable.note(event, "", 0)
    ledger = Ledger(children=readable.children, open_children=readable.open_children)
    notices = _readable_notices(snapshot.entries[Section.OUTBOX], or_any=bool(header.tampering))
    (section, number), receipts = IMPORT_ENTRY, {}
    with suppress(DecodeError, KeyError):
        receipts = dict([_receipt(number, snapshot.entries[section][number])])
    backlog = Backlog(outbox_size=sum(len(notice.entry) for notice in notices.values()))
    return Instance(
        snapshot.summary, header, history, ledger, {}, notices, backlog, {}, receipts, why
    )


def _readable_notices(entries: Mapping[int, bytes], *, or_any: bool) -> dict[int, Message]:
    """The notices that can still be decoded. A parent waits for them, and they can be sent
    alone. A tampered instance has only the messages of its own terminate, and keeps them all."""
    notices = {}
    for number, raw in entries.items():
        with suppress(DecodeError):
            command = st.OutboxEntry.FromString(raw).command
            if command.HasField("notice") or (or_any and command.WhichOneof("kind")):
                notices[number] = Message.of(command, raw)
    return notices
