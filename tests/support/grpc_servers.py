"""The app-facing gRPC servers, and stand-ins for daprd, in the test's own process."""

import grpc

from perdure.manifests import ApiSpec
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.router import Router
from perdure_sidecar.api.grpc.servers import create_server

SERVERS = ("native", "grpcio")


def app_server(name, methods, relay=None, *, token="", max_request_size=0):
    router = Router(methods, Access(ApiSpec(), token), relay)
    return create_server(name, router, MessageLimits(max_request_size))


class PlainServer:
    """A grpcio server with nothing of Perdure's, which `Listeners` can start and stop."""

    def __init__(self, handler, options=()):
        self._server = grpc.aio.server(handlers=[handler], options=options)
        self.stop = self._server.stop

    async def start(self, sockets):
        (listening,) = sockets
        with listening:
            host, port = listening.getsockname()
        self._server.add_insecure_port(f"{host}:{port}")
        await self._server.start()
