"""The internal links: sidecar to scheduler, and sidecar to sidecar.

This package exports only the protocol, and importing it does not load gRPC. The implementation is
`perdure.transport.grpc.GrpcTransport`, and the tests have another for their simulation.
"""

from perdure.transport.identity import SCHEDULER, Identity
from perdure.transport.protocol import (
    MAX_MESSAGE_BYTES,
    CannotListen,
    Handlers,
    Refused,
    Server,
    Stream,
    StreamHandler,
    Transport,
    TransportError,
    UnaryHandler,
    Unreachable,
)

__all__ = [
    "MAX_MESSAGE_BYTES",
    "SCHEDULER",
    "CannotListen",
    "Handlers",
    "Identity",
    "Refused",
    "Server",
    "Stream",
    "StreamHandler",
    "Transport",
    "TransportError",
    "UnaryHandler",
    "Unreachable",
]
