"""An execution's committed events, kept serialized in the chunks that they were committed in."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb


class History(NamedTuple):
    """The committed events of one execution, as one serialized chunk for each commit.

    It is immutable. Turns send the chunks to a worker as they are, without parsing them.
    """

    chunks: tuple[bytes, ...] = ()
    starts: tuple[int, ...] = ()
    """The position of each chunk's first event."""
    length: int = 0
    size: int = 0

    def extended(self, events: Sequence[bytes]) -> "History":
        chunk = st.Chunk(events=events).SerializeToString()
        return History(
            (*self.chunks, chunk),
            (*self.starts, self.length),
            self.length + len(events),
            self.size + len(chunk),
        )

    def since(self, position: int) -> Sequence[bytes]:
        """The chunks from `position` on, which must be a length that this history once had."""
        return self.chunks[bisect_left(self.starts, position) :]

    def raw_events(self) -> list[bytes]:
        return list(st.Chunk.FromString(b"".join(self.chunks)).events)

    def events(self) -> Sequence[pb.HistoryEvent]:
        return parse_chunks(self.chunks)


def parse_chunks(chunks: Iterable[bytes]) -> Sequence[pb.HistoryEvent]:
    return pb.WorkflowRequest.FromString(b"".join(chunks)).pastEvents
