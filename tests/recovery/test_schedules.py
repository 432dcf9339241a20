"""Schedules through outages, edits and damage, on the virtual clock."""

import asyncio
import hashlib
from datetime import UTC, datetime

import pytest

from perdure.instants import SECOND, after, to_timestamp
from perdure.wire import state_pb2 as st
from perdure_sidecar.cluster import forwarding
from perdure_sidecar.core import schedule_index, schedules
from perdure_sidecar.core.errors import (
    InvalidRequest,
    NotFound,
    TooLarge,
    Unavailable,
    Unsupported,
    WorkflowError,
)
from perdure_sidecar.core.instance import FORMAT, Detail
from perdure_sidecar.core.policy import MaxRunning, Rate, WorkflowPolicy
from perdure_sidecar.core.records import Section, Status, Write
from perdure_sidecar.core.schedule_ids import INDEX_ID, row_id
from perdure_sidecar.stores.protocol import Query
from tests.recovery.lab import both_paths, simulated
from tests.simulation.loop import until
from tests.simulation.schedules import call, definition, runs_of

OWNER = hashlib.sha256(b"default/orders").hexdigest()[:6]
DAY = 86400


async def ask(lab, method, *args):
    return await call(next(s for s in lab.app.sidecars if s.up), method, *args)


async def create(lab, expression, name="job", overwrite=False, **fields):
    """Returns its first due time."""
    await ask(lab, "create", definition(name, expression, **fields), overwrite)
    return next(iter((await ask(lab, "get", name)).upcoming), None)


async def sleep_until(lab, at, and_then=1):
    await asyncio.sleep((at - lab.clock.now()) / SECOND + and_then)


