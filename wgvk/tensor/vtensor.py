"""A tensor in GPU memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.resources import Buffer, Texture
from wgvk.layout.dtypes import ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.meta import GPUMemoryLayout, StorageType, TensorMeta, as_sizes, cached_meta
from wgvk.layout.symbolic import Size, Symbols, symbol
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.copies import download
from wgvk.runtime.host import HostTensor, to_numpy

_serial_numbers = itertools.count()


def make_meta(
    sizes: Iterable[Size], dtype: ScalarTypeLike, storage_type: int, memory_layout: int
) -> TensorMeta:
    """Checks a user's description of a tensor."""
    storage, layout = _member(StorageType, storage_type), _member(GPUMemoryLayout, memory_layout)
    return cached_meta(as_sizes(sizes), convert_dtype(dtype), storage, int(layout))


def _member[Enum: IntEnum](enum: type[Enum], value: int) -> Enum:
    is_foreign = isinstance(value, IntEnum) and not isinstance(value, enum)
    if is_foreign or value not in enum.__members__.values():
        raise ArgumentTypeError(f"expected a {enum.__name__}, not {value!r}")
    return enum(value)


class vTensor:
    """A tensor in a GPU buffer or texture. A new one holds zeros.

    A quantized dtype holds integer codes, which stand for `(code - zero_point) * scale`.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        dtype: ScalarTypeLike = ScalarType.Float,
        storage_type: StorageType = StorageType.TEXTURE_3D,
        memory_layout: GPUMemoryLayout = GPUMemoryLayout.TENSOR_CHANNELS_PACKED,
        *,
        scale: float | None = None,
        zero_point: int = 0,
        context: Context | None = None,
    ) -> None:
        meta = make_meta(sizes, dtype, storage_type, memory_layout)
        self._attach(Allocation(context_or_default(context), meta), meta, Symbols())
        if scale is not None:
            self.set_quantization(scale, zero_point)

    @classmethod
    def over(
        cls, allocation: Allocation, meta: TensorMeta, symbols: Symbols | None = None
    ) -> vTensor:
        """A tensor in memory that exists already."""
        tensor = cls.__new__(cls)
        tensor._attach(allocation, meta, symbols or Symbols())
        return tensor

    def _attach(self, allocation: Allocation, meta: TensorMeta, symbols: Symbols) -> None:
        self.allocation, self.symbols = allocation, symbols
        self.declared = meta  # with a symbol for each size that changes
        self.created = meta
        self.is_view = False
        self.scale: float | None = None
        self.zero_point = 0
        self._serial_number = next(_serial_numbers)

    def __repr__(self) -> str:
        where = f"{self.storage_type.name}, packed_dim={self.packed_dim}"
        return f"vTensor({list(self.sizes)}, {self.dtype.name}, {where})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ArgumentError("a vTensor is on the GPU, so an array of it is always a copy")
        array = np.empty(self.sizes, self.dtype.numpy)
        download(self.allocation, self.meta, HostTensor(array, self.dtype))
        return np.asarray(to_numpy(array, self.dtype), dtype)

    @property
    def meta(self) -> TensorMeta:
        """All metadata, at the current sizes."""
        return self.declared.evaluated(self.symbols)

    @property
    def context(self) -> Context:
        """The context whose device holds the tensor."""
        return self.allocation.context

    @property
    def sizes(self) -> tuple[int, ...]:
        """The current size of each dim."""
        declared: Any = self.declared.sizes
        return declared if self.declared.is_static else self._evaluate(declared)

    @property
    def dim(self) -> int:
        """The rank."""
        return self.declared.rank

    @property
    def numel(self) -> int:
        """The number of elements."""
        return self.symbols.evaluate(self.declared.numel)

    @property
    def dtype(self) -> ScalarType:
        """The element type."""
        return self.declared.dtype

    @property
    def storage_type(self) -> StorageType:
        """Whether it lives in a buffer or in a texture."""
        return self.declared.storage

    @property
    def packed_dim(self) -> int:
        """The dim whose neighbours lie side by side: 0 for width, 1 for height, 2 for channels."""
        return self.declared.packed_dim

    @property
    def dim_order(self) -> tuple[int, ...]:
        """The dims, from the slowest in a buffer to the fastest."""
        return self.declared.dim_order

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each dim of a buffer, in elements."""
        return self._evaluate(self.meta.strides)

    @property
    def unsqueezed_strides(self) -> tuple[int, ...]:
        """The strides, extended on the left to four with `numel`."""
        return (self.numel,) * (4 - len(self.strides)) + self.strides

    @property
    def padded_sizes(self) -> tuple[int, ...]:
        """The sizes extended on the left to four, with the packed dim rounded up to 4."""
        return self._evaluate(self.declared.padded_sizes)

    @property
    def padded_numel(self) -> int:
        """The product of the padded sizes."""
        return self.symbols.evaluate(self.declared.padded_numel)

    @property
    def staging_buffer_numel(self) -> int:
        """How many elements `set_input_tensor` and `set_output_tensor` give its staging buffer."""
        if self.dtype is ScalarType.Char:
            return self.numel + -self.numel % 4
        return self.numel if self.declared.is_buffer else self.padded_numel

    @property
    def axis_map(self) -> tuple[int, ...]:
        """The texture axes of width, height and channels, then the dim that batches stack on."""
        return self.declared.axis_map

    @property
    def hashed_layout(self) -> int:
        """The axis map and the packed dim, four bits each."""
        return sum(x << 4 * at for at, x in enumerate((*self.axis_map, self.packed_dim)))

    @property
    def layout_constant(self) -> int:
        """The `*_layout` specialization constant of the shaders that take a `meta_ubo`.

        Four bits each: the axis map or a buffer's dim order, the packed dim, the next one, and
        the sizes of their blocks.
        """
        meta = self.declared
        order, block = (meta.fastest_dims[:4], 1) if meta.is_buffer else (meta.axis_map, 4)
        digits = (*order, meta.packed_dim, int(meta.packed_dim == 0), block, 1)
        return sum(digit << 4 * at for at, digit in enumerate(digits))

    @property
    def extents(self) -> tuple[int, ...]:
        """The texels that the current sizes take along x, y and z."""
        return self._evaluate(self.declared.extents)

    @property
    def image_extents(self) -> tuple[int, ...]:
        """The extents that it was created with, which a resize does not shrink."""
        return tuple(map(max, self._evaluate(self.created.extents), self.extents))

    @property
    def logical_limits(self) -> tuple[int, ...]:
        """The extents along the axes of width, height and channels."""
        return tuple(self.extents[axis] for axis in self.axis_map[:3])

    @property
    def is_quantized(self) -> bool:
        """Whether it has a scale and a zero point."""
        return self.scale is not None

    @property
    def buffer(self) -> Buffer:
        """The wgpu buffer. All earlier work on it has been submitted."""
        self.context.queue.flush()
        return self.allocation.share().buffer

    @property
    def texture(self) -> Texture:
        """The wgpu texture. All earlier work on it has been submitted."""
        self.context.queue.flush()
        return self.allocation.share().texture

    def estimate_memory_layout(self) -> GPUMemoryLayout:
        """The layout that has this packed dim."""
        if self.packed_dim > 2:
            raise ArgumentError(f"no memory layout packs dim {self.dim_order[-1]} of {self}")
        return GPUMemoryLayout(self.packed_dim)

    def is_view_of(self, other: vTensor) -> bool:
        """Whether the two live in the same buffer or texture."""
        return self.allocation is other.allocation

    def set_quantization(self, scale: float, zero_point: int = 0) -> None:
        """Says what the codes stand for."""
        if not self.dtype.is_quantized:
            raise ArgumentTypeError(f"a {self.dtype} tensor cannot have a scale; use a Q dtype")
        self.scale, self.zero_point = float(scale), int(zero_point)

    def virtual_resize(self, sizes: Sequence[Size]) -> None:
        """Changes the sizes within the memory that there is. No data moves."""
        sizes = as_sizes(sizes)
        if len(sizes) != self.dim:
            raise ArgumentError(f"a resize keeps the rank: {list(self.sizes)} to {list(sizes)}")
        self.check_fits(replace(self.declared, sizes=sizes))
        declared = list(self.declared.sizes)
        for dim, size in enumerate(sizes):
            if size == 1:
                declared[dim] = 1  # it may broadcast, which takes another kernel
            elif size != declared[dim]:
                name = f"size{self._serial_number}_{dim}"
                self.symbols.update({name: int(size)})
                declared[dim] = symbol(name)
        self.redeclare(replace(self.declared, sizes=tuple(declared)))

    def virtual_reconfigure(self, sizes: Iterable[int], dim_order: Sequence[int]) -> None:
        """Reads a buffer with other sizes, of any rank, and another dim order. No data moves."""
        self.redeclare(self.declared.reconfigured(as_sizes(sizes), dim_order))

    def virtual_transpose(self, dim0: int, dim1: int) -> None:
        """Swaps two dims. No data moves."""
        self.redeclare(self.declared.transposed(dim0, dim1))

    def virtual_clone(self, other: vTensor) -> None:
        """Takes the sizes and layout of another view of the same memory."""
        if not self.is_view_of(other):
            raise ArgumentError("virtual_clone needs a view of the same memory")
        self.redeclare(replace(other.declared, dtype=self.dtype, offset=self.declared.offset))

    def redeclare(self, meta: TensorMeta) -> None:
        """Replaces the metadata, which may hold symbols."""
        meta = self.mark_part(meta)
        if meta != self.declared:
            self.check_fits(meta)
            self.symbols.epoch += 1
            self.declared = meta

    def mark_part(self, meta: TensorMeta) -> TensorMeta:
        """`meta`, with an offset if its last texels may also hold elements of this view's base."""
        return meta.as_view_of(self.created if self.is_view else None)

    def check_fits(self, meta: TensorMeta) -> None:
        """Refuses metadata that reach past the tensor's memory."""
        if not self.allocation.holds(meta, self.symbols):
            room = self.allocation.room.capacity
            raise ArgumentError(
                f"sizes {list(self._evaluate(meta.sizes))} do not fit in this tensor's "
                + (f"buffer of {room[0]} bytes" if meta.is_buffer else f"texture of extents {room}")
                + "; create it with the largest sizes that it will have"
            )

    def _evaluate(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.symbols.evaluate, sizes))


def require_vtensor(value: object) -> None:
    """Refuses anything else, such as a ValueRef."""
    if not isinstance(value, vTensor):
        raise ArgumentTypeError(f"Vulkan tensor expected! Got {type(value).__name__}")
