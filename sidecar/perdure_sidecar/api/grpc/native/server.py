"""Accepts connections, and ends them at a stop."""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial

from perdure.byte_semaphore import ByteSemaphore
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import Traffic
from perdure_sidecar.api.grpc.native.call import Service
from perdure_sidecar.api.grpc.native.connection import Connection
from perdure_sidecar.api.grpc.native.requests import BUDGET_BYTES
from perdure_sidecar.api.grpc.router import Router


class NativeServer:
    """A `GrpcServer` that has no threads: it reads, serves and writes on the event loop."""

    def __init__(self, router: Router, limits: MessageLimits) -> None:
        size = int(BUDGET_BYTES * limits.memory_share)
        budgets = {traffic: ByteSemaphore(size) for traffic in Traffic}
        self._service = Service(router, limits, budgets)
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Connection] = set()

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        accept = partial(Connection, self._service, self._connections)
        for listening in sockets:
            listener = await loop.create_server(accept, sock=listening, backlog=socket.SOMAXCONN)
            self._listeners.append(listener)

    async def stop(self, grace: float) -> None:
        for listener in self._listeners:
            listener.close()
        for connection in self._connections:
            connection.go_away()
        if self._connections:
            await asyncio.wait([each.lost for each in self._connections], timeout=grace)
        for connection in list(self._connections):
            connection.abort()
        if tasks := self._service.tasks:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=grace)
