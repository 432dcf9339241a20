"""What only real connections do."""

import asyncio

import psutil
import pytest

from perdure.transport import SCHEDULER, CannotListen, Handlers, Unreachable
from perdure.transport.addresses import where_to_listen
from perdure.transport.grpc import GrpcSettings, GrpcTransport
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually


@pytest.fixture
async def link():
    transports = []

    async def start(**settings):
        async def echo(request, _caller):
            return request

        async def echo_stream(stream, _caller):
            try:
                while True:
                    await stream.send(await stream.receive())
            finally:
                transport.handler_ended.set()

        transport = GrpcTransport(settings=GrpcSettings(**settings))
        transports.append(transport)
        handlers = Handlers()
        handlers.add_unary("test.Call", echo)
        handlers.add_stream("test.Stream", echo_stream)
        transport.handler_ended = asyncio.Event()
        server = await transport.serve(":0", handlers)
        assert server.address.startswith("127.0.0.1:")
        return transport, int(server.address.rpartition(":")[2])

    yield start
    for transport in transports:
        await transport.close()


def call(transport, port, request=b"hello", host="127.0.0.1"):
    address = f"{host}:{port}"
    return transport.call(address, "test.Call", request, expect=SCHEDULER, timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("address", "guarded", "exposed"),
    [
        (":1", "127.0.0.1", "0.0.0.0"),
        ("0.0.0.0:1", "127.0.0.1", "0.0.0.0"),
        ("[::]:1", "127.0.0.1", "[::]"),
        ("localhost:1", "127.0.0.1", "127.0.0.1"),
        ("[::1]:1", "[::1]", "[::1]"),
    ],
)
def test_without_certificates_a_server_stays_on_loopback(address, guarded, exposed):
    assert where_to_listen(address, may_expose=False) == (guarded, 1)
    assert where_to_listen(address, may_expose=True) == (exposed, 1)


@pytest.mark.parametrize(
    ("address", "advice"),
    [("192.0.2.1:1", "--insecure"), ("pod:1", "--insecure"), ("1", "host:port"), (":70000", ":p")],
)
def test_an_address_that_may_not_be_used_is_explained(address, advice):
    with pytest.raises(CannotListen, match=advice):
        where_to_listen(address, may_expose=False)


async def test_the_largest_payload_fits(link):
    transport, port = await link()
    assert len(await call(transport, port, bytes(128 * 1024 * 1024))) == 128 * 1024 * 1024


async def test_proxy_variables_are_ignored(link, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert await call(*await link()) == b"hello"


async def test_both_ends_notice_a_peer_that_goes_silent(link):
    transport, port = await link(ping_period=0.2, ping_timeout=1.5)
    with Proxy(port) as proxy:
        async with transport.stream(proxy.address, "test.Stream", expect=SCHEDULER) as stream:
            await stream.send(b"hello")
            assert await stream.receive() == b"hello"
            proxy.partition()
            async with asyncio.timeout(15):  # Left to itself, gRPC waits for 20 s or more.
                with pytest.raises(Unreachable):
                    await stream.receive()
                await transport.handler_ended.wait()


async def test_a_channel_is_shared_and_then_closed_when_unused(link):
    def connections():
        return sum(c.raddr[1:] == (port,) for c in psutil.Process().net_connections() if c.raddr)

    transport, port = await link(idle_channel_lifetime=0.05)
    async with transport.stream(f"127.0.0.1:{port}", "test.Stream", expect=SCHEDULER):
        await asyncio.gather(call(transport, port), call(transport, port))
        assert connections() == 1
    await asyncio.to_thread(eventually, lambda: connections() == 0)
    assert await call(transport, port) == b"hello"
