"""A stand-in for daprd: a program that takes its flags and speaks a little of its protocol.

It has metadata, health, shutdown, a state store named `statestore`, and publishing to streaming
subscriptions. A call that names an app is answered by the echo app below. With `--echo-app`, the
program is that app alone, for a real daprd to call. `tests/relay` holds both to the same tests.

It imports nothing from this project, so that it can be copied into an image.
"""

import argparse
import asyncio
import gzip
import hashlib
import json
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress

import grpc
from aiohttp import web
from dapr.proto.runtime.v1 import metadata_pb2, pubsub_pb2, state_pb2
from google.protobuf.any_pb2 import Any
from google.protobuf.json_format import MessageToDict
from google.rpc import error_details_pb2, status_pb2

STORE = "statestore"
MAX_HEAD_BYTES = 1 << 20


async def fail(context, code, message, reason):
    detail = Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=reason, domain="dapr.io"))
    status = status_pb2.Status(code=code.value[0], message=message, details=[detail])
    await context.abort(code, message, (("grpc-status-details-bin", status.SerializeToString()),))


class EchoApp:
    """Shows what reached it. `seen` lists the calls that hang, and what became of them."""

    def __init__(self):
        self.seen = []

    async def hang(self, name):
        self.seen.append(f"began {name}")
        try:
            await asyncio.Event().wait()
        finally:
            self.seen.append(f"cancelled {name}")

    async def grpc_call(self, method, context):
        """Echoes `x-` metadata as headers, each message, and their count as a trailer."""
        metadata = [pair for pair in context.invocation_metadata() if pair[0].startswith("x-")]
        await context.send_initial_metadata(metadata)
        count = 0
        while isinstance(message := await context.read(), bytes):
            count += 1
            match method.rpartition("/")[2]:
                case "Echo":
                    await context.write(message)
                case "Spell":
                    for byte in message:
                        await context.write(bytes([byte]))
                case "Deadline":
                    await context.write(json.dumps(context.time_remaining()).encode())
                case "Seen":
                    await context.write(json.dumps(self.seen).encode())
                case "Hang":
                    await self.hang(message.decode())
                case "Fail":
                    code, _, text = message.decode().partition(" ")
                    await context.write(b"before")
                    await fail(context, grpc.StatusCode[code], text, "AS_ASKED")
        if method.endswith("/Count"):
            await context.write(b"%d" % count)
        context.set_trailing_metadata([("x-count", str(count))])

    async def http_call(self, request):
        match request.path.rpartition("/")[2]:
            case "seen":
                return web.json_response(self.seen)
            case "hang":
                await self.hang(request.query["name"])
            case "events":
                response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await response.prepare(request)
                await response.write(b"data: first\n\n")
                await self.hang(request.query["name"])
            case "gzip":
                packed = gzip.compress(b"packed", mtime=0)
                return web.Response(body=packed, headers={"Content-Encoding": "gzip"})
            case "redirect":
                headers = [("Location", "/elsewhere"), *(("Set-Cookie", c) for c in ("a=1", "b=2"))]
                return web.Response(status=302, headers=headers)
            case "zeros":
                return web.Response(body=bytes(int(request.query["size"])))
        digest = hashlib.sha256()
        async for chunk in request.content.iter_any():
            digest.update(chunk)
        about = {"method": request.method, "target": request.raw_path, "body": digest.hexdigest()}
        return web.json_response(about | {"headers": list(request.headers.items())})


