import pytest
from pydantic import ValidationError

from perdure.manifests import Component, Configuration


def test_the_file_that_dapr_init_writes_loads(files):
    app = files.config("""
        tracing: {samplingRate: "1", zipkin: {endpointAddress: "http://localhost:9411"}}
        mtls: {enabled: false, workloadCertTTL: 24h}
        accessControl: {defaultAction: deny}
        httpPipeline: {handlers: []}
        apiSpec: {}
        features: [{name: PubSub.Routing, enabled: true}]
        workflow: {activityDispatchMode: pull}
    """).load()
    [note] = app.notes
    for key in ("accessControl", "apiSpec", "PubSub.Routing", "DispatchMode"):
        assert key in note
    assert (app.warnings, app.state_store, app.components) == ([], None, [])


def test_limits_and_retention_are_normalised(files):
    app = files.config("""
        workflow:
          maxConcurrentWorkflowInvocations: "100"
          maxConcurrentActivityInvocations: -1
          globalMaxConcurrentWorkflowInvocations: 0
          globalMaxConcurrentActivityInvocations: 1e3
          activityConcurrencyLimits:
          - {name: Mail, maxConcurrent: 5}
          - {name: Mail, maxConcurrent: 7}
          - {name: Free, maxConcurrent: 0}
          - {name: Pulled, dispatchMode: pull}
          stateRetentionPolicy: {anyTerminal: 1h, completed: 0s}
    """).load()
    flow = app.configuration.workflow
    assert (flow.max_concurrent_workflows, flow.max_concurrent_activities) == (100, None)
    assert flow.global_max_concurrent_workflows is None
    assert flow.global_max_concurrent_activities == 1000
    assert (flow.workflow_limits, flow.activity_limits) == ({}, {"Mail": 7})
    assert flow.retention == {"completed": 0, "failed": 3600, "terminated": 3600}
    assert "[3] limits nothing" in app.warnings[0]


@pytest.mark.parametrize(
    ("limit", "both", "fast"),
    [
        ("maxConcurrentActivityInvocations: 2", False, True),
        ("globalMaxConcurrentActivityInvocations: 2", False, False),
        ("workflowConcurrencyLimits: [{name: a, maxConcurrent: 2}]", False, False),
        ("globalMaxConcurrentActivityInvocations: 2", True, True),
    ],
)
def test_global_limits_switch_the_fast_path_off(files, limit, both, fast):
    files.config(f"""
        features:
        - {{name: WorkflowsFastPath, enabled: true}}
        - {{name: WorkflowsFastPathWithLimits, enabled: {both}}}
        workflow: {{{limit}}}
    """)
    assert files.load().configuration.fast_path is fast


def test_policies_that_do_nothing_are_pointed_out(files):
    app = files.config("workflow: {activityPolicies: [{name: a}], activitiesPerWorker: 4}").load()
    assert "activityPolicies[0] sets nothing" in app.warnings[0]
    assert "until an entry of activityPolicies has a timeout" in app.warnings[1]


def test_later_files_merge_mappings_and_replace_lists(files):
    files.config("""
        features: [{name: WorkflowHistorySigning, enabled: true}]
        workflow: {maxConcurrentWorkflowInvocations: 1, maxConcurrentActivityInvocations: 2}
    """).config("""
        features:
        - {name: WorkflowsFastPath, enabled: false}
        - {name: WorkflowsFastPath, enabled: "true"}
        workflow: {maxConcurrentActivityInvocations: 3}
    """).config("")
    configuration = files.load().configuration
    assert configuration.enabled_features() == ["WorkflowsFastPath"]
    flow = configuration.workflow
    assert (flow.max_concurrent_workflows, flow.max_concurrent_activities) == (1, 3)


