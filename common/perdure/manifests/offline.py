"""Checks manifest files for any app, without reading a secret or contacting a server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perdure.manifests.checks import (
    access_policies,
    blob_stores,
    daprd,
    features,
    offload,
    state_store,
)
from perdure.manifests.problems import Findings, Location, ManifestError
from perdure.manifests.schema.access_policy import WorkflowAccessPolicy
from perdure.manifests.schema.component import Component
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.source import files, kinds
from perdure.manifests.source.documents import Document, parse


@dataclass(frozen=True, slots=True)
class Survey:
    """What `survey` found in manifest files that have no problems.

    `perdure validate` prints it. References to secrets are left unresolved.
    """

    understood: list[tuple[Path, Configuration | Component | WorkflowAccessPolicy]]
    """The Configurations, the actor state stores and the access policies."""
    notes: list[str]
    warnings: list[str]


def survey(paths: Sequence[Path], environ: Mapping[str, str], beside_daprd: bool = False) -> Survey:
    """Raises `ManifestError` with every problem found."""
    findings = Findings()
    understood: list[tuple[Path, Configuration | Component | WorkflowAccessPolicy]] = []
    stores: list[tuple[Component, Document]] = []
    others = []
    checks: list[offload.OffloadCheck] = []
    found = files.find(paths, findings)
    if not found and not findings.problems:
        for path in paths:
            findings.refuse(Location(path), "holds no .yaml or .yml file", "Check the path.")
    for file in found:
        for document in _documents(file, environ, findings):
            kind = kinds.kind_of(document)
            if kind == kinds.CONFIGURATION:
                configuration = features.configure([document], findings, beside_daprd=beside_daprd)
                understood.append((file, configuration))
                checks.append(offload.OffloadCheck(configuration, [document], findings))
            elif kind == kinds.ACCESS_POLICY:
                if policy := access_policies.read(document, findings):
                    understood.append((file, policy))
            elif kind == kinds.COMPONENT and state_store.may_be_marked(document):
                if store := _store(document, stores, findings):
                    stores.append((store, document))
                    understood.append((file, store))
            elif document.text("kind") or kind or file not in paths:
                others.append(document)
            else:
                cause = "this is not a manifest, since it has no kind"
                findings.refuse(document.at(), cause, "Add kind: Configuration or kind: Component.")
    if not stores:
        state_store.warn_unmarked(others, findings)
    needed = [store.auth.secret_store for store, _ in stores if store.auth.secret_store]
    marked = [(document, blob_stores.as_written(store, document)) for store, document in stores]
    components = [document for _, document in stores]
    components += [other for other in others if kinds.kind_of(other) == kinds.COMPONENT]
    for check in checks:
        check.for_any_app(components, marked)
        if settings := check.configuration.offload:
            needed += settings.components
    for other in others:
        if not daprd.serves(other):
            findings.ignored_resources.append(kinds.label(other))
        elif not (beside_daprd or (other in components and blob_stores.name_of(other) in needed)):
            findings.warnings.append(daprd.warning_for(other))
    findings.raise_problems()
    return Survey(understood, findings.notes(), findings.warnings)


def _documents(file: Path, environ: Mapping[str, str], findings: Findings) -> Iterator[Document]:
    """Variables are expanded in Configurations only, and before the text is parsed."""
    try:
        text, expansion = files.read_text(file), Findings()
        expanded = files.expand(text, file, environ, expansion)
        try:
            documents = parse(text, file)
        except ManifestError:
            # `[${A}, ${B}]` is not YAML until it is expanded.
            documents = parse(expanded, file) if expanded != text else []
            if not documents or not all(map(_is_configuration, documents)):
                raise
        files.check_for_lost_content(documents, file, findings)
        if expanded != text and any(map(_is_configuration, documents)):
            findings.warnings += expansion.warnings
            yield from filter(_is_configuration, parse(expanded, file))
            documents = [document for document in documents if not _is_configuration(document)]
        yield from documents
    except ManifestError as error:
        findings.problems += error.problems


def _is_configuration(document: Document) -> bool:
    return kinds.kind_of(document) == kinds.CONFIGURATION


def _store(
    document: Document, earlier: Sequence[tuple[Component, Document]], findings: Findings
) -> Component | None:
    if (component := state_store.read_candidate(document, findings)) is None:
        return None
    index = state_store.positions(component).get(state_store.MARK.lower())
    if index is None:
        state_store.refuse_stray_mark(component, document, findings)
        return None
    mark = component.spec.metadata[index]
    referred = state_store.is_reference(mark)
    if not referred and not state_store.is_marked(mark.value, component, document, findings):
        return None
    state_store.check_store(component, document, findings)
    refers = any(item.secret_key_ref for item in component.spec.metadata)
    if refers and not component.auth.secret_store:
        warning = "outside Kubernetes, secretKeyRef needs auth.secretStore beside spec"
        findings.warn(document.at("spec", "metadata"), warning)
    for other, other_document in earlier:
        # Directories are often alternatives, one for each environment.
        together = other_document.at().file.parent == document.at().file.parent
        if together and other != component and kinds.share_an_app(other_document, document):
            state_store.refuse_second(other_document, document, findings)
            break
    return component
