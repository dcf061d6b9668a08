"""The allocator: creates buffers and textures, and keeps them for reuse, since that is slow."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from heapq import heappop, heappush
from typing import ClassVar, NamedTuple, Protocol

from wgvk.errors import OutOfMemoryError
from wgvk.gpu.adapter import Traits
from wgvk.gpu.queue import Queue
from wgvk.gpu.resources import Buffer, Texture, create_buffer, create_texture
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import Symbols

_MAX_ELEMENTS = 1 << 31  # kernels index in 32 bits
_SPARE_BYTES = 256 << 20
_SPARE_FACTOR = 3  # times the most that has been in use
_NO_SYMBOLS = Symbols()
_serial_numbers = itertools.count()


class Room(NamedTuple):
    """A kind of resource and its capacity: the bytes of a buffer, or the extents of a texture."""

    storage: StorageType
    format: str
    unit: int  # the bytes of a texel
    capacity: tuple[int, ...]

    @classmethod
    def of(cls, meta: TensorMeta, symbols: Symbols = _NO_SYMBOLS) -> Room:
        """What a tensor needs."""
        capacity = tuple(map(symbols.evaluate, meta.footprint))
        if meta.is_buffer:
            return cls(meta.storage, "", 1, capacity)
        return cls(meta.storage, str(meta.texel_format), 4 * meta.dtype.itemsize, capacity)

    @property
    def nbytes(self) -> int:
        return self.unit * math.prod(self.capacity)

    def holds(self, other: Room) -> bool:
        return all(map(operator.ge, self.capacity, other.capacity))

    def grown_for(self, other: Room) -> Room:
        return Room(*self[:3], tuple(map(max, self.capacity, other.capacity)))

    def rounded(self, traits: Traits) -> Room:
        """Up to four significant binary digits, so that like sizes share their memory."""
        capacity, limit = self.capacity, traits.texture_extent(self.storage)
        if self.storage is StorageType.BUFFER:  # 32 bytes are four elements of a 64-bit view
            capacity, limit = (capacity[0] + -capacity[0] % 32,), traits.buffer_bytes // 16 * 16
        steps = ((n, 1 << max(n.bit_length() - 4, 0)) for n in capacity)
        return Room(*self[:3], tuple(min(n + -n % step, limit) for n, step in steps))


def check_limits(meta: TensorMeta, traits: Traits) -> Room:
    """The room that a tensor needs, unless the adapter cannot hold it."""
    need = (room := Room.of(meta)).capacity
    if int(meta.span) >= _MAX_ELEMENTS:
        problem = f"has over {_MAX_ELEMENTS - 1:,} elements"
    elif meta.is_buffer and need[0] > traits.buffer_bytes:
        problem = f"needs {need[0]:,} bytes, and a buffer holds {traits.buffer_bytes:,} at most"
    elif not meta.is_buffer and max(need) > (limit := traits.texture_extent(meta.storage)):
        problem = f"needs extents {need}, and this adapter allows {limit}; use a buffer"
    else:
        return room
    raise OutOfMemoryError(f"a {meta.dtype} tensor of sizes {list(meta.sizes)} {problem}")


def best_fit[Key](free: Iterable[tuple[Key, Room]], need: Room) -> Key | None:
    """The room that a tensor adds least to, unless memory of its own would cost less."""
    best, least = None, (need.nbytes, 0)
    for key, room in free:
        if room[:2] == need[:2]:
            cost = room.grown_for(need).nbytes - room.nbytes, room.nbytes
            best, least = (key, cost) if cost < least else (best, least)
    return best


class Binder(Protocol):
    """Something that caches bind groups, which keep their resources alive."""

    def forget(self, token: object) -> None: ...


class Block:
    """One buffer or texture.

    Attributes:
        token: Stands for it in the keys of caches, without keeping it alive.
        binders: Those that must forget the token when it is freed.
    """

    loan: weakref.ref[object] | None = None
    give_back: Callable[[object], object]

    def __init__(self, resource: Buffer | Texture, room: Room) -> None:
        self.resource, self.room, self.token = resource, room, object()
        self.serial_number = next(_serial_numbers)
        self.binders = set[weakref.ref[Binder]]()

    def __del__(self) -> None:
        for reference in getattr(self, "binders", ()):
            if binder := reference():
                binder.forget(self.token)

    @cached_property
    def view(self) -> object:
        """A texture as a kernel binds it."""
        assert isinstance(self.resource, Texture)
        return self.resource.create_view(mip_level_count=1)


class Shelf:
    """The blocks of one Room, lent or free.

    The oldest free one is lent first, so that a program that repeats itself gets the same memory
    each time, and its bind groups can be used again.
    """

    def __init__(self, room: Room, returns: list[int]) -> None:
        self.room, self.nbytes, self.returns = room, room.nbytes, returns
        self.blocks: dict[int, Block] = {}
        self.free: list[int] = []  # a heap of serial numbers


class Allocator:
    """Lends blocks. Work is in order, so a block is free as soon as its borrower is dropped.

    Attributes:
        most_allocated, most_reserved: The peaks since `reset_peaks`.
    """

    _all: ClassVar[weakref.WeakSet[Allocator]] = weakref.WeakSet()

    def __init__(self, queue: Queue, traits: Traits) -> None:
        self._queue, self._traits, self._peak = queue, traits, 0
        self._lent = self.most_allocated = self.most_reserved = 0
        self._returns: list[int] = []  # the bytes of the loans that have ended, until `lend` counts
        self._shelves = weakref.WeakValueDictionary[Room, Shelf]()
        self._stocked: set[Shelf] = set()
        self._scratch: list[Block] = []
        with queue.lock:
            Allocator._all.add(self)

    @property
    def blocks(self) -> list[Block]:
        return [*self._scratch, *(x for shelf in self._stocked for x in shelf.blocks.values())]

    @property
    def allocated(self) -> int:
        """The bytes that are lent."""
        with self._queue.lock:
            return self._lent - sum(self._returns)

    @property
    def reserved(self) -> int:
        """The bytes that are lent or kept."""
        kept = sum(len(shelf.blocks) * shelf.nbytes for shelf in list(self._stocked))
        return kept + sum(block.room.nbytes for block in self._scratch)

    def reset_peaks(self) -> None:
        self.most_allocated, self.most_reserved = self.allocated, self.reserved

    def create(self, room: Room) -> Block:
        """A block of zeros that belongs to the caller. If memory is short, spare ones go first."""
        try:
            return self._create(room)
        except OutOfMemoryError:
            with self._queue.lock:
                for allocator in [x for x in Allocator._all if x._queue is self._queue]:
                    allocator.trim()
                self._queue.fence.wait(self._queue.fence.submitted)
            return self._create(room)

    def shelf(self, room: Room) -> Shelf:
        with self._queue.lock:
            found = self._shelves.get(room)
            return found or self._shelves.setdefault(room, Shelf(room, self._returns))

    def lend(self, shelf: Shelf, borrower: object) -> Block:
        """A block with any contents, for as long as `borrower` lives."""
        with self._queue.lock:
            block = shelf.blocks[heappop(shelf.free)] if shelf.free else self._stock(shelf)
            block.loan = weakref.ref(borrower, block.give_back)
            self._lent += shelf.nbytes
            while self._returns:
                self._lent -= self._returns.pop()
            if self._lent > self.most_allocated:
                self.most_allocated = self._lent
            return block

    def scratch(self, needs: Sequence[Room]) -> list[Block]:
        """Distinct blocks that hold nothing from one run to the next, so that all runs share them.

        Hold the queue's lock. A block that grows is replaced, so keep only weak references.
        """
        free, found = {block: block.room for block in self._scratch}, []
        for need in needs:
            block = old = best_fit(free.items(), need)
            if block is None or not free.pop(block).holds(need):
                block = self.create(old.room.grown_for(need.rounded(self._traits)) if old else need)
                self._scratch = [*(x for x in self._scratch if x is not old), block]
                self.most_reserved = max(self.most_reserved, self.reserved)
            found.append(block)
        return found

    def trim(self) -> None:
        """Frees all that is not lent."""
        with self._queue.lock:
            self._peak, self._scratch = 0, []
            for shelf in self._stocked:
                while shelf.free:
                    del shelf.blocks[shelf.free.pop()]
            self._stocked = {shelf for shelf in self._stocked if shelf.blocks}
            self._queue.flush()

    def _stock(self, shelf: Shelf) -> Block:
        peak = max(self._peak, self.allocated)
        if sum(len(x.free) * x.nbytes for x in self._stocked) > _SPARE_FACTOR * peak + _SPARE_BYTES:
            self.trim()
        self._peak, block = peak, self.create(shelf.room)
        # `next(pushes, reference)` is all C: a Python callback would swallow a Ctrl-C.
        pushes = map(heappush, itertools.repeat(shelf.free), itertools.repeat(block.serial_number))
        counts = map(shelf.returns.append, itertools.repeat(shelf.nbytes))
        block.give_back = partial(next, zip(pushes, counts, strict=False))
        self._stocked.add(shelf)
        shelf.blocks[block.serial_number] = block
        self.most_reserved = max(self.most_reserved, self.reserved)
        return block

    def _create(self, room: Room) -> Block:
        device = self._queue.fence.device
        if room.storage is StorageType.BUFFER:
            return Block(create_buffer(device, room.capacity[0]), room)
        rank = 2 if room.storage is StorageType.TEXTURE_2D else 3
        return Block(create_texture(device, room.capacity, room.format, rank), room)
