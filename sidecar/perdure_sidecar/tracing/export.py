"""Hands spans to OpenTelemetry's exporters. Each has a bounded queue and a thread of its own."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from weakref import WeakSet

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags
from opentelemetry.trace.span import TraceState

from perdure_sidecar.core.spans import SpanRef
from perdure_sidecar.tracing.execution import Span
from perdure_sidecar.tracing.settings import Tracing

log = logging.getLogger(__name__)

MAX_QUEUED = 16_384
"""Spans for each exporter. Past it, the oldest are dropped."""
MAX_QUEUED_NOTES = 32_768
"""In all the queued spans together. Past it, a span is queued without its notes."""
FLUSH_TIME = 1.0
"""Seconds that a stop waits for the last exports."""


class Export:
    """Sends the spans that `Recorder` produces to every configured exporter.

    `add` never waits for a collector. If one is slow or down, its spans are dropped with a warning,
    and workflows are not affected.
    """

    def __init__(self, settings: Tracing, *, app_id: str, namespace: str) -> None:
        # Their warnings repeat for every retry, and quote headers. Their errors give the cause.
        for library in ("opentelemetry.exporter", "opentelemetry.util", "opentelemetry.trace"):
            logging.getLogger(library).setLevel(logging.ERROR)
        self._resource = Resource.create({"service.name": app_id, "service.namespace": namespace})
        self._scope = InstrumentationScope("durabletask")
        # The library does not say when a span leaves its queue, but it then lets go of the events.
        self._queued_notes: WeakSet[Event] = WeakSet()
        self._queues = [
            BatchSpanProcessor(_Reported(name, exporter), max_queue_size=MAX_QUEUED)
            for name, exporter in _exporters(settings)
        ]

    def add(self, span: Span) -> None:
        parent = span.ref._replace(span_id=span.parent_id) if span.parent_id else None
        attributes, events = span.attributes, []
        if len(self._queued_notes) + len(span.notes) > MAX_QUEUED_NOTES:
            attributes = {**attributes, "perdure.dropped_events": len(span.notes)}
        elif span.notes:
            events = [Event(note.name, note.attributes, note.at * 1000) for note in span.notes]
            self._queued_notes.update(events)
        readable = ReadableSpan(
            span.name,
            context=_context(span.ref),
            parent=_context(parent) if parent else None,
            resource=self._resource,
            attributes=attributes,
            events=events,
            links=[Link(_context(ref), {}) for ref in span.links],
            kind=SpanKind[span.kind],
            status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
            start_time=span.start * 1000,
            end_time=span.end * 1000,
            instrumentation_scope=self._scope,
        )
        for queue in self._queues:
            queue.on_end(readable)

    async def close(self) -> None:
        if not await asyncio.to_thread(self._flush):
            log.warning("the last spans were not exported in time, and are dropped")

    def _flush(self) -> bool:
        # The library's own wait is 30 s, so it is left to threads that the process can abandon.
        flushes = [threading.Thread(target=queue.shutdown, daemon=True) for queue in self._queues]
        deadline = time.monotonic() + FLUSH_TIME
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(max(0, deadline - time.monotonic()))
        return not any(flush.is_alive() for flush in flushes)


class _Reported(SpanExporter):
    """Logs the beginning and the end of an outage, in place of a traceback for each batch."""

    def __init__(self, name: str, exporter: SpanExporter) -> None:
        self._name = name
        self._exporter = exporter
        self._failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        fields = {"exporter": self._name}
        try:
            result = self._exporter.export(spans)
        except Exception as error:  # Its text may hold the URL, and so a password.
            result, fields["error"] = SpanExportResult.FAILURE, type(error).__name__
        failing = result is not SpanExportResult.SUCCESS
        if failing and not self._failing:
            log.warning(
                "spans cannot be exported, and are dropped. Check the collector and spec.tracing",
                extra=fields,
            )
        elif self._failing and not failing:
            log.info("spans are exported again", extra=fields)
        self._failing = failing
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _exporters(settings: Tracing) -> Iterator[tuple[str, SpanExporter]]:
    """Each is imported only if it is used."""
    if (otlp := settings.otlp) and otlp.grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        plain, headers = otlp.url.startswith("http:"), dict(otlp.headers)
        yield "otlp", over_grpc.OTLPSpanExporter(otlp.url, plain, None, headers, otlp.timeout)
    elif otlp:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        yield "otlp", OTLPSpanExporter(otlp.url, headers=otlp.headers, timeout=otlp.timeout)
    if settings.zipkin_url:
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        yield "zipkin", ZipkinExporter(endpoint=settings.zipkin_url)
    if settings.stdout:
        yield "stdout", ConsoleSpanExporter(out=sys.stdout, formatter=_line)


def _line(span: ReadableSpan) -> str:
    return f"{span.to_json(indent=None)}\n"


def _context(ref: SpanRef) -> SpanContext:
    return SpanContext(
        int(ref.trace_id, 16),
        int(ref.span_id, 16),
        is_remote=False,
        trace_flags=TraceFlags(ref.sampled),
        trace_state=_trace_state(ref.state) if ref.state else None,
    )


@lru_cache(maxsize=256)
def _trace_state(header: str) -> TraceState:
    """A trace's queued spans share one, since it takes several KiB once it is parsed."""
    return TraceState.from_header([header])
