"""Allocation: the GPU memory that one or more tensors live in."""

from __future__ import annotations

import operator
from functools import cached_property
from weakref import WeakValueDictionary

from wgvk.errors import StateError
from wgvk.gpu.allocator import Allocator, Block, Room, Shelf, check_limits
from wgvk.gpu.context import Context
from wgvk.gpu.patches import protect
from wgvk.gpu.resources import Buffer, Texture
from wgvk.gpu.tickets import Ticket
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols

_shared: WeakValueDictionary[int, Allocation] = WeakValueDictionary()
_NO_SYMBOLS = Symbols()
_LARGEST_SPARE_BYTES = 1 << 20


class Allocation:
    """One buffer or texture, created on first use and as large as the largest tensor in it.

    Attributes:
        tickets: The deferred work that its contents come from, whose faults a reader must raise.
    """

    tickets = frozenset[Ticket]()
    _shelf: Shelf | None = None

    def __init__(self, context: Context, meta: TensorMeta) -> None:
        self.context, self.room = context, check_limits(meta, context.traits)

    @classmethod
    def borrowed(cls, context: Context, allocator: Allocator, shelf: Shelf) -> Allocation:
        """Memory with any contents, which goes back on its shelf when this object is dropped."""
        allocation = cls.__new__(cls)
        allocation.context, allocation.room, allocation._shelf = context, shelf.room, shelf
        allocation.block = allocator.lend(shelf, allocation)
        return allocation

    @classmethod
    def recycled(
        cls, context: Context, meta: TensorMeta, allocator: Allocator | None = None
    ) -> Allocation:
        """Memory for a tensor that is about to be filled, borrowed from `allocator`.

        By default only a small one is, from the context's: creating it outlasts filling it.
        """
        room = check_limits(meta, context.traits)
        if not allocator and room.nbytes > _LARGEST_SPARE_BYTES:
            return cls(context, meta)
        allocator = allocator or context.allocator
        return cls.borrowed(context, allocator, allocator.shelf(room))

    @classmethod
    def wrapping(cls, context: Context, meta: TensorMeta, resource: Buffer | Texture) -> Allocation:
        """Memory that other code holds. Kernels must know when two tensors are in the same."""
        known = _shared.get(id(resource))
        if known and known.resource is resource:
            return known
        allocation = cls(context, meta)
        capacity = (resource.size,) if isinstance(resource, Buffer) else resource.size
        allocation.room = allocation.room._replace(capacity=capacity)
        allocation.block = Block(resource, allocation.room)
        return allocation.share()

    def share(self) -> Allocation:
        """Notes that other code gets the resource, and may keep it longer."""
        self._keep_for_good()
        _shared[id(self.resource)] = self
        protect(self.resource)
        return self

    @cached_property
    def block(self) -> Block:
        return self.context.allocator.create(self.room)

    @property
    def exists(self) -> bool:
        return "block" in vars(self)

    @property
    def nbytes(self) -> int:
        return self.room.nbytes

    @property
    def resource(self) -> Buffer | Texture:
        return self.block.resource

    @property
    def buffer(self) -> Buffer:
        if not isinstance(resource := self.block.resource, Buffer):
            raise StateError("this tensor lives in a texture, not in a buffer")
        return resource

    @property
    def texture(self) -> Texture:
        if not isinstance(resource := self.block.resource, Texture):
            raise StateError("this tensor lives in a buffer, not in a texture")
        return resource

    def holds(self, meta: TensorMeta, symbols: Symbols = _NO_SYMBOLS) -> bool:
        return all(map(operator.ge, self.room.capacity, map(symbols.evaluate, meta.footprint)))

    def reserve(self, meta: TensorMeta) -> None:
        """Makes room for a tensor. Growing discards the contents."""
        if not self.holds(meta):
            room: Room = self.room.grown_for(check_limits(meta, self.context.traits))
            self._keep_for_good()
            vars(self).pop("block", None)
            self.room = room

    def _keep_for_good(self) -> None:
        if shelf := self._shelf:
            self.block.loan = self._shelf = None
            del shelf.blocks[self.block.serial_number]
            shelf.returns.append(shelf.nbytes)
