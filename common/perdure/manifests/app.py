"""Everything that the manifests say about one app."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perdure.manifests import files, kinds, review, state_store
from perdure.manifests.component import Component, ComponentInfo, ResolvedComponent
from perdure.manifests.configuration import Configuration
from perdure.manifests.documents import Document
from perdure.manifests.problems import Findings
from perdure.manifests.resolving import Resolver, check_allowed, describe


@dataclass(frozen=True, slots=True)
class App:
    configuration: Configuration
    state_store: ResolvedComponent | None
    """None means the embedded default."""
    components: list[ComponentInfo]
    """The state store and the secret stores that it was read from."""
    notes: list[str]
    warnings: list[str]


def load_app(
    config_files: Sequence[Path],
    resource_paths: Sequence[Path],
    *,
    app_id: str,
    namespace: str,
    environ: Mapping[str, str],
) -> App:
    """Reads `--config` and `--resources-path`. Raises `ManifestError` with every problem found."""
    findings = Findings()
    resource_files = files.find(resource_paths, findings)
    as_resources = [files.identity(file) for file in resource_files]
    as_configuration = [files.identity(file) for file in config_files]

    layers, policies = [], []
    for file, identity in zip(config_files, as_configuration, strict=True):
        documents = files.read(file, findings, environ)
        layers += _configurations(documents, identity in as_resources, findings)
        policies += [d for d in documents if kinds.kind_of(d) == kinds.ACCESS_POLICY]
    configuration = review.configure(layers, findings)

    components, foreign = [], []
    for file, identity in zip(resource_files, as_resources, strict=True):
        for document in files.read(file, findings):
            kind = kinds.kind_of(document)
            if kind == kinds.CONFIGURATION and identity in as_configuration:
                continue
            if not kinds.applies(document, app_id, namespace):
                foreign.append(document)
                findings.passed_resources.append(f"{kinds.label(document)} of another app")
            elif kind == kinds.COMPONENT:
                components.append(document)
            elif kind == kinds.ACCESS_POLICY:
                policies.append(document)
            elif kind == kinds.CONFIGURATION:
                findings.warn(document.at(), "this Configuration is not used: pass it to --config")
            else:
                findings.passed_resources.append(kinds.label(document))
    for policy in policies:
        if kinds.applies(policy, app_id, namespace):
            review.refuse_access_policy(policy, findings)

    resolver = Resolver(
        components, configuration, findings, app_id=app_id, namespace=namespace, environ=environ
    )
    app = assemble(configuration, components, resolver, findings)
    if app.state_store is None:
        state_store.warn_unmarked(components, findings)
        _warn_out_of_scope(foreign, app_id, namespace, findings)
    return replace(app, warnings=findings.warnings)


def assemble(
    configuration: Configuration,
    components: Sequence[Document],
    resolver: Resolver,
    findings: Findings,
) -> App:
    """From the Components in the app's scope. Raises `ManifestError` if there are any findings."""
    store, used = None, []
    if marked := _marked(components, resolver, findings):
        component, document = marked
        store = _resolve(component, document, resolver, findings)
        check_allowed(component, document, configuration, findings)
        used = [(document, describe(component)), *resolver.opened]
    findings.raise_problems()

    in_use = [document.data for document, _ in used]
    findings.passed_resources += [kinds.label(d) for d in components if d.data not in in_use]
    infos = [info for _, info in used]
    return App(configuration, store, infos, findings.notes(), findings.warnings)


def _configurations(
    documents: Sequence[Document], also_resources: bool, findings: Findings
) -> list[Document]:
    """Those in one `--config` file. Dapr does not look at the kind there, so it may be absent."""
    found = [
        document
        for document in documents
        if kinds.kind_of(document) == kinds.CONFIGURATION or not document.text("kind")
    ]
    if documents and not found:
        findings.refuse(
            documents[0].at("kind"),
            f"--config needs a Configuration, and this is {kinds.label(documents[0])}",
            "Pass Components to --resources-path.",
        )
    for document in documents:
        if document in found:
            if document.text("metadata", "name") != found[0].text("metadata", "name"):
                findings.refuse(
                    document.at(),
                    f"this file also holds {kinds.label(found[0])}, and a sidecar has only one",
                    "Put each in its own file, and repeat --config to overlay them.",
                )
        elif also_resources:
            continue
        elif kinds.kind_of(document) == kinds.COMPONENT and state_store.may_be_marked(document):
            if found:
                findings.refuse(
                    document.at(),
                    "a state store is not loaded from a --config file",
                    "Pass the file to --resources-path as well.",
                )
        else:
            findings.passed_resources.append(kinds.label(document))
    return found


def _marked(
    components: Sequence[Document], resolver: Resolver, findings: Findings
) -> tuple[Component, Document] | None:
    marked: list[tuple[Component, Document]] = []
    for document in filter(state_store.may_be_marked, components):
        if (component := state_store.read_candidate(document, findings)) is None:
            continue
        index = state_store.positions(component).get(state_store.MARK.lower())
        if index is None:
            state_store.refuse_stray_mark(component, document, findings)
            continue
        value = resolver.value(component, document, index)
        if value is None or not state_store.is_marked(value, component, document, findings):
            continue
        state_store.check_store(component, document, findings)
        if marked and component != marked[0][0]:
            state_store.refuse_second(marked[0][1], document, findings)
        marked.append((component, document))
    return marked[0] if marked else None


def _resolve(
    component: Component, document: Document, resolver: Resolver, findings: Findings
) -> ResolvedComponent | None:
    if (metadata := resolver.metadata(component, document)) is None:
        return None
    info = describe(component)
    state_store.check_required(info.type, metadata, document, findings)
    return ResolvedComponent(info.name, info.type, info.version, document.at(), metadata)


def _warn_out_of_scope(
    foreign: Sequence[Document], app_id: str, namespace: str, findings: Findings
) -> None:
    for document in filter(state_store.may_be_marked, foreign):
        findings.warn(
            document.at(),
            f"{kinds.label(document)} is not for the app {app_id} in the namespace {namespace}, so "
            "workflow state goes to the data directory. To change that, correct its scopes or "
            "metadata.namespace",
        )
