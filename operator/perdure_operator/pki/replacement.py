"""Replaces the two authorities when their Secret is annotated, one step at a time.

Every replica runs this, with no leader. The step is in the Secret, and a write names the version
that its evidence was gathered for, so a step is taken once whoever takes it. Each replica knows
only its own sidecars, and reports them in a ConfigMap, which also shows the progress.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from perdure.clock import Clock
from perdure.instants import SECOND
from perdure.metrics import Registry
from perdure.units import TRUE
from perdure_operator import annotations, pods
from perdure_operator.catalog import Catalog
from perdure_operator.kube import (
    CONFIG_MAPS,
    PODS,
    SECRETS,
    Conflict,
    Kube,
    KubeError,
    NotFound,
    Object,
    path_of,
)
from perdure_operator.pki.evidence import etcd_lag, scheduler_lag, unready_members
from perdure_operator.pki.keeper import Pki
from perdure_operator.pki.schedulers import Schedulers
from perdure_operator.pki.stored import CA_SECRET, Authorities, DamagedAuthority, Step, data_of
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

REQUEST = "perdure.io/replace"
FORCE = "force"
"""As the annotation's value, it means not to wait for sidecars."""
PROGRESS = "perdure-ca-replacement"
"""The ConfigMap."""

PERIOD = 2.0
_MAX_NAMED = 20
_UID_LENGTH = 13
"""Enough to tell pods apart, and short enough for 50,000 of them to fit in the ConfigMap."""
_TITLES = {
    Step.TRUSTING: "Step 1 of 3: every part learns to trust the new authority beside the old.",
    Step.SIGNING: "Step 2 of 3: every part gets a certificate from the new authority.",
    Step.RETIRING: "Step 3 of 3: every part stops trusting the old authority.",
}


