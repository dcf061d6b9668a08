"""Pooled GPU memory. Creating a buffer takes longer than most operators do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import heappop, heappush

from wgvk.errors import OutOfMemoryError
from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation, resource_kind, texture_limit
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols
from wgvk.tensor.vtensor import vTensor

_SPARE_BYTES = 256 << 20
_SPARE_FACTOR = 3  # times the most that has been in use
_serial_numbers = itertools.count()


@dataclass(eq=False)
class _Shelf:
    """The allocations of one kind and capacity.

    The oldest free one is taken first, so that a program that repeats itself gets the same memory
    each time, and its bind groups can be used again.
    """

    capacity: tuple[int, ...]
    nbytes: int = 0
    # Also those in use: the collector would release one whose tensor is in a reference cycle.
    members: set[Allocation] = field(default_factory=set)
    free: list[tuple[int, Allocation]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Layout:
    """Metadata that are quick to compare, by identity. A shared tensor's have no shelf."""

    meta: TensorMeta
    pool: Pool
    shelf: _Shelf | None


class Memory:
    """What a torch storage holds: its elements are those of `layout.meta` in row-major order.

    Attributes:
        shared: The vTensor through which other code reaches it, if there is one.
        packed: Copies of a weight as kernels want it, which last until it is written.
    """

    __slots__ = ("__weakref__", "_entry", "allocation", "layout", "packed", "shared")

    def __init__(self, layout: Layout, shared: vTensor | None = None) -> None:
        self._entry, self.layout, self.shared = None, layout, shared
        self.packed: dict[Hashable, Memory] | None = None
        if shared:
            self.allocation = shared.allocation
        else:
            shelf = layout.shelf
            assert shelf
            self._entry = heappop(shelf.free) if shelf.free else layout.pool.create(layout, shelf)
            self.allocation = self._entry[1]

    def __del__(self, push: Callable[..., None] = heappush) -> None:  # it outlives this module
        if self._entry and self.layout.shelf:
            push(self.layout.shelf.free, self._entry)

    def as_vtensor(self) -> vTensor:
        """For use while this Memory lives."""
        return vTensor.over(self.allocation, self.layout.meta, Symbols())

    def share(self, tensor: vTensor) -> None:
        """Leaves the pool, since `tensor` may outlive this Memory, and be written unseen."""
        if self._entry and self.layout.shelf:
            self.layout.shelf.members.remove(self.allocation)
        self._entry, self.shared, self.packed = None, tensor, None
        self.layout = self.layout.pool.layout(self.layout.meta, True)


class Pool:
    """Hold the queue's lock to take memory. Work is in order, so memory is free once dropped."""

    def __init__(self, context: Context, on_trim: Callable[[], None]) -> None:
        self.context, self._on_trim = context, on_trim
        self.layout = lru_cache(4096)(self._layout)
        self._shelves: dict[Hashable, _Shelf] = {}
        self._peak = 0

    @property
    def reserved(self) -> int:
        return sum(len(shelf.members) * shelf.nbytes for shelf in self._shelves.values())

    @property
    def allocated(self) -> int:
        return self.reserved - sum(len(s.free) * s.nbytes for s in self._shelves.values())

    def trim(self) -> None:
        """Frees all that is not in use."""
        self._on_trim()
        self._peak = 0
        for shelf in self._shelves.values():
            while shelf.free:
                shelf.members.remove(shelf.free.pop()[1])
        self.context.queue.flush()

    def create(self, layout: Layout, shelf: _Shelf) -> tuple[int, Allocation]:
        allocation = Allocation(self.context, layout.meta)
        allocation.capacity = shelf.capacity
        peak, shelf.nbytes = max(self._peak, self.allocated), allocation.nbytes
        if self.reserved > (1 + _SPARE_FACTOR) * peak + _SPARE_BYTES:
            self.trim()
        self._peak = peak
        try:
            _ = allocation.resource
        except OutOfMemoryError:
            self.trim()
            self.context.synchronize()
            _ = allocation.resource
        shelf.members.add(allocation)
        return next(_serial_numbers), allocation

    def _layout(self, meta: TensorMeta, is_shared: bool = False) -> Layout:
        if is_shared:
            return Layout(meta, self, None)
        traits, need = self.context.traits, Allocation(self.context, meta).capacity
        limit = (
            traits.buffer_bytes // 16 * 16
            if meta.is_buffer
            else texture_limit(meta.storage, traits)
        )
        need = (need[0] + -need[0] % 32,) if meta.is_buffer else need  # for a view as 64 bits
        capacity = tuple(min(_rounded(size), limit) for size in need)
        key = (resource_kind(meta), capacity)
        return Layout(meta, self, self._shelves.setdefault(key, _Shelf(capacity)))


def _rounded(size: int) -> int:
    """The next number whose binary form has at most four significant digits."""
    step = 1 << max(size.bit_length() - 4, 0)
    return size + -size % step
