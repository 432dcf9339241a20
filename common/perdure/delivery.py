"""What a sidecar and the operator agree on, beyond the messages of `operator.proto`."""

from perdure.wire import operator_pb2 as wire

SERVICE = "perdure.operator.Delivery"
METHOD = "Follow"
PODS_METHOD = "ListPodsWithoutPerdure"

HEARTBEAT_PERIOD = 3.0
"""Seconds between updates at most."""
SILENCE_LIMIT = 12.0
"""Seconds without an update after which a sidecar calls again."""
MAX_UPDATE_BYTES = 4 << 20
MAX_POLICY_BYTES = 1 << 20
"""An update may hold this much more, in an app's WorkflowAccessPolicies."""


def why_import_waits(pods: wire.Pods) -> str:
    rest = pods.count - len(pods.names)
    named = ", ".join(pods.names) + (f" and {rest} more" if rest > 0 else "")
    return (
        f"The import from Dapr waits until every pod of the app that lacks Perdure has gone: "
        f"{named}. A rolling update does not remove them all, because this pod is not ready. Give "
        "the Deployment `strategy: Recreate`, or scale those pods' controller to zero."
    )
