"""The routes, gRPC methods and metrics of a sidecar and a scheduler that are doing real work."""

import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import chain
from urllib.parse import urlencode

import grpc
from dapr.ext.workflow._durabletask.internal import orchestrator_service_pb2
from dapr.proto.runtime.v1 import dapr_pb2

from tests.compatibility import stored_app
from tests.compatibility.surface.metrics import scrape
from tests.compatibility.trees import program_of, tree_of
from tests.compatibility.workers import sdk_worker
from tests.support.cluster import Cluster
from tests.support.http import call
from tests.support.hub import Hub
from tests.support.waiting import TIMEOUT_SECONDS, eventually

IGNORED_FLAGS = """
    --app-port= --app-protocol= --app-channel-address= --app-max-concurrency= --app-ssl=false
    --app-health-check-path= --app-health-probe-interval= --app-health-probe-timeout=
    --app-health-threshold= --enable-app-health-check=false --placement-host-address=
    --actors-service= --reminders-service= --control-plane-namespace= --control-plane-trust-domain=
    --sentry-address= --scheduler-job-streams= --profile-port= --enable-profiling=false
    --allowed-origins= --read-buffer-size= --dapr-http-read-buffer-size= --enable-api-logging=false
    --disable-builtin-k8s-secret-store=false --enable-mtls=false --unix-domain-socket=
"""
"""daprd's flags that the help does not list. A sidecar that refused one would not start."""
SETTINGS = {
    "flags": [*IGNORED_FLAGS.split(), "--max-body-size=16Ki"],
    "fast_path": True,
    "periods": {"reaper_scan_interval": "200ms"},
    "features": ["WorkflowsFastPathWithLimits", "WorkflowPayloadOffload"],
    "workflow": {
        "globalMaxConcurrentActivityInvocations": 10,
        "historySize": {"suggestRatio": 0.01},
        "payloadOffload": {"component": "statestore", "threshold": "1Ki"},
    },
}
JSON = {"Content-Type": "application/json"}


def nap_and_call_an_absent_app(ctx, _):
    yield ctx.create_timer(timedelta(seconds=1))
    yield ctx.call_activity("echo", app_id="absent")


WORKFLOWS = (stored_app.call, stored_app.fail, stored_app.wait, nap_and_call_an_absent_app)


def observe(tree, directory):
    with Cluster(directory, program=program_of(tree)) as cluster:
        [scheduler] = cluster.schedulers
        with (
            cluster.sidecar(**SETTINGS) as sidecar,
            sdk_worker(sidecar, WORKFLOWS, {"echo": lambda _, value: value}),
            Hub(sidecar.grpc_address) as hub,
        ):
            assert tree_of(sidecar) == tree_of(scheduler) == tree
            hub.start("nap_and_call_an_absent_app")
            hub.output(hub.start("call", ["echo", stored_app.LARGE]))
            found = defaultdict(set)
            found["perdure sidecar ignores"] = {f.split("=")[0] for f in IGNORED_FLAGS.split()}
            for subject, facts in chain(
                _grpc_methods(hub),
                _dapr_routes(sidecar.http_port, hub),
                _management_routes(sidecar.http_port, hub),
            ):
                found[subject] |= facts
            return found | _metrics(sidecar, scheduler)


