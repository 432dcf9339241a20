"""How the SDKs' workers differ, in one table. A worker's user agent says which SDK it is."""

from typing import NamedTuple


class ReceiveLimit(NamedTuple):
    """The largest gRPC message that an SDK's worker accepts by default.

    It is inferred from the worker's user agent. Turns and activities are measured against it, so
    that a workflow stalls before it is sent a message that would break the worker's stream.
    """

    sdk: str
    size: int


class Traits(NamedTuple):
    """What one SDK's worker can be sent safely. `Worker` and `Dispatcher` read it.

    The defaults are those of a worker that follows the protocol and uses gRPC's own limits.
    """

    receive_limit: ReceiveLimit
    most_turns: int = 100
    most_activities: int = 10_000
    most_items: int = 10_100
    """Turns and activities together."""
    answers_by_task_id: bool = False
    """Its answers carry no token, and it sends those of a lost stream on the next one."""
    quits_if_first_stream_fails: bool = False
    """Once one stream has ended cleanly, it reconnects after any failure."""


UNKNOWN = Traits(ReceiveLimit("this worker's SDK", 4 << 20))
PYTHON = Traits(ReceiveLimit("the Python SDK", 2**31))
_NODE = Traits(
    ReceiveLimit("the JavaScript SDK", 128 << 20),
    answers_by_task_id=True,
    quits_if_first_stream_fails=True,
)
# Dapr's JavaScript worker runs 10 items and silently drops whatever it is sent beyond 110. It keeps
# what earlier streams gave it, so there has to be room for the leftovers of a few of those.
JAVASCRIPT = _NODE._replace(most_turns=32, most_activities=24, most_items=32)

_BY_USER_AGENT = {
    "dapr-js-sdk": JAVASCRIPT,
    "grpc-node-js": _NODE,
    "grpc-go": Traits(ReceiveLimit("the Go SDK", 4 << 20)),
    "grpc-java": Traits(ReceiveLimit("the Java SDK", 4 << 20)),
    "grpc-python": PYTHON,
}


def traits_of(user_agent: str) -> Traits:
    return next((traits for name, traits in _BY_USER_AGENT.items() if name in user_agent), UNKNOWN)
