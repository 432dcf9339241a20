"""On every store: whatever is done to any part of a signed instance, it stalls and runs nothing."""

import asyncio
from itertools import count
from random import Random

import pytest

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.transport import Identity
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_sidecar.core import commands
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Section, Status, Write
from perdure_sidecar.core.restore import restore
from perdure_sidecar.runtime.dispatch.workers import WorkerProfile
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.settings import Periods, Settings
from perdure_sidecar.signing.signer import Signer
from perdure_sidecar.signing.store import SignedStore
from perdure_sidecar.stores.checking import CheckedStore
from perdure_sidecar.stores.protocol import Query
from tests.support.certificates import Authority
from tests.support.store_records import EVERYTHING, create
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.parametrize("component", ["sqlite", "postgres", "redis"], indirect=True)

POLICY, CLOCK = Policy("orders"), SystemClock()
WITNESS = "witness"
"""Each instance's outbox holds events for this one."""
TAMPERED = Query(frozenset({Status.STALLED}), stall_reason=pb.HISTORY_TAMPERED)
_ids = count()


def signed(store, authority, app=POLICY.app_id, namespace=POLICY.namespace):
    identity = Identity(namespace, app)
    signer = Signer(authority.issue(identity), None, identity, CLOCK)
    return SignedStore(store, signer, CLOCK, Registry())


async def plant(store, instance_id):
    """Two or more entries in every section, two open activities, and a turn to take."""
    instance = None
    for step in range(3):
        draft = Draft(
            instance_id, instance, now=CLOCK.now(), policy=POLICY, new_id=lambda: f"e{next(_ids)}"
        )
        event = pb.EventRaisedEvent(name=f"{instance_id} {step}")
        if step == 0:
            start = st.Start(event=pb.ExecutionStartedEvent(name="order"))
            commands.apply(draft, st.Command(start=start))
            draft.record(pb.HistoryEvent.FromString(draft.dequeue(0)))
            draft.header.begun, draft.header.phase = True, Status.RUNNING
        else:
            scheduled = draft.event(step)
            scheduled.taskScheduled.name = f"charge {instance_id}"
            draft.record(scheduled)
            draft.set_detail(Detail.CUSTOM_STATUS, event.name.encode())
            draft.keep_receipt(event.name, st.Reply(), None)
            commands.apply(draft, st.Command(event=event))
            if instance_id != WITNESS:
                draft.send(st.Command(app_id=POLICY.app_id, instance_id=WITNESS, event=event))
        instance, write = draft.seal()
        await store.commit(write)


async def overwrite(store, instance_id, row, entries):
    stored = (await store.load(instance_id, ())).summary
    put = tuple((each, *entry) for each in entries for entry in entries[each].items())
    row = row._replace(instance_id=instance_id)
    await store.commit(Write(instance_id, stored.fence, row, EVERYTHING, (), put))


def in_section(how, entries, donor):
    """Each changed entry can still be decoded."""
    first, *_, last = entries
    return {
        "edit": entries | {last: entries[last] + b"\x78\x01"},
        "delete": {number: data for number, data in entries.items() if number != last},
        "delete all": {},
        "add": entries | {last + 50: entries[last]},
        "reorder": entries | {first: entries[last], last: entries[first]},
        "renumber": {number + (number == last): data for number, data in entries.items()},
        "transplant": donor,
    }[how]


def in_row(how, row, donor):
    header = st.Header.FromString(row.header)
    header.ClearField("signed_state")
    suffix = row.header.removeprefix(header.SerializeToString())
    unsigned = header.SerializeToString()
    header.next_number += 1
    return row._replace(
        **{
            "header": {"header": header.SerializeToString() + suffix},
            "suffix": {"header": row.header + st.Header(warned=True).SerializeToString()},
            "garbage": {"header": b"\xff"},
            "stripped": {"header": unsigned},
            "another's header": {"header": donor.header},
            "execution": {"execution_id": donor.execution_id},
            "earlier version": {"version": row.version - 1},
            "later version": {"version": row.version + 1},
            "name": {"name": "refund"},
            "parent": {"parent_id": WITNESS},
            "created": {"created_at": row.created_at - 1},
            "updated": {"updated_at": row.updated_at - 1},
            "due": {"due_at": None},
            "needs_worker": {"needs_worker": False},
        }[how]
    )


SECTION_CHANGES = ("edit", "delete", "delete all", "add", "reorder", "renumber", "transplant")
ROW_CHANGES = (
    *("header", "suffix", "garbage", "stripped", "another's header", "execution"),
    *("earlier version", "later version", "name", "parent", "created", "updated", "due"),
    "needs_worker",
)


