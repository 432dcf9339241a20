"""Parses YAML into plain data, and records the line of each value.

Every scalar but null stays the text that was written, so a password such as `0123` or `no`
survives. The models turn text into numbers and booleans where they expect one.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from perdure.manifests.problems import KeyPath, Location, ManifestError, Problem, quoted

MAX_VALUES = 50_000
"""In one file, counting an alias as what it stands for."""
MAX_DEPTH = 40
MAX_DOCUMENTS = 1000

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
# Text copied from a web page has these, and YAML takes them for letters.
_ODD_SPACE = re.compile(r"(?m)^[ -]*(?:\w+:? *)?([\u00a0\u2000-\u200b\u202f\u3000])")


@dataclass(slots=True)
class Document:
    """One YAML document as plain data, with the location of each value.

    Its accessors never fail on data of an unexpected shape, so checks can use them before the
    document is validated. `parse` makes these from files, and `delivered` from Kubernetes
    resources.
    """

    data: Any
    places: dict[KeyPath, Location]
    flaws: list[Problem] = field(default_factory=list)
    """Problems such as a duplicate key, which are reported only if the document is used."""
    overwritten: list[Any] = field(default_factory=list)
    """The earlier values of keys given twice."""

    def get(self, *path: str | int) -> Any:
        """What is at `path`, or None. Safe on data of any shape."""
        value = self.data
        for step in path:
            if isinstance(value, list) and isinstance(step, int) and step < len(value):
                value = value[step]
            else:
                value = value.get(step) if isinstance(value, dict) else None
        return value

    def text(self, *path: str | int) -> str:
        value = self.get(*path)
        return value.strip() if isinstance(value, str) else ""

    def items(self, *path: str | int) -> list[KeyPath]:
        """The path of each item in the list at `path`."""
        value = self.get(*path)
        return [(*path, index) for index in range(len(value))] if isinstance(value, list) else []

    def at(self, *path: str | int) -> Location:
        """Where `path` is written or, if it is not, the nearest thing that holds it."""
        while path not in self.places:
            path = path[:-1]
        return self.places[path]

    def overlaid(self, later: "Document") -> "Document":
        """Mappings merge key by key. Anything else, a list included, is replaced."""
        written = {path: at for path, at in later.places.items() if later.get(*path) is not None}
        return Document(_overlay(self.data, later.data), self.places | written)


def _overlay(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {key: _overlay(earlier.get(key), later.get(key)) for key in {**earlier, **later}}
    return earlier if later is None else later


def decode(content: bytes, file: Path) -> str:
    try:
        return content.decode(yaml.reader.Reader(content).encoding or "utf-8")
    except yaml.reader.ReaderError as error:
        where = Location(file, content.count(b"\n", 0, error.position) + 1)
        problem = where.problem("this is not UTF-8 text", "Save the file as UTF-8.")
        if error.encoding == "unicode":
            problem = where.problem(
                f"the file holds the control character U+{error.character:04X}",
                "Remove it, and save the file as UTF-8.",
            )
        raise ManifestError([problem]) from None


def parse(text: str, file: Path) -> list[Document]:
    """The documents that are not empty, with each `kind: List` replaced by its items."""
    # Joining files with `cat` leaves their byte-order marks at the start of lines.
    text = re.sub("(?m)^\ufeff", "", text)
    if odd := _ODD_SPACE.search(text):
        where = Location(file, text.count("\n", 0, odd.start()) + 1)
        cause = f"this line holds U+{ord(odd[1]):04X}, which only looks like a space"
        raise ManifestError([where.problem(cause, "Type ordinary spaces in its place.")])
    try:
        roots = list(_Composer(text, file).roots())
    except yaml.YAMLError as error:
        raise ManifestError([_syntax_problem(error, text, file)]) from None
    builder = _Builder(file)
    documents = [document for root in roots for document in builder.documents(root)]
    if len(documents) > MAX_DOCUMENTS:
        cause = f"the file holds more than {MAX_DOCUMENTS} documents"
        raise ManifestError([Location(file).problem(cause, "Split it.")])
    return documents


class _Composer(yaml.SafeLoader):
    """Stops as soon as a limit is exceeded, without parsing the rest of the file."""

    def __init__(self, text: str, file: Path) -> None:
        super().__init__(text)
        self._file = file
        self._nodes = self._depth = 0

    def roots(self) -> Iterator[yaml.Node]:
        while self.check_node():
            if root := self.get_node():
                yield root

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._nodes += 1
        self._depth += 1
        _check_limits(self._nodes, self._depth, Location(self._file, self.line + 1))
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _syntax_problem(error: yaml.YAMLError, text: str, file: Path) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return Location(file).problem("this is not YAML text", "Remove its control characters.")
    mark = error.problem_mark
    if text[mark.index : mark.index + 1] == "\t":
        return Location(file, mark.line + 1).problem(
            "YAML does not allow a tab here", "Replace tabs with spaces."
        )
    if error.context_mark and "scanning" in (error.context or ""):
        mark = error.context_mark  # Where the unfinished key or quotation began.
    # The parser quotes aliases and tags, and an unquoted password can look like either.
    reason = re.sub(r"(alias|handle) .*", r"\1", error.problem or "")
    return Location(file, mark.line + 1).problem(
        f"this is not valid YAML ({reason})",
        "Check the indentation, and put quotes around a value that holds punctuation.",
    )


def _check_limits(values: int, depth: int, where: Location) -> None:
    if values > MAX_VALUES:
        cause = f"the file holds more than {MAX_VALUES} values once aliases are expanded"
        raise ManifestError([where.problem(cause, "Split it, or use fewer aliases.")])
    if depth > MAX_DEPTH:
        cause = f"values are nested more than {MAX_DEPTH} deep, or an alias holds itself"
        raise ManifestError([where.problem(cause, "Flatten the file.")])


class _Builder:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._values = 0

    def documents(self, root: yaml.Node) -> Iterator[Document]:
        document = Document(None, {(): self._at(root)})
        document.data = self._value(root, (), document, 0)
        if document.text("kind").endswith("List") and document.items("items"):
            for key, items in root.value:
                if key.value == "items" and isinstance(items, yaml.SequenceNode):
                    for item in items.value:
                        yield from self.documents(item)
                    return
        if document.data is not None:
            yield document

    def _at(self, node: yaml.Node) -> Location:
        return Location(self._file, node.start_mark.line + 1)

    def _value(self, node: yaml.Node, path: KeyPath, document: Document, depth: int) -> Any:
        self._values += 1
        _check_limits(self._values, depth, self._at(node))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, document, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                document.places[*path, index] = self._at(item)
                items.append(self._value(item, (*path, index), document, depth + 1))
            return items
        if not node.tag.startswith("tag:yaml.org,"):
            document.flaws.append(
                self._at(node).problem(
                    "YAML reads a value that starts with ! as a tag", "Put quotes around it."
                )
            )
        return None if node.tag == _NULL else node.value

    def _mapping(
        self, node: yaml.MappingNode, path: KeyPath, document: Document, depth: int
    ) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            if key.tag == _MERGE:
                for base in reversed(value.value if value.id == "sequence" else [value]):
                    merged = self._value(base, path, document, depth)
                    if isinstance(merged, dict):
                        inherited |= merged
                    else:
                        cause, remedy = "<< merges only mappings", "Give it an alias of one."
                        document.flaws.append(self._at(key).problem(cause, remedy))
                continue
            # An unquoted {{ template }} is a mapping used as a key.
            name = key.value if isinstance(key, yaml.ScalarNode) else "{...}"
            built = self._value(value, (*path, name), document, depth)
            if name in own and own[name] != built:
                document.overwritten.append(own[name])
                document.flaws.append(
                    self._at(key).problem(
                        f"{quoted(name)} is already set on line {document.at(*path, name).line}",
                        "Keep one of the two, or put --- between documents.",
                    )
                )
            document.places[*path, name] = self._at(key)
            own[name] = built
        return inherited | own
