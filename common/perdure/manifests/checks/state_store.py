"""Finds the Component that holds workflow state, and checks it without resolving it.

That Component is "marked": its settings include `actorStateStore: "true"`.
"""

from collections.abc import Iterable, Mapping

from perdure.manifests.checks.models import check
from perdure.manifests.problems import Findings, quoted
from perdure.manifests.schema.component import (
    PRIMARY_KEY,
    SECONDARY_KEY,
    Component,
    MetadataItem,
    canonical_type,
    parse_key,
)
from perdure.manifests.source import kinds
from perdure.manifests.source.documents import Document
from perdure.manifests.spelling import near_miss
from perdure.units import parse_bool

MARK = "actorStateStore"

VERSIONS = {
    "state.sqlite": ("v1",),
    "state.postgresql": ("v1", "v2"),
    "state.redis": ("v1",),
    "state.in-memory": ("v1",),
}
_NEEDS_ONE_OF = {
    "state.sqlite": ("connectionString", "url"),
    "state.postgresql": ("connectionString", "url", "host", "hostaddr"),
    "state.redis": ("redisHost",),
    "bindings.aws.s3": ("bucket",),
    "bindings.azure.blobstorage": ("containerName", "container"),
    "bindings.gcp.bucket": ("bucket",),
    "bindings.localstorage": ("rootPath",),
    "crypto.dapr.localstorage": ("path",),
}
_ENCRYPTION_KEYS = (PRIMARY_KEY, SECONDARY_KEY)
# People copy the mark into a Redis pub/sub along with the host, and Dapr ignores it there.
_OTHER_CATEGORIES = (
    *("pubsub.", "bindings.", "secretstores.", "configuration.", "lock.", "crypto."),
    *("middleware.", "conversation.", "nameresolution.", "workflow."),
)


def may_be_marked(document: Document) -> bool:
    """Whether a Component seems meant for workflow state, however badly it is written."""
    if document.text("spec", "type").lower().startswith(_OTHER_CATEGORIES):
        return False
    for path in document.places:
        if path and path[0] != "metadata" and near_miss(str(path[-1]), [MARK]):
            value = document.text(*path) or "true"
        elif path[-1:] != ("value",) and _names_mark(document, path):
            value = document.text(*path[:-1], "value") or "true"
        else:
            continue
        try:
            if parse_bool(value):
                return True
        except ValueError:
            return True
    return False


def _names_mark(document: Document, path: tuple[str | int, ...]) -> bool:
    # A Component may itself be called actorstatestore.
    in_list = any(isinstance(step, int) for step in path[:-1]) or path[:2] == ("spec", "metadata")
    return (
        in_list
        and "secretKeyRef" not in path
        and near_miss(document.text(*path), [MARK]) is not None
    )


def read_candidate(document: Document, findings: Findings) -> Component | None:
    kinds.check_header(document, kinds.COMPONENT, findings)
    for item in document.items("spec", "metadata"):
        name = document.text(*item, "name")
        meant = near_miss(name, (MARK, *_ENCRYPTION_KEYS))
        if meant and meant.lower() != name.lower():
            cause = f"{quoted(name)} is not a known setting"
            findings.refuse(document.at(*item, "name"), cause, f"Did you mean {meant}?")
    return check(Component, document, findings)


def positions(component: Component) -> dict[str, int]:
    """Maps each lower-cased name to its index in `spec.metadata`. The last duplicate wins."""
    return {item.name.lower(): index for index, item in enumerate(component.spec.metadata)}


def refuse_stray_mark(component: Component, document: Document, findings: Findings) -> None:
    """Refuses an `actorStateStore` in the wrong place. A misspelt one is already refused."""
    if not any(near_miss(item.name, [MARK]) for item in component.spec.metadata):
        findings.refuse(
            document.at("spec", "metadata"),
            f"{MARK} is written where it has no effect",
            f'Make it an item of spec.metadata: {{name: {MARK}, value: "true"}}.',
        )


def is_marked(value: str, component: Component, document: Document, findings: Findings) -> bool:
    try:
        return parse_bool(value)
    except ValueError:
        where = document.at("spec", "metadata", positions(component)[MARK.lower()], "value")
        findings.refuse(where, f"{MARK} is neither true nor false", 'Give it the value "true".')
        return False


