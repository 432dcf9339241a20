import json
from pathlib import Path

import pytest
import yaml

from crd_generator import generate as crds
from perdure_operator.review import review
from tests.support.crds import install_crds
from tests.support.kubernetes import CommandFailed

pytestmark = pytest.mark.xdist_group("kubernetes")

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def namespace(api_server):
    install_crds(api_server)
    return api_server.namespace()


def resource(text, kind="Configuration"):
    header = {"apiVersion": "dapr.io/v1alpha1", "kind": kind, "metadata": {"name": "example"}}
    return header | yaml.safe_load(text)


def submit(api_server, namespace, body):
    """Without strict field validation, as Helm and most other clients do."""
    path = f"/apis/dapr.io/v1alpha1/namespaces/{namespace}/{body['kind'].lower()}s?dryRun=All"
    return api_server.request("POST", path, body)


@pytest.mark.parametrize("directory", ["crds", "charts/perdure/files/crds"])
def test_the_files_match_the_models(directory):
    found = {file.name: file.read_text("utf-8") for file in (ROOT / directory).iterdir()}
    assert found == crds.files(), "Run `make crds`."


CONFIGURATIONS = """
spec: {features: [{name: WorkflowsFastPath, enabled: true}]}
---
spec: {workflow: {maxConcurrentWorkflowInvocations: 100, maxConcurrentActivityInvocations: 1000}}
---
spec:
  workflow:
    globalMaxConcurrentWorkflowInvocations: 50
    globalMaxConcurrentActivityInvocations: 200
    activityConcurrencyLimits: [{name: Mail, maxConcurrent: 5}, {name: Pay, maxConcurrent: 10}]
    workflowConcurrencyLimits: [{name: Order, maxConcurrent: 20}]
---
spec:
  workflow:
    stateRetentionPolicy: {anyTerminal: 360h, completed: 1m, failed: 1.5h30m, terminated: 0s}
---
spec:
  workflow:
    onReplayError: fail
    activitiesPerWorker: 8
    activityPolicies:
      - {name: "charge*", timeout: 5m, maxDeliveries: "3"}
      - {name: "*", onMissing: stall, priority: "1", rateLimit: {count: 100, per: 1m}}
    workflowPolicies:
      - {name: order, priority: 5, rateLimit: {count: "50"}, maxRunning: 1000}
      - {name: "pay*", idReuse: reject, timeout: 72h, retention: {completed: 1h}}
---
spec:
  features: [{name: WorkflowPayloadOffload, enabled: true}]
  workflow:
    stateRetentionPolicy: {stalled: 720h}
    historySize: {suggestRatio: 0.25, warnRatio: 1}
    payloadOffload:
      component: payloads
      threshold: 256Ki
      maxDispatchSize: 1000000
      keyPrefix: dapr-wf-payloads
      acknowledgeUnencrypted: false
      crypto: {component: vault, keyName: payloads}
      sweeper: {enabled: true, interval: 6h, gracePeriod: 24h}
---
spec:
  features: [{name: ActorStateTTL, enabled: "true"}, {name: SomethingNew}]
  workflow:
    maxConcurrentWorkflowInvocations: "10"
    maxConcurrentActivityInvocations: -1
    activityDispatchMode: pull
    activityConcurrencyLimits: [{name: Mail, dispatchMode: pull}]
---
spec:
  tracing: {samplingRate: "1", otel: {endpointAddress: "otel:4317", isSecure: false}}
  metric: {enabled: true}
  metrics:
    enabled: false
    http: {increasedCardinality: false, pathMatching: ["/orders/{id}"]}
    latencyDistributionBuckets: [1, 10]
    workflow: {latencyDistributionBuckets: [1, 2.5], latencyDistributionUnits: 1s}
    rules: [{name: a, labels: [{name: b, regex: {orders: "orders/.+"}}]}]
  mtls: {enabled: true, workloadCertTTL: 24h, sentryAddress: "sentry:443"}
  api: {allowed: [{name: workflows, version: v1, protocol: HTTP}]}
  secrets: {scopes: [{storeName: vault, defaultAccess: deny, allowedSecrets: [a]}]}
  components: {deny: [state.redis]}
  accessControl: {defaultAction: deny, policies: [{appId: a, operations: [{name: /x}]}]}
  httpPipeline: {handlers: [{name: auth, type: middleware.http.oauth2, selector: {fields: []}}]}
  nameResolution: {component: consul, configuration: {selfRegister: true}}
  logging: {apiLogging: {enabled: true}}
  addedByALaterDapr: {anything: [1, two]}
---
{}
"""
COMPONENTS = """
spec:
  type: state.postgresql
  version: v2
  initTimeout: 1m
  ignoreErrors: false
  metadata:
    - {name: connectionString, secretKeyRef: {name: database, key: url}}
    - {name: actorStateStore, value: true}
    - {name: maxConns, value: 5, description: per sidecar}
    - {name: ratio, value: 0.5}
    - {name: fromGo, value: plain, secretKeyRef: {name: "", key: ""}}
    - {name: tablePrefix, value: ""}
    - {name: user, envRef: PGUSER}
auth: {secretStore: kubernetes}
scopes: [orders]
---
spec: {type: pubsub.kafka, metadata: [{name: options, value: {nested: [1]}}]}
---
spec: {type: state.in-memory, metadata: []}
"""


