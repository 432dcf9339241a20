"""Chooses between the two servers, and loads only the one that is chosen."""

import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Protocol

from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.router import Router


class GrpcServer(Protocol):
    """A server for the app-facing port. `Listeners` starts and stops it."""

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        """Takes over listening sockets. Raises `OSError` if it cannot."""

    async def stop(self, grace: float) -> None:
        """Takes no new call, and cancels those that are still open after `grace` seconds."""


def choose_server(name: str) -> str:
    """An empty name gives the native server, wherever its library has a wheel."""
    has_native = find_spec("ngh2") is not None
    name = name.strip().lower() or ("native" if has_native else "grpcio")
    if name not in ("native", "grpcio"):
        raise ValueError(f"{name!r} is not a server. Use native or grpcio.")
    if name == "native" and not has_native:
        raise ValueError("the native server needs the package ngh2. Install it, or use grpcio.")
    return name


def create_server(name: str, router: Router, limits: MessageLimits) -> GrpcServer:
    if name == "native":
        from perdure_sidecar.api.grpc.native.server import NativeServer

        return NativeServer(router, limits)
    from perdure_sidecar.api.grpc.grpcio_server import GrpcioServer

    return GrpcioServer(router, limits)
