"""What an app finds in place of its sidecar during `perdure replay`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from aiohttp import web
from google.protobuf.empty_pb2 import Empty

from perdure.manifests import ApiSpec
from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.grpc.calls import Call
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import Method, answer, refusing, streaming, unary
from perdure_sidecar.api.grpc.router import TASK_HUB, Router
from perdure_sidecar.api.grpc.servers import choose_server, create_server
from perdure_sidecar.api.grpc_codes import Code
from perdure_sidecar.core.requests import work_item
from perdure_sidecar.core.sdks import traits_of

REFUSAL = (
    "`perdure replay` only replays histories, and serves no other call. Give it a command that "
    "starts the app's workflow worker and nothing else."
)
_HOST = "127.0.0.1"
_MOST_REFUSALS_KEPT = 5


class ReplayWorker:
    """One worker's stream. It has at most one turn at a time, so a crash has only one suspect."""

    def __init__(self, user_agent: str) -> None:
        self.traits = traits_of(user_agent)
        self.items: asyncio.Queue[bytes] = asyncio.Queue()
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class ReplayHub:
    """A task hub with no store and no scheduler, which sends only the turns that it is given.

    It never sends an activity and carries out no action. It answers the calls with which SDKs wait
    for their sidecar, and refuses all others.
    """

    def __init__(self, app_id: str, token: str) -> None:
        self._app_id = app_id
        self._token = token
        self._sent = 0
        self._awaited: tuple[str, asyncio.Future[pb.WorkflowResponse]] | None = None
        self.workers: list[ReplayWorker] = []
        self.has_worker = asyncio.Event()
        self.refused: list[str] = []
        """The first few calls that it has refused."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[dict[str, Any]]:
        """Listens on free loopback ports, and yields what a sidecar would announce."""
        complete = answer(pb.WorkflowResponse, self._take_answer)
        methods = {
            TASK_HUB + "Hello": unary(Empty, self._hello),
            TASK_HUB + "GetWorkItems": streaming(pb.GetWorkItemsRequest, self._work_items),
            TASK_HUB + "CompleteWorkflowTask": complete,
            TASK_HUB + "CompleteOrchestratorTask": complete,
            "/dapr.proto.runtime.v1.Dapr/GetMetadata": unary(Empty, self._metadata),
        }
        router = _Router(methods, Access(ApiSpec(), self._token), self)
        grpc = create_server(choose_server(""), router, MessageLimits(0))
        http = web.ServerRunner(web.Server(self._serve_http, access_log=None), shutdown_timeout=1)
        grpc_socket, http_socket = (socket.create_server((_HOST, 0)) for _ in range(2))
        ports = {
            "grpc_port": grpc_socket.getsockname()[1],
            "http_port": http_socket.getsockname()[1],
        }
        async with AsyncExitStack() as stack:
            await grpc.start([grpc_socket])
            stack.push_async_callback(grpc.stop, 0.1)
            await http.setup()
            stack.push_async_callback(http.cleanup)
            await web.SockSite(http, http_socket).start()
            yield {"app_id": self._app_id, "hosts": [_HOST], **ports}

    def send(
        self, worker: ReplayWorker, instance_id: str, parts: list[bytes]
    ) -> asyncio.Future[pb.WorkflowResponse]:
        """An answer to any earlier turn is dropped from now on."""
        self._sent += 1
        self._awaited = instance_id, asyncio.get_running_loop().create_future()
        worker.items.put_nowait(work_item(parts, str(self._sent)))
        return self._awaited[1]

    def note_refusal(self, call: str) -> None:
        if call[:200] not in self.refused and len(self.refused) < _MOST_REFUSALS_KEPT:
            self.refused.append(call[:200])

    async def _hello(self, _request: Empty, _call: Call) -> None:
        pass

    async def _metadata(self, _request: Empty, _call: Call) -> api.GetMetadataResponse:
        return api.GetMetadataResponse(id=self._app_id)

    async def _work_items(self, _request: pb.GetWorkItemsRequest, call: Call) -> None:
        await call.send_headers()
        self.workers.append(worker := ReplayWorker(call.header("user-agent")))
        self.has_worker.set()
        try:
            while True:
                await call.write(await worker.items.get())
        finally:
            worker.gone.set_result(None)
            self.workers.remove(worker)
            if not self.workers:
                self.has_worker.clear()

    def _take_answer(self, response: pb.WorkflowResponse, _call: Call) -> None:
        if self._awaited and response.completionToken in ("", str(self._sent)):
            instance_id, awaited = self._awaited
            if response.instanceId == instance_id and not awaited.done():
                awaited.set_result(response)

    async def _serve_http(self, request: web.BaseRequest) -> web.Response:
        if request.path in ("/v1.0/healthz", "/v1.0/healthz/outbound"):
            return web.Response(status=204)
        if request.path == "/v1.0/metadata" and request.method == "GET":
            return web.json_response({"id": self._app_id})
        self.note_refusal(f"{request.method} {request.path}")
        return web.json_response({"errorCode": "ERR_REPLAY_ONLY", "message": REFUSAL}, status=400)


class _Router(Router):
    def __init__(self, methods: Mapping[str, Method], access: Access, hub: ReplayHub) -> None:
        super().__init__(methods, access)
        self._hub = hub

    def find(self, path: str, token: str) -> Method:
        if path in self._methods:
            return super().find(path, token)
        self._hub.note_refusal(path.rpartition("/")[2])
        return refusing(Code.FAILED_PRECONDITION, REFUSAL)  # SDKs do not retry this code.
