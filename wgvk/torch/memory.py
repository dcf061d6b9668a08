"""Memory: what a torch storage on the device holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from wgvk.gpu.allocator import Shelf, check_limits
from wgvk.gpu.context import Context
from wgvk.layout.meta import TensorMeta
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.vtensor import vTensor


@dataclass(frozen=True, eq=False)
class Layout:
    """Metadata that are quick to compare, by identity. A shared tensor's have no shelf."""

    meta: TensorMeta
    owner: Layouts
    shelf: Shelf | None

    def allocate(self) -> Allocation:
        assert self.shelf
        return Allocation.borrowed(self.owner.context, self.owner.allocator, self.shelf)


class Layouts:
    """`of(meta)` gives the one Layout for some metadata in a context."""

    def __init__(self, context: Context) -> None:
        self.context, self.allocator = context, context.allocator
        self.of = lru_cache(4096)(self._make)

    def allocate(self, _: Context, meta: TensorMeta) -> Allocation:
        return self.of(meta).allocate()

    def _make(self, meta: TensorMeta, is_shared: bool = False) -> Layout:
        if is_shared:
            return Layout(meta, self, None)
        room = check_limits(meta, self.context.traits).rounded(self.context.traits)
        return Layout(meta, self, self.allocator.shelf(room))


class Memory:
    """An Allocation whose elements are those of `layout.meta` in row-major order.

    Attributes:
        shared: The vTensor through which other code reaches it, if there is one.
        packed: Copies of a weight as kernels want it, which last until it is written.
        watched: Something for weak references, which lasts until it is written.
    """

    __slots__ = ("__weakref__", "allocation", "layout", "packed", "shared", "watched")

    def __init__(self, layout: Layout, allocation: Allocation | None = None) -> None:
        self.layout, self.allocation = layout, allocation or layout.allocate()
        self.shared: vTensor | None = None
        self.packed: Prepacked | None = None
        self.watched: set[None] | None = None

    def as_vtensor(self) -> vTensor:
        return vTensor.over(self.allocation, self.layout.meta)

    def note_write(self) -> None:
        self.packed = self.watched = None

    def share(self, tensor: vTensor) -> Memory:
        """From now on it stays where it is, and may be written unseen through `tensor`."""
        self.shared, self.layout = tensor, self.layout.owner.of(self.layout.meta, True)
        self.note_write()
        return self
