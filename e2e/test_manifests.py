"""The Configurations that Dapr's documentation teaches apply, and lose no field on the way."""

import pytest
import yaml

from e2e import manifests
from e2e.cluster import Namespace

SPECS = {
    "sidecar-limits": """
        workflow:
          maxConcurrentWorkflowInvocations: 40
          maxConcurrentActivityInvocations: 400
    """,
    "global-limits": """
        workflow:
          globalMaxConcurrentWorkflowInvocations: 30
          globalMaxConcurrentActivityInvocations: 90
    """,
    "limits-by-name": """
        workflow:
          globalMaxConcurrentActivityInvocations: 90
          activityConcurrencyLimits:
            - {name: PrintLabel, maxConcurrent: 4}
            - {name: ChargeCard, maxConcurrent: 12}
          workflowConcurrencyLimits:
            - {name: Checkout, maxConcurrent: 25}
    """,
    "fast-path": """
        features:
          - {name: WorkflowsFastPath, enabled: true}
    """,
    "offload": """
        features:
          - {name: WorkflowPayloadOffload, enabled: true}
        workflow:
          payloadOffload: {component: blobs, threshold: "128Ki", keyPrefix: "shop-payloads"}
    """,
    "retention": """
        workflow:
          stateRetentionPolicy: {anyTerminal: 360h, completed: 1m, failed: 720h, terminated: 0s}
    """,
}


@pytest.fixture(scope="module")
def namespace():
    return Namespace("manifests").create()


@pytest.mark.parametrize("name", SPECS)
def test_a_configuration_reads_back_whole(namespace, name):
    spec = yaml.safe_load(SPECS[name])

    namespace.apply(manifests.resource("dapr.io/v1alpha1", "Configuration", name, spec=spec))

    assert namespace.get(f"configuration/{name}")["spec"] == spec


def test_a_bad_value_is_refused_by_name(namespace):
    in_days = manifests.configuration("bad", stateRetentionPolicy={"completed": "7d"})

    with pytest.raises(AssertionError, match=r"spec\.workflow\.stateRetentionPolicy\.completed"):
        namespace.apply(in_days)


def test_a_misspelt_gate_is_refused_with_the_right_spelling(namespace):
    misspelt = [{"name": "WorkflowFastPath", "enabled": True}]

    with pytest.raises(AssertionError, match=r"denied the request: .*WorkflowsFastPath"):
        namespace.apply(manifests.configuration("misspelt", features=misspelt))

    assert "misspelt" not in namespace.kubectl("get", "configurations.dapr.io")


def test_a_misspelt_key_in_the_annotation_is_refused(namespace):
    namespace.apply(manifests.configuration("annotated"))

    with pytest.raises(AssertionError, match=r"annotation perdure\.io/workflow.*activityPolicy"):
        namespace.kubectl(
            "annotate", "configuration/annotated", "perdure.io/workflow=activityPolicy: []"
        )
