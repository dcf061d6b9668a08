"""GPU memory that one or more tensors live in."""

import math
import operator
from collections.abc import Hashable
from weakref import WeakValueDictionary

from wgvk.errors import OutOfMemoryError, StateError
from wgvk.gpu.adapter import Traits
from wgvk.gpu.context import Context
from wgvk.gpu.native import protect
from wgvk.gpu.resources import STORAGE, Buffer, Texture, create_buffer, create_texture
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import Symbols

_shared: "WeakValueDictionary[int, Allocation]" = WeakValueDictionary()
_NO_SYMBOLS = Symbols()
_LARGEST_SPARE_BYTES = 1 << 20
_MAX_ELEMENTS = 1 << 31  # kernels index in 32 bits


def resource_kind(meta: TensorMeta) -> Hashable:
    """Equal for tensors that can live in the same buffer or texture."""
    return None if meta.is_buffer else (meta.storage, meta.texel_format)


def texture_limit(storage: StorageType, traits: Traits) -> int:
    """The largest extent of a texture."""
    is_flat = storage is StorageType.TEXTURE_2D
    return traits.texture_2d_extent if is_flat else traits.texture_3d_extent


def check_limits(meta: TensorMeta, traits: Traits) -> tuple[int, ...]:
    """A tensor's footprint, unless the adapter cannot hold it."""
    need = tuple(map(int, meta.footprint))
    if int(meta.span) >= _MAX_ELEMENTS:
        problem = f"has over {_MAX_ELEMENTS - 1:,} elements"
    elif meta.is_buffer and need[0] > traits.buffer_bytes:
        problem = f"needs {need[0]:,} bytes, and a buffer holds {traits.buffer_bytes:,} at most"
    elif not meta.is_buffer and max(need) > (limit := texture_limit(meta.storage, traits)):
        problem = f"needs extents {need}, and this adapter allows {limit}; use a buffer"
    else:
        return need
    raise OutOfMemoryError(f"a {meta.dtype} tensor of sizes {list(meta.sizes)} {problem}")


class Allocation:
    """One buffer or texture, created on first use and as large as the largest tensor in it."""

    _spare_key: Hashable = None
    usage = STORAGE  # of a buffer

    def __init__(self, context: Context, meta: TensorMeta) -> None:
        self.context = context
        self._storage, self._dtype = meta.storage, meta.dtype
        self._resource: Buffer | Texture | None = None
        self._view: object = None
        self.capacity = check_limits(meta, context.traits)

    @classmethod
    def recycled(cls, context: Context, meta: TensorMeta) -> "Allocation":
        """Memory with any contents, for a tensor that is about to be filled.

        Creating a small resource takes longer than filling it, so the last few are used again.
        """
        allocation = cls(context, meta)
        if allocation.nbytes <= _LARGEST_SPARE_BYTES:
            key = allocation._spare_key = (resource_kind(meta), allocation.capacity)
            allocation._resource, allocation._view = context.spares.pop(key, (None, None))
            allocation._protect()
        return allocation

    def __del__(self) -> None:
        self.context.lent.pop(id(self), None)
        if self._spare_key and self._resource:
            self.context.keep_spare(self._spare_key, (self._resource, self._view))

    def _protect(self) -> None:
        """In a reference cycle, the collector would release what `__del__` is about to keep."""
        if self._spare_key:
            self.context.lent[id(self)] = self._resource, self._view

    @property
    def is_recycled(self) -> bool:
        return self._spare_key is not None

    def share(self) -> "Allocation":
        """Notes that other code gets the resource, and may keep it longer."""
        self._spare_key, _shared[id(self.resource)] = None, self
        protect(self.resource)
        return self

    @classmethod
    def wrapping(
        cls, context: Context, meta: TensorMeta, resource: Buffer | Texture
    ) -> "Allocation":
        """Memory that other code holds. Kernels must know when two tensors are in the same."""
        known = _shared.get(id(resource))
        if known and known._resource is resource:
            return known
        allocation = cls(context, meta)
        allocation._resource = resource
        allocation.capacity = (resource.size,) if isinstance(resource, Buffer) else resource.size
        return allocation.share()

    @property
    def exists(self) -> bool:
        return self._resource is not None

    @property
    def nbytes(self) -> int:
        return self._bytes_for(self.capacity)

    def holds(self, meta: TensorMeta, symbols: Symbols = _NO_SYMBOLS) -> bool:
        return all(map(operator.ge, self.capacity, map(symbols.evaluate, meta.footprint)))

    def growth(self, meta: TensorMeta) -> int:
        """The bytes that `reserve` would add."""
        return self._bytes_for(self._grown(meta)) - self.nbytes

    def reserve(self, meta: TensorMeta) -> None:
        """Makes room for a tensor. Growing discards the contents."""
        if not self.holds(meta):
            check_limits(meta, self.context.traits)
            self._resource = self._view = self._spare_key = None
            self.capacity = self._grown(meta)

    @property
    def resource(self) -> Buffer | Texture:
        if self._resource is None:
            device = self.context.device
            if self._storage is StorageType.BUFFER:
                self._resource = create_buffer(device, self.capacity[0], self.usage)
            else:
                rank = 2 if self._storage is StorageType.TEXTURE_2D else 3
                format = str(self._dtype.texel_format)
                self._resource = create_texture(device, self.capacity, format, rank)
            self._protect()
        return self._resource

    @property
    def buffer(self) -> Buffer:
        resource = self.resource
        if not isinstance(resource, Buffer):
            raise StateError("this tensor lives in a texture, not in a buffer")
        return resource

    @property
    def texture(self) -> Texture:
        resource = self.resource
        if not isinstance(resource, Texture):
            raise StateError("this tensor lives in a buffer, not in a texture")
        return resource

    @property
    def view(self) -> object:
        """The texture as a kernel binds it."""
        if self._view is None:
            self._view = self.texture.create_view(mip_level_count=1)
            self._protect()
        return self._view

    def _grown(self, meta: TensorMeta) -> tuple[int, ...]:
        return tuple(map(max, self.capacity, map(int, meta.footprint)))

    def _bytes_for(self, capacity: tuple[int, ...]) -> int:
        unit = 1 if self._storage is StorageType.BUFFER else 4 * self._dtype.itemsize
        return unit * math.prod(capacity)