async def tamper_in_every_way(raw, authority):
    """Returns what was truly stored under each id that it has tampered with."""
    store, true = signed(raw, authority), {}
    await plant(store, "donor")
    donor = await raw.load("donor", EVERYTHING)

    async def planted(instance_id):
        await plant(store, instance_id)
        true[instance_id] = await raw.load(instance_id, EVERYTHING)
        return true[instance_id]

    for section in Section:
        for how in SECTION_CHANGES:
            row, entries = await planted(name := f"{how} {section.name}")
            changed = in_section(how, entries[section], donor.entries[section])
            await overwrite(raw, name, row, {**entries, section: changed})
    for how in ROW_CHANGES:
        row, entries = await planted(how)
        await overwrite(raw, how, in_row(how, row, donor.summary), entries)
    await planted("another instance")
    await overwrite(raw, "another instance", *donor)
    for name, stranger in {"app": {"app": "billing"}, "namespace": {"namespace": "test"}}.items():
        row, _ = await planted(name)
        await raw.commit(Write(name, row.fence, None))
        await plant(signed(raw, authority, **stranger), name)
    return true


async def until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def test_every_change_stalls_its_instance_until_the_true_state_is_back(connect, tmp_path):
    raw, authority = await connect(), Authority(tmp_path / "ca")
    await plant(signed(raw, authority), WITNESS)
    true = await tamper_in_every_way(raw, authority)

    store, worked_on = signed(raw, authority), set()
    engine = Engine(
        Settings(POLICY, fast_path=True, periods=Periods(sweep_interval=1)),
        store=CheckedStore(store, CLOCK, Registry()),
        signed_store=store,
        jobs=EmbeddedJobs(CLOCK),
        clock=CLOCK,
        rng=Random(0),
        registry=Registry(),
        blob_stores=None,
    )

    async def work(worker):
        while (raw_item := await worker.next_item()) is not None:
            item = pb.WorkItem.FromString(raw_item)
            worked_on.add(item.workflowRequest.instanceId)
            worked_on.add(item.activityRequest.name)

    async def has_run(*ids):
        inbox = (await raw.load(WITNESS, (Section.INBOX,))).entries[Section.INBOX].values()
        senders = {pb.HistoryEvent.FromString(each).eventRaised.name[:-2] for each in inbox}
        expected = {*ids, *(f"charge {each}" for each in ids)}
        return worked_on - {""} == expected and senders == set(ids)

    async def all_are_listed():
        return {row.instance_id for row in await raw.find(TAMPERED, None, 100)} == set(true)

    await engine.start()
    working = asyncio.create_task(work(engine.connect_worker(WorkerProfile("w", "", frozenset()))))
    try:
        await until(all_are_listed)
        await until(lambda: has_run(WITNESS, "donor"))
        for instance_id in true:
            state = await engine.workflows().get(instance_id, True)
            assert state.failureDetails.errorType == "DAPR_WORKFLOW_HISTORY_TAMPERED", instance_id
            assert not state.HasField("customStatus")
        assert await has_run(WITNESS, "donor")

        for instance_id, snapshot in true.items():
            await overwrite(raw, instance_id, *snapshot)
        await until(lambda: has_run(WITNESS, "donor", *true))
    finally:
        await engine.close()
        await working


async def test_a_version_that_was_lost_and_written_again_is_not_taken_for_the_first(
    connect, tmp_path
):
    """As after a failover to a replica that lagged, or the restore of a backup."""
    raw, authority = await connect(), Authority(tmp_path / "ca")
    first, second = signed(raw, authority), signed(raw, authority)

    async def raise_event(store, name):
        base = restore(await store.load("w", EVERYTHING))
        draft = Draft("w", base, now=CLOCK.now(), policy=POLICY, new_id=str)
        commands.apply(draft, st.Command(event=pb.EventRaisedEvent(name=name)))
        await store.commit(draft.seal()[1])

    await plant(first, "w")
    backup = await raw.load("w", EVERYTHING)
    await raise_event(first, "lost")
    await overwrite(raw, "w", *backup)
    await raise_event(second, "kept")
    await raise_event(first, "next")
    assert (await second.verify("w")).problem is None


async def test_a_scan_finds_every_row_of_its_app_and_no_other(connect):
    store, other = await connect(), await connect(app_id=f"other-{next(_ids)}")
    ids = {"a:*", "é\n", *(f"w{number}" for number in range(20))}
    await asyncio.gather(*(store.commit(create(each, status=Status.PURGED)) for each in ids))
    await other.commit(create("another app's"))
    found, after = await store.scan(None, 7)
    while after is not None:
        more, after = await store.scan(after, 7)
        found = [*found, *more]
    assert set(found) == ids
