"""What the operator, which writes a pod's preStop hooks, and the sidecar have to agree on."""

SECONDS_VARIABLE = "PERDURE_DRAIN_SECONDS"
"""A variable and not a flag, because an older sidecar's image would refuse the flag."""
SOCKET_NAME = "drain.sock"
WAIT_PATH = "/perdure/pre-stop"
