"""Receives spans over OTLP, on the official protos, and over Zipkin's JSON API."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.servers import HOST, free_port


class Received(NamedTuple):
    route: str
    """`grpc`, or the HTTP path."""
    headers: dict
    service: str
    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    seconds: float
    failed: bool
    raw: str


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self, certificates=None):
        """With `certificates`, gRPC is served over TLS."""
        self.spans = []
        self.grpc_address = f"{HOST}:{free_port()}"
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        if certificates:
            pair = certificates.server_key.read_bytes(), certificates.server_cert.read_bytes()
            self._grpc.add_secure_port(self.grpc_address, grpc.ssl_server_credentials([pair]))
        else:
            self._grpc.add_insecure_port(self.grpc_address)
        self._http = ThreadingHTTPServer((HOST, free_port()), _Handler)
        self._http.spans = self.spans
        self.http_url = f"http://{HOST}:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def via(self, *routes):
        return [span for span in self.spans if span.route in routes]

    def Export(self, request, context):  # noqa: N802
        self.spans += list(_from_otlp("grpc", dict(context.invocation_metadata()), request))
        return otlp.ExportTraceServiceResponse()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if self.path == "/api/v2/spans":
            spans = _from_zipkin(self.path, headers, json.loads(body))
        else:
            spans = _from_otlp(self.path, headers, otlp.ExportTraceServiceRequest.FromString(body))
        self.server.spans.extend(list(spans))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _from_otlp(route, headers, request):
    for group in request.resource_spans:
        resource = {pair.key: pair.value.string_value for pair in group.resource.attributes}
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Received(
                *(route, headers, resource["service.name"]),
                *(span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex() or None),
                span.name,
                (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                span.status.code == Status.STATUS_CODE_ERROR,
                str(span),
            )


def _from_zipkin(route, headers, spans):
    for span in spans:
        yield Received(
            *(route, headers, span["localEndpoint"]["serviceName"]),
            *(span["traceId"], span["id"], span.get("parentId")),
            *(span["name"], span["duration"] / 1e6, "error" in span["tags"], json.dumps(span)),
        )
