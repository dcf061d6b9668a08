"""Nests of tuples, lists and dicts."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any


class Fields(dict[str, Any]):
    """Stands for an object of a class that is not at hand: read it by key, attribute or number."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field {name!r}; there are {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, int | slice)
        return tuple(self.values())[key] if is_position else super().__getitem__(key)


class Record(tuple[Any, ...]):
    """Stands for a named tuple of a class that is not at hand. `record` makes one."""

    _fields: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return record, (self._fields, tuple(self))


def record(names: Sequence[str], items: Iterable[Any]) -> Any:
    """A named tuple."""
    return _record_class(tuple(names))(*items)


@lru_cache(maxsize=256)
def _record_class(names: tuple[str, ...]) -> type:
    return type("Record", (namedtuple("Record", names, rename=True), Record), {})


def flat(tree: Any) -> Iterator[Any]:
    """All leaves, in order."""
    if isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from flat(child)
    else:
        yield tree


def leaves[Leaf](tree: Any, kind: type[Leaf]) -> Iterator[Leaf]:
    """The leaves of type `kind`, in order."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(child, kind)


def map_leaves[Leaf](function: Callable[[Leaf], Any], tree: Any, kind: type[Leaf]) -> Any:
    """The same nest with `function` applied to each leaf of type `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, child, kind) for child in tree)
    if type(tree) in (dict, Fields):
        return type(tree)((key, map_leaves(function, child, kind)) for key, child in tree.items())
    if isinstance(tree, Record):
        return record(tree._fields, map_leaves(function, tuple(tree), kind))
    return tree
