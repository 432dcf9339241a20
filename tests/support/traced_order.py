"""A workflow on the stock SDK with one of each kind of span, and the trace that it should leave."""

from contextlib import contextmanager, suppress
from datetime import timedelta

from dapr.ext.workflow import WorkflowRuntime
from opentelemetry import trace

from tests.support.hub import Hub
from tests.support.sdk import endpoint, fresh

CALLER_TRACE, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACE_PARENT = f"00-{CALLER_TRACE}-{CALLER_SPAN}-01"
CARD = "card-4111"
"""In every input, event and error message."""
PAUSE = 0.2


def order(ctx, card):
    seen = yield ctx.call_activity("reserve", input=card)
    with suppress(Exception):
        yield ctx.call_activity("charge", input=card)
    yield ctx.create_timer(timedelta(seconds=PAUSE))
    yield ctx.call_child_workflow("ship", input=card, instance_id=f"{ctx.instance_id}-ship")
    return seen


def ship(ctx, card):
    yield ctx.wait_for_external_event("packed")
    return (yield ctx.call_activity("label", input=card))


def current_span(_ctx, _card):
    """What the spans of an app's own instrumentation would hang from."""
    return trace.format_span_id(trace.get_current_span().get_span_context().span_id)


def charge(_ctx, card):
    raise ValueError(f"{card} was declined")


@contextmanager
def worker(sidecar):
    runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address))
    for workflow in (order, ship):
        runtime.register_workflow(fresh(workflow), name=workflow.__name__)
    for name, activity in {
        "reserve": current_span,
        "charge": charge,
        "label": current_span,
    }.items():
        runtime.register_activity(fresh(activity), name=name)
    runtime.start()
    try:
        yield
    finally:
        runtime.shutdown()


def run_across_a_restart(sidecar, start, **changes):
    """`start()` begins an order and returns its id. The sidecar is left stopped."""
    with worker(sidecar), Hub(sidecar.grpc_address) as hub:
        instance_id = start()
        hub.reaches(f"{instance_id}-ship", "RUNNING")
    assert sidecar.stop() == 0
    sidecar.reconfigure(**changes)
    sidecar.start()
    with worker(sidecar), Hub(sidecar.grpc_address) as hub:
        hub.raise_event(f"{instance_id}-ship", "packed", CARD)
        output = hub.output(instance_id)
    assert sidecar.stop() == 0
    return output


def assert_connected(spans, seen_by_activity, caller=None):
    names = {span.span_id: span.name for span in spans} | {caller: "the caller"}
    assert sorted((span.name, names[span.parent_id]) for span in spans) == [
        ("activity||charge", "orchestration||order"),
        ("activity||label", "orchestration||ship"),
        ("activity||reserve", "orchestration||order"),
        ("create_orchestration||order", "the caller"),
        ("create_orchestration||ship", "orchestration||order"),
        ("orchestration||order", "create_orchestration||order"),
        ("orchestration||ship", "create_orchestration||ship"),
        ("timer", "orchestration||order"),
    ]
    assert len({span.trace_id for span in spans}) == 1
    assert {span.service for span in spans} == {"orders"}
    assert names[seen_by_activity] == "activity||reserve"
    assert [span.name for span in spans if span.failed] == ["activity||charge"]
    seconds = {span.name: span.seconds for span in spans}
    assert seconds["orchestration||order"] >= PAUSE + seconds["orchestration||ship"] > PAUSE
    assert not any(CARD in span.raw for span in spans)
