"""Nests of tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Leaf = TypeVar("_Leaf")


def leaves(tree: Any, kind: type[_Leaf]) -> Iterator[_Leaf]:
    """The leaves of type `kind`, in order."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(child, kind)


def map_leaves(function: Callable[[_Leaf], Any], tree: Any, kind: type[_Leaf]) -> Any:
    """The same nest with `function` applied to each leaf of type `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) is dict:
        return {key: map_leaves(function, child, kind) for key, child in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, child, kind) for child in tree)
    return tree
