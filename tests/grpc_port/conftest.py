"""One contract for both servers of the app-facing gRPC port. Each test runs on each of them."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from perdure_sidecar.api.grpc.methods import answer, streaming, unary
from perdure_sidecar.api.listeners import Endpoint, Listeners
from tests.support.grpc_servers import SERVERS, app_server
from tests.support.servers import HOST

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


@pytest.fixture(params=SERVERS)
def server(request):
    return request.param


class App:
    """The methods that the tests call, and what those have seen."""

    def __init__(self):
        self.calls = asyncio.Queue()
        self.open = self.cancelled = self.written = 0
        self.answers = []
        self.release = asyncio.Event()

    def methods(self):
        return {
            "/T/Echo": unary(BytesValue, self._echo),
            "/T/Hold": unary(BytesValue, self._hold),
            "/T/Wait": unary(BytesValue, self._wait),
            "/T/Broken": unary(BytesValue, self._broken),
            "/T/Answer": answer(BytesValue, lambda sent, _: self.answers.append(len(sent.value))),
            "/T/Paced": answer(BytesValue, self._hold),
            "/T/Flood": streaming(BytesValue, self._flood),
        }

    async def _echo(self, request, call):
        seen = SimpleNamespace(peer=call.peer(), remaining=call.time_remaining())
        seen.metadata, seen.agent = call.metadata(), call.header("user-agent")
        self.calls.put_nowait(seen)
        return request

    async def _hold(self, request, call):
        self.open += 1
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.open -= 1

    async def _wait(self, request, call):
        await call.send_headers()
        await self._hold(request, call)

    async def _broken(self, request, call):
        raise KeyError("detail")

    async def _flood(self, request, call):
        while True:
            await call.write(request.value)
            self.written += len(request.value)


@pytest.fixture
async def serve(server, caplog):
    """Starts the server in the test's process, with a limit of 1 MiB on requests."""
    async with AsyncExitStack() as stack:

        async def start(hosts=(HOST,), **settings):
            app, listeners = App(), Listeners()
            stack.push_async_callback(listeners.close)
            made = app_server(server, app.methods(), max_request_size=1 << 20, **settings)
            app.port = await listeners.serve_grpc(made, Endpoint(0, hosts, "--port", "--hosts"))
            app.stop = made.stop

            def connect(*options, host=HOST):
                channel = grpc.aio.insecure_channel(
                    f"{host}:{app.port}", [*OWN_CONNECTION, *options]
                )
                stack.push_async_callback(channel.close)
                return channel

            app.connect, app.channel = connect, connect()
            return app

        yield start
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert [record for record in errors if getattr(record, "method", "") != "/T/Broken"] == []


@pytest.fixture
async def app(serve):
    return await serve()
