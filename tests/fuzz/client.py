"""A careless client of the task hub, of Dapr's gRPC and HTTP APIs, and of the management API."""

import gzip
import http.client
import json
from collections import Counter
from urllib.parse import quote

import grpc

from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.management import routes
from tests.fuzz.values import TIME_TEXTS
from tests.support.http import call
from tests.support.waiting import TIMEOUT_SECONDS

HUB, DAPR = "/TaskHubSidecarService/", "/dapr.proto.runtime.v1.Dapr/"
METHODS = [
    *[(HUB + "StartInstance", pb.CreateInstanceRequest)] * 5,
    *[(HUB + "RaiseEvent", pb.RaiseEventRequest)] * 3,
    *[(HUB + "RerunWorkflowFromEvent", pb.RerunWorkflowFromEventRequest)] * 2,
    (HUB + "GetInstance", pb.GetInstanceRequest),
    (HUB + "WaitForInstanceStart", pb.GetInstanceRequest),
    (HUB + "WaitForInstanceCompletion", pb.GetInstanceRequest),
    (HUB + "TerminateInstance", pb.TerminateRequest),
    (HUB + "SuspendInstance", pb.SuspendRequest),
    (HUB + "ResumeInstance", pb.ResumeRequest),
    (HUB + "PurgeInstances", pb.PurgeInstancesRequest),
    (HUB + "GetInstanceHistory", pb.GetInstanceHistoryRequest),
    (HUB + "ListInstanceIDs", pb.ListInstanceIDsRequest),
    (HUB + "ListWorkflowSchedules", pb.ListWorkflowSchedulesRequest),
    *[
        (f"{HUB}{verb}WorkflowSchedule", getattr(pb, f"{verb}WorkflowScheduleRequest"))
        for verb in ("Create", "Get", "Delete", "Trigger")
    ],
    (HUB + "CompleteWorkflowTask", pb.WorkflowResponse),
    (HUB + "CompleteActivityTask", pb.ActivityResponse),
    (DAPR + "GetMetadata", api.GetMetadataRequest),
    (DAPR + "SetMetadata", api.SetMetadataRequest),
    *(
        (f"{DAPR}{verb}WorkflowBeta1", getattr(api, f"{verb}WorkflowRequest"))
        for verb in ("Start", "Get", "RaiseEvent", "Pause", "Resume", "Terminate", "Purge")
    ),
]
HTTP_ROUTES = (
    *("POST workflows/dapr/{name}/start", "POST workflows/dapr/{id}/raiseEvent/{name}"),
    *(f"POST workflows/dapr/{{id}}/{verb}" for verb in ("pause", "resume", "terminate", "purge")),
    *("GET workflows/dapr/{id}", "GET metadata", "PUT metadata/{name}", "GET healthz"),
)
HEADERS = (
    *("traceparent", "tracestate", "dapr-api-token", "dapr-app-id", "Origin", "Host"),
    *("Content-Type", "Content-Encoding", "Expect"),
)
AS_DAPRD = ("no such instance exists", "has not yet completed", "already exists", "cannot recreate")
"""daprd reports these refusals as UNKNOWN, INTERNAL or 500, and apps match on that."""
REFUSALS = {
    *("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "RESOURCE_EXHAUSTED", "UNIMPLEMENTED"),
    "UNAVAILABLE",
}


class Caller:
    """Makes calls, and notes in `findings` each answer that shows a fault of the sidecar."""

    def __init__(self, sidecar):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(sidecar.grpc_address, options)
        self.sidecar = sidecar
        self.findings = []
        self.answers = Counter()

    def grpc(self, method, raw):
        """Returns the reply's bytes, or None if the call was refused."""
        waits = "WaitFor" in method
        try:
            reply = self.channel.unary_unary(method)(raw, 0.02 if waits else TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            code, details, reply = error.code().name, error.details() or "", None
            expected = code in REFUSALS or (waits and code in ("DEADLINE_EXCEEDED", "CANCELLED"))
            if not (expected or any(words in details for words in AS_DAPRD)):
                self.findings.append(f"{method}: {code} {details[:200]!r} for {raw[:300]!r}")
        self.answers["refused" if reply is None else "accepted"] += 1
        return reply

    def http(self, method, path, body=None, headers=None):
        asked = f"{method} {path[:200]} {(body or b'')[:200]!r} {str(headers)[:200]}"
        try:
            reply = call(self.sidecar.http_port, method, path, body, headers)
        except (OSError, http.client.HTTPException) as error:
            # A server may hang up on a request that it refuses before it has read it all.
            if not isinstance(error, ConnectionError) or len(f"{path}{body}{headers}") < 8000:
                self.findings.append(f"{asked}: {error!r}")
            return None
        is_fault = reply.status >= 500 and reply.status not in (501, 503)
        if is_fault and not any(words in str(reply.body) for words in AS_DAPRD):
            self.findings.append(f"{asked}: {reply.status} {str(reply.body)[:200]}")
        self.answers["refused" if reply.status >= 400 else "accepted"] += 1
        return reply


def make_a_call(caller, values):
    values.pick(_grpc, _grpc, _grpc, _dapr_http, _management, _management)(caller, values)


def _grpc(caller, values):
    method, kind = values.pick(*METHODS)
    request = values.message(kind)
    if kind is pb.PurgeInstancesRequest and request.HasField("purgeInstanceFilter"):
        request.force = False  # It would rightly take the bystander too.
    if hasattr(request, "completionToken"):
        request.completionToken = f"member.1.{request.completionToken}"
    caller.grpc(method, values.serialized(request))


def _dapr_http(caller, values):
    values.oddness = values.pick(0, 0.2, 0.5)
    method, path = values.pick(*HTTP_ROUTES).split()
    path = path.format(
        id=_escaped(values, values.text("id")), name=_escaped(values, values.text(""))
    )
    query = {name: values.text(name) for name in ("instanceID", "appID") if values.chance(0.6)}
    _send(caller, values, method, f"/v1.0/{path}", query, values.text("input").encode())


def _management(caller, values):
    values.oddness = values.pick(0, 0.1, 0.4)
    name, (model, _) = values.pick(*routes._READS.items(), *routes._ACTIONS.items())
    fields = {
        field.alias: _field(values, field)
        for field in model.model_fields.values()
        if values.chance(0.95 if field.is_required() else 0.25)
    }
    if values.chance(values.oddness / 2):
        fields[values.text("key")] = 1
    if name in routes._READS:
        _send(caller, values, "GET", routes.PREFIX + name, fields, None)
    else:
        _send(caller, values, "POST", routes.PREFIX + name, {}, json.dumps(fields).encode())


def _field(values, field):
    name = field.alias
    if values.chance(values.oddness / 2):
        return values.pick(None, True, 2**63, 10**400, 1.5, float("nan"), [[{}]], {"": 0}, "\ud800")
    if name.startswith("created") or name.endswith("At"):
        return values.pick(*TIME_TEXTS)
    if name in ("status", "stallReason"):
        return values.pick("RUNNING,PENDING,STALLED", "failed", "PAYLOAD_SIZE_EXCEEDED", ",")
    if field.annotation is bool:
        return values.chance(0.5)
    return values.integer() if field.annotation is int else values.text(name)


def _send(caller, values, method, path, query, body):
    headers = {"Content-Type": "application/json"}
    if values.chance(values.oddness):
        text = values.pick(values.text("traceparent"), "\xff\xfe", "[", "gzip", "deflate")
        latin = text.encode("latin-1", "replace").translate(None, b"\r\n")
        headers[values.pick(*HEADERS)] = latin
    if body and values.chance(0.05):
        body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
    if body and values.chance(0.03):
        body = body[: values.rng.randrange(len(body))] + b"\xff"
    if values.chance(0.02):
        method = values.pick("GET", "POST", "PUT", "DELETE", "OPTIONS")
    pairs = (f"{_escaped(values, name)}={_escaped(values, value)}" for name, value in query.items())
    caller.http(method, f"{path}?{'&'.join(pairs)}", body, headers)


def _escaped(values, value):
    if values.chance(values.oddness / 10):
        return values.pick("%ff", "%", "%2", "%ed%a0%80", "%00")
    return quote(str(value).encode(errors="surrogatepass"), safe="")
