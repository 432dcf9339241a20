"""What the sidecar itself asks of a daprd that is frozen, restricted or set up wrongly."""

import asyncio
import json
from concurrent.futures import Future
from contextlib import AsyncExitStack
from random import Random
from types import SimpleNamespace

import aiohttp
import grpc
import pytest
from aiohttp import web

from perdure.metrics import Registry
from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api import http as http_api
from perdure_sidecar.api.dapr_grpc import dapr_handlers
from perdure_sidecar.api.listeners import Listeners
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.relay.daprd import Daprd, DaprdAddresses
from perdure_sidecar.api.relay.grpc_calls import SERVICE
from perdure_sidecar.api.shutdown import ShutdownApi
from perdure_sidecar.api.workflows import WorkflowApi
from tests.relay.test_faults import ANY_PORT, OPEN, until
from tests.support.grpc_servers import PlainServer, app_server
from tests.support.servers import HOST
from tests.support.upstream import AnyMethod

WORKER = "A workflow worker has connected to daprd"


@pytest.fixture
async def both(caplog):
    """daprd answers what the test puts in `answers`, and refuses the rest as `spec.api` would."""
    answers, asked, listeners = {}, [], Listeners()

    async def over_grpc(method, context):
        asked.append(method)
        if method not in answers:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "not available")
        await context.write(answers[method])

    async def over_http(request):
        asked.append(request.path)
        if (answer := answers.get(request.path, web.Response(status=404))) is None:
            await asyncio.Event().wait()
        return answer

    upstream = web.Application()
    upstream.router.add_route("*", "/{path:.*}", over_http)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(listeners.close)
        ports = (
            await listeners.serve_grpc(PlainServer(AnyMethod(over_grpc)), ANY_PORT),
            await listeners.serve_http(upstream, ANY_PORT, relaying=True),
        )
        daprd = Daprd(DaprdAddresses(*(f"{HOST}:{p}" for p in ports)), "orders", "", Registry())
        stack.push_async_callback(daprd.close)
        backend = SimpleNamespace(ready=True, has_begun=True, connected_workers=2)
        shutdown = ShutdownApi(SimpleNamespace(api_called=Future(), request=lambda: None), daprd)
        apis = WorkflowApi(backend, Random(0)), MetadataApi(backend, "orders", [], []), OPEN
        server = app_server("native", dapr_handlers(*apis, shutdown.request, daprd))
        port = await listeners.serve_grpc(server, ANY_PORT)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"{HOST}:{port}"))
        application = http_api.HttpApi(backend, *apis, 0, shutdown.request, daprd.http)
        port = await listeners.serve_http(application.application(), ANY_PORT, relaying=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(f"http://{HOST}:{port}"))

        def watch():
            stack.callback(asyncio.create_task(daprd.watch(in_pod=False)).cancel)

        yield SimpleNamespace(**locals())
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def test_a_wrong_app_id_does_not_hide_a_worker(both, caplog):
    metadata = api.GetMetadataResponse(id="payments", workflows={"connected_workers": 1})
    both.answers[SERVICE + "GetMetadata"] = metadata.SerializeToString()
    for _ in range(2):
        await both.channel.unary_unary(SERVICE + "GetMetadata")(b"")
    assert caplog.text.count(WORKER) == caplog.text.count("serves the app 'payments'") == 1


async def test_a_worker_is_found_although_spec_api_rules_out_metadata_over_grpc(both, caplog):
    metadata = {"id": "orders", "workflows": {"connectedWorkers": 1}, "components": []}
    both.answers["/v1.0/metadata"] = web.json_response(metadata)
    both.watch()
    await until(lambda: WORKER in caplog.text)


async def test_the_sidecar_says_when_it_cannot_look_for_workers(both, caplog):
    both.watch()
    await until(lambda: "cannot tell whether a workflow worker" in caplog.text)


async def test_a_shutdown_reaches_daprd_by_the_protocol_that_spec_api_allowed_the_app(both, caplog):
    both.answers["/v1.0/shutdown"] = web.Response(status=204)
    assert (await both.http.post("/v1.0/shutdown")).status == 204
    await both.shutdown.drained()
    assert (both.asked, caplog.text) == (["/v1.0/shutdown"], "")

    await both.channel.unary_unary(SERVICE + "Shutdown")(b"")
    await both.shutdown.drained()
    assert both.asked[1:] == [SERVICE + "Shutdown"]
    assert "did not take the request to shut down: UNIMPLEMENTED" in caplog.text


@pytest.mark.parametrize("path", ["/v1.0/healthz", "/v1.0/healthz/outbound"])
async def test_a_frozen_daprd_fails_a_health_check(both, monkeypatch, path):
    monkeypatch.setattr(http_api, "_HEALTH_TIMEOUT_SECONDS", 0.05)
    both.answers[path] = None
    response = await both.http.get(path)
    assert (response.status, (await response.json())["errorCode"]) == (503, "ERR_DAPRD_UNAVAILABLE")


async def test_merged_metadata_keeps_its_headers_whatever_its_content_type(both):
    answer = web.Response(text=json.dumps({"new": 1}), headers={"Traceparent": "parent"})
    answer.enable_compression()
    both.answers["/v1.0/metadata"] = answer
    response = await both.http.get("/v1.0/metadata")
    assert await response.json() == {"new": 1, "workflows": {"connectedWorkers": 2}}
    assert response.headers["Traceparent"] == "parent"


@pytest.mark.parametrize("text", ["<html>", "[]"])
async def test_metadata_from_something_else_names_the_flag(both, text):
    both.answers["/v1.0/metadata"] = web.json_response(text=text)
    response = await both.http.get("/v1.0/metadata")
    assert (response.status, "--daprd-http-address" in await response.text()) == (503, True)
