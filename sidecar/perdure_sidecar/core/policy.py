"""The settings that decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from perdure_sidecar.core.records import Status


@dataclass(frozen=True, slots=True)
class Policy:
    app_id: str
    namespace: str = "default"
    max_body_size: int = 4 << 20
    """Bytes. Zero or less turns the size stall off."""
    retention: Mapping[Status, float] = field(default_factory=dict)
    """Seconds to keep an instance that ends in each status. One not listed is kept for ever."""
    trace_sampling: float = 0.0
    """The share of new traces to record. Zero means that tracing is off."""
