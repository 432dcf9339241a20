"""Chooses and opens the store that a state Component describes."""

import logging
import uuid
from collections.abc import Awaitable, Mapping
from pathlib import Path

from perdure.manifests import ResolvedComponent
from perdure.manifests.checks.state_store import VERSIONS
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import Store, StoreUnusable
from perdure_sidecar.stores.renewable import RenewableStore

log = logging.getLogger(__name__)


async def open_component(
    component: ResolvedComponent, *, data_dir: Path, namespace: str, app_id: str
) -> RenewableStore:
    """Raises as `open_store` does."""

    def opener(current: ResolvedComponent) -> Awaitable[Store]:
        return open_store(
            current.type,
            current.metadata,
            version=current.version,
            data_dir=data_dir,
            namespace=namespace,
            app_id=app_id,
        )

    return RenewableStore(await opener(component), opener)


async def open_store(
    kind: str | None,
    metadata: Mapping[str, str],
    *,
    version: str = "v1",
    data_dir: Path,
    namespace: str,
    app_id: str,
) -> Store:
    """`kind` is None for the embedded default. `metadata` has lower-case keys and no references.

    Raises `StoreUnusable` when somebody has to act, and `StoreUnavailable` when trying again may
    help. A driver is imported only if it is needed.
    """
    if kind is None:
        from perdure_sidecar.stores.sqlite import files, store

        return await store.SqliteStore.open(files.embedded(data_dir), namespace, app_id)

    if kind not in VERSIONS:
        raise StoreUnusable(
            f"Perdure cannot keep workflows in {kind!r}. Use one of {', '.join(VERSIONS)}."
        )
    settings = Metadata(kind, metadata)
    version = version.lower() or "v1"
    if version not in VERSIONS[kind]:
        raise settings.refusal(
            f"it has no version {version!r}. Set spec.version to {' or '.join(VERSIONS[kind])}."
        )

    if kind == "state.sqlite":
        from perdure_sidecar.stores.sqlite import files, store

        if location := files.from_metadata(settings):
            return await store.SqliteStore.open(location, namespace, app_id)
    elif kind == "state.postgresql":
        from perdure_sidecar.stores.postgres.settings import read as read_postgres
        from perdure_sidecar.stores.postgres.store import PostgresStore

        return await PostgresStore.open(read_postgres(settings, version), namespace, app_id)
    elif kind == "state.redis":
        from perdure_sidecar.stores.redis.settings import read as read_redis
        from perdure_sidecar.stores.redis.store import RedisStore

        return await RedisStore.open(read_redis(settings), namespace, app_id)

    log.warning(
        "workflow state is kept in memory and is not durable: it is lost when the sidecar stops. "
        "Use an SQLite file, PostgreSQL or Redis for anything but tests"
    )
    return MemoryStore(identity=str(uuid.uuid4()))
