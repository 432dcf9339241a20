"""The relay's limits, and peers that break off half-way. The relay runs in the test's process."""

import asyncio
import resource
from collections import Counter
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from random import Random
from types import SimpleNamespace

import aiohttp
import grpc
import pytest

from perdure.manifests import ApiSpec
from perdure.metrics import Registry
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.http import HttpApi
from perdure_sidecar.api.listeners import Endpoint, Listeners
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.relay import capacity as limits
from perdure_sidecar.api.relay.daprd import Daprd, DaprdAddresses
from perdure_sidecar.api.relay.grpc_calls import SERVICE, GrpcRelay
from perdure_sidecar.api.relay.http_calls import HttpRelay
from perdure_sidecar.api.taskhub import TaskHub
from perdure_sidecar.api.workflows import WorkflowApi
from tests.support.grpc_servers import SERVERS, PlainServer, app_server
from tests.support.servers import HOST, free_port
from tests.support.upstream import AnyMethod

ANY_PORT = Endpoint(0, (HOST,), "--port", "--address")
OPEN = Access(ApiSpec(), "")
NO_READ_AHEAD = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


@pytest.fixture(params=SERVERS)
async def relay(request, caplog):
    """The test plays daprd: it takes each gRPC call from `calls`, and each socket from `links`."""
    calls, links, outcomes = asyncio.Queue(), asyncio.Queue(), Counter()
    capacity, listeners, backend = limits.Capacity(), Listeners(), Backend(Future())

    async def take(_, context):
        calls.put_nowait((context, ended := asyncio.Event()))
        await ended.wait()

    def count(outcome):
        outcomes[outcome] += 1

    async with AsyncExitStack() as stack:
        stack.push_async_callback(listeners.close)
        daprd = PlainServer(AnyMethod(take), NO_READ_AHEAD)
        port = await listeners.serve_grpc(daprd, ANY_PORT)
        over_grpc = GrpcRelay(f"{HOST}:{port}", capacity, count)
        server = await asyncio.start_server(lambda *link: links.put_nowait(link), HOST, 0)
        stack.callback(server.close)
        over_http = HttpRelay(f"{HOST}:{server.sockets[0].getsockname()[1]}", capacity, count)
        stack.push_async_callback(over_grpc.close)
        stack.push_async_callback(over_http.close)

        port = await listeners.serve_grpc(
            app_server(request.param, {}, over_grpc.handler), ANY_PORT
        )
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"{HOST}:{port}"))
        metadata, workflows = MetadataApi(backend, "a", [], []), WorkflowApi(backend, Random(0))
        application = HttpApi(backend, workflows, metadata, OPEN, 0, None, over_http).application()
        http_port = await listeners.serve_http(application, ANY_PORT, relaying=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(f"http://{HOST}:{http_port}"))
        yield SimpleNamespace(**locals())
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def next_request(relay):
    reader, writer = await relay.links.get()
    await reader.readuntil(b"\r\n\r\n")
    return reader, writer


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    "head", [b"Content-Length: 10\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"]
)
async def test_a_response_that_is_cut_short_does_not_look_whole(relay, head):
    asking = asyncio.create_task(relay.http.get("/x").__aenter__())
    _, writer = await next_request(relay)
    writer.write(b"HTTP/1.1 200 OK\r\n" + head)
    response = await asking
    assert await response.content.readexactly(4) == b"half"
    writer.close()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_a_request_that_is_cut_short_does_not_look_whole(relay):
    _, app = await asyncio.open_connection(HOST, relay.http_port)
    app.write(b"POST /x HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    reader, writer = await next_request(relay)
    assert await reader.readuntil(b"half\r\n") == b"4\r\nhalf\r\n"
    app.close()
    assert await reader.read() == b""
    writer.close()
    await until(lambda: relay.capacity.open_calls == 0)


async def test_a_request_whose_connection_breaks_is_not_sent_again(relay):
    asking = asyncio.create_task(relay.http.delete("/x").__aenter__())
    reader, writer = await next_request(relay)
    writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
    (await asking).release()
    asking = asyncio.create_task(relay.http.delete("/x").__aenter__())
    await reader.readuntil(b"\r\n\r\n")
    writer.close()
    assert (await asking).status == 503
    assert relay.links.empty()


async def test_an_answer_that_comes_before_the_whole_request_is_passed_on(relay):
    asking = asyncio.create_task(relay.http.post("/x", data=bytes(1 << 20)).__aenter__())
    _, writer = await next_request(relay)
    writer.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 2\r\n\r\nno")
    response = await asking
    assert (response.status, await response.read()) == (400, b"no")
    assert {"Server", "Content-Type"}.isdisjoint(response.headers)
    writer.close()


async def test_a_stream_that_daprd_ends_early_keeps_its_status(relay):
    def endless():
        while True:
            yield bytes(100_000)

    call = relay.channel.stream_stream("/a/b")(endless())
    context, ended = await relay.calls.get()
    await context.read()
    await context.write(b"enough")
    ended.set()
    assert await call.read() == b"enough"
    await until(lambda: relay.outcomes == {"relayed": 1})


async def test_calls_past_the_limit_are_refused_until_one_ends(relay):
    relay.capacity.max_calls = 2
    method = relay.channel.unary_unary("/a/b")
    first, second = method(b""), method(b"")
    await until(lambda: relay.calls.qsize() == 2)
    assert await method(b"").code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    async with relay.http.get("/x") as response:
        assert (response.status, (await response.json())["errorCode"]) == (429, "ERR_RELAY_FULL")
    first.cancel()
    await until(lambda: relay.capacity.open_calls == 1)
    third = method(b"")
    await until(lambda: relay.calls.qsize() == 3)
    assert not second.done()
    assert not third.done()
    assert relay.outcomes == {"refused": 2, "relayed": 1}


async def test_large_requests_are_refused_while_too_much_waits_for_daprd(relay, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 100_000)
    save = relay.channel.unary_unary(SERVICE + "SaveState")

    async def answer(call, context, ended):
        await context.write(b"saved")
        ended.set()
        assert await call == b"saved"

    held = save(bytes(100_000)), *await relay.calls.get()
    assert await save(bytes(100_000)).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    await answer(save(b"small"), *await relay.calls.get())
    await answer(*held)
    await answer(save(bytes(100_000)), *await relay.calls.get())


@pytest.mark.parametrize(
    ("soft", "hard", "calls"),
    [(1024, 1024, 256), (1024, 1 << 20, 4096), (256, resource.RLIM_INFINITY, 4096)],
)
def test_half_of_the_open_files_are_left_for_workflows(monkeypatch, soft, hard, calls):
    raised = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: raised.append(pair))
    assert limits.Capacity().max_calls == calls
    assert raised == [(4 * calls, hard)]


