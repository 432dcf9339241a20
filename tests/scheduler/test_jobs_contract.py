"""What `Jobs` promises, in a sidecar's process and across a network."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from perdure.jobs import JobKey, SchedulerUnavailable
from perdure.placement import ALL_SHARDS, shard_of
from perdure.transport import Identity
from perdure_scheduler.embedded import EmbeddedJobs
from tests.support.schedulers import Cluster, Listener, LoopClock, job, until, virtual


@asynccontextmanager
async def embedded(verdict=True):
    clock, listener = LoopClock(), Listener(verdict)
    jobs = EmbeddedJobs(clock)
    jobs.serve(ALL_SHARDS)
    running = asyncio.create_task(jobs.run(listener))
    yield jobs, listener, clock
    running.cancel()


@asynccontextmanager
async def remote(verdict=True):
    async with Cluster() as cluster:
        client = await cluster.connect(verdict=verdict)
        yield client.jobs, client, cluster.clock


@pytest.fixture(params=[embedded, remote])
def opened(request):
    return request.param


def since(start, listener):
    return pytest.approx([time - start for time in listener.times], abs=0.05)


@virtual
async def test_a_one_shot_job_fires_once_on_time_and_unchanged(opened):
    async with opened() as (jobs, listener, clock):
        start, written = clock.monotonic(), job("a/b é%", 2.5, retry_interval=0.25)
        await jobs.write([written], [])
        await asyncio.sleep(30)
        assert [trigger.job for trigger in listener.triggers] == [written]
        assert since(start, listener) == [2.5]
        assert listener.times[0] >= start + 2.5 - 1e-6


@virtual
async def test_overdue_jobs_fire_oldest_first(opened):
    async with opened() as (jobs, listener, _):
        jobs.serve(frozenset())
        await jobs.write([job("a", -age, name=str(age)) for age in range(600)], [])
        await asyncio.sleep(1)
        jobs.serve(ALL_SHARDS)
        await asyncio.sleep(1)
        assert [int(t.job.key.name) for t in listener.triggers] == list(reversed(range(600)))


@virtual
async def test_a_put_overwrites_and_a_delete_cancels(opened):
    async with opened() as (jobs, listener, clock):
        start = clock.monotonic()
        await jobs.write([job("later", 1), job("sooner", 9), job("gone", 1)], [])
        deletes = [JobKey("gone", "timer"), JobKey("never", "timer")]
        await jobs.write([job("later", 5), job("sooner", 2)], deletes)
        await asyncio.sleep(20)
        assert listener.ids == ["sooner", "later"]
        assert since(start, listener) == [2, 5]


@virtual
async def test_concurrent_writes_take_effect_in_the_order_of_the_calls(opened):
    async with opened() as (jobs, listener, _):
        bulk = [job(f"bulk-{n}", 1000) for n in range(2500)]
        await asyncio.gather(
            jobs.write([*bulk, job("a", 5, execution="old")], []),
            jobs.write([], [JobKey("a", "timer")]),
            jobs.write([job("a", 5, execution="new")], []),
        )
        await asyncio.sleep(10)
        assert [trigger.job.execution_id for trigger in listener.triggers] == ["new"]


@virtual
async def test_a_retry_is_timed_from_the_failure(opened):
    async with opened(verdict=None) as (jobs, listener, clock):
        start = clock.monotonic()
        await jobs.write([job("a", -3600, retry_interval=2)], [])
        await asyncio.sleep(10)
        listener.verdict = False
        listener.triggers[0].answer(False)
        await asyncio.sleep(5)
        listener.verdict = True
        await asyncio.sleep(20)
        assert since(start, listener) == [0, 12, 14, 16]


@virtual
async def test_a_failed_tick_without_a_retry_is_dropped(opened):
    async with opened(verdict=False) as (jobs, listener, _):
        await jobs.write([job("once"), job("repeating", 1, period=10)], [])
        await asyncio.sleep(25)
        assert listener.ids == ["once", "repeating", "repeating", "repeating"]


@virtual
async def test_ticks_missed_while_one_is_unanswered_collapse_into_one(opened):
    async with opened(verdict=None) as (jobs, listener, clock):
        start = clock.monotonic()
        await jobs.write([job("a", 1, period=10)], [])
        await asyncio.sleep(55)
        listener.verdict = True
        listener.triggers[0].answer(True)
        await asyncio.sleep(20)
        assert since(start, listener) == [1, 55, 61, 71]


@virtual
async def test_ticks_missed_before_the_first_fire_collapse_into_one(opened):
    async with opened() as (jobs, listener, clock):
        start = clock.monotonic()
        await jobs.write([job("a", -104, period=10)], [])
        await asyncio.sleep(20)
        assert since(start, listener) == [0, 6, 16]


@pytest.mark.parametrize("verdict", [True, False])
@virtual
async def test_an_answer_to_an_overwritten_job_leaves_the_new_one_alone(opened, verdict):
    async with opened(verdict=None) as (jobs, listener, clock):
        start = clock.monotonic()
        await jobs.write([job("a", retry_interval=1)], [])
        await until(lambda: listener.triggers)
        await jobs.write([job("a", 5, execution="second")], [])
        listener.triggers[0].answer(verdict)
        await asyncio.sleep(20)
        assert [trigger.job.execution_id for trigger in listener.triggers] == ["first", "second"]
        assert since(start, listener) == [0, 5]


@virtual
async def test_only_the_first_answer_counts(opened):
    async with opened(verdict=None) as (jobs, listener, _):
        await jobs.write([job("a", retry_interval=1)], [])
        await until(lambda: listener.triggers)
        listener.triggers[0].answer(False)
        listener.triggers[0].answer(True)
        await asyncio.sleep(3)
        listener.triggers[0].answer(False)
        await asyncio.sleep(3)
        assert listener.ids == ["a", "a"]


@virtual
async def test_jobs_wait_for_their_shard_to_be_served(opened):
    async with opened() as (jobs, listener, _):
        jobs.serve(frozenset({shard_of("a")}))
        await jobs.write([job("a"), job("b"), job("deleted")], [])
        await asyncio.sleep(20)
        await jobs.write([], [JobKey("deleted", "timer")])
        assert listener.ids == ["a"]
        await asyncio.sleep(1)
        jobs.serve(ALL_SHARDS)
        await asyncio.sleep(1)
        assert listener.ids == ["a", "b"]


@virtual
async def test_unanswered_triggers_delay_nothing(opened):
    async with opened(verdict=None) as (jobs, listener, clock):
        await jobs.write([job(f"held-{n}") for n in range(12_000)], [])
        await asyncio.sleep(30)
        start = clock.monotonic()
        await jobs.write([job("urgent", 1)], [])
        await asyncio.sleep(2)
        assert listener.ids[12_000:] == ["urgent"]
        assert listener.times[-1] - start == pytest.approx(1, abs=0.05)


@virtual
async def test_a_forward_jump_of_the_clock_fires_what_became_due(opened):
    async with opened() as (jobs, listener, clock):
        await jobs.write([job("a", 3600), job("b", 7200)], [])
        await asyncio.sleep(5)
        clock.skew = 3600
        await asyncio.sleep(1.1)
        assert listener.ids == ["a"]


@virtual
async def test_a_backward_jump_holds_up_first_fires_but_no_tick_or_retry(opened):
    async with opened(verdict=False) as (jobs, listener, clock):
        await jobs.write([job("tick", period=9), job("retry", retry_interval=7), job("due", 5)], [])
        await asyncio.sleep(1)
        clock.skew = -3600
        await asyncio.sleep(10)
        assert listener.ids[2:] == ["retry", "tick"]


@pytest.mark.parametrize("size", [1, 7, 1000])
@virtual
async def test_pages_list_every_held_job_once(opened, size):
    async with opened() as (jobs, _, _):
        ids = ["a", "a/b", "a b", "a%2F", "é\n", *(f"order-{n}" for n in range(40))]
        held = [job(each, 900, name, period=5) for each in ids for name in ("x", "x/y", "z")]
        await jobs.write([*held, job("fired"), job("deleted", 900)], [])
        await jobs.write([], [JobKey("deleted", "timer")])
        await asyncio.sleep(10)

        async def listed(instance_id):
            found, after = [], None
            while True:
                found += (page := await jobs.held(instance_id, after, size))
                after = page[-1].key if page else None
                assert len(page) <= size
                if len(page) < size:
                    return sorted(found, key=lambda each: each.key)

        assert await listed(None) == sorted(held, key=lambda each: each.key)
        assert await listed("a") == held[:3]
        assert await listed("fired") == []


@virtual
async def test_a_list_holds_all_of_one_app_and_nothing_of_another():
    async with Cluster() as cluster:
        apps = [Identity("a", "b"), Identity("a", "bc"), Identity("a", "b/c"), Identity("x", "b")]
        for app in apps:
            await (await cluster.connect(app)).put(job("c", 900, execution=repr(app)))
        for app in apps:
            reader = await cluster.connect(app, shards=(), only=[1])
            listed = await reader.jobs.held(None, None, 10)
            assert [each.execution_id for each in listed] == [repr(app)]

        mistaken = cluster.client(apps[0], ["scheduler-0:50006"], certificate=apps[1])
        with pytest.raises(SchedulerUnavailable, match="certificate is for a/bc"):
            await mistaken.jobs.held(None, None, 10)


@virtual
async def test_any_replica_lists_and_with_none_the_error_says_why():
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(written := job("a", 900))
        with pytest.raises(SchedulerUnavailable, match="at most 2000"):
            await client.jobs.held(None, None, 2001)
        cluster.replicas[0].kill()
        cluster.replicas[1].link.cut = True
        assert await client.jobs.held(None, None, 10) == [written]
        cluster.replicas[2].link.cut = True
        with pytest.raises(SchedulerUnavailable, match="scheduler-2:50006: The link is cut"):
            await client.jobs.held(None, None, 10)
