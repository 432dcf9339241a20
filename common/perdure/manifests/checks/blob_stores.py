"""Checks, one at a time, the Components that could hold offloaded payloads or their keys."""

from collections.abc import Sequence

from perdure.manifests.checks import state_store
from perdure.manifests.checks.resolving import Resolver, check_allowed, describe
from perdure.manifests.problems import Findings, quoted
from perdure.manifests.schema.component import Component, ResolvedComponent, canonical_type
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.source import kinds
from perdure.manifests.source.documents import Document

DIRECTORY = "bindings.localstorage"
BINDINGS = ("bindings.aws.s3", "bindings.azure.blobstorage", "bindings.gcp.bucket", DIRECTORY)
TARGETS = (*state_store.VERSIONS, *BINDINGS)
KEY_DIRECTORY = "crypto.dapr.localstorage"


def name_of(document: Document) -> str:
    return document.text("metadata", "name")


def type_of(document: Document) -> str:
    return canonical_type(document.text("spec", "type"))


def may_hold_blobs(document: Document) -> bool:
    """Whether a payload that was offloaded under an earlier Configuration could name it."""
    return bool(name_of(document)) and type_of(document) in (*TARGETS, KEY_DIRECTORY)


def only_one(same_name: Sequence[Document], findings: Findings) -> Document:
    first = same_name[0]
    if other := next((other for other in same_name if other.data != first.data), None):
        cause = f"a Component named {quoted(name_of(first))} is also at {first.at()}"
        findings.refuse(other.at("metadata", "name"), cause, "Rename or remove one.")
    return first


def read(
    document: Document, configuration: Configuration, findings: Findings, resolver: Resolver | None
) -> ResolvedComponent | None:
    """Checks a Component that `may_hold_blobs`. Without a resolver, it reads no secret."""
    before = len(findings.problems)
    if (component := state_store.read_candidate(document, findings)) is None:
        return None
    info = describe(component)
    if info.type in state_store.VERSIONS:
        state_store.check_store(component, document, findings)
    else:
        _check_other(component, document, findings)
    check_allowed(component, document, configuration, findings)
    if len(findings.problems) > before:
        return None
    if resolver is None:
        return as_written(component, document)
    resolved = resolve(component, document, resolver, findings)
    return resolved if len(findings.problems) == before else None


def resolve(
    component: Component, document: Document, resolver: Resolver, findings: Findings
) -> ResolvedComponent | None:
    if (metadata := resolver.metadata(component, document)) is None:
        return None
    info = describe(component)
    state_store.check_required(info.type, metadata, document, findings)
    state_store.check_key_values(component, metadata, document, findings)
    return ResolvedComponent(info.name, info.type, info.version, document.at(), metadata)


def as_written(component: Component, document: Document) -> ResolvedComponent:
    info, metadata = describe(component), state_store.written_values(component)
    return ResolvedComponent(info.name, info.type, info.version, document.at(), metadata)


def _check_other(component: Component, document: Document, findings: Findings) -> None:
    info = describe(component)
    if info.version != "v1":
        cause = f"{info.type} has no version {quoted(component.spec.version)}"
        findings.refuse(document.at("spec", "version"), cause, "Write v1.")
    for name, index in state_store.key_positions(component).items():
        findings.refuse(
            document.at("spec", "metadata", index),
            f"{name} encrypts only state Components, and would not encrypt {kinds.label(document)}",
            "Remove it, and use payloadOffload.crypto.",
        )
    state_store.check_repeats(component, document, findings)
    state_store.check_required(info.type, state_store.written_values(component), document, findings)
