"""OpenTelemetry traces, derived from what is committed."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from perdure.clock import SystemClock
from perdure.manifests import Configuration
from perdure_sidecar.core.instance import CommitWatcher
from perdure_sidecar.tracing.recorder import Recorder
from perdure_sidecar.tracing.settings import resolve


def sampling(configuration: Configuration, environ: Mapping[str, str]) -> float:
    """The share of new traces to record. Zero means that tracing is off."""
    settings = resolve(configuration.spec.tracing, environ)
    return settings.sampling if settings else 0.0


def start(
    configuration: Configuration,
    environ: Mapping[str, str],
    stack: AsyncExitStack,
    *,
    app_id: str,
    namespace: str,
) -> CommitWatcher | None:
    """None when tracing is off. `stack` flushes and stops the exporters."""
    if (settings := resolve(configuration.spec.tracing, environ)) is None:
        return None
    from perdure_sidecar.tracing.export import Export  # Only this imports OpenTelemetry.

    export = Export(settings, app_id=app_id, namespace=namespace)
    stack.push_async_callback(export.close)
    return Recorder(export.add, SystemClock().now).committed
