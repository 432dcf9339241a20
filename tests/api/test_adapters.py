"""What a real sidecar cannot be brought to do on demand."""

import asyncio
from concurrent.futures import Future
from random import Random

import aiohttp
import pytest

from perdure.manifests import ApiSpec
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.http import HttpApi
from perdure_sidecar.api.listeners import Endpoint, Listeners
from perdure_sidecar.api.long_polls import LongPolls
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.workflows import WorkflowApi
from perdure_sidecar.core.errors import Unavailable

ANY_PORT = Endpoint(0, ("127.0.0.1",), "--port", "--address")
OPEN = Access(ApiSpec(), "")


@pytest.fixture
async def listeners():
    listeners = Listeners()
    yield listeners
    await listeners.close()


async def test_a_bug_behind_http_is_logged_and_not_shown(listeners, caplog):
    broken = Future()
    broken.set_result(object())
    backend = Backend(broken)
    metadata = MetadataApi(backend, "orders", [], [])
    api = HttpApi(backend, WorkflowApi(backend, Random(0)), metadata, OPEN, 0, None)
    port = await listeners.serve_http(api.application(), ANY_PORT)
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/v1.0/workflows/dapr/a") as reply:
        body = await reply.json()
    assert (reply.status, body["errorCode"]) == (500, "ERR_INTERNAL")
    assert "attribute" not in body["message"]
    assert "AttributeError" in caplog.text


async def test_the_oldest_poll_makes_room_and_closing_ends_the_rest(monkeypatch):
    monkeypatch.setattr("perdure_sidecar.api.long_polls.MAX_OPEN", 2)
    polls = LongPolls()

    async def wait():
        async with polls.open():
            await asyncio.Event().wait()

    oldest, *others = [asyncio.create_task(wait()) for _ in range(3)]
    with pytest.raises(Unavailable, match="oldest"):
        await oldest
    assert not any(task.done() for task in others)
    polls.close()
    for poll in (*others, wait()):
        with pytest.raises(Unavailable, match="stopping"):
            await poll
