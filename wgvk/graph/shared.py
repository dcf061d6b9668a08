"""Memory that tensors with separate lifetimes take turns in."""

from __future__ import annotations

from collections.abc import Hashable

from wgvk.gpu.context import Context
from wgvk.layout.meta import TensorMeta
from wgvk.runtime.allocation import Allocation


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
        allocation = self.allocations.get(_kind(meta))
        return bool(allocation and allocation.exists and not allocation.holds(meta))

    def place(self, meta: TensorMeta) -> Allocation:
        """Makes room for a tensor."""
        kind = _kind(meta)
        if kind not in self.allocations:
            self.allocations[kind] = Allocation(self._context, meta)
        self.allocations[kind].reserve(meta)
        return self.allocations[kind]


def _kind(meta: TensorMeta) -> Hashable:
    return None if meta.is_buffer else (meta.storage, meta.texel_format)
