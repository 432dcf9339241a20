"""An unexpected error affects only the job, app or message at fault, or else stops the process."""

import asyncio
import socket

import pytest

from perdure.job_messages import METHOD
from perdure.jobs import JobKey
from perdure.placement import ALL_SHARDS
from perdure.tasks import CriticalTaskFailed, supervise
from perdure.transport import SCHEDULER, Unreachable
from perdure.transport.grpc import GrpcSettings, GrpcTransport
from perdure.wire import jobs_pb2 as wire
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.incarnation import INCARNATION_KEY
from perdure_scheduler.kv.protocol import Put, Refused, Transaction, Unavailable, get
from perdure_scheduler.placement.records import LEADER_KEY
from tests.support.schedulers import ORDERS, Cluster, Listener, LoopClock, job, until, virtual
from tests.support.servers import HOST


def failing(error):
    async def call(*_args, **_kwargs):
        raise error

    return call


def fail_reads(replica, prefix, error):
    read = replica.link.range

    async def call(wanted, **options):
        if wanted.startswith(prefix):
            raise error
        return await read(wanted, **options)

    replica.link.range = call


def fail_deletions(replica, error):
    async def check(transaction):
        if isinstance(transaction.operations[0], Transaction):
            raise error

    replica.link.before_commit = check


def warnings(caplog):
    return "\n".join(
        f"{record.getMessage()} {getattr(record, 'reason', '')}"
        for record in caplog.records
        if record.levelname in ("WARNING", "ERROR")
    )


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        yield f"{HOST}:{reserved.getsockname()[1]}"


# ---- A loop fails

LOOP_FAULTS = {
    "compaction": lambda replica, error: setattr(replica.link, "compact", failing(error)),
    "lease renewal": lambda replica, error: setattr(replica.link, "keep_alive", failing(error)),
    "job deletion": fail_deletions,
    "placement": lambda replica, error: fail_reads(replica, LEADER_KEY, error),
}


# gRPC raises a cancellation in a task that nobody cancelled, if the task's call was cancelled.
@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
@pytest.mark.parametrize("loop", LOOP_FAULTS)
@virtual
async def test_a_failed_loop_stops_the_replica(loop, error):
    async with Cluster(1) as cluster:
        replica, client = cluster.replicas[0], await cluster.connect()
        await client.put(job("a", 1))
        LOOP_FAULTS[loop](replica, error)
        cluster.expect_failure_of(replica.task)
        await asyncio.wait([replica.task], timeout=60)
        assert replica.task.done()
        assert isinstance(replica.task.exception(), CriticalTaskFailed)
        assert replica.scheduler.trouble
        assert replica.partitions == 0


@virtual
async def test_a_failed_pass_of_the_engine_ends_its_run():
    jobs = EmbeddedJobs(clock := LoopClock())
    await jobs.write([job("a", 10)], [])
    running = asyncio.create_task(jobs.run(Listener()))
    await asyncio.sleep(1)
    clock.now = lambda: 1 // 0
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(running, 60)


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
@virtual
async def test_a_failed_link_ends_the_sidecars_job_client(error):
    def stream(*_args, **_kwargs):
        raise error

    async with Cluster(1) as cluster:
        client = await cluster.connect()
        client.host.stream = stream
        cluster.network.reset(client.name, "scheduler-0")
        cluster.expect_failure_of(client.task)
        await asyncio.wait([client.task], timeout=60)
        assert client.task.done()
        assert client.task.exception()


async def test_a_failure_to_close_unused_channels_stops_the_process(closed_port):
    async def main():
        with transport._channels.use(closed_port, SCHEDULER) as channel:
            channel.close = failing(ZeroDivisionError)
        await asyncio.Event().wait()

    transport = GrpcTransport(settings=GrpcSettings(idle_channel_lifetime=0.01))
    with pytest.raises(CriticalTaskFailed, match="unused channels"):
        await asyncio.wait_for(supervise(main()), 10)
    await transport.close()


# ---- A loop keeps retrying


@virtual
async def test_a_compaction_that_keeps_failing_is_reported(caplog):
    async with Cluster(1) as cluster:
        cluster.replicas[0].link.compact = failing(Unavailable("permission denied"))
        await until(lambda: "could not compact etcd permission denied" in warnings(caplog))


@virtual
async def test_a_partition_that_does_not_load_is_reported_once_and_retried(caplog):
    async with Cluster(2) as cluster:
        replica, client = cluster.replicas[0], await cluster.connect()
        await client.put(*(job(str(n), 5) for n in range(50)))
        fail_reads(replica, layout.JOBS, Unavailable("too slow"))
        await cluster.replicas[1].stop()
        await asyncio.sleep(10)
        assert warnings(caplog).count("too slow") == 1
        del replica.link.range
        await until(lambda: len(client.ids) == 50)


