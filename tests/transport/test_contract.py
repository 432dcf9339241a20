"""What both transports promise."""

import asyncio
import contextvars
from contextlib import suppress
from random import Random

import pytest

from perdure.transport import (
    SCHEDULER,
    CannotListen,
    Handlers,
    Identity,
    Refused,
    UnknownMethod,
    Unreachable,
)
from perdure.transport.grpc import GrpcSettings, GrpcTransport
from tests.support.certificates import Authority
from tests.support.memory_transport import Network

ORDERS = Identity("shop", "orders")
LIMIT = 6 * 1024 * 1024
TIMEOUT_SECONDS = 30


class World:
    def __init__(self, kind, directory):
        self._authority = Authority(directory) if kind == "grpc" else None
        self._network = Network(Random(0), max_message_bytes=LIMIT)
        self.transports = []

    def process(self, identity):
        if self._authority:
            tls = self._authority.issue(identity) if identity else None
            transport = GrpcTransport(tls, settings=GrpcSettings(max_message_bytes=LIMIT))
        else:
            transport = self._network.host(f"host-{len(self.transports)}", identity)
        self.transports.append(transport)
        return transport

    async def link(self, *, unary=None, stream=None, server=SCHEDULER, caller=ORDERS):
        self.handlers = Handlers()
        if unary:
            self.handlers.add_unary("test.Call", unary)
        if stream:
            self.handlers.add_stream("test.Stream", stream)
        self.host = self.process(server)
        self.server = await self.host.serve("127.0.0.1:0", self.handlers)
        self.caller = self.process(caller)

    async def call(self, request=b"", *, expect=SCHEDULER, timeout=TIMEOUT_SECONDS):
        address = self.server.address
        return await self.caller.call(address, "test.Call", request, expect=expect, timeout=timeout)

    def stream(self, expect=SCHEDULER):
        return self.caller.stream(self.server.address, "test.Stream", expect=expect)


@pytest.fixture(params=["grpc", "memory"])
async def world(request, tmp_path):
    world = World(request.param, tmp_path)
    yield world
    for transport in world.transports:
        await transport.close()


async def echo(request, _caller):
    return request


async def echo_stream(stream, _caller):
    while True:
        await stream.send(await stream.receive())


class Hang:
    """A handler of either kind that never returns."""

    def __init__(self):
        self.started, self.ended = asyncio.Event(), asyncio.Event()

    async def __call__(self, *_):
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.ended.set()


@pytest.mark.parametrize("size", [0, 1, LIMIT])
async def test_bytes_arrive_unchanged(world, size):
    await world.link(unary=echo, stream=echo_stream)
    message = Random(0).randbytes(size)
    assert await world.call(message) == message
    async with world.stream() as stream:
        await stream.send(message)
        assert await stream.receive() == message


async def test_a_message_over_the_limit_is_refused_either_way(world):
    async def inflate(_request, _caller):
        return bytes(LIMIT + 1)

    await world.link(unary=inflate, stream=echo_stream)
    for request in (b"", bytes(LIMIT + 1)):
        with pytest.raises(Refused, match=r"over the internal link's limit"):
            await world.call(request)
    async with world.stream() as stream:
        with pytest.raises(Refused, match="limit"):
            await stream.send(bytes(LIMIT + 1))


@pytest.mark.parametrize("caller", [ORDERS, Identity("a/b", "Odd_name.é"), None])
async def test_handlers_learn_who_calls(world, caller):
    seen = []

    async def note(_, identity):
        seen.append(identity)
        return b""

    await world.link(unary=note, stream=note, caller=caller, server=caller)
    await world.call(expect=caller or ORDERS)
    with pytest.raises(Unreachable):
        async with world.stream(caller or ORDERS) as stream:
            await stream.receive()
    assert seen == [caller, caller]


@pytest.mark.parametrize(
    ("server", "caller", "expect"),
    [
        (ORDERS, ORDERS, SCHEDULER),
        (Identity("perdure", "scheduler"), ORDERS, SCHEDULER),
        (Identity("shop", "billing"), ORDERS, ORDERS),
        (Identity("shop", "Orders"), ORDERS, ORDERS),
        (Identity("test", "orders"), ORDERS, ORDERS),
        (None, ORDERS, ORDERS),
        (ORDERS, None, ORDERS),
    ],
)
async def test_a_call_reaches_only_the_identity_it_expects(world, server, caller, expect):
    hang = Hang()
    await world.link(unary=hang, server=server, caller=caller)
    with pytest.raises(Unreachable):
        await world.call(expect=expect)
    assert not hang.started.is_set()


@pytest.mark.parametrize(
    ("said", "heard"), [("No: 100% é\n<b>", "No: 100% é\n<b>"), ("é" * 9000, "é" * 1000)]
)
async def test_a_refusal_carries_its_message(world, said, heard):
    async def refuse(*_):
        raise Refused(said)

    await world.link(unary=refuse)
    with pytest.raises(Refused) as refusal:
        await world.call()
    assert str(refusal.value) == heard


