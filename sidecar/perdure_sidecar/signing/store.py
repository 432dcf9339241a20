"""The store that signs every commit, and verifies everything that it loads."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import tampering
from perdure_sidecar.core.instance import OVER
from perdure_sidecar.core.records import Fence, Section, Snapshot, Status, Summary, Write
from perdure_sidecar.core.tampering import Cause, Problem
from perdure_sidecar.signing import rows
from perdure_sidecar.signing.digests import EMPTY, Digests
from perdure_sidecar.signing.signer import Signer
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.protocol import Conflict, Position, Query, Store, StoreUnavailable
from perdure_sidecar.stores.rows import DamagedSummary

log = logging.getLogger(__name__)

ERROR_LOG_INTERVAL_SECONDS = 10.0
MAX_RESUMED = 10_000
"""How many resumed instances may wait to be told of. The sweep finds any more."""

_ALL = tuple(Section)
_EVIDENCE = (Section.HISTORY, Section.INBOX, Section.DETAILS)
"""What the terminate of a tampered instance leaves as it is, unsigned and never read again."""
_ROWS_AT_A_TIME = 20
_BYTES_IN_THE_LOOP = 4 << 20
"""More is hashed in a thread. Each entry counts as a kilobyte more than its size."""
_ENTRIES_CHANGED = Problem(Cause.MISMATCH, "its entries did not match their signature")


class Verdict(NamedTuple):
    """What `SignedStore.verify` or `sign` found. With no `problem`, the signature holds."""

    status: Status
    problem: Problem | None
    signed_at: int | None


@dataclass(slots=True)
class _Loaded:
    stored: Summary
    checked: rows.Checked
    digests: Digests
    entries: Mapping[Section, Mapping[int, bytes]]
    changed: list[Section]
    """The sections that do not match a signature that holds."""

    @property
    def problem(self) -> Problem | None:
        if not self.changed:
            return self.checked.problem
        names = " and ".join(section.name.lower() for section in self.changed)
        return Problem(Cause.MISMATCH, f"what is stored of its {names} is not what was signed")

    @property
    def verdict(self) -> Verdict:
        row, header, signed, _ = self.checked
        problem = self.problem
        if problem is None and header is not None and header.tampering:
            problem = Problem(Cause.MISMATCH, header.tampering)
        return Verdict(row.status, problem, signed.signature.signed_at if signed else None)


class SignedStore(ForwardingStore):
    """Signs each commit, and gives the runtime only state that a sidecar of its app has signed.

    It wraps the store itself, so it signs entries as they are stored, after any encryption. A read
    verifies the row and the sections that it asks for. An instance that fails is returned as
    stalled, without the entries that failed, and takes no write but a terminate or a purge.

    A commit signs the digests that were verified and its own changes, and never what it finds in
    the store. Those digests are kept in memory within `memory_bytes`, and loaded again if need be.
    The rows of `due` and `needing_worker` are not verified, as they only say what to load.
    """

    def __init__(
        self,
        store: Store,
        signer: Signer,
        clock: Clock,
        registry: Registry,
        *,
        memory_bytes: int = 32 << 20,
        allows_unsigned: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(store)
        self.signer = signer
        self.resumed: asyncio.Queue[str] = asyncio.Queue(MAX_RESUMED)
        """The instances that have just been accepted again, and may owe work."""
        self._clock = clock
        self._allows_unsigned = allows_unsigned
        self._known = _KnownDigests(memory_bytes)
        self._quiet_until = clock.monotonic()
        self._failures = registry.counter(
            "dapr_runtime_workflow_signature_failure_count",
            "Number of times that this sidecar loaded a workflow instance from the state store, "
            "and refused it because its signature was missing or did not hold.",
            "cause",
        )
        for cause in Cause:
            self._failures.add(cause.value, amount=0)

    async def commit(self, write: Write) -> None:
        instance_id, row = write.instance_id, write.summary
        digests = self._known.take(instance_id, write.expected)
        if row is None:
            await self._store.commit(write)
            return
        header = st.Header.FromString(row.header)
        if header.tampering:
            await self._commit_terminated(write, row, header)
            return
        if write.expected is None or len(write.clear) == len(_ALL):
            digests = Digests({})
        elif digests is None:
            loaded = await self._load_expected(write)
            if self._refusal(loaded.problem):
                raise Conflict(instance_id)  # The caller loads it again, and finds it stalled.
            digests = loaded.digests
        digests.apply(write)
        signed = rows.sign(self.signer, row, digests.roots)
        await self._store.commit(
            Write(instance_id, write.expected, signed, write.clear, write.remove, write.put)
        )
        self._known.keep(row, digests)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        if (loaded := await self._load_and_mark(instance_id, sections)) is None:
            return None
        checked, problem = loaded.checked, self._refusal(loaded.problem)
        withheld = _uncovered(checked.signed)
        if problem:  # Its messages wait too, since their delivery could not be recorded.
            withheld += (Section.OUTBOX, *loaded.changed) if checked.signed else _ALL
        entries = {each: {} if each in withheld else loaded.entries[each] for each in sections}
        return Snapshot(_shown(loaded.stored, checked, problem), entries)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._listed(query, await self._store.find(query, after, limit))

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        return await self._listed(query, await self._store.newest(query, after, limit))

    async def verify(self, instance_id: str) -> Verdict | None:
        """Checks all that is stored under the id. Returns None if that is nothing."""
        loaded = await self._load_and_mark(instance_id, _ALL)
        return loaded.verdict if loaded else None

    async def sign(self, instance_id: str, *, dry_run: bool = False) -> Verdict | None:
        """Signs the instance as it is, if it is unsigned. Returns what it found beforehand."""
        while loaded := await self._load(instance_id, _ALL):
            problem, row = loaded.problem, loaded.checked.row
            if dry_run or problem is None or problem.cause != Cause.UNSIGNED:
                return loaded.verdict
            # A new version, so that no write which was based on the unsigned row can follow.
            row = row._replace(version=row.version + 1)
            signed = rows.sign(self.signer, row, loaded.digests.roots)
            with suppress(Conflict):
                await self._store.commit(Write(instance_id, loaded.stored.fence, signed))
                if not self._allows_unsigned():
                    self._resume(row)
                return loaded.verdict
        return None

    def _refusal(self, problem: Problem | None) -> Problem | None:
        if problem and problem.cause == Cause.UNSIGNED and self._allows_unsigned():
            return None
        return problem

    async def _load(self, instance_id: str, sections: Collection[Section]) -> _Loaded | None:
        if (snapshot := await self._store.load(instance_id, sections)) is None:
            return None
        stored, entries = snapshot
        if isinstance(stored, DamagedSummary):
            checked = rows.Checked(stored, problem=Problem(Cause.MISMATCH, "its row is damaged"))
        else:
            # Redis keeps the id in the row as well as in its key, and the key is what counts.
            stored = stored._replace(instance_id=instance_id)
            checked = rows.check(self.signer, stored)
        size = sum(sum(map(len, each.values())) + 1024 * len(each) for each in entries.values())
        if size < _BYTES_IN_THE_LOOP:
            digests = Digests(entries)
        else:
            digests = await asyncio.to_thread(Digests, entries)
        signed = checked.signed.digests if checked.signed else [b""] * len(_ALL)
        changed = [each for each in entries if signed[each] not in (b"", digests.roots[each])]
        return _Loaded(stored, checked, digests, entries, changed)

    async def _load_expected(self, write: Write) -> _Loaded:
        loaded = await self._load(write.instance_id, _ALL)
        if loaded is None or loaded.stored.fence != write.expected:
            raise Conflict(write.instance_id)
        return loaded

    async def _load_and_mark(
        self, instance_id: str, sections: Collection[Section]
    ) -> _Loaded | None:
        """Also makes the row's status say whether the instance is accepted, for listings."""
        if (loaded := await self._load(instance_id, sections)) is None:
            return None
        stored, row = loaded.stored, loaded.checked.row
        is_whole = len(loaded.entries) == len(_ALL)
        if problem := self._refusal(loaded.problem):
            self._report(instance_id, problem)
            self._known.take(instance_id, None)
            if _should_mark(loaded):
                await self._rewrite(tampering.marked(stored))
        elif (stored.status, stored.stall_reason) != (row.status, row.stall_reason):
            if not is_whole:  # The cause may be in a section that was not asked for.
                return await self._load_and_mark(instance_id, _ALL)
            log.info("a workflow's signature holds again", extra={"instance_id": instance_id})
            await self._rewrite(stored._replace(status=row.status, stall_reason=row.stall_reason))
            self._resume(row)
        elif is_whole:
            self._known.keep(row, loaded.digests, unless_older=True)
        return loaded

    async def _rewrite(self, row: Summary) -> None:
        """It keeps the version, which is signed. If it fails, the next load tries again."""
        with suppress(Conflict, StoreUnavailable):
            await self._store.commit(Write(row.instance_id, row.fence, row))

    async def _commit_terminated(self, write: Write, row: Summary, header: st.Header) -> None:
        """Signs that a tampered instance was terminated, and none of what was tampered with."""
        if tampering.is_blocked(header):
            raise tampering.refusal(header)
        loaded = await self._load_expected(write)
        signed, clear = loaded.checked.signed, tuple[Section, ...]()
        if loaded.problem or not _uncovered(signed):
            has_receipts = signed is not None and Section.RECEIPTS not in loaded.changed
            clear = (Section.OUTBOX,) if has_receipts else (Section.OUTBOX, Section.RECEIPTS)
        remove = tuple(entry for entry in write.remove if entry[0] not in _EVIDENCE)
        put = tuple(entry for entry in write.put if entry[0] not in _EVIDENCE)
        write = Write(write.instance_id, write.expected, row, clear, remove, put)
        loaded.digests.apply(write)
        roots = [b"" if each in _EVIDENCE else loaded.digests.roots[each] for each in _ALL]
        write.summary = rows.sign(self.signer, row, roots)
        await self._store.commit(write)

    async def _listed(self, query: Query, found: Sequence[Summary]) -> Sequence[Summary]:
        if not query.verified:
            return found
        page = []
        for stored in found:
            checked = rows.check(self.signer, stored)
            problem = self._refusal(checked.problem)
            if (
                checked.signed
                and tampering.is_marked(stored)
                and not tampering.is_marked(checked.row)
            ):
                problem = _ENTRIES_CHANGED
            page.append(_shown(stored, checked, problem))
            if len(page) % _ROWS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        return page

    def _resume(self, row: Summary) -> None:
        if row.needs_worker or row.due_at is not None or row.status not in OVER:
            with suppress(asyncio.QueueFull):
                self.resumed.put_nowait(row.instance_id)

    def _report(self, instance_id: str, problem: Problem) -> None:
        self._failures.add(problem.cause.value)
        if (now := self._clock.monotonic()) >= self._quiet_until:
            self._quiet_until = now + ERROR_LOG_INTERVAL_SECONDS
            log.error(
                "tampering detected: a stored instance is refused, because %s. %s",
                *(problem.why, tampering.REMEDIES[problem.cause]),
                extra={"instance_id": instance_id},
            )


