"""Works out a document's kind and scope before it is validated, allowing for typos."""

from perdure.manifests.problems import Findings, quoted, shortened
from perdure.manifests.source.documents import Document
from perdure.manifests.spelling import near_miss

API_VERSION = "dapr.io/v1alpha1"
CONFIGURATION = "Configuration"
COMPONENT = "Component"
ACCESS_POLICY = "WorkflowAccessPolicy"


def kind_of(document: Document) -> str | None:
    """The kind that was meant, if it is one that Perdure reads."""
    has_callers = any(document.get(*rule, "callers") for rule in document.items("spec", "rules"))
    if has_callers or document.text("kind") == ACCESS_POLICY:
        return ACCESS_POLICY  # Whatever its header says: to overlook one would leave an app open.
    group = document.text("apiVersion").partition("/")[0]
    if "." in group and "dapr" not in group.lower() and not near_miss(group, ["dapr.io"]):
        return None  # Kustomize has Components too, and Knative has Configurations.
    if kind := document.text("kind"):
        return near_miss(kind, (CONFIGURATION, COMPONENT, ACCESS_POLICY))
    if document.text("spec", "type") and document.get("spec", "metadata"):
        return COMPONENT
    return CONFIGURATION if isinstance(document.data, dict) and "spec" in document.data else None


def check_header(document: Document, kind: str, findings: Findings) -> None:
    for key, expected in (("kind", kind), ("apiVersion", API_VERSION)):
        if (written := document.text(key)) and written != expected:
            cause = f"{quoted(written)} is not a known {key}"
            findings.refuse(document.at(key), cause, f"Did you mean {expected}?")


def applies(document: Document, app_id: str, namespace: str) -> bool:
    """False only if the document clearly belongs to another app or namespace."""
    own = document.text("metadata", "namespace")
    scopes = [document.text(*item) for item in document.items("scopes")]
    elsewhere = own and namespace and own != namespace
    return not elsewhere and (not scopes or not all(scopes) or app_id in scopes)


def share_an_app(one: Document, other: Document) -> bool:
    """False only if no app can have both."""
    namespaces = {each.text("metadata", "namespace") for each in (one, other)} - {""}
    ours, theirs = ({each.text(*item) for item in each.items("scopes")} for each in (one, other))
    return len(namespaces) < 2 and not (ours and theirs and ours.isdisjoint(theirs))


def label(document: Document) -> str:
    name = document.text("metadata", "name") or str(document.at())
    kind = document.text("spec", "type") if kind_of(document) == COMPONENT else ""
    return f"{shortened(name)} ({shortened(kind or document.text('kind') or 'no kind')})"
