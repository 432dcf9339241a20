"""What HTTP bodies can make a sidecar hold, alone and together."""

import asyncio
import gzip
import json
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from perdure_sidecar.api import bodies
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management import requests

MIB = 1 << 20


@pytest.mark.parametrize(
    "body",
    [
        lambda: json.dumps(dict.fromkeys(range(380_000), 0), separators=",:"),
        lambda: '{"id": "w", "status": [' + "[]," * MIB + "[]]}",
        lambda: "[" * 4 * MIB,
        lambda: '{"a":' * 500_000,
    ],
    ids=["unknown keys", "many values", "deep lists", "deep objects"],
)
def test_a_management_body_of_many_parts_is_refused_before_it_is_parsed(body):
    raw = body().encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="no keys but id, createdAt, status") as caught:
            requests.Target.read(raw)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert caught.value.status == 400
    assert peak < MIB


@pytest.mark.parametrize(
    ("field", "text"),
    [("status", "RUNNING," * 64 + "FAILED"), ("output", json.dumps([[]] * 100_001))],
    ids=["status", "output"],
)
def test_a_list_inside_a_string_is_limited_if_it_is_parsed(field, text):
    with pytest.raises(ApiError, match=f"'{field}' is not valid"):
        requests.Resolve.read(json.dumps({"id": "w", "task": 0, field: text}).encode())


def test_a_payload_in_a_management_body_may_have_any_number_of_parts():
    payload = json.dumps([{"a": ["\\", '"', ","]}] * 10_000)

    assert (
        requests.Start.read(json.dumps({"input": payload, "name": "w"}).encode()).input == payload
    )


class Served:
    """A route that keeps each body until it is told to go on."""

    def __init__(self):
        self.bodies = bodies.Bodies(4 * MIB)
        self.held, self.peak, self.go_on = 0, 0, asyncio.Event()

    async def handle(self, request):
        try:
            async with self.bodies.of(request) as body:
                self.held += len(body)
                self.peak = max(self.peak, self.held)
                if len(body) > bodies.SMALL_BODY_BYTES:
                    await self.go_on.wait()
                self.held -= len(body)
                return web.Response(text=str(len(body)))
        except ApiError as error:
            return web.Response(status=error.status)

    async def post(self, data, **headers):
        async with self.client.post("/", data=data, headers=headers) as response:
            return response.status, await response.text()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.005)


@asynccontextmanager
async def served():
    app, route = web.Application(), Served()
    app.router.add_post("/", route.handle)
    async with TestClient(TestServer(app)) as route.client:
        yield route


async def chunks(size, then=None):
    yield b"x" * size
    if then:
        await then.wait()


@pytest.mark.parametrize("form", ["sized", "chunked", "compressed"])
async def test_large_bodies_take_turns_and_small_ones_go_past_them(form, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 4 * MIB)
    monkeypatch.setattr(bodies, "MAX_WAITING", 8)
    size, packed = 1_000_000, gzip.compress(b"x" * 1_000_000)

    def post():
        if form == "compressed":
            return route.post(packed, **{"Content-Encoding": "gzip"})
        return route.post(chunks(size) if form == "chunked" else b"x" * size)

    async with served() as route:
        at_once = 4 if form == "sized" else 1
        posts = [asyncio.create_task(post()) for _ in range(at_once + 8)]
        await route.until(lambda: (route.held, route.bodies._room.waiting) == (at_once * size, 8))

        assert await route.post(chunks(10)) == (200, "10")
        assert (await route.post(b"x" * 70_000))[0] == 503
        route.go_on.set()
        assert set(await asyncio.gather(*posts)) == {(200, str(size))}
        assert route.peak <= 4 * MIB


async def test_a_sender_that_stops_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 4 * MIB)
    monkeypatch.setattr(bodies, "READ_TIMEOUT_SECONDS", 0.05)
    async with served() as route:
        route.go_on.set()

        assert (await route.post(chunks(100_000, then=asyncio.Event())))[0] == 408
        monkeypatch.undo()
        assert await route.post(chunks(100_000)) == (200, "100000")


async def test_a_compressed_body_is_measured_as_it_unpacks():
    async with served() as route:
        packed = gzip.compress(bytes(5 * MIB), 1)

        assert (await route.post(packed, **{"Content-Encoding": "gzip"}))[0] == 413
