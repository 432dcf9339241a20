"""Validates a document against a model, and gives each error a cause and a remedy."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from perdure.manifests.problems import Findings, KeyPath, dotted
from perdure.manifests.schema.model import ClosedModel, Model
from perdure.manifests.source.documents import Document
from perdure.manifests.spelling import closest, near_miss

M = TypeVar("M", bound=Model)

_SHAPES = {
    "list_type": ("a list", "Start each item on its own line with '- '."),
    "model_type": ("a mapping", "Put its 'key: value' lines under it, indented."),
    "dict_type": ("a mapping", "Put its 'key: value' lines under it, indented."),
    "string_type": ("one value", "Put quotes around it if it starts with { or [."),
    "bool_type": ("true or false", "Write one of them."),
}


def check(model: type[M], document: Document, findings: Findings) -> M | None:
    """The model, or None if the document has problems, which are added to `findings`."""
    before = len(findings.problems)
    findings.problems += document.flaws
    meant = []
    for owner, path, key in _unknown_keys(model, document.data, ()):
        if suggestion := _check_unknown_key(owner, path, key, document, findings):
            meant.append((*path, suggestion))
    try:
        parsed = model.model_validate(document.data)
    except ValidationError as error:
        for detail in error.errors(include_input=False):
            explained = detail["type"] == "missing" and detail["loc"] in meant
            if detail["type"] != "extra_forbidden" and not explained:
                findings.refuse(document.at(*detail["loc"]), *_cause_and_remedy(detail))
        return None
    return parsed if len(findings.problems) == before else None


def _unknown_keys(
    annotation: Any, data: Any, path: KeyPath
) -> Iterator[tuple[type[Model], KeyPath, str]]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            for inner in get_args(annotation):
                yield from _unknown_keys(inner, item, (*path, index))
    elif not isinstance(data, dict):
        return
    elif isinstance(annotation, type) and issubclass(annotation, Model):
        fields = annotation.written_fields()
        for key, value in data.items():
            if key in fields:
                yield from _unknown_keys(fields[key], value, (*path, key))
            else:
                yield annotation, path, key
    else:
        for inner in get_args(annotation):
            yield from _unknown_keys(inner, data, path)


def _check_unknown_key(
    model: type[Model], path: KeyPath, key: str, document: Document, findings: Findings
) -> str | None:
    """Refuses or ignores the key, and returns the key that was probably meant."""
    where, name, known = document.at(*path, key), dotted((*path, key)), model.written_fields()
    closed = issubclass(model, ClosedModel)
    if key in model.unused:
        if path[:1] == ("spec",) and document.get(*path, key):
            findings.ignored_keys.append(name)
    elif key in model.misplaced:
        findings.refuse(where, f"{name} is in the wrong place", f"Put it {model.misplaced[key]}.")
    elif path[:2] == ("spec", "metadata") and document.get(*path, key) is None:
        # Inside braces a comma ends the value, so this key may be the rest of a password.
        findings.refuse(
            where,
            f"{dotted(path)} has a key with no value",
            "Put quotes around a value with commas.",
        )
    elif meant := (closest if closed else near_miss)(key, known):
        findings.refuse(where, f"{name} is not a known key", f"Did you mean {meant}?")
        return meant
    elif closed:
        findings.refuse(where, f"{name} is not a known key", f"Use one of {', '.join(known)}.")
    else:
        findings.ignored_keys.append(name)
    return None


def _cause_and_remedy(detail: ErrorDetails) -> tuple[str, str]:
    name = dotted(detail["loc"]) or "the document"
    if detail["type"] == "missing":
        return f"{name} is missing", "Add it."
    if detail["type"] == "value_error":
        cause, _, remedy = str(detail["ctx"]["error"]).rpartition(". ")
        return f"{name}: {cause}", remedy
    if detail["type"] == "literal_error":
        return f"{name} is not a known choice", f"Write {detail['ctx']['expected']}."
    if detail["type"] == "too_short":
        return f"{name} is empty", "Add an item."
    if detail["type"] == "too_long":
        return f"{name} has more than {detail['ctx']['max_length']} items", "Split it."
    if detail["type"] in _SHAPES:
        shape, remedy = _SHAPES[detail["type"]]
        return f"{name} must be {shape}", remedy
    return f"{name}: {detail['msg'].replace('Input', 'it', 1)}", "Correct it."
