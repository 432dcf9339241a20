"""Calls, deadlines, cancellation, keep-alive, back-pressure and stopping."""

import asyncio
import socket
from contextlib import suppress

import grpc
import ngh2
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from perdure_sidecar.api.grpc import grpcio_server
from perdure_sidecar.api.grpc.native import connection
from perdure_sidecar.api.grpc_codes import Code
from tests.grpc_port.peers import framed, peer_of, request_of, until
from tests.support.hub import refused
from tests.support.waiting import TIMEOUT_SECONDS


@pytest.fixture
def quick_pings(monkeypatch):
    monkeypatch.setattr(connection, "_TICK_SECONDS", 0.05)
    for option in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        monkeypatch.setitem(grpcio_server._OPTIONS, f"grpc.{option}", 500)


@pytest.mark.parametrize("size", [0, 1, 16_380, 61_436, 61_437, 65_535, 1 << 20])
async def test_a_message_comes_back_whole(app, size):
    request = BytesValue(value=(bytes(range(251)) * (size // 251 + 1))[:size]).SerializeToString()
    assert await app.channel.unary_unary("/T/Echo")(request) == request


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
@pytest.mark.parametrize("size", [1000, 500_000])
async def test_a_compressed_request_is_read(app, compression, size):
    request = request_of(size)
    assert await app.channel.unary_unary("/T/Echo")(request, compression=compression) == request


async def test_a_request_may_come_a_byte_at_a_time(app):
    async with peer_of(app) as peer:
        stream = peer.call("/T/Answer", end=False)
        for byte in framed(request_of(7)):
            peer.send(stream, bytes([byte]))
        peer.send(stream, b"", end=True)
        assert (await peer.status(stream), app.answers) == (Code.OK, [7])


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        (b"", ()),
        (framed(request_of(7))[:3], ()),
        (framed(request_of(7))[:-1], ()),
        (framed(b"not gzip", compressed=True), [(b"grpc-encoding", b"gzip")]),
    ],
    ids=["none", "half a prefix", "half a message", "bad compression"],
)
async def test_a_broken_request_fails_alone(app, data, headers):
    async with peer_of(app) as peer:
        assert await peer.status(peer.call("/T/Answer", data, *headers)) != Code.OK
        assert await peer.status(peer.call("/T/Answer", framed(request_of(3)))) == Code.OK
    assert app.answers == [3]


async def test_what_is_not_http_2_loses_only_its_own_connection(app):
    async with peer_of(app) as peer, asyncio.timeout(TIMEOUT_SECONDS):
        peer.writer.write(b"GET /v1.0/healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with suppress(ConnectionResetError):
            await peer.reader.read()
    assert await app.channel.unary_unary("/T/Echo")(b"") == b""


async def test_a_handler_sees_metadata_and_who_calls(app):
    echo = app.connect(("grpc.primary_user_agent", "dapr-sdk-java/v1")).unary_unary("/T/Echo")
    sent = [("x-a", "1"), ("x-a", "2"), ("x-b-bin", b"\x00\xff"), ("x-large", "v" * 30_000)]
    await echo(b"", metadata=sent)
    await echo(b"")
    await app.channel.unary_unary("/T/Echo")(b"")
    first, second, other = (app.calls.get_nowait() for _ in range(3))
    assert [tuple(pair) for pair in first.metadata if pair[0] != "user-agent"] == sent
    assert first.agent.startswith("dapr-sdk-java/v1 grpc-python")
    assert first.peer == second.peer != other.peer
    assert first.peer.startswith("ipv4:127.0.0.1:")


async def test_too_much_metadata_fails_only_its_call(app):
    held = app.channel.unary_unary("/T/Hold")(b"")
    await until(lambda: app.open == 1)
    with refused("RESOURCE_EXHAUSTED"):
        await app.channel.unary_unary("/T/Echo")(b"", metadata=[("x-large", "v" * 35_000)] * 2)
    app.release.set()
    assert await held == b""


@pytest.mark.parametrize("path", ["/T/Echo", "/T/Answer", "/T/Flood", "/T/Unknown"])
async def test_the_token_is_checked_before_anything_else(serve, path):
    app = await serve(token="secret")
    for metadata in ((), [("dapr-api-token", "secre")]):
        with refused("UNAUTHENTICATED", "invalid api token"):
            await app.channel.unary_unary(path)(request_of(200_000), metadata=metadata)
    assert (app.calls.qsize(), app.answers, app.written) == (0, [], 0)
    await app.channel.unary_unary("/T/Echo")(b"", metadata=[("dapr-api-token", "secret")])


async def test_a_bug_is_logged_and_not_shown(app, caplog):
    call = app.channel.unary_unary("/T/Broken")(b"")
    assert (await call.code()).name == "INTERNAL"
    assert "KeyError" not in await call.details()
    assert "KeyError: 'detail'" in caplog.text


async def test_a_handler_knows_its_deadline(app):
    await app.channel.unary_unary("/T/Echo")(b"", timeout=3600)
    await app.channel.unary_unary("/T/Echo")(b"")
    assert 3500 < app.calls.get_nowait().remaining < 3700
    assert app.calls.get_nowait().remaining is None


async def test_a_deadline_ends_a_call_whose_client_does_not(app):
    async with peer_of(app) as peer:
        peer.call("/T/Hold", framed(b""), (b"grpc-timeout", b"500m"))
        await peer.sees(lambda event: isinstance(event, ngh2.ResponseReceived | ngh2.StreamReset))
        await until(lambda: app.cancelled == 1)


async def test_many_calls_can_be_cancelled_at_once_on_a_connection_that_stays(app):
    wait = app.channel.unary_unary("/T/Wait")
    kept, *calls = [wait(b"") for _ in range(1201)]
    await until(lambda: app.open == 1201)
    for call in calls:
        call.cancel()
    await until(lambda: app.cancelled == 1200)
    app.release.set()
    assert await kept == b""


async def test_a_closed_connection_cancels_its_calls(app):
    async with peer_of(app) as peer:
        peer.call("/T/Hold", framed(b""))
        await until(lambda: app.open == 1)
    await until(lambda: app.cancelled == 1)


async def test_headers_come_before_the_wait_is_over(app):
    async with peer_of(app) as peer:
        stream = peer.call("/T/Wait", framed(b""))
        assert not (await peer.sees(lambda e: isinstance(e, ngh2.ResponseReceived))).end_stream
        app.release.set()
        assert await peer.status(stream) == Code.OK


async def test_a_client_may_ping_as_often_as_it_likes(app):
    async with peer_of(app) as peer:
        for number in range(10):
            peer.session.ping(data := bytes([number] * 8))
            peer.flush()
            await peer.sees(lambda e, data=data: getattr(e, "opaque_data", None) == data)
        assert await peer.status(peer.call("/T/Echo", framed(b""))) == Code.OK


async def test_a_silent_peer_loses_its_calls_and_one_that_answers_pings_does_not(
    quick_pings, serve
):
    app = await serve()
    alive = app.channel.unary_unary("/T/Wait")(b"")
    await until(lambda: app.open == 1)
    async with peer_of(app) as peer:
        peer.call("/T/Wait", framed(b""))
        await peer.sees(lambda event: isinstance(event, ngh2.ResponseReceived))
        await until(lambda: app.cancelled == 1)
    app.release.set()
    assert await alive == b""


@pytest.mark.parametrize("window", [65_535, 2**31 - 1], ids=["stream", "socket"])
async def test_a_reader_that_stops_holds_up_its_writer_and_nobody_else(app, window):
    async with peer_of(app) as peer:
        peer.writer.transport.pause_reading()
        peer.session.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: window})
        peer.session.set_local_window_size(window)
        peer.call("/T/Flood", framed(request_of(30_000)))
        await until(lambda: app.written)
        written = 0
        while written < app.written < 64 << 20:
            written = app.written
            for _ in range(20):
                await app.channel.unary_unary("/T/Echo")(b"")
        # The kernel's buffers take a few MiB.
        assert app.written < min(2 * window, 16 << 20)
        peer.writer.transport.resume_reading()
        await peer.sees(lambda _: app.written > written + 100_000)


async def test_it_listens_on_every_address(serve):
    hosts = ["127.0.0.1", "127.0.0.2"]
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        hosts.append("::1")
    app = await serve(tuple(hosts))
    for host in hosts:
        channel = app.connect(host=f"[{host}]" if ":" in host else host)
        assert await channel.unary_unary("/T/Echo")(b"") == b""


async def test_a_stop_lets_open_calls_end_and_takes_no_new_one(app):
    held = app.channel.unary_unary("/T/Hold")(b"")
    await until(lambda: app.open == 1)
    stopping = asyncio.create_task(app.stop(TIMEOUT_SECONDS))
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while await app.connect().unary_unary("/T/Echo")(b"").code() is grpc.StatusCode.OK:
            pass
    app.release.set()
    assert await held == b""
    await stopping


async def test_a_stop_cancels_the_calls_that_outlast_its_grace(app):
    held = app.channel.unary_unary("/T/Hold")(b"")
    await until(lambda: app.open == 1)
    await app.stop(0.01)
    assert (await held.code()).name in ("UNAVAILABLE", "CANCELLED")
    await until(lambda: app.cancelled == 1)
