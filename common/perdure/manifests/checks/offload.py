"""Checks `payloadOffload` against the Components that it names, and against the state store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.manifests.checks import blob_stores, state_store
from perdure.manifests.checks.resolving import Resolver
from perdure.manifests.problems import Findings, KeyPath, Location, dotted, listed, quoted
from perdure.manifests.schema.component import ResolvedComponent
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.schema.workflow import OffloadSettings
from perdure.manifests.source import kinds
from perdure.manifests.source.documents import Document

_SETTINGS = ("spec", "workflow", "payloadOffload")
_TARGET, _CRYPTO = (*_SETTINGS, "component"), (*_SETTINGS, "crypto", "component")
_SHARED_STORES = ("state.postgresql", "state.redis")
_PLACE_NAMES = ("bucket", "container", "containername", "rootpath", "tablename", "tableprefix")
_KUBERNETES_KEYS = "crypto.dapr.kubernetes.secrets"


def exposure(
    offload: OffloadSettings, store: ResolvedComponent | None, target: ResolvedComponent
) -> tuple[str, str] | None:
    """The cause and the remedies, if offload would take plaintext out of an encrypted store."""
    if not (store and store.is_encrypted) or offload.acknowledge_unencrypted:
        return None
    if offload.crypto or target.is_encrypted:
        return None
    return (
        f"the state store {quoted(store.name)} is encrypted and the offload target "
        f"{quoted(target.name)} is not, so large payloads would be stored in plaintext",
        "Offload to a state Component that has a primaryEncryptionKey, or name a key in "
        "payloadOffload.crypto, or accept it with payloadOffload.acknowledgeUnencrypted: true.",
    )


@dataclass(frozen=True, slots=True)
class OffloadCheck:
    """Checks that a Configuration's offload target and key source exist and are safe to use.

    It adds problems to `findings`, at the line in `layers`, the documents that were merged into the
    Configuration. A sidecar's loader calls `for_app`; the operator and `perdure validate` call
    `for_any_app`.
    """

    configuration: Configuration
    layers: Sequence[Document]
    findings: Findings
    in_cluster: bool = False

    def for_app(
        self, components: Sequence[Document], store: ResolvedComponent | None, resolver: Resolver
    ) -> list[tuple[Document, ResolvedComponent]]:
        """Resolves the target and the key source from the Components in the app's scope."""
        if (offload := self.configuration.offload) is None:
            return []
        found = []
        for path, name in _references(offload):
            if not (same_name := self._named(path, name, components, "this app has")):
                continue
            document = blob_stores.only_one(same_name, self.findings)
            if component := self._read(path, document, resolver):
                found.append((document, component))
                if path == _TARGET:
                    self._pair(offload, store, component, document, self.findings)
        return found

    def for_any_app(
        self, components: Sequence[Document], stores: Sequence[tuple[Document, ResolvedComponent]]
    ) -> None:
        """Refuses what would stop every app from starting, and warns if it would stop only some."""
        if (offload := self.configuration.offload) is None:
            return
        owner = "this namespace has" if self.in_cluster else "these files have"
        components = [each for each in components if kinds.share_an_app(each, self.layers[-1])]
        for path, name in _references(offload):
            for document in self._named(path, name, components, owner):
                if (component := self._read(path, document, None)) and path == _TARGET:
                    self._pair_with_each(offload, stores, component, document)

    def _at(self, path: KeyPath) -> Location:
        written = [layer for layer in self.layers if layer.get(*path)]
        return (written or self.layers)[-1].at(*path)

    def _named(
        self, path: KeyPath, name: str, components: Sequence[Document], owner: str
    ) -> list[Document]:
        same_name = [each for each in components if blob_stores.name_of(each) == name]
        if not same_name:
            types = blob_stores.TARGETS if path == _TARGET else (blob_stores.KEY_DIRECTORY,)
            others = listed(kinds.label(d) for d in components if blob_stores.type_of(d) in types)
            add = "Apply one" if self.in_cluster else "Pass its file too"
            self.findings.refuse(
                self._at(path),
                f"{dotted(path)}: {owner} no Component {quoted(name)}",
                f"{add}, with the app in its scopes, or "
                + (f"name one of {others}." if others else "correct the name."),
            )
        return same_name

    def _read(
        self, path: KeyPath, document: Document, resolver: Resolver | None
    ) -> ResolvedComponent | None:
        kind, subject = blob_stores.type_of(document), f"{dotted(path)}: {kinds.label(document)}"
        if path == _TARGET and kind not in blob_stores.TARGETS:
            remedy = f"Name a Component of one of the types {', '.join(blob_stores.TARGETS)}."
            self.findings.refuse(self._at(path), f"{subject} cannot hold payloads", remedy)
        elif path == _CRYPTO and kind != blob_stores.KEY_DIRECTORY:
            remedy = f"Name a Component of the type {blob_stores.KEY_DIRECTORY}."
            if kind == _KUBERNETES_KEYS:
                remedy = (
                    "Mount the Secret with the annotation dapr.io/volume-mounts, and give its "
                    f"directory to a {blob_stores.KEY_DIRECTORY} Component."
                )
            cause = f"{subject} is not a source of keys that Perdure can read"
            self.findings.refuse(self._at(path), cause, remedy)
        else:
            return blob_stores.read(document, self.configuration, self.findings, resolver)
        return None

    def _pair_with_each(
        self,
        offload: OffloadSettings,
        stores: Sequence[tuple[Document, ResolvedComponent]],
        target: ResolvedComponent,
        document: Document,
    ) -> None:
        related = [
            store
            for other, store in stores
            if kinds.share_an_app(other, document) and kinds.share_an_app(other, self.layers[-1])
        ]
        if not self.in_cluster:  # Directories are often alternatives, one for each environment.
            directory = document.at().file.parent
            related = [each for each in related if each.source.file.parent == directory] or related
        outcomes = []
        for store in related or (None,):
            outcomes.append(outcome := Findings())
            self._pair(offload, store, target, document, outcome)
        everywhere = all(outcome.problems for outcome in outcomes)
        for outcome in outcomes:
            self.findings.warnings += [
                each for each in outcome.warnings if each not in self.findings.warnings
            ]
            for problem in outcome.problems:
                if everywhere:
                    self.findings.problems.append(problem)
                else:
                    text = f"some apps cannot start on this: {problem.cause}. {problem.remedy}"
                    self.findings.warn(Location(problem.file, problem.line), text)

    def _pair(
        self,
        offload: OffloadSettings,
        store: ResolvedComponent | None,
        target: ResolvedComponent,
        document: Document,
        findings: Findings,
    ) -> None:
        where, label = self._at(_TARGET), kinds.label(document)
        if exposed := exposure(offload, store, target):
            findings.refuse(where, *exposed)
        if store and (store.name == target.name or _in_memory(store)):
            return
        shared = store is not None and store.type in _SHARED_STORES
        remedy = "Offload to a bucket, PostgreSQL or Redis."
        if _in_memory(target):
            cause = f"{label} keeps payloads in memory, so workflows would outlive them"
            findings.refuse(where, cause, remedy)
        elif shared and self.in_cluster and target.type == "state.sqlite":
            cause = f"{label} serves one sidecar at a time, so other pods would miss its payloads"
            findings.refuse(where, cause, remedy)
        elif shared and target.type in ("state.sqlite", blob_stores.DIRECTORY):
            findings.warn(
                where,
                f"{label} is on a local disk and workflow state is not. A workflow stalls on any "
                "replica that does not see the same files",
            )
        for item in document.items("spec", "metadata"):
            name, value = document.text(*item, "name"), document.text(*item, "value")
            if name.lower() in _PLACE_NAMES or target.type == "state.sqlite":
                for placeholder in ("{uuid}", "{podName}") if shared else ("{uuid}",):
                    if placeholder in value:
                        findings.refuse(
                            document.at(*item),
                            f"with {placeholder} in {quoted(name)}, the next sidecar would not "
                            f"find the payloads in {label}",
                            "Name one place for all of the app's sidecars.",
                        )


def marked_stores(components: Sequence[Document]) -> list[tuple[Document, ResolvedComponent]]:
    """Returns the actor state stores that can be read. Other checks report the rest."""
    return [
        (document, blob_stores.as_written(component, document))
        for document in components
        if blob_stores.type_of(document) in state_store.VERSIONS
        and state_store.may_be_marked(document)
        if (component := state_store.read_candidate(document, Findings()))
    ]


def _references(offload: OffloadSettings) -> list[tuple[KeyPath, str]]:
    crypto = [(_CRYPTO, offload.crypto[0])] if offload.crypto else []
    return [(_TARGET, offload.component), *crypto]


def _in_memory(component: ResolvedComponent) -> bool:
    metadata = component.metadata
    address = metadata.get("connectionstring", "").strip() or metadata.get("url", "").strip()
    return component.type == "state.in-memory" or (
        component.type == "state.sqlite"
        and re.search(r"(?i)^(file:)?:memory:(\?|$)|[?&]mode=memory(&|$)", address) is not None
    )
