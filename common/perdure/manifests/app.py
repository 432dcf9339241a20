"""Loads one app's Configuration and Components from files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from perdure.manifests.checks import (
    access_policies,
    blob_stores,
    daprd,
    features,
    offload,
    state_store,
)
from perdure.manifests.checks.access_policies import FoundPolicies
from perdure.manifests.checks.resolving import Resolver, check_allowed
from perdure.manifests.problems import Findings, ManifestError
from perdure.manifests.schema.component import Component, ComponentInfo, ResolvedComponent
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.source import files, kinds
from perdure.manifests.source.documents import Document

_WORK_FOR_DAPRD = (kinds.COMPONENT, daprd.SUBSCRIPTION)


@dataclass(frozen=True, slots=True)
class App:
    """What the manifests define for one app, validated and with secrets resolved.

    `load_app` and `delivered.build_app` return one only if they found no problem. The sidecar
    starts from it, and logs its `notes` and `warnings`.
    """

    configuration: Configuration
    state_store: ResolvedComponent | None
    """None means the embedded default."""
    components: list[ComponentInfo]
    """The state store, what offload uses, and the secret stores that they were read from."""
    notes: list[str]
    warnings: list[str]
    blob_stores: Mapping[str, ResolvedComponent | str] = field(default_factory=dict)
    """Each Component that could hold payloads or their keys, by name, or why it cannot be used.

    A payload names the Components that it was written with, which may no longer be in use.
    """
    daprd_only: Sequence[str] = ()
    """A warning for each resource that only a daprd serves. A sidecar without one logs them."""
    secret_files: Sequence[Path] = ()
    """The files that secrets were read from, which a running sidecar watches."""
    access_policies: FoundPolicies = field(default_factory=FoundPolicies)


def load_configuration(
    config_files: Sequence[Path], environ: Mapping[str, str], *, beside_daprd: bool = False
) -> Configuration:
    """Reads only the `--config` files, for a reload. Raises `ManifestError`."""
    findings = Findings()
    layers = []
    for file in config_files:
        layers += _configurations(files.read(file, findings, environ), True, findings)
    configuration = features.configure(layers, findings, beside_daprd=beside_daprd)
    findings.raise_problems()
    return configuration


def load_app(
    config_files: Sequence[Path],
    resource_paths: Sequence[Path],
    *,
    app_id: str,
    namespace: str,
    environ: Mapping[str, str],
    beside_daprd: bool = False,
    despite_policies: bool = False,
) -> App:
    """Reads `--config` and `--resources-path`. Raises `ManifestError` with every problem found.

    With `despite_policies`, an invalid access policy is only listed as such in the result.
    """
    findings = Findings()
    resource_files = files.find(resource_paths, findings)
    as_resources = [files.identity(file) for file in resource_files]
    as_configuration = [files.identity(file) for file in config_files]

    layers = []
    for file, identity in zip(config_files, as_configuration, strict=True):
        documents = files.read(file, findings, environ)
        layers += _configurations(documents, identity in as_resources, findings)
    configuration = features.configure(layers, findings, beside_daprd=beside_daprd)

    aside = Findings() if despite_policies else findings
    policies = access_policies.in_files(
        config_files, resource_files, aside, app_id=app_id, namespace=namespace, environ=environ
    )

    components, out_of_scope, for_daprd = [], [], []
    for file, identity in zip(resource_files, as_resources, strict=True):
        for document in files.read(file, aside if str(file) in policies.invalid else findings):
            kind = kinds.kind_of(document)
            if kind == kinds.CONFIGURATION and identity in as_configuration:
                continue
            if kind == kinds.ACCESS_POLICY:
                continue
            if not kinds.applies(document, app_id, namespace):
                out_of_scope.append(document)
                findings.ignored_resources.append(f"{kinds.label(document)} of another app")
            elif kind == kinds.COMPONENT:
                components.append(document)
            elif kind == kinds.CONFIGURATION:
                findings.warn(document.at(), "this Configuration is not used: pass it to --config")
            elif daprd.serves(document):
                for_daprd.append(daprd.warning_for(document))
            else:
                findings.ignored_resources.append(kinds.label(document))

    resolvers = partial(
        Resolver, components, configuration, app_id=app_id, namespace=namespace, environ=environ
    )
    app = assemble(offload.OffloadCheck(configuration, layers, findings), components, resolvers)
    app = replace(app, access_policies=policies)
    if app.state_store is None:
        state_store.warn_unmarked(components, findings)
        _warn_out_of_scope(out_of_scope, app_id, namespace, findings)
    elif not beside_daprd:
        app = replace(app, notes=[*app.notes, daprd.note_for_store(app.state_store.name)])
    return replace(app, warnings=findings.warnings, daprd_only=[*app.daprd_only, *for_daprd])


def has_work_for_daprd(resource_paths: Sequence[Path], app_id: str, namespace: str) -> bool:
    """Whether the app has a Component or a Subscription. Problems are left to `load_app`.

    A Component that workflows use counts too: only a daprd serves the app's own calls to it.
    """
    findings = Findings()
    return any(
        daprd.serves(document)
        and (kinds.kind_of(document) or document.text("kind")) in _WORK_FOR_DAPRD
        and kinds.applies(document, app_id, namespace)
        for file in files.find(resource_paths, findings)
        for document in files.read(file, findings)
    )


def assemble(
    check: offload.OffloadCheck,
    components: Sequence[Document],
    resolvers: Callable[[Findings], Resolver],
) -> App:
    """Builds the app from the Components in its scope. Raises `ManifestError` on any problem."""
    configuration, findings = check.configuration, check.findings
    resolver = resolvers(findings)
    store, used = None, []
    if marked := _marked(components, resolver, findings):
        component, document = marked
        store = blob_stores.resolve(component, document, resolver, findings)
        check_allowed(component, document, configuration, findings)
        used = [(document, store)] if store else []
    used = [*check.for_app(components, store, resolver), *used]
    findings.raise_problems()

    in_use = [document.data for document, _ in (*used, *resolver.opened)]
    daprd_only = [daprd.warning_for(d) for d in components if d.data not in in_use]
    current = {each.name: each for _, each in reversed(used)}
    infos = [ComponentInfo(each.name, each.type, each.version) for each in current.values()]
    infos += [info for _, info in resolver.opened]
    # The state store comes last, so that as a target it has the same placeholders filled in.
    known: dict[str, ResolvedComponent | str] = {each.name: each for _, each in used}
    secret_files = resolver.secret_files
    for name, same_name in _by_name(components).items():
        if name not in known:
            own = Findings()
            known[name] = _resolve_optional(same_name, configuration, spare := resolvers(own), own)
            secret_files += spare.secret_files
    notes, warnings = findings.notes(), findings.warnings
    return App(
        configuration, store, infos, notes, warnings, known, daprd_only, secret_files=secret_files
    )


def _by_name(components: Sequence[Document]) -> dict[str, list[Document]]:
    named: dict[str, list[Document]] = {}
    for document in filter(blob_stores.may_hold_blobs, components):
        named.setdefault(blob_stores.name_of(document), []).append(document)
    return named


def _resolve_optional(
    same_name: Sequence[Document],
    configuration: Configuration,
    resolver: Resolver,
    findings: Findings,
) -> ResolvedComponent | str:
    """Resolves a Component that is not in use now, or returns why it cannot be used.

    Its problems do not stop the sidecar, since it may be meant for something other than workflows.
    """
    document = blob_stores.only_one(same_name, findings)
    component = blob_stores.read(document, configuration, findings, resolver)
    if component is None or findings.problems:
        return str(ManifestError(findings.problems[:3])).replace("\n", " ")
    return component


def _configurations(
    documents: Sequence[Document], also_resources: bool, findings: Findings
) -> list[Document]:
    """Returns the Configurations in one `--config` file. As in Dapr, `kind` may be absent."""
    found = [
        document
        for document in documents
        if kinds.kind_of(document) == kinds.CONFIGURATION
        or not (document.text("kind") or kinds.kind_of(document) == kinds.ACCESS_POLICY)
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
        elif also_resources or kinds.kind_of(document) == kinds.ACCESS_POLICY:
            continue
        elif kinds.kind_of(document) == kinds.COMPONENT and state_store.may_be_marked(document):
            if found:
                findings.refuse(
                    document.at(),
                    "a state store is not loaded from a --config file",
                    "Pass the file to --resources-path as well.",
                )
        else:
            findings.ignored_resources.append(kinds.label(document))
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


def _warn_out_of_scope(
    out_of_scope: Sequence[Document], app_id: str, namespace: str, findings: Findings
) -> None:
    for document in filter(state_store.may_be_marked, out_of_scope):
        findings.warn(
            document.at(),
            f"{kinds.label(document)} is not for the app {app_id} in the namespace {namespace}, so "
            "workflow state goes to the data directory. To change that, correct its scopes or "
            "metadata.namespace",
        )
