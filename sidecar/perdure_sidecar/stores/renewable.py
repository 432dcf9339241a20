"""A store whose credentials can change while it is in use."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from perdure.manifests import ResolvedComponent
from perdure.tasks import Tasks
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.protocol import Store, StoreUnusable

OVERLAP_SECONDS = 5.0
"""How long the connections that were made with the earlier credentials may finish their calls."""

Opener: TypeAlias = Callable[[ResolvedComponent], Awaitable[Store]]


class RenewableStore(ForwardingStore):
    """Passes calls to the store as it was last opened. `ComponentWatch` has it opened again.

    The earlier connections serve until the new credentials are known to work, so it does not matter
    whether the server or the sidecar gets those first.
    """

    def __init__(self, store: Store, opener: Opener) -> None:
        super().__init__(store)
        self._opener = opener
        self._tasks = Tasks()
        self._retiring: list[Store] = []

    async def renew(self, component: ResolvedComponent) -> None:
        """Raises as `open_store` does, and then nothing has changed."""
        renewed = await self._opener(component)
        if renewed.identity != self.identity:
            await renewed.close()
            raise StoreUnusable(
                "They lead to other data than this sidecar is using. Give the new user the same "
                "database and schema as the old one."
            )
        self._retiring.append(self._store)
        self._store = renewed
        self._tasks.spawn(self._retire_oldest(), "close the earlier connections")

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(store.close() for store in (*self._retiring, self._store)))

    async def _retire_oldest(self) -> None:
        await asyncio.sleep(OVERLAP_SECONDS)
        await self._retiring.pop(0).close()