async def test_in_a_pod_a_worker_gets_no_work_before_daprd_listens(caplog):
    addresses = DaprdAddresses(f"{HOST}:{(port := free_port())}", "")
    daprd, listeners = Daprd(addresses, "orders", "", Registry()), Listeners()
    server = app_server("native", TaskHub(Backend(Future()), None, daprd).handlers())
    sidecar_port = await listeners.serve_grpc(server, ANY_PORT)
    watching = asyncio.create_task(daprd.watch(in_pod=True))

    async def as_another_app(_, context):
        await context.write(b"\n\x08payments")

    async with grpc.aio.insecure_channel(f"{HOST}:{sidecar_port}") as channel:
        # There is no engine, so a call that is not held back is refused.
        worker = channel.unary_stream("/TaskHubSidecarService/GetWorkItems")(b"")
        for _ in range(10):
            await channel.unary_unary("/TaskHubSidecarService/Hello")(b"").code()
        assert not worker.done()
        upstream = PlainServer(AnyMethod(as_another_app))
        await listeners.serve_grpc(upstream, Endpoint(port, (HOST,), "", ""))
        assert await worker.code() is grpc.StatusCode.UNAVAILABLE
    await until(lambda: "serves the app 'payments'" in caplog.text)
    watching.cancel()
    await daprd.close()
    await listeners.close()


async def test_a_stream_that_began_while_there_was_room_is_refused_too(relay, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 100_000)
    stream = relay.channel.stream_stream("/a/b")()
    context, ended = await relay.calls.get()
    context.add_done_callback(lambda _: ended.set())
    with relay.capacity.holding(bytes(100_000)):
        await stream.write(bytes(100_000))
        assert await stream.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    await ended.wait()
    assert relay.outcomes == {"refused": 1}


@pytest.mark.parametrize("sender", ["app", "daprd"])
async def test_little_is_read_ahead_of_a_slow_reader(relay, sender):
    """Only what the relay holds counts, so the two ends take next to nothing for themselves."""
    async with grpc.aio.insecure_channel(f"{HOST}:{relay.port}", NO_READ_AHEAD) as channel:
        stream = channel.stream_stream("/a/b")()
        context, _ = await relay.calls.get()
        writer, taken = stream if sender == "app" else context, 0
        await writer.write(b"first")
        with suppress(TimeoutError):
            while True:
                await asyncio.wait_for(writer.write(bytes(32 << 10)), 0.3)
                taken += 32 << 10
    assert taken < 1 << 20
