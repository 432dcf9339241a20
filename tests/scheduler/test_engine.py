import asyncio
import gc
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.jobs import JobKey
from perdure.placement import ALL_SHARDS
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_scheduler.engine import FIRES_PER_PASS, Engine, JobGroup, ScheduledJob
from perdure_scheduler.jobs.partitions import PARTITION_COUNT, assign
from tests.support.schedulers import Listener, LoopClock, job, virtual


@virtual
async def test_a_burst_leaves_room_for_other_work():
    jobs, listener = EmbeddedJobs(LoopClock()), Listener()
    jobs.serve(ALL_SHARDS)
    await jobs.write([job(str(n)) for n in range(5000)], [])
    running = asyncio.create_task(jobs.run(listener))
    while (before := len(listener.triggers)) < 5000:
        await asyncio.sleep(0)
        assert len(listener.triggers) - before <= FIRES_PER_PASS
    assert await jobs.held(None, None, 10) == []
    running.cancel()


@virtual
async def test_cancelled_timers_do_not_pile_up():
    def entries():
        return sum(type(thing) is ScheduledJob for thing in gc.get_objects())

    jobs, before = EmbeddedJobs(LoopClock()), entries()
    for n in range(10_000):
        await jobs.write([job("a", 10**6, name=str(n))], [JobKey("a", str(n - 1))])
    assert len(await jobs.held(None, None, 10)) == 1
    assert entries() - before < 1100


@virtual
async def test_parked_and_unanswered_jobs_cost_no_wake_ups():
    class CountingClock(LoopClock):
        reads = 0

        def now(self):
            self.reads += 1
            return super().now()

    engine, parked, held = Engine(clock := CountingClock()), JobGroup(), JobGroup()
    engine.route(held, Listener(verdict=None).triggered)
    for group in (parked, held):
        engine.put(group, job("a", period=1, retry_interval=1))
    running = asyncio.create_task(engine.run())
    await asyncio.sleep(1)
    reads = clock.reads
    await asyncio.sleep(3600)
    assert clock.reads == reads
    running.cancel()


names = st.sampled_from("abc")
steps = st.one_of(
    st.tuples(st.just("put"), names, st.integers(-2, 4)),
    st.tuples(st.just("remove"), names),
    st.tuples(st.just("route"), st.booleans()),
    st.tuples(st.just("sleep"), st.integers(0, 3)),
    st.tuples(st.sampled_from(["succeed", "fail", "redeliver"]), st.integers(0, 20)),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(steps, max_size=40))
def test_every_job_that_is_kept_finishes_and_none_fires_early_late_or_twice_at_once(script):
    @virtual
    async def play():
        clock, group = LoopClock(), JobGroup()
        pending, out, ticks = {}, {}, []

        def receive(tick):
            assert pending[tick.job.key] is tick.job
            assert tick.job.due_at <= clock.now()
            assert tick.job not in out
            out[tick.job] = tick
            ticks.append(tick)

        def answer(tick, how):
            if out.get(tick.job) is tick:
                del out[tick.job]
                if how == "succeed" and pending.get(tick.job.key) is tick.job:
                    del pending[tick.job.key]
            tick.redeliver() if how == "redeliver" else tick.answer(how == "succeed")

        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        engine = Engine(clock)
        running = asyncio.create_task(engine.run())
        for number, step in enumerate([("route", True), *script, ("route", True), ("sleep", 9)]):
            match step:
                case "put", name, delay:
                    new = job(name, delay, execution=str(number), retry_interval=1)
                    pending[new.key] = new
                    engine.put(group, new)
                case "remove", name:
                    pending.pop(JobKey(name, "timer"), None)
                    engine.remove(group, JobKey(name, "timer"))
                case "route", served:
                    engine.route(group, receive if served else None)
                case "sleep", seconds:
                    await asyncio.sleep(seconds)
                case how, index if ticks:
                    answer(ticks[index % len(ticks)], how)
            assert len(engine) == len(pending)
        for tick in list(out.values()):
            answer(tick, "succeed")
        assert (errors, pending, len(engine)) == ([], {}, 0)
        running.cancel()

    play()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(min_size=1), min_size=1, max_size=40, unique=True))
def test_partitions_are_all_owned_and_balanced_whatever_the_order(replicas):
    owners = assign(replicas)
    assert sorted(owners) == list(range(PARTITION_COUNT))
    shares = [Counter(owners.values())[replica] for replica in replicas]
    assert max(shares) - min(shares) <= 1
    assert assign(replicas[::-1]) == owners
