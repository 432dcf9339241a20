"""The places that hold offloaded payloads."""

from perdure_sidecar.payloads.targets.opening import BUCKET_KINDS, open_bucket

__all__ = ["BUCKET_KINDS", "open_bucket"]
