"""Recognises the resources that only a daprd serves."""

from perdure.logs import printable
from perdure.manifests.source import kinds
from perdure.manifests.source.documents import Document

SUBSCRIPTION = "Subscription"
_OTHER_KINDS = (SUBSCRIPTION, "HTTPEndpoint", "MCPServer", "Resiliency")

_REMEDY = (
    "Add one with `perdure run --daprd PATH`, the sidecar's --daprd-grpc-address and "
    "--daprd-http-address, or the pod annotation perdure.io/enabled"
)


def serves(document: Document) -> bool:
    """Whether a daprd loads this resource. Other projects have kinds of the same names."""
    of_dapr = document.text("apiVersion").startswith("dapr.io/")
    is_component = kinds.kind_of(document) == kinds.COMPONENT
    return is_component or (of_dapr and document.text("kind") in _OTHER_KINDS)


def warning(resource: str) -> str:
    return printable(f"{resource} will not work without a daprd. {_REMEDY}")


def warning_for(document: Document) -> str:
    return warning(f"{document.at()}: {kinds.label(document)}")


def note_for_store(name: str) -> str:
    """Not a warning, since many apps use their state store for workflows alone."""
    return printable(
        f"The state store {name} holds workflows. The app's own calls to it, such as SaveState, "
        "need a daprd"
    )
