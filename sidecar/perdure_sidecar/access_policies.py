"""Keeps the app's WorkflowAccessPolicies in effect as their files or resources change."""

import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from perdure.manifests import ManifestError
from perdure.manifests.checks.access_policies import FoundPolicies, in_files
from perdure.manifests.problems import Findings
from perdure.manifests.schema.access_policy import (
    ActivityEntry,
    WorkflowAccessPolicy,
    WorkflowEntry,
)
from perdure.manifests.source import files
from perdure.name_globs import compile_glob
from perdure_sidecar.core.access import ACTIVITY, WORKFLOW, Access, Event, Grant
from perdure_sidecar.options import BadOption, Options
from perdure_sidecar.reloading import edits, stamp_of

log = logging.getLogger(__name__)

_NO_MTLS = (
    "The app has a WorkflowAccessPolicy, and without mutual TLS its sidecar cannot tell who calls"
)
_NO_MTLS_REMEDY = "Give the schedulers and every sidecar --tls-cert, --tls-key and --tls-ca."


class AccessPolicies:
    """The last valid version of each of the app's policies. The sidecar's process keeps one.

    A source that turns invalid keeps its last valid version. One that never had any closes the
    app to whatever the others do not allow, so that a mistake never leaves the app open.
    """

    def __init__(self, options: Options, found: FoundPolicies, *, signs: bool) -> None:
        """Raises `BadOption` if the policies could not be enforced."""
        self._lacks_mtls = bool(options.cluster and not options.cluster.tls)
        self._signs = signs
        self._good: dict[str, Sequence[WorkflowAccessPolicy]] = {}
        self.access: Access | None = None
        if self._lacks_mtls and found.valid:
            raise BadOption(f"{_NO_MTLS}. {_NO_MTLS_REMEDY}")
        self.update(found)

    def update(self, found: FoundPolicies) -> None:
        kept = {source: self._good[source] for source in found.invalid if source in self._good}
        for source, problem in found.invalid.items():
            effect = "its last valid version stays" if source in kept else "other apps' calls wait"
            log.error("a WorkflowAccessPolicy is refused, and %s: %s", effect, problem)
        self._good = {**found.valid, **kept}
        policies = [policy for source in sorted(self._good) for policy in self._good[source]]
        before, self.access = self.access, access_of(policies, len(kept) < len(found.invalid))
        if self.access == before:
            return
        if self.access is None:
            log.warning("the last WorkflowAccessPolicy has gone, so any app may call this one")
            return
        log.info("applied the access policies", extra={"policies": ",".join(self.access.names)})
        if self._lacks_mtls:
            log.error("%s, so it denies every other app. %s", _NO_MTLS, _NO_MTLS_REMEDY)
        elif not self._signs and any(grant.requires for grant in self.access.grants):
            log.warning("an entry with requires allows nothing without WorkflowHistorySigning")

    def names(self) -> Sequence[str]:
        return self.access.names if self.access else ()


def access_of(policies: Sequence[WorkflowAccessPolicy], incomplete: bool = False) -> Access | None:
    if not (policies or incomplete):
        return None
    names = tuple(policy.metadata.name for policy in policies)
    return Access(names, tuple(grant for each in policies for grant in _grants(each)), incomplete)


def _grants(policy: WorkflowAccessPolicy) -> Iterator[Grant]:
    for rule in policy.spec.rules:
        callers = frozenset(caller.app_id for caller in rule.callers)
        entries: list[ActivityEntry] = [*rule.workflows, *rule.activities]
        for entry in entries:
            what, operations = ACTIVITY, frozenset({"schedule"})
            if isinstance(entry, WorkflowEntry):
                what, operations = WORKFLOW, frozenset(entry.operations)
            requires = tuple(Event(e.event_type, e.name, e.app_id) for e in entry.requires)
            yield Grant(callers, what, operations, compile_glob(entry.name), requires)


class PolicyFileWatch:
    """Watches a standalone sidecar's files, and passes on its policies after each edit.

    The sidecar runs `run` in the background. An edit counts once the files have stopped changing.
    """

    def __init__(self, options: Options, environ: Mapping[str, str]) -> None:
        """Make it before the files are first read, so that no change goes unseen."""
        self._options = options
        self._environ = environ
        self._first = self._stamps()

    async def run(self, found: FoundPolicies, apply: Callable[[FoundPolicies], None]) -> None:
        if not (self._options.config_files or self._options.resource_paths):
            return
        async for _ in edits(self._stamps, self._first):
            try:
                apply(found := self._read({*found.valid, *found.invalid}))
            except ManifestError as error:
                log.error("the access policies stay as they were: %s", error)

    def _stamps(self) -> list[object]:
        options = self._options
        paths = (*options.config_files, *files.find(options.resource_paths, Findings()))
        return [(path, stamp_of(path)) for path in paths]

    def _read(self, known: Container[str]) -> FoundPolicies:
        options, findings = self._options, Findings()
        found = files.find(options.resource_paths, findings)
        for path in (*options.config_files, *options.resource_paths):
            if stamp_of(path) is None:  # A directory that has gone says nothing about its policies.
                files.read_bytes(path)
        findings.raise_problems()
        return in_files(
            options.config_files,
            found,
            findings,
            app_id=options.app_id,
            namespace=options.namespace,
            environ=self._environ,
            known=known,
        )
