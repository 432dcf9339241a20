"""The internal links over gRPC, with mutual TLS when given certificates (see `..tls`)."""

from perdure.transport.grpc.client import GrpcTransport
from perdure.transport.grpc.options import GrpcSettings
from perdure.transport.tls import BadCertificate, TlsFiles

__all__ = ["BadCertificate", "GrpcSettings", "GrpcTransport", "TlsFiles"]
