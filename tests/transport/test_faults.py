"""The faults of the simulated network."""

import asyncio
from random import Random

import pytest

from perdure.transport import SCHEDULER, Handlers, Unreachable
from tests.support.memory_transport import Fate, Network
from tests.support.placement_cluster import now, virtual


class Pair:
    async def start(self, seed=0):
        self.network = Network(Random(seed))
        self.heard = []
        self.caller = self.network.host("a")
        await self.start_server()
        return self

    async def start_server(self):
        async def echo(request, _caller):
            self.heard.append((request, now()))
            return request

        async def echo_stream(stream, caller):
            while True:
                await stream.send(await echo(await stream.receive(), caller))

        handlers = Handlers()
        handlers.add_unary("test.Call", echo)
        handlers.add_stream("test.Stream", echo_stream)
        self.server = self.network.host("b")
        await self.server.serve("b:1", handlers)

    async def call(self, request=b"hello"):
        """Returns whether it was answered, and after how many whole seconds."""
        start = now()
        try:
            await self.caller.call("b:1", "test.Call", request, expect=SCHEDULER, timeout=2)
        except Unreachable:
            return False, round(now() - start)
        return True, round(now() - start)

    def stream(self):
        return self.caller.stream("b:1", "test.Stream", expect=SCHEDULER)


@pytest.mark.parametrize(
    ("fate", "outcome", "by_then", "in_the_end"),
    [
        (Fate.NORMAL, (True, 0), 1, 1),
        (Fate.LOST_REQUEST, (False, 2), 0, 0),
        (Fate.LOST_REPLY, (False, 2), 1, 1),
        (Fate.LATE, (False, 2), 0, 1),
        (Fate.DOUBLED, (True, 0), 1, 2),
    ],
)
@virtual
async def test_the_fates_of_a_call(fate, outcome, by_then, in_the_end):
    pair = await Pair().start()
    pair.network.odds = {fate: 1}
    assert (await pair.call(), len(pair.heard)) == (outcome, by_then)
    await asyncio.sleep(60)
    assert len(pair.heard) == in_the_end
    assert not pair.network._wires.connections


@pytest.mark.parametrize(
    ("fault", "outcome", "heard"),
    [
        (lambda network: network.refuse("b", "a"), (False, 0), 0),
        (lambda network: network.refuse("b", "a", both_ways=False), (True, 0), 1),
        (lambda network: network.drop("a", "b", both_ways=False), (False, 2), 0),
        (lambda network: network.drop("b", "a", both_ways=False), (False, 2), 1),
        (lambda network: network.isolate("b"), (False, 2), 0),
    ],
)
@virtual
async def test_partitions(fault, outcome, heard):
    pair = await Pair().start()
    fault(pair.network)
    pair.network.heal("a", "c")
    assert (await pair.call(), len(pair.heard)) == (outcome, heard)
    pair.network.heal("b")
    assert await pair.call() == (True, 0)


@pytest.mark.parametrize("fault", ["stall", "drop"])
@virtual
async def test_a_stream_outlasts_a_short_fault_in_order(fault):
    pair = await Pair().start()
    async with pair.stream() as stream:
        if fault == "stall":
            pair.network.stall("a", "b", 5)
        else:
            pair.network.drop("a", "b")
            asyncio.get_running_loop().call_later(5, pair.network.heal)
        for number in range(20):
            await stream.send(bytes([number]))
        assert b"".join([await stream.receive() for _ in range(20)]) == bytes(range(20))
        assert round(pair.heard[0][1]) == 5
        await asyncio.sleep(60)
        await stream.send(b"still open")
        assert await stream.receive() == b"still open"


@pytest.mark.parametrize(
    ("fault", "noticed_after"),
    [
        (lambda pair: pair.network.reset("a", "b"), 0),
        (lambda pair: pair.network.refuse("a", "b"), 0),
        (lambda pair: pair.network.drop("a", "b", both_ways=False), 7),
        (lambda pair: pair.server.crash(), 0),
        (lambda pair: pair.server.crash(silently=True), 7),
        (lambda pair: pair.caller.crash(silently=True), 0),
    ],
)
@virtual
async def test_a_stream_breaks(fault, noticed_after):
    pair = await Pair().start()
    async with pair.stream() as stream:
        await stream.send(b"hello")
        await stream.receive()
        fault(pair)
        with pytest.raises(Unreachable):
            await stream.receive()
        assert round(now()) == noticed_after
    await asyncio.sleep(8)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(("silently", "wait"), [(False, 0), (True, 2)])
@virtual
async def test_a_crashed_host_can_start_again(silently, wait):
    pair = await Pair().start()
    pair.server.crash(silently=silently)
    assert await pair.call() == (False, wait)
    await pair.start_server()
    assert await pair.call() == (True, 0)


def test_one_seed_gives_one_trace():
    @virtual
    async def trace(seed):
        pair = await Pair().start(seed)
        pair.network.odds = dict.fromkeys(Fate, 0.2)
        await asyncio.gather(*(pair.call(bytes([number])) for number in range(50)))
        await asyncio.sleep(10)
        return pair.heard

    assert trace(1) == trace(1) != trace(2)
