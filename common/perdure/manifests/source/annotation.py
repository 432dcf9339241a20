"""Reads the annotation `perdure.io/workflow`, whose YAML is laid over `spec.workflow`.

Dapr's CRD drops the keys that Dapr does not know, and keeps every annotation.
"""

from collections.abc import Iterator
from pathlib import Path

from perdure.manifests.problems import Findings, Location, ManifestError, quoted
from perdure.manifests.source.documents import Document, parse
from perdure.manifests.spelling import near_miss

WORKFLOW = "perdure.io/workflow"
MAX_LENGTH = 32 << 10
MAX_VALUES = 2500
"""Both are small, because one operator parses the annotations of every namespace."""

_TARGET = ("spec", "workflow")


def with_overlay(configuration: Document, findings: Findings) -> Iterator[Document]:
    """Yields the Configuration, and then what its annotation holds, as further Configurations."""
    yield configuration
    annotations = configuration.get("metadata", "annotations")
    for name, text in annotations.items() if isinstance(annotations, dict) else ():
        where = configuration.at("metadata", "annotations", name)
        if name != WORKFLOW:
            if near_miss(name, [WORKFLOW]):
                cause = f"{quoted(name)} is not a known annotation"
                findings.refuse(where, cause, f"Did you mean {WORKFLOW}?")
        elif text:
            try:
                yield from _overlays(text, where)
            except ManifestError as error:
                findings.problems += error.problems


def _overlays(text: object, where: Location) -> list[Document]:
    def refusal(cause: str, remedy: str) -> ManifestError:
        return ManifestError([where.problem(f"the annotation {WORKFLOW} {cause}", remedy)])

    if not isinstance(text, str):
        raise refusal("must be text", "Write | after its colon, and the YAML on the lines below.")
    if len(text) > MAX_LENGTH:
        raise refusal(f"is longer than {MAX_LENGTH:,} characters", "Remove what is not needed.")
    # A problem names the annotation in place of a file, and counts lines from the start of it.
    documents = parse(text, Path(f"{where}, annotation {WORKFLOW}"))
    if sum(len(document.places) for document in documents) > MAX_VALUES:
        raise refusal(f"has more than {MAX_VALUES:,} values", "Remove what is not needed.")
    if any(document.get(key) for document in documents for key in _TARGET):
        raise refusal("holds only what goes under spec.workflow", "Leave out the keys above that.")
    return [
        Document(
            {"spec": {"workflow": document.data}},
            {(): document.at()} | {(*_TARGET, *path): at for path, at in document.places.items()},
            document.flaws,
        )
        for document in documents
    ]
