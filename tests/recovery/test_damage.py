"""Stored state that this release cannot read hurts only its own instance."""

import asyncio
from dataclasses import replace

import pytest

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.instance import FORMAT, Detail
from perdure_sidecar.core.records import Section, Status
from tests.recovery.lab import approve, both_paths, simulated
from tests.simulation.clients import request

JUNK = b"\x0f\xff\xff"

DAMAGE = {
    "header": {"header": JUNK},
    "history": {"put": ((Section.HISTORY, 0, JUNK),)},
    "missing history": {"remove": ((Section.HISTORY, 0),)},
    "inbox": {"put": ((Section.INBOX, 1, JUNK),)},
    "outbox": {"put": ((Section.OUTBOX, 0, JUNK),)},
    "receipt": {"put": ((Section.RECEIPTS, 0, JUNK),)},
    "start details": {"put": ((Section.DETAILS, Detail.START, JUNK),)},
    "propagated history": {"put": ((Section.DETAILS, Detail.PROPAGATED, JUNK),)},
}


async def restart(lab, sidecar):
    sidecar.kill()
    sidecar.start()
    await lab.balanced()


async def with_one_damaged(lab, damage, fast_path=True):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    for order in ("damaged", "healthy"):
        await lab.begin(order, "approval", 0)
        await lab.plant(order, approve())
    await lab.corrupt("damaged", **DAMAGE[damage])
    await restart(lab, sidecar)
    await lab.reaches("damaged", Status.STALLED, within=1)
    assert await lab.output("healthy", within=1) == "yes"
    return sidecar


async def assert_gone_and_its_id_usable(lab):
    assert await lab.snapshot("damaged") is None
    await lab.start("damaged", "chain", {"steps": 1})
    assert await lab.output("damaged", within=1) == ["0"]


@both_paths
@pytest.mark.parametrize("damage", DAMAGE)
@simulated()
async def test_it_stalls_alone_and_can_be_read_terminated_and_purged(lab, damage, fast_path):
    sidecar = await with_one_damaged(lab, damage, fast_path)
    state = await lab.call("get", "damaged", True)
    assert state.failureDetails.errorType == "STATE_UNREADABLE"
    assert "backup" in state.failureDetails.errorMessage

    commits = lab.store.commits
    await restart(lab, sidecar)
    await asyncio.sleep(150)
    assert lab.store.commits == commits

    await lab.call("terminate", "damaged", None, True)
    await restart(lab, sidecar)
    assert (await lab.call("get", "damaged", True)).workflowStatus == Status.TERMINATED
    assert await lab.call("purge", "damaged", True, False) == 1
    await assert_gone_and_its_id_usable(lab)


@simulated()
async def test_it_can_be_purged_while_stalled(lab):
    await with_one_damaged(lab, "history")
    assert await lab.call("purge", "damaged", True, False) == 1
    await assert_gone_and_its_id_usable(lab)


@simulated()
async def test_it_resumes_once_the_entry_is_put_back(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "approval", 0)
    intact = (await lab.snapshot("w")).entries[Section.HISTORY][0]
    await lab.corrupt("w", **DAMAGE["history"])
    await restart(lab, sidecar)
    await lab.approve("w")
    await lab.reaches("w", Status.STALLED, within=1)

    await lab.corrupt("w", put=((Section.HISTORY, 0, intact),))
    await restart(lab, sidecar)
    assert await lab.output("w", within=1) == "yes"


@pytest.mark.parametrize("cache_bytes", [1 << 20, 0], ids=["resident", "evicted"])
@pytest.mark.parametrize("ending", [("terminate", None, False), ("purge", False, True)])
@simulated()
async def test_the_parent_hears_when_its_damaged_child_is_ended(lab, ending, cache_bytes):
    [sidecar] = await lab.deploy(cache_bytes=cache_bytes)
    await lab.begin("parent", "tree", {"children": 1})
    await lab.reaches("parent:0001", Status.RUNNING, within=1)
    await lab.corrupt("parent:0001", **DAMAGE["history"])
    await restart(lab, sidecar)
    await lab.call(ending[0], "parent:0001", *ending[1:])
    await lab.reaches("parent", Status.FAILED, within=1)


@simulated()
async def test_the_parent_hears_of_a_damaged_child_that_is_terminated_and_purged_at_once(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("parent", "tree", {"children": 1})
    await lab.reaches("parent:0001", Status.RUNNING, within=1)
    sidecar.kill()
    await lab.corrupt("parent:0001", **DAMAGE["history"])
    await lab.plant("parent:0001", st.Command(terminate=st.Terminate()))
    await lab.plant("parent:0001", st.Command(purge=st.Purge()))
    sidecar.start()
    await lab.reaches("parent", Status.FAILED, within=1)


@both_paths
@simulated()
async def test_a_newer_format_is_refused_and_left_as_it_is(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    for order in ("newer", "healthy"):
        await lab.begin(order, "approval", 5)
        await lab.plant(order, approve())
    header = st.Header.FromString(lab.store.rows["newer"].header)
    header.format = FORMAT + 1
    await lab.corrupt("newer", header=header.SerializeToString())
    stored = await lab.snapshot("newer")
    await restart(lab, sidecar)

    for call in (
        ("get", "newer", True),
        ("wait_for_completion", "newer", True),
        ("raise_event", "newer", "approve", None),
        ("suspend", "newer", None),
        ("terminate", "newer", None, True),
        ("purge", "newer", False, True),
        ("start", request("newer", "approval", 0)),
    ):
        with pytest.raises(Unsupported, match=f"format {FORMAT + 1}.*Upgrade"):
            await asyncio.wait_for(sidecar.call(*call), 1)
    assert await lab.output("healthy", within=1) == "yes"
    await asyncio.sleep(150)
    assert await lab.snapshot("newer") == stored


@simulated()
async def test_terminating_a_damaged_parent_reaches_its_children(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("p", "tree", {"children": 1})
    await lab.reaches("p:0001", Status.RUNNING, within=1)
    await lab.corrupt("p", header=JUNK)
    sidecar.kill()
    sidecar.start()
    await lab.balanced()
    await lab.call("terminate", "p", None, True)
    await lab.reaches("p:0001", Status.TERMINATED, within=1)


@simulated()
async def test_a_child_with_no_readable_header_still_tells_its_parent(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("p", "tree", {"children": 1})
    await lab.reaches("p:0001", Status.RUNNING, within=1)
    await lab.corrupt("p:0001", header=JUNK)
    sidecar.kill()
    sidecar.start()
    await lab.balanced()
    await lab.call("terminate", "p:0001", None, True)
    await lab.reaches("p", Status.FAILED, within=1)


@pytest.mark.parametrize("with_worker", [True, False])
@simulated()
async def test_once_it_is_repaired_retention_for_stalls_spares_it(lab, with_worker):
    [sidecar] = await lab.deploy()
    sidecar.reconfigure(policy=replace(lab.app.policy, retention={Status.STALLED: 100}))
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1000})
    intact = (await lab.snapshot("w")).entries[Section.HISTORY][0]
    await lab.corrupt("w", **DAMAGE["history"])
    await restart(lab, sidecar)
    await lab.reaches("w", Status.STALLED, within=1)
    await lab.corrupt("w", put=((Section.HISTORY, 0, intact),))
    if not with_worker:
        sidecar.worker.kill()
    sidecar.kill()
    sidecar.start()
    await lab.reaches("w", Status.RUNNING, within=5 if with_worker else 105)
    await asyncio.sleep(200)
    assert lab.status("w") == Status.RUNNING