def test_manifests_apply_and_read_back_whole(api_server, namespace):
    written = [resource(text) for text in CONFIGURATIONS.split("---")]
    written += [resource(text, "Component") for text in COMPONENTS.split("---")]
    for index, each in enumerate(written):
        each["metadata"] = {"name": f"example-{index}"}
    stream = yaml.safe_dump_all(written)
    api_server.kubectl("apply", "-n", namespace, "-f", "-", input=stream)
    read = api_server.kubectl("get", "-n", namespace, "-f", "-", "-o", "json", input=stream)

    def said(resources):
        return [each | {"metadata": None, "status": None} for each in resources]

    assert said(json.loads(read)["items"]) == said(written)


def test_kubectl_explain_lists_no_refused_key_and_gives_a_limits_type(api_server, namespace):
    def explain(path):
        return " ".join(api_server.kubectl("explain", f"configurations.{path}").split())

    assert "stateRetentionPolicy" not in explain("spec")
    assert "Type: integer" in explain("spec.workflow.maxConcurrentActivityInvocations")


def workflow(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return resource("{}") | {"spec": {"workflow": value}}


@pytest.mark.parametrize(
    ("path", "value", "remedy"),
    [
        ("stateRetentionPolicy.completed", "7d", "a day is 24h"),
        ("stateRetentionPolicy.completed", 30, "Write it like 90s"),
        ("stateRetentionPolicy.failed", "-1h", "0s or more"),
        ("stateRetentionPolicy.failed", "1.2.3h", "Write it like 90s"),
        ("stateRetentionPolicy.failed", "9999999h", "Write it like 90s"),
        ("stateRetentionPolicy.anyTerminal", "P7D", "Write it like 90s"),
        ("stateRetentionPolicy", {"complete": "1h"}, "Use only anyTerminal, completed"),
        ("payloadOffload.threshold", "256KB", "as in 256Ki"),
        ("payloadOffload.threshold", "256m", "as in 256Ki"),
        ("payloadOffload.threshold", "1k", "1Ki or more"),
        ("payloadOffload.threshold", 1023, "1Ki or more"),
        ("payloadOffload.maxDispatchSize", "0Ki", "above zero"),
        ("payloadOffload.keyPrefix", "a/../b", "single slashes"),
        ("payloadOffload.keyPrefix", "a b", "single slashes"),
        ("payloadOffload.sweeper.gracePeriod", "0s", "above zero"),
        ("payloadOffload.sweeper.interval", 0, "above zero"),
        ("payloadOffload.sweeper.enabled", "maybe", '"true", "false"'),
        ("onReplayError", "retry", "Write stall or fail"),
        ("activitiesPerWorker", 0, "above zero"),
        ("activityPolicies", [{"timeout": "1s"}], "name: Required"),
        ("activityPolicies", [{"name": ""}], "at least 1 char"),
        ("activityPolicies", [{"name": "a", "timeout": "0s"}], "above zero"),
        ("activityPolicies", [{"name": "a", "maxDeliveries": "0"}], "above zero"),
        ("activityPolicies", [{"name": "a", "onMissing": "skip"}], "Write stall or fail"),
        ("activityPolicies", [{"name": "a", "maxRunning": 1}], "Use only name, timeout"),
        ("activityPolicies", [{"name": "a", "priority": 6}], "Write 1, which goes first"),
        ("activityPolicies", [{"name": "a", "rateLimit": {"per": "1s"}}], "count: Required"),
        ("workflowPolicies", [{"name": "a", "rateLimit": {"count": 1, "per": "2h"}}], "an hour"),
        ("workflowPolicies", [{"name": ""}], "at least 1 char"),
        ("workflowPolicies", [{"name": "a", "priority": "0"}], "Write 1, which goes first"),
        ("workflowPolicies", [{"name": "a", "maxRunning": 0}], "above zero"),
        ("workflowPolicies", [{"name": "a", "idReuse": "never"}], "Write allow or reject"),
        ("workflowPolicies", [{"name": "a", "timeout": "3d"}], "no unit for days"),
        ("workflowPolicies", [{"name": "a", "retention": {"done": "1h"}}], "Use only anyTerminal"),
        ("historySize.warnRatio", 80, "at most 1"),
        ("historySize.suggestRatio", 0, "above 0"),
        ("historySize", {"suggestRatio": 0.9}, "Lower the first"),
        ("maxConcurrentWorkflowInvocations", "many", "Write plain digits"),
        ("maxConcurrentWorkflowInvocations", 2**31, "under 2147483648"),
        ("activityConcurrencyLimits", [{"name": "a", "max": 1}], "Use only name, maxConcurrent"),
    ],
)
def test_what_a_sidecar_would_refuse_is_refused_with_field_and_remedy(
    api_server, namespace, path, value, remedy
):
    status, answer = submit(api_server, namespace, workflow(path, value))
    assert status == 422
    assert f"spec.workflow.{path}" in answer["message"]
    assert remedy in answer["message"]
    assert review(workflow(path, value)).problems


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("stateRetentionPolicy.completed", ["", 0, "0", "+1h", ".5s", "1\u00b5s", "2562047h"]),
        ("payloadOffload.threshold", ["", 1024, "1Ki", "1.5Mi", "500k", "1e6"]),
        ("activityPolicies", [[{"name": "a", "rateLimit": {"count": "24", "per": "24h"}}]]),
        ("payloadOffload.keyPrefix", ["", "a/.b/c..d/..."]),
        ("globalMaxConcurrentActivityInvocations", ["", 0, "-1", "+5", 2**31 - 1]),
    ],
)
def test_unusual_values_that_a_sidecar_takes_are_taken(api_server, namespace, path, values):
    for value in values:
        assert review(workflow(path, value)).problems == []
        status, answer = submit(api_server, namespace, workflow(path, value))
        assert status == 201, answer


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (
            "Configuration",
            "spec: {workflow: {maxConcurentWorkflowInvocations: 5}}",
            "spec.workflow: .*not known. Use only maxConcurrentWorkflowInvocations",
        ),
        ("Component", "spec: {type: state.redis, scopes: [a]}", "Put it at the top, beside spec"),
    ],
)
def test_kubectl_refuses_a_misspelt_or_misplaced_key(api_server, namespace, kind, text, message):
    with pytest.raises(CommandFailed, match=message):
        api_server.kubectl("apply", "-n", namespace, "-f", "-", input=resource(text, kind))