def check_store(component: Component, document: Document, findings: Findings) -> None:
    """Runs every check of a state store that needs no secret."""
    kind = canonical_type(component.spec.type)
    if not component.metadata.name:
        findings.refuse(document.at("metadata"), "metadata.name is missing", "Add it.")
    if kind not in VERSIONS:
        findings.refuse(
            document.at("spec", "type"),
            f"Perdure cannot keep workflow state in {quoted(component.spec.type)}",
            f"Use one of {', '.join(VERSIONS)}.",
        )
    elif component.spec.version.lower() not in VERSIONS[kind]:
        findings.refuse(
            document.at("spec", "version"),
            f"{kind} has no version {quoted(component.spec.version)}",
            f"Write {' or '.join(VERSIONS[kind])}.",
        )
    check_repeats(component, document, findings)
    check_required(kind, written_values(component), document, findings)
    keys = key_positions(component)
    if SECONDARY_KEY in keys and PRIMARY_KEY not in keys:
        findings.refuse(
            document.at("spec", "metadata", keys[SECONDARY_KEY]),
            f"{SECONDARY_KEY} only decrypts, so without {PRIMARY_KEY} nothing would be encrypted",
            f"Add {PRIMARY_KEY}, or make this key the primary.",
        )
    literal = {i.name.lower(): i.value for i in component.spec.metadata if not is_reference(i)}
    check_key_values(component, literal, document, findings)


def key_positions(component: Component) -> dict[str, int]:
    last = positions(component)
    return {name: last[name.lower()] for name in _ENCRYPTION_KEYS if name.lower() in last}


def check_key_values(
    component: Component, values: Mapping[str, str], document: Document, findings: Findings
) -> None:
    """An empty key is refused too: a secret that was left blank must not turn encryption off."""
    for name, index in key_positions(component).items():
        if name.lower() in values and parse_key(values[name.lower()]) is None:
            findings.refuse(
                document.at("spec", "metadata", index),
                f"{name} is not 32, 48 or 64 hexadecimal digits",
                "Make a key with 'openssl rand -hex 32'.",
            )


def written_values(component: Component) -> dict[str, str]:
    """Returns the settings as written, with a placeholder for each secret or variable."""
    return {i.name.lower(): "set" if is_reference(i) else i.value for i in component.spec.metadata}


def is_reference(item: MetadataItem) -> bool:
    return bool(item.secret_key_ref or (item.env_ref and not item.value))


def check_repeats(component: Component, document: Document, findings: Findings) -> None:
    items, last = component.spec.metadata, positions(component)
    for index, item in enumerate(items):
        where, final = document.at("spec", "metadata", index), last[item.name.lower()]
        if items[final].model_copy(update={"name": item.name}) != item:
            findings.refuse(
                document.at("spec", "metadata", final),
                f"{quoted(item.name)} is already set"
                + (f" on line {where.line}" if where.line else ""),
                "Keep one of the two.",
            )


def check_required(
    kind: str, metadata: Mapping[str, str], document: Document, findings: Findings
) -> None:
    names = _NEEDS_ONE_OF.get(kind, ())
    if names and not any(metadata.get(name.lower(), "").strip() for name in names):
        where, remedy = document.at("spec", "metadata"), "Give it a value in spec.metadata."
        for item in document.items("spec", "metadata"):
            written = document.text(*item, "name")
            if meant := near_miss(written, names):
                where = document.at(*item)
                if meant.lower() != written.lower():
                    remedy = f"Did you mean {meant} by {quoted(written)}?"
        findings.refuse(where, f"{kind} needs {names[0]}, which is missing or empty", remedy)


def refuse_second(first: Document, second: Document, findings: Findings) -> None:
    findings.refuse(
        second.at("metadata", "name"),
        f"{kinds.label(second)} is marked {MARK}, and so is {kinds.label(first)} at "
        f"{first.at('metadata', 'name')}",
        "Mark only one, or use scopes to give each app its own.",
    )


def warn_unmarked(documents: Iterable[Document], findings: Findings) -> None:
    for document in documents:
        if document.text("spec", "type").lower().startswith("state."):
            findings.warn(
                document.at(),
                f"no state Component is marked {MARK}, so workflow state goes to the data "
                f"directory and not to {kinds.label(document)}. To change that, add "
                f'{{name: {MARK}, value: "true"}} to its spec.metadata',
            )
            return
