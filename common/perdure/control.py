"""What the operator and a scheduler agree on, beyond the messages of `control.proto`."""

from perdure.transport.identity import SCHEDULER, Identity

OPERATOR = Identity(SCHEDULER.namespace, "operator")

CERTIFICATES = "control.Certificates"
"""Takes nothing, and returns `Certificates`."""
NAMESPACES = "control.Namespaces"
"""Takes nothing, and returns the `Namespaces` that have jobs."""
FORGET = "control.Forget"
"""Takes `Namespaces`, and returns those of them whose keys were deleted."""