def seconds_run(lab, first, store=None):
    """The due times that started a run, in seconds from `first`, in the order of their starts."""
    runs = runs_of(store or lab.store, "job")
    assert set(runs.values()) <= {1}
    return [(at - first) // SECOND for at in runs]


def run_id(at):
    return f"job_{OWNER}_{datetime.fromtimestamp(at / SECOND, UTC):%Y%m%dT%H%M%S}Z"


async def outage(lab, seconds):
    """The clock jumps, which is quicker than waiting."""
    [sidecar] = lab.app.sidecars
    sidecar.kill()
    sidecar.skew = lab.clock.skew = lab.clock.skew + seconds
    sidecar.start()
    await lab.balanced()


@both_paths
@simulated()
async def test_runs_start_on_time_until_the_repeats_are_used_up(lab, fast_path):
    await lab.deploy(fast_path=fast_path)
    first = await create(lab, "@every 10s", repeats=4, plan={"steps": 1})
    await sleep_until(lab, first, -0.1)
    assert not lab.store.runs
    await asyncio.sleep(0.3)
    assert await lab.output(run_id(first), within=0.2) == ["0"]

    manual = await ask(lab, "trigger", "job")
    assert manual.endswith("Z_manual")
    assert lab.status(manual) != Status.PURGED
    assert (await ask(lab, "get", "job")).upcoming == [after(first, 10), after(first, 20)]
    await asyncio.sleep(60)
    assert seconds_run(lab, first) == [0, 10, 20]
    ended = await ask(lab, "get", "job")
    assert (ended.state, ended.progress.run_count) == ("COMPLETED", 4)
    assert ended.last_run.output.value == '["0"]'
    assert lab.app.metric("schedule_run_count", schedule="job", outcome="started") == 4
    with pytest.raises(InvalidRequest, match="has completed"):
        await ask(lab, "trigger", "job")
    assert lab.warnings == []


@simulated()
async def test_a_schedule_is_no_instance_and_leaves_only_its_name_behind(lab):
    await lab.deploy()
    await create(lab, "@daily")
    assert await lab.store.find(Query(), None, 10) == []
    assert await lab.store.counts() == {}
    with pytest.raises(InvalidRequest, match="the limit is 1024"):
        await lab.start(row_id("job"), "chain", {"steps": 0})
    header = st.Header.FromString(lab.store.rows[row_id("job")].header)
    assert header.format > FORMAT

    await ask(lab, "delete", "job")
    assert st.Header.FromString(lab.store.rows[row_id("job")].header).format == FORMAT
    assert await ask(lab, "page", 0, None) == ([], None)
    await until(lambda: row_id("job") not in lab.store.rows, 310)


@pytest.mark.parametrize("expression", ["@every 60s", "CRON_TZ=Europe/Berlin * * * * *"])
@pytest.mark.parametrize("skip_missed", [False, True])
@simulated()
async def test_catching_up_runs_the_latest_times_in_order_and_counts_the_rest(
    lab, expression, skip_missed
):
    await lab.deploy()
    first = await create(lab, expression, skipMissed=skip_missed)
    await outage(lab, (first - lab.clock.now()) / SECOND + 299 * 60 + 5)
    await asyncio.sleep(10)

    kept = 1 if skip_missed else schedules.MAX_CATCH_UP
    assert seconds_run(lab, first) == [60 * i for i in range(300 - kept, 300)]
    assert (await ask(lab, "get", "job")).progress.missed == 300 - kept
    assert lab.app.metric("schedule_run_count", outcome="missed") == 300 - kept
    assert lab.warnings == ["a schedule was behind, and skipped some of its due times"]


@simulated()
async def test_a_year_of_missed_seconds_is_not_walked_through(lab):
    await lab.deploy()
    first = await create(lab, "* * * * * *", skipMissed=True, repeats=1)
    await outage(lab, 365 * DAY)
    await asyncio.sleep(1)
    [only] = seconds_run(lab, first)
    assert only == pytest.approx(365 * DAY, abs=2)
    assert (await ask(lab, "get", "job")).progress.missed == schedules.MAX_COUNTED


@pytest.mark.parametrize(
    ("start", "hours"), [("2027-03-27T01:30Z", [0, 23.5, 47]), ("2027-10-30T00:30Z", [0, 24, 49])]
)
@simulated()
async def test_a_daily_schedule_runs_once_a_day_through_a_change_of_the_clocks(lab, start, hours):
    await lab.deploy()
    first = int(datetime.fromisoformat(start).timestamp()) * SECOND
    await outage(lab, (first - lab.clock.now()) / SECOND - 10)
    assert await create(lab, "CRON_TZ=Europe/Berlin 30 2 * * *") == first
    for hour in (1, 22.75, 0.5, 0.5, 0.5, 25):  # It restarts inside the hours that change.
        await outage(lab, hour * 3600)
        await asyncio.sleep(1)
    assert seconds_run(lab, first) == [hour * 3600 for hour in hours]


@simulated(schedulers=1)
async def test_it_runs_through_a_wiped_etcd_and_the_loss_of_its_owner(lab):
    await lab.deploy(2, retention=0)
    first = await create(lab, "@every 5s", repeats=8)
    await sleep_until(lab, first)
    lab.world.etcd.wipe()
    await asyncio.sleep(15)
    await lab.balanced()
    lab.app.owner_of(row_id("job")).kill()
    await until(lambda: len(lab.store.runs) == 8, 40)
    assert seconds_run(lab, first) == list(range(0, 40, 5))


@simulated()
async def test_a_start_that_is_sent_again_does_not_repeat_a_purged_run(lab):
    [sidecar] = await lab.deploy(retention=0)
    first = await create(lab, "@every 10s", repeats=1)
    commit = sidecar.link.commit

    async def all_but_the_schedules(write):
        if write.instance_id == row_id("job") and lab.store.runs:
            raise Unavailable("held")
        await commit(write)

    sidecar.link.commit = all_but_the_schedules
    await sleep_until(lab, first)
    sidecar.set_skew(400)  # Past any receipt that expires, which the next sweep would delete.
    await asyncio.sleep(61)
    assert lab.status(run_id(first)) == Status.PURGED
    assert (await ask(lab, "get", "job")).undelivered == [run_id(first)]
    sidecar.link.commit = commit
    await asyncio.sleep(5)
    assert (await ask(lab, "get", "job")).undelivered == []
    assert seconds_run(lab, first) == [0]


@simulated()
async def test_an_overwrite_keeps_the_next_time_and_the_pause(lab):
    await lab.deploy()
    first = await create(lab, "@every 10s")
    await asyncio.sleep(7)
    assert await create(lab, "@every 10s", overwrite=True, plan={"steps": 2}) == first
    assert await lab.output(run_id(first), within=5) == ["0", "1"]

    await ask(lab, "pause", "job")
    await create(lab, "@every 10s", overwrite=True)
    await asyncio.sleep(25)
    assert (await ask(lab, "get", "job")).state == "PAUSED"
    await ask(lab, "resume", "job")
    await asyncio.sleep(10)
    assert seconds_run(lab, first) == [0, 30]
    assert (await ask(lab, "get", "job")).progress.missed == 0


@pytest.mark.parametrize("delete", [False, True])
@simulated()
async def test_creating_it_again_does_not_repeat_a_due_time(lab, delete):
    await lab.deploy(retention=0)
    first = lab.clock.now()
    await create(lab, "@every 20s", dueTime=to_timestamp(first))
    for expression in ("@every 10s", "@every 20s"):
        await asyncio.sleep(1)
        if delete:
            await ask(lab, "delete", "job")
        again = await create(lab, expression, overwrite=True, dueTime=to_timestamp(first))
        assert again > lab.clock.now()
    await asyncio.sleep(20)
    assert seconds_run(lab, first // SECOND * SECOND) == [0, 20]


@simulated()
async def test_a_run_is_skipped_while_the_last_is_going(lab):
    await lab.deploy()
    first = await create(lab, "@every 10s", workflow="approval", plan=0, skip_overlap=True)
    await sleep_until(lab, first, 25)
    await lab.approve(run_id(first))
    await asyncio.sleep(20)
    await lab.call("purge", run_id(after(first, 30)), False, True)
    await asyncio.sleep(10)
    assert seconds_run(lab, first) == [0, 30, 50]
    assert (await ask(lab, "get", "job")).progress.overlapped == 3
    assert lab.app.metric("schedule_run_count", outcome="overlapped") == 3


@simulated()
async def test_a_refused_start_is_reported_and_the_schedule_goes_on(lab):
    await lab.deploy()
    first = await create(lab, "@every 10s", skip_overlap=True)
    await lab.start(run_id(first), "approval", 0)
    await sleep_until(lab, first)
    refused = await ask(lab, "get", "job")
    assert "already exists" in refused.problem
    assert lab.warnings == [f"a schedule's start was refused. {refused.problem}"]
    assert lab.app.metric("schedule_problem_count", schedule="job", cause="refused") == 1

    await lab.output(run_id(after(first, 10)), within=10)
    assert (await ask(lab, "get", "job")).problem == ""


@pytest.mark.parametrize(
    "damage",
    [
        {"header": b"\xff\xff"},
        {"put": ((Section.DETAILS, Detail.SCHEDULE, b"\x0a\x7f"),)},
        {"put": ((Section.DETAILS, Detail.SCHEDULE, b"\xff\x01 with another key"),)},
        {"remove": ((Section.DETAILS, Detail.SCHEDULE),)},
    ],
)
@simulated()
async def test_a_damaged_schedule_says_so_and_hurts_no_other(lab, damage):
    await lab.deploy()
    await create(lab, "@every 30s")
    await create(lab, "@every 30s", name="other")
    await lab.corrupt(row_id("job"), **damage)
    commits = lab.store.rows[row_id("job")].version
    await asyncio.sleep(95)

    assert any("schedule 'job' cannot run" in line for line in lab.warnings)
    assert lab.app.metric("schedule_problem_count", schedule="job", cause="unreadable")
    (broken, other), _ = await ask(lab, "page", 0, None)
    assert (broken.state, other.state, other.progress.run_count) == ("FAILED", "ACTIVE", 3)
    assert "delete the schedule and create it again" in broken.problem
    with pytest.raises(Unavailable, match="starts no runs"):
        await ask(lab, "trigger", "job")
    assert lab.store.rows[row_id("job")].version == commits

    await ask(lab, "delete", "job")
    await lab.output(run_id(await create(lab, "@every 30s")), within=31)


@simulated()
async def test_a_damaged_list_of_names_stops_no_run_and_its_remedy_works(lab):
    [sidecar] = await lab.deploy()
    first = await create(lab, "@every 30s")
    await lab.corrupt(INDEX_ID, header=b"\xff\xff")
    damaged = lab.store.rows[INDEX_ID]
    for method, *args in (("page", 0, None), ("create", definition("new", "@daily"), False)):
        with pytest.raises(WorkflowError, match="list of schedules is damaged"):
            await ask(lab, method, *args)
    await lab.output(run_id(first), within=31)
    assert lab.store.rows[INDEX_ID] == damaged

    await sidecar.link.commit(Write(INDEX_ID, damaged.fence, None))
    assert await create(lab, "@every 30s", overwrite=True) == after(first, 30)
    [listed], _ = await ask(lab, "page", 0, None)
    assert listed.definition.spec.name == "job"


@simulated()
async def test_runs_wait_for_a_slot_and_a_rate_and_one_that_times_out_frees_the_next(lab):
    slow = WorkflowPolicy(
        "approval",
        rate_limit=Rate("approval", 1, 2),
        max_running=MaxRunning("approval", 1),
        id_reuse="reject",
        timeout=25,
    )
    await lab.deploy(policy={"workflow_policies": (slow,)})
    first = await create(lab, "@every 10s", workflow="approval", plan=0, skip_overlap=True)
    await lab.start("holder", "approval", 0)
    await sleep_until(lab, first, 12)
    assert lab.status(run_id(first)) == Status.PENDING
    await sleep_until(lab, first, 55)
    assert lab.status(run_id(first)) == Status.TERMINATED
    [_, second] = seconds_run(lab, first)
    assert lab.status(run_id(after(first, second))) == Status.RUNNING


@simulated()
async def test_a_repaired_schedule_catches_up(lab):
    await lab.deploy()
    first = await create(lab, "@every 30s", repeats=3)
    intact = (await lab.snapshot(row_id("job"))).entries[Section.DETAILS][Detail.SCHEDULE]
    for entry in (b"\xff\x01 with another key", intact):
        await lab.corrupt(row_id("job"), put=((Section.DETAILS, Detail.SCHEDULE, entry),))
        await asyncio.sleep(70)
    assert seconds_run(lab, first) == [0, 30, 60]


@simulated(schedulers=1)
async def test_runs_wait_for_an_app_that_is_away_and_a_delete_gives_them_up(lab):
    await lab.deploy()
    first = await create(lab, "@every 20s", targetAppID="mailer", repeats=3)
    await create(lab, "@every 1s", name="misspelt", targetAppID="mailler")
    await sleep_until(lab, first, 45)
    assert (await ask(lab, "get", "job")).undelivered == [run_id(first)]

    mailer = lab.world.app("mailer")
    mailer.add_sidecar()
    await until(lambda: len(mailer.store.runs) == 3, 20)
    assert seconds_run(lab, first, mailer.store) == [0, 20, 40]
    await asyncio.sleep(1)
    assert (await ask(lab, "get", "job")).last_run.output.value == "[]"
    await ask(lab, "delete", "misspelt")
    assert lab.store.unsettled() == []


@simulated(schedulers=1)
async def test_correcting_the_target_frees_the_times_that_waited(lab):
    await lab.deploy()
    first = await create(lab, "@every 10s", targetAppID="mailler", skip_overlap=True)
    await sleep_until(lab, first, 15)
    await create(lab, "@every 10s", overwrite=True, skip_overlap=True)
    await lab.output(run_id(after(first, 10)), within=1)
    corrected = await ask(lab, "get", "job")
    assert (corrected.undelivered, corrected.progress.missed) == ([], 1)


@simulated()
async def test_each_due_time_writes_the_definition_again_for_a_new_key(lab):
    await lab.deploy()
    first = await create(lab, "@every 10s")
    written, commit = [], lab.store.commit

    async def noted(write):
        written.extend(entry[:2] for entry in write.put if write.instance_id == row_id("job"))
        await commit(write)

    lab.store.commit = noted
    await sleep_until(lab, first)
    for change in ("pause", "resume"):
        await ask(lab, change, "job")
    await create(lab, "@every 10s", overwrite=True)
    assert written.count((Section.DETAILS, Detail.SCHEDULE)) == 4


@simulated()
async def test_the_number_of_schedules_has_a_limit_and_a_delete_makes_room(lab, monkeypatch):
    monkeypatch.setattr(schedule_index, "MAX_SCHEDULES", 2)
    await lab.deploy()
    for name in "ab":
        await create(lab, "@yearly", name=name)
    await outage(lab, 301)
    with pytest.raises(TooLarge, match="2 schedules, which is the limit"):
        await create(lab, "@yearly", name="c")
    await create(lab, "@monthly", name="b", overwrite=True)

    await ask(lab, "delete", "a")
    await create(lab, "@yearly", name="c")
    page, token = await ask(lab, "page", 1, None)
    rest, end = await ask(lab, "page", 1, token)
    assert ([each.definition.spec.name for each in page + rest], end) == (["b", "c"], None)


@simulated(schedulers=1)
async def test_none_is_created_while_a_replica_does_not_know_schedules(lab, monkeypatch):
    [current] = await lab.deploy()
    with monkeypatch.context() as older:
        older.setattr(forwarding, "METHODS", {})
        await lab.add_replica()
    with pytest.raises(Unsupported, match=r"older release.*Upgrade every sidecar"):
        await call(current, "create", definition("job", "@daily"), False)
    assert not lab.store.rows
    with pytest.raises(NotFound):
        await call(current, "get", "job")
