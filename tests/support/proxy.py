"""A TCP relay on loopback that a test can break in the ways a network breaks."""

import socket
import threading
from contextlib import suppress

from tests.support.servers import HOST, free_port


class Proxy:
    """Listens on `address` and relays to a port on loopback. It runs in threads of its own."""

    def __init__(self, target_port, *, host=HOST, port=None):
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        self._target = (HOST, target_port)
        self._listener = socket.create_server((host, self.port))
        self._sockets = set()
        self._requests, self._replies = threading.Event(), threading.Event()
        self._closed = False
        self.heal()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def partition(self):
        """Nothing passes either way, and no connection closes, until `heal`."""
        self._requests.clear()
        self._replies.clear()

    def hold_replies(self):
        """The server hears the client, and the client hears nothing until `heal`."""
        self._replies.clear()

    def heal(self):
        """What was held back is delivered, on the connections that are still open."""
        self._requests.set()
        self._replies.set()

    def redirect(self, target_port):
        """Closes the open connections, and relays new ones to another port."""
        self._target = (HOST, target_port)
        self.cut()

    def cut(self):
        """Closes the open connections, and loses what was held back."""
        for link in list(self._sockets):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self):
        if self._closed:
            return
        self._closed = True
        socket.create_connection(self._listener.getsockname()).close()  # Ends the wait in `accept`.
        self._accepting.join()
        self._listener.close()
        self.cut()
        self.heal()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            self._sockets.add(client)
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server, suppress(OSError):
            self._sockets.add(server)
            server.connect(self._target)
            for link in (client, server):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(
                target=_relay, args=(server, client, self._replies), daemon=True
            )
            back.start()
            _relay(client, server, self._requests)
            back.join()
        self._sockets -= {client, server}


def _relay(source, sink, passing):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            passing.wait()
            sink.sendall(data)
    passing.wait()
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
