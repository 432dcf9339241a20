from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.manifests import ManifestError
from perdure.manifests.delivered import read_configuration
from perdure_operator.catalog import Catalog
from perdure_operator.reconcile import status as statuses
from perdure_operator.reconcile.status import grouped, last_good, notices, status_of
from tests.support.delivery import component

FAST, WITH_LIMITS = "WorkflowsFastPath", "WorkflowsFastPathWithLimits"
LIMITED = {"globalMaxConcurrentActivityInvocations": 100}
OFFLOAD = {"payloadOffload": {"component": "blobs"}, "stateRetentionPolicy": {"failed": "1h"}}
BUCKET = component("shop", "blobs", "bindings.aws.s3", {"bucket": "b"}, marked=False)
KEYED = {"redisHost": "redis:6379", "primaryEncryptionKey": ("keys", "now")}


def configuration(*gates, generation=1, **spec):
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Configuration",
        "metadata": {"namespace": "shop", "name": "app", "uid": "u", "generation": generation},
        "spec": {"features": [{"name": gate, "enabled": True} for gate in gates], **spec},
    }


def status(resource, pods=None, components=(), schedulers=3, now="then"):
    mine = grouped((pod, frozenset(gates)) for pod, gates in (pods or {}).items())
    return status_of(resource, resource, components, {"a": mine}, schedulers, now)


@pytest.mark.parametrize(
    ("gates", "workflow", "pods", "state", "reason", "to_restart"),
    [
        ([], {}, {}, "Off", "NotEnabled", []),
        ([FAST], {}, {}, "On", "Enabled", []),
        ([FAST], {"maxConcurrentActivityInvocations": 5}, {"p": [FAST]}, "On", "Enabled", []),
        ([FAST], LIMITED, {"p": [FAST]}, "Off", "LimitsConfigured", []),
        ([FAST, WITH_LIMITS], LIMITED, {}, "On", "Enabled", []),
        ([FAST, WITH_LIMITS], LIMITED, {"p": [FAST]}, "Off", "RestartNeeded", ["p"]),
        ([FAST], {}, {"p": [], "q": [FAST]}, "Mixed", "RestartNeeded", ["p"]),
        ([], {}, {"p": [FAST]}, "On", "RestartNeeded", ["p"]),
        (["ActorStateTTL"], {}, {"p": ["HotReload"]}, "Off", "NotEnabled", []),
    ],
)
def test_the_fast_path_is_what_sidecars_run(gates, workflow, pods, state, reason, to_restart):
    said = status(configuration(*gates, workflow=workflow), pods)
    assert (said["fastPath"]["state"], said["fastPath"]["reason"]) == (state, reason)
    assert said["sidecars"]["podsToRestart"] == to_restart


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 1000), st.integers(1, 9))
def test_shares_add_up_to_the_effective_limit(limit, schedulers):
    workflow = {"workflowConcurrencyLimits": [{"name": "Order", "maxConcurrent": limit}]}
    (said,) = status(configuration(workflow=workflow), schedulers=schedulers)["limits"]
    assert limit - schedulers < said["share"] * said["shares"] == said["effective"] <= limit
    assert said["share"] >= 1


def test_policies_are_shown_in_the_order_in_which_they_match():
    policies = {
        "workflowPolicies": [{"name": "order", "maxRunning": 9, "retention": {"failed": "1h"}}],
        "activityPolicies": [{"name": "charge*", "rateLimit": {"count": 5}, "priority": 1}],
    }
    assert status(configuration(workflow=policies))["policies"] == [
        {"kind": "workflow", "name": "order", "settings": "maxRunning 9, retention (failed 1h)"},
        {"kind": "activity", "name": "charge*", "settings": "rateLimit 5 per 1s, priority 1"},
    ]


def test_retention_falls_back_to_any_terminal_and_then_to_forever():
    def retention(**policy):
        return status(configuration(workflow={"stateRetentionPolicy": policy}))["retention"]

    assert list(retention(anyTerminal="9h", failed="0s").values()) == ["9h", "0s", "9h"]
    assert list(retention(completed="1m").values()) == ["1m", "forever", "forever"]
    assert retention(anyTerminal="9h", stalled="2h")["stalled"] == "2h"


def test_references_must_exist_and_be_of_the_right_type():
    resource = configuration(
        secrets={"scopes": [{"storeName": "kubernetes"}, {"storeName": "vault"}]},
        workflow={"payloadOffload": {"component": "blobs"}},
    )
    bus = component("shop", "blobs", "pubsub.redis")
    missing, wrong = status(resource, components=[bus])["unresolvedReferences"]
    assert "spec.secrets.scopes[1].storeName: this namespace has no Component 'vault'" in missing
    assert "Name one of type state.* or bindings.*" in wrong
    right = [BUCKET, component("shop", "vault", "secretstores.local.env")]
    assert "unresolvedReferences" not in status(resource, components=right)