class Replacement:
    """Takes a replacement to its next step once every part has been seen to take the present one.

    It never goes on because time has passed. `installed` gives, by pod UID, the generation that
    each sidecar on this replica says it has installed, or None for one that is too old to say.
    """

    def __init__(
        self,
        kube: Kube,
        pki: Pki,
        catalog: Catalog,
        installed: Callable[[], Mapping[str, str | None]],
        settings: OperatorSettings,
        clock: Clock,
        registry: Registry,
    ) -> None:
        self._kube, self._pki, self._catalog, self._installed = kube, pki, catalog, installed
        self._settings, self._clock, self._namespace = settings, clock, settings.namespace
        self._schedulers = Schedulers(pki, settings)
        self._shown: str | None = None
        self._waiting = registry.gauge(
            "perdure_operator_authority_waiting",
            "Number of pods and other parts that a replacement of the certificate authority is "
            "waiting for.",
        )
        self._waiting.set(0)

    async def run(self) -> None:
        await self._catalog.synced()
        last_failure = ""
        while True:
            began, failure = self._clock.monotonic(), ""
            try:
                await self.check()
            except (KubeError, DamagedAuthority) as error:
                if (failure := str(error)) != last_failure:
                    log.warning("cannot check on the authority's replacement: %s", failure)
            last_failure = failure
            # A check lists every pod, which is work for the API server in a large cluster.
            await asyncio.sleep(PERIOD + min(2 * (self._clock.monotonic() - began), 30))

    async def check(self) -> None:
        """Looks once, and takes at most one step."""
        if (secret := await self._kube.get(SECRETS, self._namespace, CA_SECRET)) is None:
            return  # `Pki` puts it back.
        stored = Authorities.read(secret, self._now())
        request = annotations.annotations_of(secret, REQUEST).get("", "").lower()
        if stored.step is None and request not in (*TRUE, FORCE):
            await self._show_idle(stored, request)
            return
        if stored.step:
            waiting = await self._waiting_for(stored, request != FORCE)
            self._waiting.set(len(waiting))
            lines = [f"- {line}." for line in waiting[:_MAX_NAMED]]
            lines += [f"- And {rest} more."] if (rest := len(waiting) - _MAX_NAMED) > 0 else []
            await self._show("\n".join([_TITLES[stored.step], *lines]))
            if waiting:
                return
        following = stored.advanced(self._now())
        if following.step is None:
            secret["metadata"].get("annotations", {}).pop(REQUEST, None)
        with suppress(Conflict):  # Another replica was first.
            changed = secret | {"data": data_of(following.files())}
            await self._kube.replace(SECRETS, self._namespace, CA_SECRET, changed)
            log.info("replacing the authority", extra={"step": following.step or "done"})

    async def _waiting_for(self, wanted: Authorities, with_sidecars: bool) -> list[str]:
        if problems := await self._pki.refresh():
            return [f"The operator cannot write {problem}" for problem in problems]
        if self._pki.generation != wanted.generation:
            return ["The next step has begun"]
        reports = await self._exchange_reports(wanted.generation)
        # A replica that is behind could still hand out the step before.
        if behind := [name for name, report in reports.items() if report is None]:
            return [f"The operator {name} has not reported on this step" for name in behind]
        waiting = await self._control_plane(wanted)
        if with_sidecars:
            waiting += await self._sidecars(list(filter(None, reports.values())))
        return waiting

    async def _exchange_reports(self, generation: str) -> dict[str, Object | None]:
        """Publishes this replica's report. Returns each replica's, or None if it is behind."""
        me, data = self._settings.pod_name, await self._read_progress()
        reports: dict[str, Object | None] = {}
        for pod in await pods.of_component(self._kube, self._namespace, "operator"):
            if (name := pods.name_of(pod)) != me and pods.is_running(pod, "operator"):
                reports[name] = _report_in(data.get(f"replica.{name}", ""), generation)
        # A sidecar's word counts only once no replica is left that could take it a step back.
        installed = self._installed() if all(reports.values()) else {}
        mine = reports[me] = {
            "generation": generation,
            "current": sorted(u[:_UID_LENGTH] for u in installed if installed[u] == generation),
            "old": sorted(u[:_UID_LENGTH] for u in installed if installed[u] is None),
        }
        if data.get(f"replica.{me}") != (text := json.dumps(mine)):
            await self._write_progress({f"replica.{me}": text})
        return reports

    async def _control_plane(self, wanted: Authorities) -> list[str]:
        schedulers = await pods.of_component(self._kube, self._namespace, "scheduler")
        members = await pods.of_component(self._kube, self._namespace, "etcd")
        directory = self._settings.work_dir / "control"
        lags = await asyncio.gather(
            *(scheduler_lag(pod, wanted, self._schedulers) for pod in schedulers),
            *(etcd_lag(pod, wanted.etcd, directory, self._now()) for pod in members),
        )
        behind = [(pod, lag) for pod, lag in zip(schedulers + members, lags, strict=True) if lag]
        waiting = [f"The pod {pods.name_of(pod)} {lag.why}" for pod, lag in behind]
        if behind and all(lag.needs_restart for _, lag in behind):
            if unready := unready_members(members):
                waiting.append(f"No member of etcd is restarted until {unready[0]} is ready")
            else:
                waiting += await self._restart(behind[0][0])
        return waiting

    async def _restart(self, member: Object) -> list[str]:
        """An eviction obeys etcd's disruption budget, so no two members are down together."""
        name = pods.name_of(member)
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": member["metadata"]["uid"]}},
        }
        try:
            path = f"{path_of(PODS, self._namespace, name)}/eviction"
            await self._kube.request("POST", path, eviction)
            log.info("restarting a member of etcd, so that it reads its roots", extra={"pod": name})
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return [f"The pod {name} cannot be evicted: {str(error).rstrip('.')}"]
        return []

    async def _sidecars(self, reports: list[Object]) -> list[str]:
        """A sidecar that is not running holds nothing, and gets the present step when it starts."""
        current = {uid for report in reports for uid in report["current"]}
        old = {uid for report in reports for uid in report["old"]}
        waiting = []
        async for pod in pods.unended(self._kube, None):
            metadata, sidecar = pod["metadata"], annotations.sidecar_name(pod)
            uid = metadata["uid"][:_UID_LENGTH]
            if uid in current or not self._catalog.serves(metadata["namespace"]):
                continue
            if sidecar and pods.is_running(pod, sidecar):
                why = (
                    "is of an earlier release, which cannot confirm a step. Restart the pod"
                    if uid in old
                    else "has not confirmed this step. If that lasts, its log says why"
                )
                waiting.append(f"The sidecar of {metadata['namespace']}/{metadata['name']} {why}")
        return waiting

    async def _show_idle(self, stored: Authorities, request: str) -> None:
        self._waiting.set(0)
        if request:
            text = f"Nothing was replaced. Set the annotation {REQUEST} to true or to {FORCE}."
        elif stored.endorsements:
            text = f"Done. The authority was replaced on {stored.mesh.signer.created:%F %T} UTC."
        else:
            return
        if text != self._shown:
            await self._pki.refresh()
            reports = dict.fromkeys(await self._read_progress())
            await self._write_progress(reports | {"progress": f"{text}\n"})
            self._shown = text

    async def _show(self, text: str) -> None:
        if (await self._read_progress()).get("progress") != f"{text}\n":
            await self._write_progress({"progress": f"{text}\n"})
        self._shown = text

    async def _read_progress(self) -> dict[str, str]:
        found = await self._kube.get(CONFIG_MAPS, self._namespace, PROGRESS) or {}
        return dict(found.get("data") or {})

    async def _write_progress(self, changes: Mapping[str, str | None]) -> None:
        path = path_of(CONFIG_MAPS, self._namespace, PROGRESS)
        try:
            await self._kube.patch(path, {"data": changes})
        except NotFound:
            with suppress(Conflict):
                empty = {"metadata": {"name": PROGRESS}}
                await self._kube.create(CONFIG_MAPS, self._namespace, empty)
            await self._kube.patch(path, {"data": changes})

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now() / SECOND, UTC)


def _report_in(text: str, generation: str) -> Object | None:
    with suppress(ValueError, LookupError, TypeError):
        report = json.loads(text)
        if report["generation"] == generation:
            return {key: list(map(str, report[key])) for key in ("current", "old")}
    return None