def test_variables_are_expanded_and_an_unset_one_is_pointed_out(files):
    files.environ = {"A": "4", "KEEP": "2h"}
    app = files.config("""
        workflow:  # costs $MONEY
          maxConcurrentWorkflowInvocations: $A
          maxConcurrentActivityInvocations: ${UNSET}
          stateRetentionPolicy: {failed: ${KEEP}}
    """).load()
    flow = app.configuration.workflow
    assert (flow.max_concurrent_workflows, flow.retention) == (4, {"failed": 7200})
    [warning] = app.warnings
    assert ":7: the environment variable UNSET" in warning


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("workflow: {maxConcurentWorkflowInvocations: 1}", "mean maxConcurrentWorkflowInvoc"),
        ("workflow: {stateRetentionPolicy: {complete: 1h}}", "Did you mean completed?"),
        ("workflow: {activityConcurrencyLimits: [{maxConcurrency: 1}]}", "mean maxConcurrent?"),
        ("workflow: {payloadOffload: {sweeper: {intervall: 1h}}}", "Did you mean interval?"),
        ("workflow: {onReplayError: retry}", "Write 'stall' or 'fail'"),
        ("workflow: {activitiesPerWorker: 0}", "Write 1 or more"),
        ("workflow: {activityPolicies: {name: a}}", "must be a list"),
        ("workflow: {activityPolicies: [{timeout: 1s}]}", "name is missing"),
        ("workflow: {activityPolicies: [{name: a, timeout: 0s}]}", "not above zero"),
        ("workflow: {activityPolicies: [{name: a, timeout: 30}]}", "30s"),
        ("workflow: {activityPolicies: [{name: a, timeOut: 1s}]}", "Did you mean timeout?"),
        ("workflow: {activityPolicies: [{name: a, maxDeliveries: -1}]}", "Write 1 or more"),
        ("workflow: {activityPolicies: [{name: a, onMissing: true}]}", "Write 'stall' or 'fail'"),
        ("workflow: {activityPolicies: [{name: a, priority: 0}]}", "Write 1, which goes first"),
        ("workflow: {activityPolicies: [{name: a, rateLimit: {count: 0}}]}", "Write 1 or more"),
        (
            "workflow: {activityPolicies: [{name: a, rateLimit: {count: 23, per: 24h}}]}",
            "23 per 24h is less than one an hour",
        ),
        ("workflow: {workflowPolicies: [{name: a, idReuse: no}]}", "Write 'allow' or 'reject'"),
        ("workflow: {workflowPolicies: [{name: a, maxRuning: 1}]}", "Did you mean maxRunning?"),
        ("workflow: {maxRunning: 5}", "Put it in an entry of workflowPolicies"),
        ("workflow: {onMissing: stall}", "Put it in an entry of activityPolicies"),
        ("activityPolicies: []", "Put it under spec.workflow"),
        ("workflow: {zzz: 1}", "Use one of maxConcurrent"),
        ("workflows: {}", "Did you mean workflow?"),
        ("feature: []", "Did you mean features?"),
        ("stateRetentionPolicy: {}", "Put it under spec.workflow"),
        ("features: [{name: workflowsfastpath, enabled: true}]", "mean WorkflowsFastPath?"),
        ("features: [{name: WorkflowFastPath, enabled: true}]", "mean WorkflowsFastPath?"),
        ("features: [{name: WorkflowsFastPath, enable: true}]", "Did you mean enabled?"),
        ("features: [{name: WorkflowsFastPath, enabled: ture}]", "neither true nor false"),
        ("features: {WorkflowsFastPath: true}", "must be a list"),
        ("workflow: {stateRetentionPolicy: {failed: 7d}}", "168h"),
        ("workflow: {stateRetentionPolicy: {failed: -1h}}", "is negative"),
        ("workflow: {maxConcurrentWorkflowInvocations: 1.5}", "not a whole number"),
        ("workflow: {maxConcurrentWorkflowInvocations: 1.000}", "not a whole number"),
        ("workflow: {maxConcurrentWorkflowInvocations: 010}", "octal"),
        ("workflow: {maxConcurrentWorkflowInvocations: true}", "not a number"),
        ("workflow: {maxConcurrentWorkflowInvocations: 3000000000}", "out of range"),
        ("workflow: {historySize: {warnRatio: 80}}", "less than or equal to 1"),
        ("workflow: {historySize: {suggestRatio: 0.9}}", "above warnRatio"),
        ("workflow: {payloadOffload: {threshold: 1MB}}", "not a size"),
        ("features: [{name: WorkflowPayloadOffload, enabled: true}]", "nowhere to go"),
        ("workflow: {payloadOffload: {threshold: 1023}}", "below 1Ki"),
        ("workflow: {payloadOffload: {maxDispatchSize: 2Gi}}", "under 2Gi"),
        ("workflow: {payloadOffload: {keyPrefix: a/../b}}", "cannot start a key"),
        ("workflow: {payloadOffload: {keyPrefix: a/}}", "cannot start a key"),
        (f"workflow: {{payloadOffload: {{keyPrefix: {'a' * 101}}}}}", "cannot start a key"),
        ("workflow: {payloadOffload: {sweeper: {gracePeriod: 0s}}}", "not above zero"),
        ("workflow: {payloadOffload: {crypto: {component: a, keyName: ../b}}}", "not a file with"),
        ("httpPipeline: {handlers: [{name: a, type: middleware.http.oauth2}]}", "no middleware"),
        ("api: {deny: []}", "Did you mean denied?"),
        ("api: {denied: [{name: workflows, version: v1}]}", "protocol is missing"),
        ("api: {denied: [{name: workflow, version: v1, protocol: grpc}]}", "mean workflows?"),
        ("api: {denied: [{name: workflows/x, version: v1.0, protocol: http}]}", "some routes"),
        ("secrets: {scopes: [{storeName: a, defaultAccess: no}]}", "'allow' or 'deny'"),
        ("metrics: {rules: [{name: a, labels: [{name: b, regex: {x: (}}]}]}", "regular expr"),
    ],
)
def test_refusals_name_the_line_and_the_remedy(files, spec, message):
    [line] = files.config(spec).refusal().splitlines()
    assert line.startswith("config0.yaml:5: ")
    assert message in line


