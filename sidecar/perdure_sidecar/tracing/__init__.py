"""OpenTelemetry traces, derived from what is committed."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from perdure.manifests import Configuration
from perdure_sidecar.core.instance import CommitWatcher


def sampling(configuration: Configuration, environ: Mapping[str, str]) -> float:
    """The share of new traces to record. Zero means that tracing is off."""
    return 0.0


def start(
    configuration: Configuration,
    environ: Mapping[str, str],
    stack: AsyncExitStack,
    *,
    app_id: str,
    namespace: str,
) -> CommitWatcher | None:
    """None when tracing is off. `stack` flushes and stops the exporters."""
    return None
