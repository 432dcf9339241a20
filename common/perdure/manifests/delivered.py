"""Loads manifests that come from the Kubernetes API, with the same checks as files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeAlias

from perdure.manifests.app import App, assemble
from perdure.manifests.checks import access_policies, blob_stores, features, offload, state_store
from perdure.manifests.checks.resolving import BUILT_IN_STORE, KUBERNETES, ClusterSecrets, Resolver
from perdure.manifests.problems import Findings, KeyPath, Location, ManifestError
from perdure.manifests.schema.access_policy import WorkflowAccessPolicy
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.source import annotation, kinds
from perdure.manifests.source.documents import MAX_DEPTH, Document

Resource: TypeAlias = Mapping[str, Any]

MAX_VALUES = 2500
"""Far fewer than a file may hold: one operator checks the resources of every namespace."""
TOO_WIDE = f"it has more than {MAX_VALUES:,} values", "Remove what is not needed."
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep", "Flatten it."


def is_too_wide(resource: Resource) -> bool:
    pending: list[Any] = [v for key, v in resource.items() if key not in ("metadata", "status")]
    for value in pending:  # The list grows during the loop.
        if len(pending) > MAX_VALUES:
            return True
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return False


def is_too_deep(resource: Resource) -> bool:
    level: list[Any] = [v for key, v in resource.items() if key not in ("metadata", "status")]
    for _ in range(MAX_DEPTH):
        held = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [value for values in held for value in values]
    return bool(level)


def essentials(resource: Resource) -> dict[str, Any]:
    """Returns the resource without its status and the metadata that is not Perdure's concern."""
    kept = {key: value for key, value in resource.items() if key != "status"}
    metadata = {key: resource["metadata"][key] for key in ("name", "namespace")}
    if annotations := own_annotations(resource):
        metadata["annotations"] = annotations
    return kept | {"metadata": metadata}


def own_annotations(resource: Resource) -> dict[str, str]:
    """Those that begin with `perdure.io/`. Editing one does not change the generation."""
    annotations = (resource.get("metadata") or {}).get("annotations") or {}
    return {name: text for name, text in annotations.items() if name.startswith("perdure.io/")}


def overlaid(configuration: Resource) -> Resource:
    """Copies a valid annotation's settings into `spec`, where sidecars of any version read them."""
    if not own_annotations(configuration):
        return configuration
    layers = annotation.with_overlay(_document(configuration), Findings())
    return dict(reduce(Document.overlaid, layers).data)


def read_configuration(resource: Resource | None, beside_daprd: bool = False) -> Configuration:
    """Raises `ManifestError` with every problem found."""
    findings = Findings()
    layers = [_document(resource)] if resource else []
    configuration = features.configure(layers, findings, beside_daprd=beside_daprd)
    findings.raise_problems()
    return configuration


def read_access_policy(resource: Resource) -> WorkflowAccessPolicy:
    """Raises `ManifestError` with every problem found."""
    findings = Findings()
    if is_too_deep(resource):
        findings.refuse(Location(Path(resource["metadata"]["name"])), *TOO_DEEP)
    elif policy := access_policies.read(_document(resource), findings):
        return policy
    raise ManifestError(findings.problems)


def build_app(
    configuration: Resource | None,
    components: Sequence[Resource],
    secrets: ClusterSecrets,
    *,
    app_id: str,
    namespace: str,
    environ: Mapping[str, str],
    beside_daprd: bool = False,
) -> App:
    """Raises `ManifestError` with every problem found."""
    findings = Findings()
    layers = [_document(configuration)] if configuration else []
    configured = features.configure(layers, findings, beside_daprd=beside_daprd)
    documents = [_document(component) for component in components]
    resolvers = partial(
        Resolver,
        documents,
        configured,
        app_id=app_id,
        namespace=namespace,
        environ=environ,
        cluster_secrets=secrets,
    )
    check = offload.OffloadCheck(configured, layers, findings, in_cluster=True)
    return assemble(check, documents, resolvers)


def label(component: Resource) -> str:
    return kinds.label(_document(component))


def in_scope(components: Sequence[Resource], app_id: str) -> list[Resource]:
    return [each for each in components if not each.get("scopes") or app_id in each["scopes"]]


