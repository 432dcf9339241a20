"""What a sidecar and the operator agree on, beyond the messages of `operator.proto`."""

SERVICE = "perdure.operator.Delivery"
METHOD = "Follow"

HEARTBEAT_PERIOD = 3.0
"""Seconds between updates at most."""
SILENCE_LIMIT = 12.0
"""Seconds without an update after which a sidecar calls again."""
MAX_UPDATE_BYTES = 4 << 20
