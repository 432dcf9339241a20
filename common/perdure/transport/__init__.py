"""The internal links: sidecar to scheduler, and sidecar to sidecar.

This package exports only the protocol, and importing it does not load gRPC. The implementation is
`perdure.transport.grpc.GrpcTransport`, and the tests have another for their simulation.
"""

from perdure.transport.identity import SCHEDULER, Identity
from perdure.transport.protocol import (
    CannotListen,
    Handlers,
    Refused,
    Server,
    Stream,
    Transport,
    TransportError,
    UnknownMethod,
    Unreachable,
)

__all__ = [
    "SCHEDULER",
    "CannotListen",
    "Handlers",
    "Identity",
    "Refused",
    "Server",
    "Stream",
    "Transport",
    "TransportError",
    "UnknownMethod",
    "Unreachable",
]