@virtual
async def test_a_request_of_placement_that_etcd_refuses_is_reported(caplog):
    async with Cluster(1) as cluster:
        fail_reads(cluster.replicas[0], LEADER_KEY, Refused("the request is too large"))
        await until(lambda: "the request is too large" in warnings(caplog))


# ---- One job, value or message is bad


@pytest.mark.parametrize("remote", [False, True])
@virtual
async def test_a_job_whose_listener_raises_is_retried_and_delays_no_other(remote, caplog):
    def triggered(trigger):
        if trigger.job.key.instance_id == "bad" and now() < fixed_at:
            raise ZeroDivisionError
        Listener.triggered(listener, trigger)

    async with Cluster(1) as cluster:
        now = cluster.clock.monotonic
        if remote:
            listener = await cluster.connect()
            jobs = listener.jobs
        else:
            jobs, listener = EmbeddedJobs(cluster.clock), Listener()
            jobs.serve(ALL_SHARDS)
            cluster.spawn(jobs.run(listener))
        listener.triggered, fixed_at = triggered, now() + 2.5
        await jobs.write([job("bad", -1, retry_interval=1), job("good")], [])
        await asyncio.sleep(10)
        assert listener.ids == ["good", "bad"]
        assert caplog.text.count("could not handle a reminder") == 3


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        (layout.job_key(ORDERS, JobKey("a", "b")), b"\xff", "not a job"),
        (layout.job_key(ORDERS, JobKey("a", "b")), b"\x08\x02", "newer release"),
        (layout.partition_prefix(3) + b"\xff", b"", "decode"),
    ],
    ids=["damaged", "newer format", "damaged key"],
)
@virtual
async def test_an_unreadable_job_is_kept_and_reported_and_hurts_no_other(
    key, value, reason, caplog
):
    async with Cluster(1) as cluster:
        await cluster.kv.commit(Transaction([], [Put(key, value)]))
        client = await cluster.connect()
        await client.put(written := job("a", 1))
        assert await client.jobs.held(None, None, 10) == [written]
        await until(lambda: client.ids == ["a"])
        assert reason in warnings(caplog)
        assert (await get(cluster.kv, key)).value == value


@virtual
async def test_an_incarnation_that_is_not_text_serves_as_well_as_any():
    cluster = Cluster(1)
    await cluster.kv.commit(Transaction([], [Put(INCARNATION_KEY, b"\xff")]))
    async with cluster:
        client = await cluster.connect()
        await client.put(job("a"))
        await asyncio.sleep(10)
        assert (client.ids, await cluster.stored()) == (["a"], {})
        assert cluster.replicas[0].metric("dapr_scheduler_placement_leader") == 1


@virtual
async def test_a_request_of_an_unknown_kind_is_refused_and_not_acknowledged(caplog):
    async with Cluster(1) as cluster:
        host = cluster.network.host("newer", ORDERS)
        message = wire.FromSidecar(hello=wire.Hello(namespace="default", app_id="orders"))
        message.request.MergeFromString(b"\x08\x01\x7a\x00")  # Its id, and an unknown field 15.
        async with host.stream("scheduler-0:50006", METHOD, expect=SCHEDULER) as stream:
            await stream.send(message.SerializeToString())
            while not (replies := wire.FromScheduler.FromString(await stream.receive()).replies):
                pass
        assert "Upgrade the scheduler" in replies[0].error
        assert "unknown kind" in warnings(caplog)


@virtual
async def test_a_malformed_message_is_reported_and_ends_only_its_stream(caplog):
    async with Cluster(1) as cluster:
        client = await cluster.connect()
        async with client.host.stream("scheduler-0:50006", METHOD, expect=SCHEDULER) as stream:
            await stream.send(b"\xff\xff")
            with pytest.raises(Unreachable):
                await stream.receive()
        assert cluster.replicas[0].metric("dapr_scheduler_sidecar_errors_total") == 1
        assert "malformed" in warnings(caplog)
        await client.put(job("a"))
        await until(lambda: client.ids == ["a"])


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
@virtual
async def test_writes_that_fail_unexpectedly_are_retried_and_use_up_nothing(error):
    async def fail_once(transaction):
        if transaction.conditions and transaction.conditions[0].key.startswith(layout.FENCES):
            link.before_commit = None
            raise error

    async with Cluster(1) as cluster:
        link, client = cluster.replicas[0].link, await cluster.connect()
        for number in range(10):
            link.before_commit = fail_once
            await client.put(job(str(number), 1000))
        assert len(await cluster.stored()) == 10
