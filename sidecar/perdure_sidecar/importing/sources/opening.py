"""Chooses and opens the source that a state Component describes."""

from perdure.manifests import ResolvedComponent
from perdure.manifests.problems import quoted
from perdure_sidecar.importing.sources.protocol import Source
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import StoreUnusable


async def open_source(component: ResolvedComponent) -> Source:
    """Raises as a `Source` does. A driver is imported only if it is needed."""
    metadata = Metadata(component.type, component.metadata)
    if component.type == "state.postgresql":
        from perdure_sidecar.importing.sources.postgres import PostgresSource

        return await PostgresSource.open(metadata, component.version.lower() or "v1")
    if component.type == "state.redis":
        from perdure_sidecar.importing.sources.redis import RedisSource

        return RedisSource(metadata)
    if component.type == "state.sqlite":
        from perdure_sidecar.importing.sources.sqlite import SqliteSource

        return await SqliteSource.open(metadata)
    raise StoreUnusable(
        f"Nothing can be imported from the Component {quoted(component.name)}, of type "
        f"{component.type}. Use Dapr's actor state store, in SQLite, PostgreSQL or Redis."
    )