def needed(components: Sequence[Resource], configuration: Configuration) -> list[Resource]:
    """Returns the Components that a sidecar cannot start without, and their secret stores."""
    documents = [_document(component) for component in components]
    named = configuration.offload.components if configuration.offload else ()
    chosen = [
        d for d in documents if state_store.may_be_marked(d) or blob_stores.name_of(d) in named
    ]
    return _with_secret_stores(chosen, documents, components)


def spares(components: Sequence[Resource], most: int) -> list[list[Resource]]:
    """Returns each Component that could hold earlier payloads or keys, with its secret stores."""
    documents = [_document(component) for component in components]
    chosen = [
        d for d in documents if blob_stores.may_hold_blobs(d) and not state_store.may_be_marked(d)
    ]
    return [_with_secret_stores([each], documents, components) for each in chosen[:most]]


def _with_secret_stores(
    chosen: list[Document], documents: Sequence[Document], components: Sequence[Resource]
) -> list[Resource]:
    stores = _secret_stores(documents)
    for document in chosen:  # The list grows: a secret store's settings may be secrets too.
        store = stores.get(_store_of(document))
        if store and _references(document) and store not in chosen:
            chosen.append(store)
    return [
        each for each, document in zip(components, documents, strict=True) if document in chosen
    ]


def unmarked_stores(components: Sequence[Resource]) -> list[str]:
    """Returns the names of the state Components, if none of them sets `actorStateStore`."""
    documents = [_document(component) for component in components]
    if any(map(state_store.may_be_marked, documents)):
        return []
    return [
        blob_stores.name_of(d) for d in documents if blob_stores.type_of(d).startswith("state.")
    ]


def check_offload(
    resource: Resource, configuration: Configuration, components: Sequence[Resource]
) -> Findings:
    """Checks a Configuration's offload target, as far as that is possible for any app."""
    findings = Findings()
    if configuration.offload:
        documents = []
        for component in components:
            with suppress(ManifestError, RecursionError):  # It may be unrelated to workflows.
                documents.append(_document(component))
        check = offload.OffloadCheck(
            configuration, [_document(resource)], findings, in_cluster=True
        )
        check.for_any_app(documents, offload.marked_stores(documents))
    return findings


def secrets_wanted(
    components: Sequence[Resource], configuration: Configuration
) -> list[tuple[str, str]]:
    """Lists the Kubernetes Secrets, by name and key, that they refer to and the app may read."""
    documents = [_document(component) for component in components]
    stores = _secret_stores(documents)
    wanted: list[tuple[str, str]] = []
    for document in documents:
        store = _store_of(document)
        if store in stores:
            in_cluster = stores[store].text("spec", "type").lower() == KUBERNETES
        else:
            in_cluster = store == BUILT_IN_STORE
        wanted += [
            (name, key)
            for name, key in _references(document)
            if in_cluster and configuration.spec.secrets.allows(store, name)
        ]
    return list(dict.fromkeys(wanted))


def _secret_stores(documents: Sequence[Document]) -> dict[str, Document]:
    return {
        document.text("metadata", "name"): document
        for document in documents
        if document.text("spec", "type").lower().startswith("secretstores.")
    }


def _store_of(document: Document) -> str:
    return document.text("auth", "secretStore") or BUILT_IN_STORE


def _references(document: Document) -> list[tuple[str, str]]:
    return [
        (name, document.text(*item, "secretKeyRef", "key") or name)
        for item in document.items("spec", "metadata")
        if (name := document.text(*item, "secretKeyRef", "name"))
    ]


def _document(resource: Resource) -> Document:
    """Converts a resource as if it were read from a file, where every scalar is text."""
    data = essentials(resource)
    where = Location(Path("{} {namespace}/{name}".format(data.get("kind"), **data["metadata"])))
    if is_too_wide(resource):
        findings = Findings()
        findings.refuse(where, *TOO_WIDE)
        findings.raise_problems()
    places: dict[KeyPath, Location] = {}

    def written(value: Any, path: KeyPath) -> Any:
        places[path] = where
        if isinstance(value, dict):
            return {key: written(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [written(item, (*path, index)) for index, item in enumerate(value)]
        return value if value is None or isinstance(value, str) else str(value).lower()

    return Document(written(data, ()), places)
