"""The digest of each section of an instance, kept up to date at a cost that follows the change.

Each section is a hash tree of fixed depth, in which an entry's number decides its place. A commit
hashes the entries that it writes, and the few nodes above them. This is part of the stored format.
"""

from collections.abc import Mapping
from hashlib import sha256

from perdure_sidecar.core.records import Section, Write

EMPTY = bytes(32)
"""The digest of a section with no entry."""

_BITS = 6
_TOP = 2
"""Nodes at levels 0 and 1 have up to 64 children, and the root one for every 4,096 numbers."""


class Digests:
    """The hash trees of one instance's sections. It holds no entry, only digests.

    `SignedStore` builds it when it loads an instance, and updates it with each commit.
    """

    __slots__ = ("_entries", "_nodes", "roots")

    def __init__(self, entries: Mapping[Section, Mapping[int, bytes]]) -> None:
        self._nodes: dict[tuple[int, int, int], dict[int, bytes]] = {}
        """The children's digests, by the node's section, level and index."""
        self._entries = 0
        self.roots = [EMPTY] * len(Section)
        for section, stored in entries.items():
            self._update(section, {number: _leaf(number, data) for number, data in stored.items()})

    @property
    def footprint(self) -> int:
        """Roughly the bytes of memory that it uses."""
        return 700 + 350 * len(self._nodes) + 140 * self._entries

    def apply(self, write: Write) -> None:
        if write.clear:
            for key in [key for key in self._nodes if key[0] in write.clear]:
                children = self._nodes.pop(key)
                self._entries -= 0 if key[1] else len(children)
                self.roots[key[0]] = EMPTY
        changes: dict[Section, dict[int, bytes]] = {}
        for section, number in write.remove:
            changes.setdefault(section, {})[number] = EMPTY
        for section, number, data in write.put:
            changes.setdefault(section, {})[number] = _leaf(number, data)
        for section, changed in changes.items():
            self._update(section, changed)

    def _update(self, section: Section, changed: Mapping[int, bytes]) -> None:
        nodes = self._nodes
        for level in range(_TOP + 1):
            touched: dict[int, dict[int, bytes]] = {}
            for child, digest in changed.items():
                index = child >> _BITS if level < _TOP else 0
                children = touched[index] = nodes.setdefault((section, level, index), {})
                before = len(children)
                if digest is EMPTY:
                    children.pop(child, None)
                else:
                    children[child] = digest
                if not level:
                    self._entries += len(children) - before
            changed = {}
            for index, children in touched.items():
                changed[index] = _node(children)
                if not children:
                    del nodes[section, level, index]
        if changed:
            self.roots[section] = changed[0]


def _leaf(number: int, data: bytes) -> bytes:
    digest = sha256(b"entry %d:" % number)
    digest.update(data)
    return digest.digest()


def _node(children: dict[int, bytes]) -> bytes:
    """A leaf holds its own number, so an only child can stand for its parent."""
    if len(children) < 2:
        return next(iter(children.values()), EMPTY)
    return sha256(b"node" + b"".join([children[key] for key in sorted(children)])).digest()
