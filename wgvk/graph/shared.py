"""Memory that tensors with separate lifetimes take turns in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation, resource_kind
from wgvk.layout.meta import TensorMeta

_Key = TypeVar("_Key")


class SharedObject:
    """One buffer, and one texture per format and dimension, since WebGPU cannot alias those."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.allocations: dict[Hashable, Allocation] = {}

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.allocations.values())

    def would_discard(self, meta: TensorMeta) -> bool:
        """Whether making room for a tensor would lose what has been written."""
        allocation = self.allocations.get(resource_kind(meta))
        return bool(allocation and allocation.exists and not allocation.holds(meta))

    def place(self, meta: TensorMeta) -> Allocation:
        """Makes room for a tensor."""
        kind = resource_kind(meta)
        if kind not in self.allocations:
            self.allocations[kind] = Allocation(self._context, meta)
        self.allocations[kind].reserve(meta)
        return self.allocations[kind]


def best_fit(free: Iterable[tuple[_Key, SharedObject]], meta: TensorMeta) -> _Key | None:
    """The object that a tensor adds least to, unless memory of its own would cost less."""
    best, least = None, (int(meta.nbytes), 0)
    for key, shared in free:
        allocation = shared.allocations.get(resource_kind(meta))
        if allocation and (cost := (allocation.growth(meta), allocation.nbytes)) < least:
            best, least = key, cost
    return best