def _uncovered(signed: st.SignedState | None) -> tuple[Section, ...]:
    return tuple(each for each in _ALL if signed and not signed.digests[each])


def _shown(stored: Summary, checked: rows.Checked, problem: Problem | None) -> Summary:
    row = checked.row
    if problem:
        row = tampering.stalled(row, checked.header if checked.signed else None, problem)
    if isinstance(stored, DamagedSummary):
        row = DamagedSummary(*row)
        row.damaged = stored.damaged
    return row


def _should_mark(loaded: _Loaded) -> bool:
    """A finished instance that is only unsigned is spared, or turning signing on by mistake would
    change its status for the releases that cannot change it back."""
    stored, checked = loaded.stored, loaded.checked
    return not (
        tampering.is_marked(stored)
        or tampering.is_hidden(stored.instance_id)
        or isinstance(stored, DamagedSummary)
        or (checked.header is not None and checked.signed is None and stored.status in OVER)
    )


class _KnownDigests:
    """The verified digests of the instances that were last used, and that may be written again."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._known: OrderedDict[str, tuple[Fence, Digests]] = OrderedDict()

    def take(self, instance_id: str, fence: Fence | None) -> Digests | None:
        """Forgets them, because the caller changes them for a commit that may fail."""
        if (known := self._known.pop(instance_id, None)) is None:
            return None
        self._bytes -= known[1].footprint
        return known[1] if known[0] == fence else None

    def keep(self, row: Summary, digests: Digests, *, unless_older: bool = False) -> None:
        """One of the same version replaces them: a store that lost writes gives it out again."""
        known = self._known.get(row.instance_id)
        if known and unless_older and known[0].version > row.version:
            return
        self.take(row.instance_id, None)
        has_outbox = digests.roots[Section.OUTBOX] is not EMPTY
        if row.status in OVER and not has_outbox and not tampering.is_hidden(row.instance_id):
            return
        self._known[row.instance_id] = row.fence, digests
        self._bytes += digests.footprint
        while self._bytes > self._most_bytes and len(self._known) > 1:
            self.take(next(iter(self._known)), None)
