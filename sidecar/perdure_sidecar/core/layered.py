"""Copies of large mappings, at a cost that does not follow their size.

Every commit starts from a copy of the instance's inbox, timers, children and so on. With plain
copies, an instance that has ten thousand of them would pay for all of them each time that one
changes.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import chain, filterfalse
from math import isqrt
from operator import methodcaller
from typing import Generic, Protocol, TypeAlias, TypeVar

K = TypeVar("K")
V = TypeVar("V")

SMALL = 256
"""Up to this size a `dict` is copied, which is quicker than any sharing."""


class Layered(MutableMapping[K, V], Generic[K, V]):
    """A mapping that shares most of its entries with its copies, and keeps its own changes apart.

    It behaves like a `dict`, order included. Only `copy_of` and `with_first` create one.
    """

    __slots__ = ("_added", "_changed", "_first", "_removed", "_shared")

    def __init__(self, shared: Mapping[K, V]) -> None:
        self._shared = shared if isinstance(shared, dict) else dict(shared)
        """Never edited."""
        self._removed: set[K] = set()
        self._changed: dict[K, V] = {}
        self._first: dict[K, V] = {}
        self._added: dict[K, V] = {}

    def __len__(self) -> int:
        return len(self._first) + len(self._shared) - len(self._removed) + len(self._added)

    def __contains__(self, key: object) -> bool:
        return (
            key in self._added
            or key in self._first
            or (key in self._shared and key not in self._removed)
        )

    def __getitem__(self, key: K) -> V:
        for own in (self._added, self._first, self._changed):
            if key in own:
                return own[key]
        if key in self._removed:
            raise KeyError(key)
        return self._shared[key]

    def __setitem__(self, key: K, value: V) -> None:
        if key in self._first:
            self._first[key] = value
        elif key in self._shared and key not in self._removed:
            self._changed[key] = value
        else:
            self._added[key] = value

    def __delitem__(self, key: K) -> None:
        if key in self._first:
            del self._first[key]
        elif key in self._shared and key not in self._removed:
            self._removed.add(key)
            self._changed.pop(key, None)
        else:
            del self._added[key]

    def __iter__(self) -> Iterator[K]:
        kept = filterfalse(self._removed.__contains__, self._shared)
        return chain(self._first, kept, self._added)

    def __reversed__(self) -> Iterator[K]:
        kept = filterfalse(self._removed.__contains__, reversed(self._shared))
        return chain(reversed(self._added), kept, reversed(self._first))

    def copy(self) -> "Table[K, V]":
        """Its own changes are copied, until there are enough of them to pay for a fresh start."""
        own = len(self._first) + len(self._removed) + len(self._changed) + len(self._added)
        if own > 3 * isqrt(len(self._shared)):
            return copy_of(self._merged())
        twin = Layered(self._shared)
        twin._removed, twin._changed = self._removed.copy(), self._changed.copy()
        twin._first, twin._added = self._first.copy(), self._added.copy()
        return twin

    def put_first(self, entries: dict[K, V]) -> None:
        self._first = entries | self._first

    def _merged(self) -> dict[K, V]:
        kept = self._shared | self._changed
        for key in self._removed:
            del kept[key]
        return {**self._first, **kept, **self._added}


Table: TypeAlias = dict[K, V] | Layered[K, V]


class Copier(Protocol):
    """Copies a table. `Draft` picks one for all the tables of an instance."""

    def __call__(self, table: Table[K, V], /) -> Table[K, V]: ...


_plain_copy: Copier = methodcaller("copy")


def copy_of(table: Table[K, V]) -> Table[K, V]:
    """The original must never be edited again."""
    return Layered(table) if type(table) is dict and len(table) > SMALL else table.copy()


def copier(most: int) -> Copier:
    """How to copy tables that have never had more than that many entries."""
    return copy_of if most > SMALL else _plain_copy


def with_first(entries: dict[K, V], table: Table[K, V]) -> Table[K, V]:
    """Puts entries with new keys before all the others. Use the result in place of `table`."""
    if isinstance(table, dict):
        return entries | table
    table.put_first(entries)
    return table