async def test_a_stream_delivers_everything_before_its_refusal_to_a_busy_sender(world):
    async def refuse(stream, _caller):
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(Hang()(await stream.receive()))
            for number in range(3):
                await stream.send(bytes([number]))
            reading.cancel()
        raise Refused("Enough.")

    await world.link(stream=refuse)
    async with world.stream() as stream:
        with suppress(Unreachable):
            for _ in range(100):
                await stream.send(b"more")
        assert [await stream.receive() for _ in range(3)] == [b"\0", b"\1", b"\2"]
        for _ in range(2):
            with pytest.raises(Refused, match=r"^Enough\.$"):
                await stream.receive()
        with pytest.raises(Unreachable):
            await stream.send(b"more")


async def test_a_handler_can_refuse_after_giving_up_on_a_read(world):
    async def impatient(stream, _caller):
        try:
            await asyncio.wait_for(stream.receive(), 0.01)
        except TimeoutError:
            raise Refused("Too slow.") from None

    await world.link(stream=impatient)
    async with world.stream() as stream:
        with pytest.raises(Refused, match="Too slow"):
            await stream.receive()


async def test_a_failing_handler_is_logged_and_its_text_stays_behind(world, caplog):
    async def fail(*_):
        raise ValueError("card 4111")

    await world.link(unary=fail)
    with pytest.raises(Unreachable, match="failed") as error:
        await world.call()
    assert "4111" not in str(error.value)
    assert "a handler failed" in caplog.text


async def test_an_unknown_method_is_refused(world):
    await world.link()
    with pytest.raises(UnknownMethod, match=r"does not serve 'test\.Call'"):
        await world.call()
    with pytest.raises(Refused, match=r"does not serve 'test\.Stream'"):
        async with world.stream() as stream:
            await stream.receive()


async def test_a_deadline_ends_the_call_and_its_handler(world):
    hang = Hang()
    await world.link(unary=hang)
    while not hang.started.is_set():
        with pytest.raises(Unreachable):
            await world.call(timeout=0.1)
    await hang.ended.wait()


async def test_a_caller_that_leaves_ends_the_handler(world):
    unary, streaming = Hang(), Hang()
    await world.link(unary=unary, stream=streaming)
    call = asyncio.create_task(world.call())
    async with world.stream():
        await unary.started.wait()
        await streaming.started.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await unary.ended.wait()
    await streaming.ended.wait()


async def test_streams_keep_their_order(world):
    await world.link(stream=echo_stream)
    messages = [str(number).encode() for number in range(200)]
    async with world.stream() as stream:

        async def send():
            for message in messages:
                await stream.send(message)

        sending = asyncio.create_task(send())
        assert [await stream.receive() for _ in messages] == messages
        await sending


async def test_thousands_of_calls_wait_together(world):
    count = 3500
    barrier = asyncio.Barrier(count)

    async def meet(request, _caller):
        await barrier.wait()
        return request

    await world.link(unary=meet)
    requests = [str(number).encode() for number in range(count)]
    assert await asyncio.gather(*map(world.call, requests)) == requests


@pytest.mark.parametrize("closing", ["server", "host", "caller"])
async def test_closing_fails_what_is_open_and_what_follows(world, closing):
    unary, streaming = Hang(), Hang()
    await world.link(unary=unary, stream=streaming)
    call = asyncio.create_task(world.call(timeout=3600))
    async with world.stream() as stream:
        await unary.started.wait()
        await streaming.started.wait()
        await getattr(world, closing).close()
        with pytest.raises(Unreachable):
            await stream.receive()
    with pytest.raises(Unreachable):
        await call
    with pytest.raises(Unreachable):
        await world.call(timeout=3600)
    await unary.ended.wait()
    await streaming.ended.wait()


async def test_a_grace_period_lets_a_call_finish(world):
    started, finish = asyncio.Event(), asyncio.Event()

    async def slow(*_):
        started.set()
        await finish.wait()
        return b"done"

    await world.link(unary=slow)
    call = asyncio.create_task(world.call())
    await started.wait()
    closing = asyncio.create_task(world.server.close(TIMEOUT_SECONDS))
    asyncio.get_running_loop().call_later(0.05, finish.set)
    assert await call == b"done"
    await closing


async def test_a_server_that_returns_is_reached_again(world):
    await world.link(unary=echo)
    await world.server.close()
    with pytest.raises(Unreachable):
        await world.call()
    await world.host.serve(world.server.address, world.handlers)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            try:
                assert await world.call(b"back") == b"back"
                return
            except Unreachable:
                await asyncio.sleep(0.02)


async def test_a_port_in_use_is_an_error(world):
    await world.link()
    with pytest.raises(CannotListen, match="in use"):
        await world.host.serve(world.server.address, Handlers())


async def test_handlers_run_in_the_context_of_their_server(world):
    process = contextvars.ContextVar("process")

    async def unary(*_):
        seen = process.get()
        process.set("changed by a handler")
        return seen.encode()

    async def streaming(stream, _caller):
        await stream.send(process.get().encode())

    process.set("server")
    await world.link(unary=unary, stream=streaming)
    process.set("caller")
    assert [await world.call(), await world.call()] == [b"server", b"server"]
    async with world.stream() as stream:
        assert await stream.receive() == b"server"
