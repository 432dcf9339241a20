"""The next state of an instance while decisions are made on it, and the write that stores it."""

from collections.abc import Callable, Mapping, Sequence

from google.protobuf.message import Message as ProtobufMessage

from perdure.instants import Instant, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import blob_keys, blobs, delivery_keys, room
from perdure_sidecar.core.backlog import Backlog
from perdure_sidecar.core.blobs import Upload
from perdure_sidecar.core.envelopes import Ref, refs_in_raw
from perdure_sidecar.core.history import History, chunk_of
from perdure_sidecar.core.instance import (
    FORMAT,
    IMPORT_RECEIPT,
    OVER,
    SCHEDULE_FORMAT,
    Instance,
    Message,
    Receipt,
    holds_schedules,
    status_of,
)
from perdure_sidecar.core.layered import copier, with_first
from perdure_sidecar.core.ledger import Ledger, TaskKey
from perdure_sidecar.core.messages import new_event, set_time
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import IMPORT_ENTRY, Section, Status, Summary, Write


class Draft:
    """A mutable copy of an instance, on which the next commit is prepared.

    The instance cache creates one, lets the waiting changes edit it, and stores the result of
    `seal` in one atomic write; the original instance is never modified. A change that refuses a
    request must do so before it edits the draft. An id with no stored row looks like a purged
    instance, so callers handle only one case.
    """

    def __init__(
        self,
        instance_id: str,
        base: Instance | None,
        *,
        now: Instant,
        policy: Policy,
        new_id: Callable[[], str],
        accepted: Mapping[TaskKey, st.Result] | None = None,
    ) -> None:
        self.id = instance_id
        self.base = base
        self.now = now
        self.policy = policy
        self.new_id = new_id
        self.header = header = st.Header()
        if base:
            header.CopyFrom(base.header)
            copy_of = copier(header.next_number + base.event_count)
            self.execution_id, self.name = base.execution_id, base.summary.name
            self.created_at = base.summary.created_at
            self.ledger, self.backlog = base.ledger.copy(copy_of), base.backlog.copy(copy_of)
            self.inbox, self.outbox = copy_of(base.inbox), copy_of(base.outbox)
            self.details, self.receipts = copy_of(base.details), copy_of(base.receipts)
            self.damage, self._history = base.damage, base.history
        else:
            header.phase = Status.PURGED
            self.execution_id, self.name, self.created_at = "", "", now
            self.ledger, self.backlog = Ledger(), Backlog()
            self.inbox, self.outbox, self.details, self.receipts = {}, {}, {}, {}
            self.damage, self._history = None, History()
        self.event_count = self._history.length
        self.accepted = accepted or {}
        """Activity outcomes that the owner has, and that may not be stored yet."""
        self._latest = max(header.clock, header.last_raised_at)
        for result in self.accepted.values():
            self._latest = max(self._latest, result.accepted_at)
        self._backdated: dict[int, Instant] = {}
        self._appended: list[bytes] = []
        self._cleared: tuple[Section, ...] = ()
        self._entries: dict[tuple[Section, int], bytes | None] = {}
        self.uploads: list[Upload] = []
        """After `seal`, the blobs that must be stored before the write is committed."""
        self._released: list[Ref] = []
        """The blobs that something which referred to them has gone from."""

    @property
    def exists(self) -> bool:
        return self.header.phase != Status.PURGED

    @property
    def live(self) -> bool:
        return self.header.phase not in OVER

    @property
    def clock(self) -> Instant:
        """The instance's own time. It never runs backwards, even if `now` does on a new owner."""
        return max(self.now, self._latest)

    @property
    def changed(self) -> bool:
        if self._entries or self._appended or self._cleared:
            return True
        return self.header != self.base.header if self.base else holds_schedules(self.header)

    def raw_history(self) -> list[bytes]:
        return self._history.raw_events() + self._appended

    def event(self, event_id: int = -1) -> pb.HistoryEvent:
        return new_event(self.clock, event_id)

    def advance_clock(self, to: Instant) -> None:
        self.header.clock = self._latest = max(self._latest, to)

    def stored(self, message: ProtobufMessage, raw: bytes | None = None) -> bytes:
        """Serializes a message, after replacing its large payloads with envelopes in place."""
        raw, offload = raw or message.SerializeToString(), self.policy.offload
        if offload is None or len(raw) < offload.threshold:
            return raw
        root = blob_keys.root(self.policy, offload.key_prefix)
        self.uploads += blobs.displace(
            message,
            offload,
            lambda: blob_keys.key(
                root, self.id, self.execution_id, self.event_count, self.new_id()
            ),
        )
        return message.SerializeToString()

    def record(self, event: pb.HistoryEvent, raw: bytes | None = None) -> int | None:
        """Appends to history. Returns the id of the timeout that the event cancels, if any."""
        raw = self.stored(event, raw)
        cancelled = self.ledger.note(event, self.execution_id, self.event_count, raw)
        self.record_unindexed(raw)
        return cancelled

    def record_unindexed(self, raw: bytes) -> None:
        """Appends an event that holds no payload, and that the ledger takes no note of."""
        self._appended.append(raw)
        self.event_count += 1

    def enqueue(self, event: pb.HistoryEvent) -> None:
        """Adds to the inbox, in the order in which things happened.

        A start, a timer and the outcome of one of the instance's own activities carry their time.
        Anything else happens now, and is stamped later than all that came before it.
        """
        if self._carries_its_time(event):
            at = from_timestamp(event.timestamp)
            if self.inbox:
                self._backdated[self.header.next_number] = at
        else:
            set_time(event, at := max(self.now, self._latest + 1))
        self.advance_clock(at)
        self.carry_over(event)

    def carry_over(self, event: pb.HistoryEvent) -> None:
        """Appends an event to the inbox, and leaves its time as it is."""
        self.ledger.resolve(event, self.execution_id)
        self._put_in_inbox(self.stored(event), event)

    def put_first(self, events: Sequence[pb.HistoryEvent]) -> None:
        """Puts a new generation's start and its unread events before the rest of the inbox.

        They take the numbers that the last generation has left free, so the rest is not rewritten.
        """
        first = next(iter(self.inbox), 0) - len(events)
        if first < 0:
            rest = list(self.inbox)
            for event in events:
                self.carry_over(event)
            for number in rest:
                self._move_to_end(number)
            return
        entries = dict(enumerate(map(self.stored, events), first))
        self.inbox = with_first(entries, self.inbox)
        for (number, raw), event in zip(entries.items(), events, strict=True):
            self._entries[Section.INBOX, number] = raw
            self.backlog.entered_inbox(number, raw, event)

    def sort_inbox(self) -> None:
        """Moves inbox entries behind those that were added after them and happened before them.

        They get new numbers, so the stored order is the true one, and a turn that was sent with
        them is no longer current.
        """
        backdated, self._backdated = self._backdated, {}
        if not backdated:
            return
        first, since = min(backdated), min(backdated.values())
        tail = []
        for number in reversed(self.inbox):
            event = pb.HistoryEvent.FromString(self.inbox[number])
            at = from_timestamp(event.timestamp)
            if (number < first and at <= since) or event.HasField("executionStarted"):
                break
            tail.append((at, number))
        highest = -1
        for _, number in sorted(tail):
            highest = number if number > highest else self._move_to_end(number)

    def dequeue(self, number: int) -> bytes:
        raw = self.inbox.pop(number)
        if self.backlog.blobs:
            self._released += refs_in_raw(pb.HistoryEvent, [raw])
        self.backlog.left_inbox(number, raw)
        self._entries[Section.INBOX, number] = None
        return raw

    def set_detail(self, detail: int, value: bytes | None) -> None:
        if self.details.get(detail) != value:
            self._entries[Section.DETAILS, int(detail)] = value
            if value is None:
                del self.details[detail]
            else:
                self.details[detail] = value

    def send(self, command: st.Command, *, in_place_of: int | None = None) -> None:
        number = self._next_number() if in_place_of is None else in_place_of
        entry = self.stored(st.OutboxEntry(command=command))
        if replaced := self.outbox.get(number):
            self.backlog.left_outbox(number, replaced.entry, replaced.receipt)
        self.outbox[number] = Message.of(command, entry)
        self.backlog.entered_outbox(number, entry, command.receipt)
        self._entries[Section.OUTBOX, number] = entry

    def drop_message(self, number: int) -> None:
        message = self.outbox.pop(number)
        self.backlog.left_outbox(number, message.entry, message.receipt)
        self._released += refs_in_raw(st.OutboxEntry, [message.entry])
        self._entries[Section.OUTBOX, number] = None

    def keep_straggler(self, straggler: st.Straggler) -> None:
        number, entry = self._next_number(), st.OutboxEntry(straggler=straggler)
        self._entries[Section.OUTBOX, number] = self.stored(entry)
        self.backlog.outbox_size += self.ledger.note_straggler(entry.straggler, number).size

    def drop_activity(self, key: TaskKey) -> None:
        task = self.ledger.activities.pop(key)
        if task.outbox_number is not None:
            self._entries[Section.OUTBOX, task.outbox_number] = None
            self.backlog.outbox_size -= task.size
            self._released += blobs.of_stragglers([task])

    def keep_receipt(self, key: str, reply: st.Reply, until: Instant | None) -> None:
        known = self.receipts.pop(key, None)
        if key == IMPORT_RECEIPT:
            number = IMPORT_ENTRY[1]
        else:
            number = known.number if known else self._next_number()
        self.receipts[key] = Receipt(number, until, reply.SerializeToString())
        stored = st.Receipt(key=key, keep_until=until, reply=reply)
        self._entries[Section.RECEIPTS, number] = stored.SerializeToString()

    def drop_expired_receipts(self) -> None:
        expired = []
        for key, receipt in self.receipts.items():
            if receipt.keep_until is None:
                continue
            if receipt.keep_until > self.now:
                break  # They expire in about the order they were kept.
            expired.append(key)
        for key in expired:
            self._entries[Section.RECEIPTS, self.receipts.pop(key).number] = None

    def wipe(self, *, keep_events: bool = False) -> None:
        """Deletes the execution's history, inbox and details. Raised events can be kept.

        The outbox and the receipts are kept, apart from what a damaged instance cannot read.
        """
        sections: tuple[Section, ...] = (Section.HISTORY, Section.DETAILS)
        self._released += (*self.ledger.blobs.values(), *blobs.of_details(self.details))
        if keep_events:
            for number in list(self.backlog.outcomes):
                self.dequeue(number)
        else:
            self._released += refs_in_raw(pb.HistoryEvent, self.inbox.values())
            self.inbox, self.backlog = {}, self.backlog.without_inbox()
            sections += (Section.INBOX,)
        rewritten = self.outbox if self.damage else {}
        imported = self.receipts.get(IMPORT_RECEIPT) if self.damage else None
        details = {} if self.damage else self.details
        kept = {key: raw for key, raw in details.items() if delivery_keys.is_stragglers(key)}
        if self.damage:
            sections, self.receipts, self.damage = tuple(Section), {}, None
            self.ledger = Ledger()
        if not self.live:
            self._latest = 0  # Only a workflow that continues as new keeps its clock.
        if self.base:
            self._cleared = max(self._cleared, sections, key=len)
        self._entries = {key: raw for key, raw in self._entries.items() if key[0] not in sections}
        self._entries |= {(Section.OUTBOX, n): message.entry for n, message in rewritten.items()}
        if imported:
            self.keep_receipt(IMPORT_RECEIPT, st.Reply.FromString(imported.reply), None)
        self.header = st.Header(phase=Status.PURGED, next_number=self.header.next_number)
        self.name = ""
        self.ledger = Ledger(activities=self.ledger.stragglers())
        self.details = {}
        for key, raw in kept.items():
            self.set_detail(key, raw)
        self._history, self._appended, self.event_count = History(), [], 0

    def seal(self) -> tuple[Instance | None, Write]:
        """Returns the new state, or None if the row is to be deleted, and the write to commit."""
        if self.receipts:
            self.drop_expired_receipts()
        if self._backdated:
            self.sort_inbox()
        if self.uploads or self._released:
            self._settle_blobs()
        expected = self.base.summary.fence if self.base else None
        exists = self.exists
        for_schedules = not exists and holds_schedules(self.header)
        if not (exists or for_schedules or self.outbox or self.receipts or self.ledger.activities):
            return None, Write(self.id, expected, None)

        history = self._history
        if self._appended:
            chunk = self._entries[Section.HISTORY, history.length] = chunk_of(self._appended)
            history = history.extended(chunk, len(self._appended))
        self.header.inbox_full = room.is_full_of_outcomes(self.backlog, self.policy)
        self.header.format = SCHEDULE_FORMAT if for_schedules else FORMAT
        self.header.event_count = history.length
        instance = Instance(
            self._summary(version=expected.version + 1 if expected else 1),
            self.header,
            history,
            self.ledger,
            self.inbox,
            self.outbox,
            self.backlog,
            self.details,
            self.receipts,
            self.damage,
        )
        owes = instance.owed = owed(instance)
        due_at = self.now if owes.messages else owes.alarm.at if owes.alarm else None
        self.header.owes_turn = owes.turn
        if queued := self.header.queued and self.live:
            self.header.owes_activities = bool(owes.activities)
        needs_worker = queued or owes.needs_worker
        instance.summary = summary = Summary._make(
            (*instance.summary[:-3], needs_worker, due_at, self.header.SerializeToString())
        )
        remove, put = [], []
        for key, raw in self._entries.items():
            if raw is None:
                remove.append(key)
            else:
                put.append((*key, raw))
        return instance, Write(self.id, expected, summary, self._cleared, tuple(remove), tuple(put))

    def _carries_its_time(self, event: pb.HistoryEvent) -> bool:
        kind = event.WhichOneof("eventType")
        if kind in ("taskCompleted", "taskFailed"):
            task_id = getattr(event, kind).taskScheduledId
            return TaskKey(self.execution_id, task_id) in self.ledger.activities
        return kind in ("timerFired", "executionStarted")

    def _put_in_inbox(self, raw: bytes, event: pb.HistoryEvent) -> int:
        number = self._next_number()
        self.inbox[number] = self._entries[Section.INBOX, number] = raw
        self.backlog.entered_inbox(number, raw, event)
        return number

    def _move_to_end(self, number: int) -> int:
        raw = self.dequeue(number)
        return self._put_in_inbox(raw, pb.HistoryEvent.FromString(raw))

    def _settle_blobs(self) -> None:
        """Drops the uploads, and queues the deletion of the blobs, that nothing refers to now."""
        uploaded = {upload.ref.key: upload.ref for upload in self.uploads}
        unused = {
            ref.key: ref
            for ref in (*self._released, *uploaded.values())
            if ref.key not in self.ledger.blobs and ref.key not in self.backlog.blobs
        }
        if not unused:
            return
        for ref in blobs.outside_history_and_inbox(self.ledger, self.outbox, self.details):
            unused.pop(ref.key, None)
        self.uploads = [upload for upload in self.uploads if upload.ref.key not in unused]
        if self.base and self.base.damage:  # Unreadable entries may refer to any blob.
            return
        if dropped := [ref for key, ref in unused.items() if key not in uploaded]:
            self.send(blobs.discard(dropped))

    def _summary(self, version: int) -> Summary:
        """The summary row, but for its last three fields, which follow from what is owed."""
        header = self.header
        is_child = header.HasField("origin") and not header.origin.detached
        return Summary(
            instance_id=self.id,
            execution_id=self.execution_id or self.new_id(),
            version=version,
            name=self.name,
            status=status_of(header),
            parent_id=header.origin.instance_id if is_child else None,
            stall_reason=header.stall.reason if header.HasField("stall") else None,
            created_at=self.created_at,
            updated_at=header.ended_at or self.now,
            needs_worker=False,
            due_at=None,
            header=b"",
        )

    def _next_number(self) -> int:
        self.header.next_number += 1
        return self.header.next_number - 1