def test_every_problem_is_reported_at_once(files):
    files.config("""
        features: [{name: WorkflowHistorySignin, enabled: true}]
        workflow:
          maxConcurrent: 1
          stateRetentionPolicy: {failed: 1d}
    """).store(kind="state.mongodb")
    assert [line.split(": ")[0] for line in files.refusal().splitlines()] == [
        *("config0.yaml:5", "config0.yaml:7", "config0.yaml:8", "resources/store.yaml:5"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: configuration\nspec: {}", "Did you mean Configuration?"),
        ("kind: Configuration\nworkflow: {}", "Put it under spec"),
        ("kind: Component\nspec: {type: state.redis}", "--resources-path"),
        ("just words", "must be a mapping"),
        ("metadata: {name: a}\nspec:\n---\nmetadata: {name: b}\nspec:", "a sidecar has only one"),
    ],
)
def test_a_config_file_that_is_something_else(files, text, message):
    assert message in files.config_file(text).refusal()


def test_history_ratios_stalled_retention_and_offload_without_its_gate(files):
    app = files.config("""
        workflow:
          historySize: {warnRatio: "0.9"}
          stateRetentionPolicy: {stalled: 1h}
          payloadOffload: {component: blobs}
    """).load()
    flow, [warning] = app.configuration.workflow, app.warnings
    assert (flow.suggest_ratio, flow.warn_ratio, flow.retention) == (0.5, 0.9, {"stalled": 3600})
    assert app.configuration.offload is None
    assert "config0.yaml:8: nothing is offloaded" in warning


def test_metrics_wins_over_metric_field_by_field(files):
    files.config("""
        metric: {enabled: false, latencyDistributionBuckets: [1, 2]}
        metrics:
          enabled: true
          workflow: {latencyDistributionBuckets: [1, 60], latencyDistributionUnits: 1s}
    """)
    metrics = files.load().configuration.metrics
    assert (metrics.enabled, metrics.relabel) == (True, None)
    assert (metrics.latency_buckets, metrics.workflow_buckets) == ((1, 2), (1000, 60000))


def test_rules_rewrite_one_label_of_one_metric(files):
    files.config(r"""
        metric:
          enabled: false
          rules:
          - name: dapr_runtime_workflow_execution_count
            labels:
            - {name: workflow_name, regex: {'$1\n': '(order)-\d+\z'}}
            - {name: status, regex: {any: '.*'}}
    """)
    metrics = files.load().configuration.metrics
    name = "dapr_runtime_workflow_execution_count"
    assert not metrics.enabled
    assert metrics.relabel(name, "workflow_name", "an order-12") == r"an order\n"
    assert metrics.relabel(name, "status", "failed") == "any"
    assert metrics.relabel("dapr_other", "workflow_name", "order-12") == "order-12"


def test_api_rules_apply_to_their_own_protocol(files):
    app = files.config("""
        api:
          allowed:
          - {name: workflows, version: v1.0-beta1, protocol: HTTP}
          - {name: metadata, version: v1, protocol: http}
          denied:
          - {name: metadata, version: v1.0, protocol: http}
          - {name: workflows, version: v1alpha1, protocol: grpc}
    """).load()
    allows = app.configuration.api.allows
    assert allows("workflows", "v1beta1", "http")
    assert allows("workflows", "v1.0-beta1", "http")
    assert not allows("workflows", "v1.0", "http")
    assert not allows("metadata", "v1", "http")
    assert allows("healthz", "v1", "http")
    assert allows("metadata", "v1", "grpc")
    assert allows("workflows", "v1beta1", "grpc")
    assert not allows("workflows", "v1alpha1", "grpc")
    assert "task hub" in app.warnings[0]


def test_the_models_take_typed_dictionaries():
    spec = {"workflow": {"maxConcurrentWorkflowInvocations": 3}}
    assert Configuration.model_validate({"spec": spec}).workflow.max_concurrent_workflows == 3
    component = Component.model_validate(
        {"spec": {"type": "state.redis", "metadata": [{"name": "a", "value": False}]}}
    )
    assert component.spec.metadata[0].value == "false"
    with pytest.raises(ValidationError, match="maxConcurrent"):
        Configuration.model_validate({"spec": {"workflow": {"maxConcurrent": 3}}})


@pytest.mark.parametrize("model", [Configuration, Component])
def test_every_field_is_described_in_the_schema(model):
    schema = model.model_json_schema()
    for part in (schema, *schema["$defs"].values()):
        for key, field in part["properties"].items():
            shared = schema["$defs"].get(field.get("$ref", "").rpartition("/")[2], {})
            assert (shared | field).get("description"), key
