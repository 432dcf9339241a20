"""A call and its status, as handlers see them on either server."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from perdure_sidecar.api.grpc_codes import Code

Metadata: TypeAlias = Sequence[tuple[str, str | bytes]]
"""The value of a key that ends in `-bin` is bytes."""

MAX_METADATA_BYTES = 64 << 10


class CallFailed(Exception):
    """Ends a call with exactly this status. A handler or a server raises it."""

    def __init__(self, code: Code, details: str) -> None:
        super().__init__(details)
        self.code = code
        self.details = details


class CallClosed(CallFailed):
    """The caller has gone, so nothing more can be read from its call or written to it."""

    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "The caller has closed the call.")


class Call(Protocol):
    """One call from an app. Each server implements it, and passes it to the method's handler.

    The handler is cancelled when the caller cancels, its deadline passes or its connection ends.
    """

    trailers: Metadata
    """What to send along with the status."""

    def peer(self) -> str:
        """It is the same for all calls on one connection."""

    def header(self, name: str) -> str:
        """The text of one key of the metadata, or an empty string."""

    def metadata(self) -> Metadata: ...

    def time_remaining(self) -> float | None: ...

    async def read(self) -> bytes | None:
        """The next of a stream of requests, or None after the last."""

    async def send_headers(self, metadata: Metadata = ()) -> None: ...

    async def write(self, message: bytes) -> None:
        """Waits while the caller is not reading."""
