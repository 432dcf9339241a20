"""A client that writes HTTP/2 frames itself, for what no gRPC library can be made to do."""

import asyncio
import struct
from contextlib import asynccontextmanager

import ngh2
from google.protobuf.wrappers_pb2 import BytesValue

from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS


def request_of(size):
    return BytesValue(value=bytes(size)).SerializeToString()


def framed(message, compressed=False):
    return struct.pack(">BI", compressed, len(message)) + message


async def until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Peer:
    """It reads, and so answers pings, only while the test waits for something."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.session = ngh2.Connection(ngh2.Role.CLIENT)
        self.session.initiate_connection()
        self.events = []

    def call(self, path, data=b"", *headers, end=True):
        head = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"localhost")]
        head += [(b":path", path.encode()), (b"content-type", b"application/grpc")]
        stream = self.session.send_request([*head, (b"te", b"trailers"), *headers])
        self.send(stream, data, end=end)
        return stream

    def send(self, stream, data, *, end=False):
        self.session.send_data(stream, data, end_stream=end)
        self.flush()

    def flush(self):
        self.writer.write(self.session.data_to_send())

    async def sees(self, matches):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not (found := list(filter(matches, self.events))):
                data = await self.reader.read(1 << 16)
                assert data, "The server closed the connection."
                self.session.receive_data(data)
                self.events += self.session.events()
                self.flush()
        return found[0]

    async def status(self, stream):
        def is_status(event):
            headers = dict(getattr(event, "headers", ()))
            return b"grpc-status" in headers and event.stream_id == stream

        return int(dict((await self.sees(is_status)).headers)[b"grpc-status"])


@asynccontextmanager
async def peer_of(app):
    reader, writer = await asyncio.open_connection(HOST, app.port)
    try:
        yield Peer(reader, writer)
    finally:
        writer.transport.abort()
