"""How large a message may be, and how long a silent peer is trusted, on either server."""

from dataclasses import dataclass

from perdure_sidecar.api.grpc.calls import CallFailed
from perdure_sidecar.api.grpc.methods import Traffic
from perdure_sidecar.api.grpc_codes import Code

PING_AFTER_SECONDS = 10
PING_TIMEOUT_SECONDS = 5
"""A worker that vanished without closing its connection must give its items back."""

_LARGEST_MESSAGE = 2**31 - 1
_LEAST_ANSWER_LIMIT = 128 << 20
_MARGIN_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class MessageLimits:
    """The sizes past which a server refuses a message without parsing it.

    The engine applies the exact limit. A worker's answer may be far above that, since a worker
    sends it only once, and the engine has to see it to stall its workflow with a reason.
    """

    max_request_size: int
    """Zero or less means no limit."""
    setting: str = "--max-body-size"
    """What raises it."""
    memory_share: float = 1.0
    """Scales how many bytes of large messages are read at once."""

    def largest(self, traffic: Traffic) -> int:
        if self.max_request_size <= 0:
            return _LARGEST_MESSAGE
        least = 0 if traffic is Traffic.REQUEST else _LEAST_ANSWER_LIMIT
        return min(max(self.max_request_size + _MARGIN_BYTES, least), _LARGEST_MESSAGE)

    def check(self, traffic: Traffic, size: int) -> None:
        if size > (limit := self.largest(traffic)):
            if traffic is Traffic.REQUEST and self.max_request_size > 0:
                limit = self.max_request_size
            raise CallFailed(
                Code.RESOURCE_EXHAUSTED,
                f"The request has at least {size} bytes, and the limit is {limit}. Pass a "
                f"reference to the data, or raise {self.setting}.",
            )
