"""Applies changed credentials to a running sidecar, and reports other changes to its Components."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from perdure.manifests import App, ManifestError, ResolvedComponent, load_app
from perdure.manifests.problems import Findings, quoted
from perdure.manifests.source import files
from perdure_sidecar.options import Options
from perdure_sidecar.payloads.opening import ComponentBlobStores
from perdure_sidecar.reloading import POLL_INTERVAL, stamp_of
from perdure_sidecar.stores.credentials import same_but_for_credentials
from perdure_sidecar.stores.protocol import Store, StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.renewable import RenewableStore

log = logging.getLogger(__name__)

POLLS_PER_RETRY = 6


class ComponentSource(Protocol):
    """Where a sidecar's Components come from: `ComponentFiles`, or `OperatorLink` in a pod."""

    def stamp(self) -> object:
        """Is cheap, and differs whenever the manifests may have changed."""

    def load(self) -> App:
        """The app as a sidecar that started now would have it. Raises `ManifestError`."""

    def needs_restart_for(self, components: Sequence[str]) -> None:
        """Is told the names of the Components whose changes only a restart applies."""


class ComponentFiles:
    """The `ComponentSource` of a sidecar that reads its manifests from files."""

    def __init__(self, options: Options, environ: Mapping[str, str]) -> None:
        self._options = options
        self._environ = environ

    def stamp(self) -> object:
        return [stamp_of(file) for file in files.find(self._options.resource_paths, Findings())]

    def load(self, *, at_start: bool = False) -> App:
        """An invalid access policy stops a start. Later, it must not hold up new credentials."""
        options = self._options
        return load_app(
            options.config_files,
            options.resource_paths,
            app_id=options.app_id,
            namespace=options.namespace,
            environ=self._environ,
            beside_daprd=bool(options.daprd),
            despite_policies=not at_start,
        )

    def needs_restart_for(self, components: Sequence[str]) -> None:
        """The log is the only place to say so."""


class ComponentWatch:
    """Keeps the open stores' credentials current. The sidecar runs `run` in the background.

    A change that is invalid, or credentials that the server refuses, are logged once and tried
    again every few seconds. Meanwhile the sidecar goes on with what it has.
    """

    def __init__(
        self, source: ComponentSource, app: App, store: Store, blob_stores: ComponentBlobStores
    ) -> None:
        self._source = source
        self._store = store
        self._state_store = app.state_store
        self._blob_stores = blob_stores
        self._secret_files = app.secret_files
        self._outdated: list[str] = []
        self._problems: list[str] = []

    async def run(self) -> None:
        last, applied, polls = self._stamp(), None, 0
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            previous, last, polls = last, self._stamp(), polls + 1
            retry = self._problems and polls >= POLLS_PER_RETRY
            # A file that is still being written may be valid, and hold half of a password.
            if last == previous and (last != applied or retry):
                applied, polls = last, 0
                earlier, self._problems = self._problems, []
                await self._reload()
                for problem in self._problems:
                    if problem not in earlier:
                        log.error("%s", problem)

    def _stamp(self) -> object:
        return self._source.stamp(), [stamp_of(file) for file in self._secret_files]

    async def _reload(self) -> None:
        outdated: list[str] = []
        try:
            latest = self._source.load()
            self._secret_files = latest.secret_files
            outdated = await self._apply(latest)
        except (ManifestError, StoreUnusable) as error:
            # No sidecar could start on these, so they are no reason to restart.
            self._problems.append(f"the changed Components are refused, and the last stay: {error}")
        except Exception as error:
            self._problems.append(f"the changed Components were not applied: {error!r}")
        if outdated != self._outdated:
            self._outdated = outdated
            self._source.needs_restart_for(outdated)
            for name in outdated:
                log.warning(
                    "the Component %s has changed: restart to apply that. Until then it takes no "
                    "new credentials",
                    quoted(name),
                )

    async def _apply(self, latest: App) -> list[str]:
        """Returns the names of the Components that differ in more than their credentials."""
        outdated = set()
        running, wanted = self._state_store, latest.state_store
        if running and wanted:
            if not await self._renewed(running, wanted, self._renew_state_store):
                outdated.add(running.name)
        elif running and latest.access_policies.invalid:
            pass  # It may share a file that cannot be read, which has been reported.
        elif either := running or wanted:
            outdated.add(either.name)
        for name, running in self._blob_stores.take_unused(latest.blob_stores).items():
            target = latest.blob_stores.get(name)
            # One that has gone or is broken would be no better after a restart.
            if isinstance(target, ResolvedComponent) and not await self._renewed(
                running, target, self._blob_stores.renew
            ):
                outdated.add(name)
        return sorted(outdated)

    async def _renewed(
        self,
        running: ResolvedComponent,
        wanted: ResolvedComponent,
        renew: Callable[[ResolvedComponent], Awaitable[None]],
    ) -> bool:
        """False if that takes a restart. A failure is noted as a problem."""
        if not same_but_for_credentials(running, wanted):
            return False
        if running.metadata != wanted.metadata:
            name = quoted(wanted.name)
            try:
                await renew(wanted)
            except (StoreUnavailable, StoreUnusable) as error:
                self._problems.append(
                    f"the new credentials of the Component {name} do not work yet, so the earlier "
                    f"ones stay. {error}"
                )
            else:
                log.info("took the new credentials of the Component %s", name)
        return True

    async def _renew_state_store(self, component: ResolvedComponent) -> None:
        assert isinstance(self._store, RenewableStore)
        await self._store.renew(component)
        self._state_store = component
