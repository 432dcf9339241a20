"""Who reaches the routes. No engine is attached, so a call that is let through gets a 503."""

from concurrent.futures import Future
from contextlib import AsyncExitStack
from random import Random

import pytest
from aiohttp.test_utils import TestClient, TestServer

from perdure.manifests import ApiSpec
from perdure_cli.connect.base import CannotConnect
from perdure_cli.connect.target import connect
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.http import HttpApi
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.workflows import WorkflowApi

THROUGH = "ERR_UNAVAILABLE"


@pytest.fixture
async def serve():
    async def serve(token="", public=False, **rules):
        backend, access = Backend(Future()), Access(ApiSpec.model_validate(rules), token)
        metadata = MetadataApi(backend, "orders", [], [])
        http = HttpApi(backend, WorkflowApi(backend, Random(0)), metadata, access, 0, None)
        app = http.public_application(with_metadata=True) if public else http.application()
        return await stack.enter_async_context(TestClient(TestServer(app)))

    async with AsyncExitStack() as stack:
        yield serve


async def codes(client, **headers):
    """Of a read and of an action."""
    read = await client.get("/perdure/v1/counts", headers=headers)
    action = await client.post("/perdure/v1/purge", json={"id": "a"}, headers=headers)
    return {(await reply.json())["errorCode"] for reply in (read, action)}


async def test_web_pages_are_refused(serve):
    client = await serve()

    for host in ("localhost:1", "127.0.0.1:2", "[::1]:3", "LOCALHOST"):
        assert await codes(client, Host=host) == {THROUGH}
    for host in ("shop.example", "localhost.shop.example:80", "127.0.0.1.shop.example"):
        assert await codes(client, Host=host, Origin=f"http://{host}") == {"ERR_FOREIGN_HOST"}
    for origin in ("https://shop.example", "null", "http://127.0.0.1:1"):
        assert await codes(client, Origin=origin) == {"ERR_FOREIGN_ORIGIN"}
    assert (await client.post("/perdure/v1/purge", data='{"id": "a"}')).status == 415
    assert (await client.get("/perdure/v1/purge?id=a")).status == 405


async def test_with_a_token_any_host_name_will_do(serve):
    client, token = await serve("sesame"), {"dapr-api-token": "sesame"}

    assert await codes(client) == {"ERR_UNAUTHENTICATED"}
    assert await codes(client, Host="orders.example", **token) == {THROUGH}
    assert await codes(client, Origin="http://shop.example", **token) == {"ERR_FOREIGN_ORIGIN"}


async def test_the_public_port_has_none_of_it(serve):
    assert await codes(await serve(public=True)) == {"ERR_NOT_FOUND"}


@pytest.mark.parametrize(
    ("verdict", "name", "version", "protocol", "code"),
    [
        ("denied", "workflows", "v1", "http", "ERR_API_NOT_ALLOWED"),
        ("denied", "workflows", "v1.0-beta1", "http", "ERR_API_NOT_ALLOWED"),
        ("allowed", "metadata", "v1", "http", "ERR_API_NOT_ALLOWED"),
        ("allowed", "workflows", "v1", "http", THROUGH),
        ("denied", "workflows", "v1", "grpc", THROUGH),
    ],
)
async def test_it_follows_the_rules_for_workflows(serve, verdict, name, version, protocol, code):
    client = await serve(**{verdict: [{"name": name, "version": version, "protocol": protocol}]})

    assert await codes(client) == {code}


@pytest.mark.parametrize(
    ("token", "said"),
    [("", "needs an API token"), ("wrong", "refused the API token"), ("sesame", "is not ready")],
)
async def test_commands_send_the_token(serve, monkeypatch, token, said):
    client = await serve("sesame")
    monkeypatch.setenv("DAPR_API_TOKEN", token)

    with pytest.raises(CannotConnect, match=said):
        await connect(f"127.0.0.1:{client.port}", False, "default", None).__aenter__()