def _grpc_methods(hub):
    """Of the SDK's methods, those that are served refuse a malformed request for being so."""
    for module in (orchestrator_service_pb2, dapr_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            names = [method.name for method in service.methods]
            served = {name for name in names if _is_served(hub, f"/{service.full_name}/{name}")}
            yield f"gRPC {service.full_name}", served


def _is_served(hub, method):
    reply = hub.channel.unary_unary(method).future(b"\xff", timeout=TIMEOUT_SECONDS)
    return reply.code() == grpc.StatusCode.INVALID_ARGUMENT


def _facts(reply):
    """Its status, and the path of each field in its body."""
    return {f"answers {reply.status}", *_fields(reply.body, "")}


def _fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _fields(inner, f"{path}.{key}")


def _dapr_routes(port, hub):
    def ask(method, route, body=None, **names):
        return f"{method} {route}", _facts(call(port, method, route.format(**names), body))

    yield ask("GET", "/v1.0/healthz")
    yield ask("GET", "/v1.0/healthz/outbound")
    yield ask("PUT", "/v1.0/metadata/{key}", "value", key="key")
    yield ask("GET", "/v1.0/metadata")
    for number, version in enumerate(("v1.0", "v1.0-beta1", "v1.0-alpha1")):
        base, name = f"/{version}/workflows/dapr", f"over-http-{number}"
        yield ask("POST", base + "/{name}/start?instanceID={id}", "1", name="wait", id=name)
        hub.records(name, "timerCreated")
        yield ask("GET", base + "/{id}", id=name)
        yield ask("POST", base + "/{id}/raiseEvent/{event}", "1", id=name, event="other")
        for action in ("pause", "resume", "terminate"):
            yield ask("POST", base + "/{id}/" + action, id=name)
        hub.finished(name)
        yield ask("POST", base + "/{id}/purge", id=name)


def _management_routes(port, hub):
    """These refuse a parameter that they do not know, so a success shows that they take it."""

    def described(method, route, given, reply):
        taken = {f"takes {name}" for name in given if reply.status == 200}
        return f"{method} /perdure/v1/{route}", _facts(reply) | taken

    def get(route, **given):
        reply = call(port, "GET", f"/perdure/v1/{route}?{urlencode(given)}")
        return described("GET", route, given, reply)

    def post(route, **given):
        reply = call(port, "POST", f"/perdure/v1/{route}", json.dumps(given), JSON)
        return described("POST", route, given, reply)

    hub.finished(hub.start("fail", "no", "failed"))
    hub.records(hub.start("wait", 1, "waiting"), "timerCreated")
    soon = datetime.now(UTC) + timedelta(seconds=100)  # Near enough to have a reminder.
    yield post("start", name="wait", id="scheduled", input="1", startAt=soon.isoformat())
    eventually(lambda: ".reminders[].name" in get("reminders", id="scheduled")[1])

    yield get("overview")
    yield get("counts")
    cursor = call(port, "GET", "/perdure/v1/instances?limit=1").body["next"]
    yield get("instances", limit=5, cursor=cursor, details="true")
    yield get("instances", status="FAILED", name="fail", idPrefix="f")
    yield get("instances", createdAfter="2000-01-01T00:00:00Z", createdBefore=soon.isoformat())
    yield get("instances", parent="waiting", stallReason="PATCH_MISMATCH")
    yield get("instance", id="failed", payloadLimit=10)
    yield get("history", id="failed", limit=100, **{"from": 0})
    yield get("explain", id="waiting")
    yield get("explain", id="failed")
    yield get("reminders", id="scheduled", limit=5)

    created = call(port, "GET", "/perdure/v1/instance?id=waiting").body["createdAt"]
    target = {"id": "waiting", "createdAt": created, "status": "RUNNING,SUSPENDED,TERMINATED"}
    yield post("raise-event", name="other", input="1", **target)
    yield post("suspend", reason="why", **target)
    yield post("resume", reason="why", **target)
    yield post("terminate", output="1", recursive=True, **target)
    hub.finished("waiting")
    yield post("purge", force=False, recursive=True, **target)
    yield post("rerun", id="failed", eventId=1, newId="again", input='"no"')
    hub.finished("again")


def _metrics(sidecar, scheduler):
    """Labels show only once a metric has a series, and these are the last to get one."""

    def measured():
        text = scheduler.metrics() + call(sidecar.metrics_port, "GET", "/metrics").body
        for name in ("concurrency_configured", "trigger_latency_count", "stalled_instances"):
            assert f"_{name}{{" in text
        return "_undelivered_messages{" in text

    eventually(measured)
    return scrape("sidecar", sidecar.metrics_port) | scrape("scheduler", scheduler.metrics_port)
