"""Messages that are too large, or too many at once."""

import asyncio
import gzip
import struct
from random import Random

import grpc
import ngh2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_sidecar.api.grpc import grpcio_server
from perdure_sidecar.api.grpc.calls import CallFailed
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import Traffic
from perdure_sidecar.api.grpc.native import requests, wire
from perdure_sidecar.api.grpc_codes import Code
from tests.grpc_port.peers import framed, peer_of, request_of, until
from tests.support.hub import refused

only_native = pytest.mark.parametrize("server", ["native"], indirect=True)


@pytest.mark.parametrize(
    ("setting", "for_requests", "for_answers"),
    [
        (4 << 20, 5 << 20, 128 << 20),
        (200 << 20, 201 << 20, 201 << 20),
        *((size, 2**31 - 1, 2**31 - 1) for size in (1 << 40, 0, -5)),
    ],
)
def test_the_limits_follow_the_setting(setting, for_requests, for_answers):
    largest = [MessageLimits(setting).largest(traffic) for traffic in Traffic]
    assert largest == [for_requests, for_answers, for_answers]


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_a_large_request_is_refused_and_as_large_an_answer_is_not(app, compression):
    large = request_of(3 << 20)
    with refused("RESOURCE_EXHAUSTED", "the limit is 1048576. Pass a reference"):
        await app.channel.unary_unary("/T/Echo")(large, compression=compression)
    await app.channel.unary_unary("/T/Answer")(large, compression=compression)
    assert (app.calls.qsize(), app.answers) == (0, [3 << 20])


async def test_a_message_past_every_limit_is_refused_on_its_first_bytes(app):
    async with peer_of(app) as peer:
        stream = peer.call("/T/Answer", struct.pack(">BI", 0, 129 << 20), end=False)
        assert await peer.status(stream) == Code.RESOURCE_EXHAUSTED
        await peer.sees(lambda event: isinstance(event, ngh2.StreamReset))


async def test_a_sender_that_pauses_inside_a_message_holds_nobody_up_for_good(app, monkeypatch):
    monkeypatch.setattr(grpcio_server, "_LONGEST_TURN_SECONDS", 0.05)
    monkeypatch.setattr(requests, "ARRIVAL_TIMEOUT_SECONDS", 0.5)
    async with peer_of(app) as peer:
        peer.call("/T/Answer", struct.pack(">BI", 0, 100 << 20), end=False)
        assert await peer.status(peer.call("/T/Answer", framed(request_of(1)))) == Code.OK
        await app.channel.unary_unary("/T/Answer")(request_of(100_000))
    assert app.answers == [1, 100_000]


@only_native
async def test_large_requests_wait_for_room_while_everything_else_goes_on(serve, monkeypatch):
    monkeypatch.setattr("perdure_sidecar.api.grpc.native.server.BUDGET_BYTES", 1 << 20)
    app = await serve()
    monkeypatch.setattr(requests, "MAX_WAITING", 3)
    hold = app.channel.unary_unary("/T/Hold")
    calls = [hold(request_of(500_000)) for _ in range(6)]
    await until(lambda: app.open == 2 and any(call.done() for call in calls))
    await app.channel.unary_unary("/T/Echo")(b"")
    answers = [app.channel.unary_unary("/T/Answer")(request_of(2 << 20)) for _ in range(6)]
    await asyncio.gather(*answers)
    assert app.open == 2
    app.release.set()
    codes = sorted([(await call.code()).name for call in calls])
    assert codes == ["OK"] * 5 + ["RESOURCE_EXHAUSTED"]


async def test_an_answer_is_read_before_its_deadline_however_long_those_ahead_take(
    serve, monkeypatch
):
    """The Python SDK gives it up then and keeps its stream, so its activity would never end."""
    monkeypatch.setattr("perdure_sidecar.api.grpc.native.server.BUDGET_BYTES", 100_000)
    app = await serve()
    ahead = app.channel.unary_unary("/T/Paced")(request_of(100_000))
    await until(lambda: app.open == 1)
    await app.channel.unary_unary("/T/Answer")(request_of(100_000), timeout=3)
    assert app.answers == [100_000]
    app.release.set()
    await ahead
    await app.channel.unary_unary("/T/Answer")(request_of(200_000))  # All of the room is back.


@only_native
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_an_answer_that_does_not_arrive_is_reported(app, caplog, is_cancelled):
    async with peer_of(app) as peer:
        await peer.status(peer.call("/T/Answer", framed(request_of(61 << 10))))
        assert not caplog.records
        stream = peer.call("/T/Answer", struct.pack(">BI", 0, 100_000), end=not is_cancelled)
        if is_cancelled:
            peer.session.reset_stream(stream)
            peer.flush()
        await until(lambda: "a worker's answer did not arrive" in caplog.text)


@only_native
@pytest.mark.parametrize("seed", range(3))
async def test_no_way_of_ending_a_call_keeps_its_room(serve, monkeypatch, seed):
    """Afterwards, only an empty budget admits a message that is larger than all of it."""
    monkeypatch.setattr("perdure_sidecar.api.grpc.native.server.BUDGET_BYTES", 150_000)
    app = await serve()
    rng, message = Random(seed), request_of(70_000)
    bodies = [framed(message), framed(message)[:65_000], framed(message) * 2, b"\xff" * 70_000]
    bodies += [framed(b"\xff" * 70_000), framed(gzip.compress(message), compressed=True)]
    async with peer_of(app) as peer:
        streams = []
        for _ in range(40):
            path = rng.choice(["/T/Hold", "/T/Wait", "/T/Answer", "/T/Echo", "/T/Unknown"])
            headers = [(b"grpc-encoding", b"gzip"), (b"grpc-timeout", rng.choice([b"1m", b"1H"]))]
            streams.append(peer.call(path, rng.choice(bodies), *headers, end=rng.random() < 0.7))
            if rng.random() < 0.3:
                peer.session.reset_stream(streams.pop(rng.randrange(len(streams))))
            peer.session.ping(mark := rng.randbytes(8))
            peer.flush()
            await peer.sees(lambda e, mark=mark: getattr(e, "opaque_data", None) == mark)
    for path in ("/T/Echo", "/T/Answer"):
        await app.channel.unary_unary(path)(request_of(200_000), timeout=10)
    assert app.open == 0


def test_decompression_stops_at_the_limit():
    assert len(wire.decompress(gzip.compress(bytes(10 << 20), 1), b"gzip", 1000)) == 1000
    with pytest.raises(CallFailed, match="not valid gzip"):
        wire.decompress(gzip.compress(b"whole")[:-5], b"gzip", 1000)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.just("x-bin"), st.binary())).map(tuple))
def test_binary_metadata_survives_the_wire(metadata):
    assert wire.metadata_of(wire.headers_of(metadata)) == metadata