@pytest.mark.parametrize(
    ("kind", "settings", "told"),
    [
        (None, {}, "this namespace has no Component 'blobs'"),
        ("pubsub.redis", {}, "cannot hold payloads"),
        ("bindings.aws.s3", {}, "Component shop/blobs: bindings.aws.s3 needs bucket"),
        ("bindings.aws.s3", {"bucket": "b"}, "'state' is encrypted and the offload target 'blobs'"),
        ("state.in-memory", {}, "keeps payloads in memory"),
        ("state.sqlite", {"connectionString": "/data/a.db"}, "other pods would miss"),
    ],
)
def test_an_unusable_offload_target_is_refused(kind, settings, told):
    components = [component("shop", settings=KEYED)]
    components += [component("shop", "blobs", kind, settings, marked=False)] if kind else []
    said = status(configuration("WorkflowPayloadOffload", workflow=OFFLOAD), components=components)
    accepted, resolved, _ = said["conditions"]
    assert (accepted["status"], resolved["status"]) == ("False", "False")
    assert told in accepted["message"]
    assert told in " ".join(said["problems"])


def test_an_offload_target_that_only_some_apps_could_use_is_accepted_with_a_warning():
    components = [
        BUCKET,
        component("shop", "sealed", settings=KEYED, scopes=["billing"]),
        component("shop", "plain", settings={"redisHost": "redis:6379"}, scopes=["orders"]),
    ]
    said = status(configuration("WorkflowPayloadOffload", workflow=OFFLOAD), components=components)
    assert said["conditions"][0]["status"] == "True"
    [warning] = said["warnings"]
    assert warning.startswith("some apps cannot start on this: the state store 'sealed'")


def test_a_pod_on_two_replicas_counts_once_and_long_lists_are_cut():
    many = [(f"pod-{number:04}", frozenset()) for number in range(statuses.MAX_PODS + 7)]
    resource, operators = configuration(FAST), {"a": grouped(many), "b": grouped(many[:1])}
    said = status_of(resource, resource, {}, operators, 3, "now")["sidecars"]
    assert said["running"] == said["needRestart"] == len(many)
    assert len(said["podsToRestart"]) == statuses.MAX_LISTED


def test_the_same_inputs_change_nothing_and_post_no_event():
    resource = configuration(FAST, workflow=LIMITED)
    first = status(resource)
    assert [notice.reason for notice in notices({}, first)] == ["Accepted", "FastPathOff"]
    second = status(resource | {"status": first}, now="later")
    assert second == first
    assert list(notices(first, second)) == []


def test_the_last_good_generation_is_read_back_from_the_status():
    good = configuration(FAST)
    broken = configuration("WorkflowFastPath", generation=2) | {"status": status(good)}
    assert last_good(broken) == good | {"status": broken["status"]}
    for unreadable in ("", "[]", "{}", '{"format": 2}'):
        assert last_good(broken | {"status": {"lastGood": unreadable}}) is None


KEYS = st.sampled_from(
    [
        "features",
        "workflow",
        "name",
        "enabled",
        "metrics",
        "api",
        "allowed",
        "secrets",
        "scopes",
        "stateRetentionPolicy",
        "failed",
        "activityConcurrencyLimits",
        "maxConcurrent",
        "payloadOffload",
        "httpPipeline",
        "handlers",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "1h", FAST, "\x1b"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.dictionaries(KEYS, ANY_JSON, max_size=3))
def test_a_spec_of_any_shape_is_either_served_or_refused(spec):
    """Under another project's CRD, nothing has checked it."""
    catalog, resource = Catalog(), configuration(**spec)
    catalog.put_configuration(resource)
    good = catalog.configuration("shop", "app")
    assert ("problems" in status_of(resource, good, {}, {}, 3, "now")) == (good is None)
    with nullcontext() if good else pytest.raises(ManifestError):
        read_configuration(resource)


def test_a_spec_that_is_nested_too_deeply_is_refused():
    nested = {}
    for _ in range(600):
        nested = {"deeper": nested}
    resource = configuration(tracing=nested)
    assert "Flatten it" in status_of(resource, None, {}, {}, 3, "now")["problems"][0]


def test_a_refused_version_is_never_the_last_good_one_nor_a_reason_to_restart():
    catalog, first = Catalog(), configuration(FAST)
    second = configuration("WorkflowPayloadOffload", generation=2, workflow=OFFLOAD)

    def said(written, gates):
        good, mine = catalog.configuration("shop", "app"), grouped([("p", frozenset(gates))])
        return status_of(written, good, catalog.components("shop"), {"a": mine}, 3, "now")

    catalog.put_configuration(first)
    catalog.put_configuration(second)
    catalog.restore_last_good(second)  # As the first release would have recorded it.
    for gates in [FAST], []:
        refused = said(second, gates)
        assert last_good(second | {"status": refused})["spec"] == first["spec"]
        assert refused["sidecars"] == {"running": 1, "needRestart": 0, "podsToRestart": []}
        assert "Restart" not in str([refused["conditions"], refused["fastPath"]])

    catalog.put_component(BUCKET)
    assert catalog.configuration("shop", "app") == second
    assert said(second, [FAST])["sidecars"]["podsToRestart"] == ["p"]
    catalog.remove_component("shop", "blobs")
    assert said(second, [FAST])["sidecars"]["podsToRestart"] == []
    catalog.put_configuration(misspelt := configuration("WorkflowFastPath", generation=3))
    assert said(misspelt, [FAST])["sidecars"]["podsToRestart"] == []
