"""An execution's committed events, kept serialized in the chunks that they were committed in."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb


class History:
    """The committed events of one execution, as one serialized chunk for each commit.

    It is immutable. Turns send the chunks to a worker as they are, without parsing them.
    """

    __slots__ = ("_chunks", "_starts", "commits", "length", "size")

    def __init__(self, chunks: Mapping[int, bytes] | None = None, length: int = 0) -> None:
        """`chunks` are by the position of each one's first event."""
        # Longer histories share these two lists, and append to them.
        self._chunks = list(chunks.values()) if chunks else []
        self._starts = list(chunks) if chunks else []
        self.commits = len(self._chunks)
        self.length = length
        self.size = sum(map(len, self._chunks))

    def extended(self, chunk: bytes, events: int) -> "History":
        longer = History.__new__(History)
        chunks, starts, commits = self._chunks, self._starts, self.commits
        if len(chunks) > commits:  # They hold the chunk of a commit that failed.
            chunks, starts = chunks[:commits], starts[:commits]
        chunks.append(chunk)
        starts.append(self.length)
        longer._chunks, longer._starts, longer.commits = chunks, starts, commits + 1  # noqa: SLF001
        longer.length, longer.size = self.length + events, self.size + len(chunk)
        return longer

    def since(self, position: int) -> Sequence[bytes]:
        """The chunks from `position` on, which must be a length that this history once had."""
        return self._chunks[bisect_left(self._starts, position, hi=self.commits) : self.commits]

    def raw_events(self) -> list[bytes]:
        return list(st.Chunk.FromString(b"".join(self.since(0))).events)

    def events(self) -> Sequence[pb.HistoryEvent]:
        return parse_chunks(self.since(0))


def chunk_of(events: Sequence[bytes]) -> bytes:
    return st.Chunk(events=events).SerializeToString()


def parse_chunks(chunks: Iterable[bytes]) -> Sequence[pb.HistoryEvent]:
    return pb.WorkflowRequest.FromString(b"".join(chunks)).pastEvents
