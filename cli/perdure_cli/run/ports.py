"""Chooses ports for programs that cannot report which free port they have picked."""

import socket

LOOPBACK = "127.0.0.1"


def reserve_port() -> int:
    """Returns a free loopback port, which the system gives to nobody else for about a minute.

    The connection made here leaves the port in TIME_WAIT. A server can still bind it by number.
    """
    with socket.create_server((LOOPBACK, 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        return int(server.getsockname()[1])
