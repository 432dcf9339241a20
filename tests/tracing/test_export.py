"""A real sidecar and the stock SDK. `make traces` sends the same trace to a real collector."""

import asyncio
import json
import socket

from dapr.ext.workflow._durabletask.internal import protos as pb

from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.core.spans import SpanRef
from perdure_sidecar.tracing import export as exporting
from perdure_sidecar.tracing.execution import Note, Span
from perdure_sidecar.tracing.export import Export
from perdure_sidecar.tracing.settings import Tracing
from tests.support import traced_order
from tests.support.http import call
from tests.support.hub import Hub, payload
from tests.support.raw_worker import RawWorker, finish, task
from tests.support.server_certificates import Certificates
from tests.support.servers import HOST, free_port
from tests.support.sidecar import Sidecar
from tests.support.trace_receiver import Receiver
from tests.support.traced_order import CALLER_SPAN, CALLER_TRACE, CARD, TRACE_PARENT
from tests.support.waiting import TIMEOUT_SECONDS, eventually

HEADERS = [("traceparent", TRACE_PARENT), ("tracestate", "shop=7")]


def test_every_exporter_gets_one_connected_trace_across_a_restart(tmp_path):
    """gRPC is set in the Configuration before the restart, and HTTP by variables after it."""
    certificates = Certificates.create(tmp_path / "tls")
    with Receiver(certificates) as receiver:
        tracing = {"samplingRate": "1", "stdout": True}
        tracing["zipkin"] = {"endpointAddress": f"{receiver.http_url}/api/v2/spans"}
        otel = {"endpointAddress": receiver.grpc_address, "protocol": "grpc"}
        otel["headers"] = ["X-Team=shop", {"name": "api-key", "envRef": "COLLECTOR_KEY"}]
        first = {"COLLECTOR_KEY": "hush\n", "OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificates.ca)}
        second = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{receiver.http_url}/otlp",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=shop,api-key=hu%73h",
        }
        with Sidecar(tmp_path, spec={"tracing": tracing | {"otel": otel}}, env=first) as sidecar:

            def start():
                request = pb.CreateInstanceRequest(
                    instanceId="o", name="order", input=payload(CARD)
                )
                with Hub(sidecar.grpc_address) as hub:
                    return hub.stub.StartInstance(request, TIMEOUT_SECONDS, HEADERS).instanceId

            seen = traced_order.run_across_a_restart(
                sidecar, start, spec={"tracing": tracing}, env=second, fast_path=True
            )

    otlp = receiver.via("grpc", "/otlp/v1/traces")
    for spans in (otlp, receiver.via("/api/v2/spans")):
        traced_order.assert_connected(spans, seen, CALLER_SPAN)
        assert spans[0].trace_id == CALLER_TRACE
    assert {(span.route, span.headers["x-team"], span.headers["api-key"]) for span in otlp} == {
        ("grpc", "shop", "hush"),
        ("/otlp/v1/traces", "shop", "hush"),
    }
    assert all("shop=7" in span.raw for span in otlp)
    printed = [json.loads(line) for line in sidecar.logs.splitlines() if line.startswith("{")]
    assert [span["context"]["span_id"][2:] for span in printed] == [span.span_id for span in otlp]
    assert "hush" not in sidecar.logs
    assert "level=warning" not in sidecar.logs


def test_a_collector_that_never_answers_holds_up_neither_work_nor_a_stop(tmp_path):
    with socket.create_server((HOST, 0)) as silent:
        address = f"{HOST}:{silent.getsockname()[1]}"
        tracing = {
            "samplingRate": "1",
            "otel": {"endpointAddress": address, "isSecure": False, "timeout": "1h"},
            "zipkin": {"endpointAddress": address},
        }
        env = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_ZIPKIN_TIMEOUT": "3600"}
        with (
            Sidecar(tmp_path, spec={"tracing": tracing}, env=env) as sidecar,
            RawWorker(sidecar.grpc_address) as worker,
        ):
            start = worker.channel.unary_unary("/dapr.proto.runtime.v1.Dapr/StartWorkflowBeta1")
            for name in ("grpc", "http"):
                if name == "grpc":
                    request = api.StartWorkflowRequest(instance_id=name, workflow_name="order")
                    start(request.SerializeToString(), TIMEOUT_SECONDS, HEADERS)
                else:
                    path = f"/v1.0/workflows/dapr/order/start?instanceID={name}"
                    call(sidecar.http_port, "POST", path, headers=dict(HEADERS))
                worker.turn().answer(task(1))
                activity = worker.activity()
                assert CALLER_TRACE in activity.request.parentTraceContext.traceParent
                activity.answer()
                worker.turn().answer(finish("done"))
                assert worker.output(name) == "done"
            assert sidecar.stop() == 0
    assert "the last spans were not exported in time" in sidecar.logs
    assert "sidecar has stopped" in sidecar.logs
    assert "exiting at once" not in sidecar.logs


def test_an_outage_is_logged_once_and_without_the_address(caplog):
    url = f"http://me:hush@{HOST}:{free_port()}/api/v2/spans"
    export = Export(Tracing(1, None, url, False), app_id="orders", namespace="shop")
    span = Span(SpanRef(CALLER_TRACE, CALLER_SPAN, True), None, "timer", "INTERNAL", 1, 2, {})
    for _ in range(1100):  # Three batches.
        export.add(span)
    asyncio.run(export.close())
    [record] = eventually(lambda: [r for r in caplog.records if "cannot be" in r.message])
    assert (record.exporter, record.error) == ("zipkin", "ConnectionError")
    assert "hush" not in caplog.text


def test_queued_spans_hold_a_limited_number_of_events_and_sent_ones_make_room(monkeypatch, capsys):
    monkeypatch.setattr(exporting, "MAX_QUEUED_NOTES", 64)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    export = Export(Tracing(1, None, "", True), app_id="orders", namespace="shop")
    ref, notes = SpanRef(CALLER_TRACE, CALLER_SPAN, True), [Note("event", 1, {})] * 32
    span = Span(ref, None, "order", "SERVER", 1, 2, {}, notes=notes)
    for _ in range(3):
        export.add(span)
    export._queues[0].force_flush()
    export.add(span)
    asyncio.run(export.close())
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(each["events"]) for each in printed] == [32, 32, 0, 32]
    assert printed[2]["attributes"] == {"perdure.dropped_events": 32}
