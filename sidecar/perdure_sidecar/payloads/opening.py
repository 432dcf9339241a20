"""Opens the targets and keys that the app's Components describe.

The cryptography and object store libraries are imported only once something needs them.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.clock import Clock, SystemClock
from perdure.manifests import App, OffloadSettings, ResolvedComponent
from perdure.manifests.checks.blob_stores import KEY_DIRECTORY, TARGETS
from perdure.manifests.checks.offload import exposure
from perdure.manifests.problems import quoted
from perdure.manifests.schema.component import PRIMARY_KEY, SECONDARY_KEY, parse_key
from perdure.metrics import Registry
from perdure_sidecar.core.records import ENCRYPTED, Section, Snapshot, Write
from perdure_sidecar.payloads.protocol import BlobUnavailable, Cipher, Target
from perdure_sidecar.stores.checking import CheckedStore
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.opening import open_component
from perdure_sidecar.stores.protocol import Store, StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.renewable import RenewableStore

if TYPE_CHECKING:
    from perdure_sidecar.payloads.keys import KeyDirectory

log = logging.getLogger(__name__)

START_UP_TIMEOUT_SECONDS = 5.0
"""Seconds that a start waits for the target to open."""


def protect(store: Store, component: ResolvedComponent | None) -> Store:
    """The store, encrypted if its Component has keys. Raises `StoreUnusable` for a bad key."""
    if component is None:
        return store
    keys = {
        name: parse_key(component.metadata[name.lower()])
        for name in (PRIMARY_KEY, SECONDARY_KEY)
        if name.lower() in component.metadata
    }
    if not keys:
        return store
    if not (primary := keys.get(PRIMARY_KEY)) or not all(keys.values()):
        raise StoreUnusable(
            f"The Component {quoted(component.name)} cannot encrypt. Give it a {PRIMARY_KEY}, and "
            "write each key as 32, 48 or 64 hexadecimal digits."
        )
    from perdure_sidecar.payloads.encryption import AesCipher, EncryptedStore

    return EncryptedStore(store, AesCipher(primary, keys.get(SECONDARY_KEY)), SystemClock())


class ComponentBlobStores:
    """The `BlobStores` of a running sidecar, built from the app's Components.

    A target is opened when it is first asked for, and again if that failed. So one that is down
    delays only the workflows that need it.
    """

    def __init__(
        self, app: App, *, data_dir: Path, namespace: str, app_id: str, clock: Clock
    ) -> None:
        self._app = app
        self._data_dir = data_dir
        self._namespace = namespace
        self._app_id = app_id
        self._clock = clock
        self._openings: dict[str, asyncio.Task[Target]] = {}
        self._components = dict(app.blob_stores)
        self._stores: dict[str, RenewableStore] = {}
        self._keys: dict[str, KeyDirectory] = {}
        self._closed = False

    async def check(self, offload: OffloadSettings) -> None:
        """Raises `StoreUnusable` if somebody has to act. A target that is down may come back."""
        try:
            target = self._component(offload.component, TARGETS)
            if exposed := exposure(offload, self._app.state_store, target):
                raise StoreUnusable(". ".join(exposed))
            if offload.crypto:
                await self.cipher(*offload.crypto)
            async with asyncio.timeout(START_UP_TIMEOUT_SECONDS):
                await self._opened(target)
        except (StoreUnavailable, TimeoutError) as error:
            log.warning(
                "the offload target cannot be reached, and large payloads wait until it can: %s",
                str(error) or "it did not answer",
                extra={"component": offload.component},
            )
        except (BlobUnavailable, StoreUnusable) as error:
            raise StoreUnusable(
                f"Payloads cannot be offloaded to {quoted(offload.component)}: {error}"
            ) from None

    async def target(self, component: str) -> Target:
        try:
            return await self._opened(self._component(component, TARGETS))
        except (StoreUnavailable, StoreUnusable) as error:
            raise BlobUnavailable(
                f"The Component {quoted(component)} cannot be opened. {error}"
            ) from None

    async def cipher(self, component: str, key_name: str) -> Cipher:
        if component not in self._keys:
            path = self._component(component, (KEY_DIRECTORY,)).metadata["path"]
            from perdure_sidecar.payloads.keys import KeyDirectory

            self._keys[component] = KeyDirectory(component, Path(path.strip()))
        return await self._keys[component].cipher(key_name)

    def take_unused(
        self, latest: Mapping[str, ResolvedComponent | str]
    ) -> dict[str, ResolvedComponent]:
        """Takes the latest form of each Component not in use, and returns those in use."""
        offload = self._app.configuration.offload
        opened = [name for name, opening in self._openings.items() if not _failed(opening)]
        names = (*(offload.components if offload else ()), *opened, *self._keys)
        in_use = {n: c for n in names if isinstance(c := self._components[n], ResolvedComponent)}
        self._components = {**latest, **in_use}
        return in_use

    async def renew(self, component: ResolvedComponent) -> None:
        """Takes new credentials. Raises as `open_store` does, and then the earlier ones stay."""
        name = component.name
        if opening := self._openings.get(name):
            await asyncio.wait([opening])
        if name in self._stores:
            await self._stores[name].renew(component)
        elif not component.type.startswith("state."):
            # A bucket holds nothing that has to be closed, and opening one contacts nobody.
            renewed = asyncio.create_task(self._open(component))
            await renewed
            self._openings[name] = renewed
        self._components[name] = component

    async def close(self) -> None:
        self._closed = True
        openings, self._openings = list(self._openings.values()), {}
        for opening in openings:
            opening.cancel()
        outcomes = await asyncio.gather(*openings, return_exceptions=True)
        await asyncio.gather(*(o.close() for o in outcomes if not isinstance(o, BaseException)))

    def _component(self, name: str, types: Collection[str]) -> ResolvedComponent:
        component = self._components.get(name)
        if isinstance(component, str):
            raise BlobUnavailable(f"The Component {quoted(name)} cannot be used: {component}")
        if component is None or component.type not in types:
            raise BlobUnavailable(
                f"This app has no Component {quoted(name)} of the type that the payload was "
                "stored with. Put it back, with the app in its scopes."
            )
        return component

    async def _opened(self, component: ResolvedComponent) -> Target:
        """Callers share one attempt, which goes on if one of them gives up."""
        name = component.name
        if not self._closed:
            opening = self._openings.get(name)
            if opening is None or _failed(opening):
                opening = self._openings[name] = asyncio.create_task(self._open(component))
                opening.add_done_callback(_failed)  # Or asyncio logs an error that nobody saw.
            if not opening.done():
                await asyncio.wait([opening])
            if not self._closed:
                return opening.result()
        raise StoreUnavailable("The sidecar is stopping.")

    async def _open(self, component: ResolvedComponent) -> Target:
        if not component.type.startswith("state."):
            from perdure_sidecar.payloads.targets.opening import open_bucket

            return open_bucket(component.type, component.metadata)
        from perdure_sidecar.payloads.targets.state import StateTarget

        opened = self._stores[component.name] = await open_component(
            component,
            data_dir=self._data_dir,
            namespace=self._namespace,
            app_id=f"{self._app_id}.payloads",
        )
        # Its rows are no instances, so they stay out of the sidecar's count of unreadable ones.
        store = CheckedStore(opened, self._clock, Registry(), holds_workflows=False)
        return StateTarget(_DecryptionCheck(protect(store, component), component.name), self._clock)


def _failed(opening: asyncio.Task[Target]) -> bool:
    return opening.done() and (opening.cancelled() or opening.exception() is not None)


class _DecryptionCheck(ForwardingStore):
    """Tells a piece of a blob, which may begin with any byte, from one that is still encrypted.

    Without this a missing key would look like a corrupt payload, and fail its workflow for good.
    """

    def __init__(self, store: Store, component: str) -> None:
        super().__init__(store)
        self._component = component

    async def commit(self, write: Write) -> None:
        put = tuple((section, number, b"\0" + data) for section, number, data in write.put)
        await self._store.commit(replace(write, put=put))

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        if (snapshot := await self._store.load(instance_id, sections)) is None:
            return None
        entries = {
            section: {number: self._piece(data) for number, data in stored.items()}
            for section, stored in snapshot.entries.items()
        }
        return Snapshot(snapshot.summary, entries)

    def _piece(self, data: bytes) -> bytes:
        if data.startswith(ENCRYPTED):
            raise StoreUnavailable(
                f"No key of the Component {quoted(self._component)} decrypts the payload. Give it "
                f"the earlier key as {SECONDARY_KEY}, and restart the sidecar."
            )
        return data[1:]