class StandIn:
    def __init__(self, flags, stop):
        self.flags, self.stop, self.app = flags, stop, EchoApp()
        self.token = os.environ.get("DAPR_API_TOKEN")
        self.state, self.attributes, self.workers = {}, {"daprRuntimeVersion": "edge"}, 0
        self.subscribers = defaultdict(list)

    def metadata(self):
        return metadata_pb2.GetMetadataResponse(
            id=self.flags.app_id,
            extended_metadata=self.attributes,
            registered_components=[{"name": STORE, "type": "state.in-memory", "version": "v1"}],
            app_connection_properties={"port": self.flags.app_port, "protocol": "http"},
            workflows={"connected_workers": self.workers},
        )

    def shut_down(self, headers):
        status = int(headers.get("dapr-force-shutdown") == "true")
        asyncio.get_running_loop().call_later(0.05, self.stop, status)

    async def grpc_call(self, method, context):
        headers = dict(context.invocation_metadata())
        if self.token and headers.get("dapr-api-token") != self.token:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid api token")
        if method == "/TaskHubSidecarService/GetWorkItems":
            self.workers += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.workers -= 1
        if "dapr-app-id" in headers and not method.startswith("/dapr."):
            return await self.app.grpc_call(method, context)
        if not method.startswith("/dapr."):
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"unknown service in {method}")
        data, reply = await context.read(), b""
        match method.removeprefix("/dapr.proto.runtime.v1.Dapr/"):
            case "GetMetadata":
                reply = self.metadata().SerializeToString()
            case "SetMetadata":
                request = metadata_pb2.SetMetadataRequest.FromString(data)
                self.attributes[request.key] = request.value
            case "Shutdown":
                self.shut_down(headers)
            case "SaveState":
                request = await self.in_store(state_pb2.SaveStateRequest.FromString(data), context)
                self.state |= {item.key: item.value for item in request.states}
            case "GetState":
                request = await self.in_store(state_pb2.GetStateRequest.FromString(data), context)
                value = self.state.get(request.key, b"")
                reply = state_pb2.GetStateResponse(data=value).SerializeToString()
            case "PublishEvent":
                request = pubsub_pb2.PublishEventRequest.FromString(data)
                for queue in self.subscribers[request.topic]:
                    queue.put_nowait(request)
            case "SubscribeTopicEventsAlpha1":
                request = pubsub_pb2.SubscribeTopicEventsRequestAlpha1.FromString(data)
                await self.subscribe(request.initial_request.topic, context)
            case _:
                await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"unknown method {method}")
        return await context.write(reply)

    async def in_store(self, request, context):
        if request.store_name != STORE:
            message = f"state store {request.store_name} is not found"
            await fail(context, grpc.StatusCode.INVALID_ARGUMENT, message, "DAPR_STATE_NOT_FOUND")
        return request

    async def subscribe(self, topic, context):
        response = pubsub_pb2.SubscribeTopicEventsResponseAlpha1
        self.subscribers[topic].append(queue := asyncio.Queue())
        await context.write(response(initial_response={}).SerializeToString())
        while published := await queue.get():
            event = {"id": "1", "topic": topic, "data": published.data}
            event["data_content_type"] = published.data_content_type
            await context.write(response(event_message=event).SerializeToString())

    async def http_call(self, request):
        route = request.method, *request.path.strip("/").split("/")
        match route:
            case "GET", "v1.0", "healthz", "outbound":
                return web.Response(status=204)
            case "GET", "v1.0", "healthz":
                if await self.app_listens():
                    return web.Response(status=204)
                return web.json_response({"errorCode": "ERR_HEALTH_NOT_READY"}, status=500)
        if self.token and request.headers.get("dapr-api-token") != self.token:
            return web.Response(status=401, text="invalid api token\n")
        match route:
            case "GET", "v1.0", "metadata":
                return web.json_response(MessageToDict(self.metadata()))
            case "PUT", "v1.0", "metadata", key:
                self.attributes[key] = await request.text()
            case "POST", "v1.0", "shutdown":
                self.shut_down(request.headers)
            case "POST", "v1.0", "state", store if store == STORE:
                items = await request.json()
                self.state |= {item["key"]: json.dumps(item["value"]).encode() for item in items}
            case "GET", "v1.0", "state", store, key if store == STORE:
                if key in self.state:
                    return web.Response(body=self.state[key], content_type="application/json")
            case _, "v1.0", "invoke", *_:
                return await self.app.http_call(request)
            case _ if "dapr-app-id" in request.headers or "Authorization" in request.headers:
                return await self.app.http_call(request)
            case _:
                return web.json_response({"errorCode": "ERR_DIRECT_INVOKE"}, status=404)
        return web.Response(status=204)

    async def app_listens(self):
        if not self.flags.app_port:
            return True
        with suppress(OSError):
            (await asyncio.open_connection("127.0.0.1", self.flags.app_port))[1].close()
            return True
        return False


class AnyMethod(grpc.GenericRpcHandler):
    def __init__(self, serve):
        self.serve = serve

    def service(self, details):
        async def handle(_, context):
            await self.serve(details.method, context)

        return grpc.stream_stream_rpc_method_handler(handle)


async def main(flags):
    ended = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, ended.put_nowait, 0)
    service = EchoApp() if flags.echo_app else StandIn(flags, ended.put_nowait)
    limits = {"max_receive_message_length": -1, "so_reuseport": 0}
    limits |= dict.fromkeys(("max_metadata_size", "absolute_max_metadata_size"), MAX_HEAD_BYTES)
    options = [(f"grpc.{name}", value) for name, value in limits.items()]
    server = grpc.aio.server(handlers=[AnyMethod(service.grpc_call)], options=options)
    server.add_insecure_port(f"127.0.0.1:{flags.dapr_grpc_port}")
    await server.start()
    settings = {"auto_decompress": False, "max_field_size": MAX_HEAD_BYTES, "access_log": None}
    runner = web.ServerRunner(web.Server(service.http_call, handler_cancellation=True, **settings))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", flags.dapr_http_port).start()
    if flags.dapr_public_port:
        await web.TCPSite(runner, flags.dapr_public_listen_address, flags.dapr_public_port).start()
    print("started with", json.dumps(sys.argv[1:]), flush=True)
    if (status := await ended.get()) == 0:
        await asyncio.sleep(float(flags.dapr_block_shutdown_duration.removesuffix("s") or 0))
    print("stopped", flush=True)
    os._exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--version", action="version", version="edge")
    parser.add_argument("--echo-app", action="store_true")
    parser.add_argument("--app-id", default="")
    parser.add_argument("--dapr-public-listen-address", default="127.0.0.1")
    parser.add_argument("--dapr-block-shutdown-duration", default="", help="In seconds, as in 5s.")
    for name in ("dapr-grpc-port", "dapr-http-port"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("app-port", "dapr-public-port"):
        parser.add_argument(f"--{name}", type=lambda text: int(text or 0), default=0)
    asyncio.run(main(parser.parse_known_args()[0]))
