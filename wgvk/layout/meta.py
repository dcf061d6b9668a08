"""Where each element of a tensor lies in a buffer or a texture."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.symbolic import (
    Expr,
    Size,
    Sizes,
    Symbols,
    maximum,
    product,
    recombine,
    round_up,
)

MAX_BUFFER_RANK = 8
MAX_TEXTURE_RANK = 4
UNORM_FORMAT = "rgba8unorm"


class StorageType(IntEnum):
    """The kind of GPU resource that holds a tensor."""

    BUFFER = 0
    TEXTURE_3D = 1
    TEXTURE_2D = 2


class GPUMemoryLayout(IntEnum):
    """The packed dim, counted from the last one: the dim whose neighbours lie side by side."""

    TENSOR_WIDTH_PACKED = 0
    TENSOR_HEIGHT_PACKED = 1
    TENSOR_CHANNELS_PACKED = 2


def as_sizes(sizes: Iterable[Size]) -> Sizes:
    """Checks sizes that come from a user."""
    try:
        checked = tuple(s if isinstance(s, Expr) else operator.index(s) for s in sizes)
    except TypeError:
        raise ArgumentTypeError(f"sizes must be a sequence of integers, not {sizes!r}") from None
    for size in (size for size in checked if isinstance(size, Expr) or size < 0):
        require_at_most(0, size, f"sizes cannot be negative: {list(checked)}")
    return checked


@dataclass(frozen=True)
class TensorMeta:
    """Everything about a tensor but its contents. docs/layouts.md has the formulas."""

    sizes: Sizes
    dtype: ScalarType
    storage: StorageType = StorageType.BUFFER
    packed_dim: int = 0
    axis_map: tuple[int, ...] = (0, 1, 2, 2)
    dim_order: tuple[int, ...] = ()  # slowest first; follows from `packed_dim` if left out
    padded: bool = False  # a buffer that rounds its packed dim up to 4, as textures do
    offset: Size | None = None  # set when the tensor is only a part of its buffer or texels
    is_unorm: bool = False  # a colour texture of others', whose bytes stand for floats from 0 to 1

    def __post_init__(self) -> None:
        rank, limit = self.rank, MAX_BUFFER_RANK if self.is_buffer else MAX_TEXTURE_RANK
        if rank > limit:
            kind = "Buffer" if self.is_buffer else "Texture"
            raise ArgumentError(
                f"{kind} storage only valid for 0 <= ndim <= {limit}, not for {list(self.sizes)}"
            )
        if not self.is_buffer and not self.dtype.texel_format:
            raise ArgumentTypeError(f"no texture format holds {self.dtype}; use a buffer")
        dims = range(max(rank, 1))
        if not self.dim_order:
            order = sorted(dims, key=lambda dim: dim == self.lane_dim)
            object.__setattr__(self, "dim_order", tuple(order))
        if sorted(self.dim_order) != list(dims):
            raise ArgumentError(f"{list(self.dim_order)} is not a dim order of rank {rank}")
        if self.storage is StorageType.TEXTURE_2D:
            message = f"a 2D texture is one texel deep, and {list(self.sizes)} needs more"
            require_at_most(self.extents[2], 1, f"{message}; use TEXTURE_3D")

    def __hash__(self) -> int:
        return hash((self.sizes, self.dtype, self.storage, self.packed_dim))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def is_buffer(self) -> bool:
        return self.storage is StorageType.BUFFER

    @property
    def texel_format(self) -> str | None:
        return UNORM_FORMAT if self.is_unorm else self.dtype.texel_format

    @cached_property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.sizes)

    @property
    def lane_dim(self) -> int | None:
        """The packed dim counted from the front, unless the tensor lacks it."""
        return self.rank - 1 - self.packed_dim if self.packed_dim < self.rank else None

    @property
    def fastest_dims(self) -> tuple[int, ...]:
        """The dim order as ExecuTorch's shaders have it: reversed, counted from the last, of 8."""
        count = len(self.dim_order)
        return (*(count - 1 - dim for dim in self.dim_order[::-1]), *range(count, MAX_BUFFER_RANK))

    @cached_property
    def numel(self) -> Size:
        return product(self.sizes)

    @cached_property
    def padded_sizes(self) -> Sizes:
        """The sizes at rank 4 or more, with the packed dim rounded up to 4."""
        sizes = list(_whcn(self.sizes, 1))
        sizes[self.packed_dim] = round_up(sizes[self.packed_dim], 4)
        return tuple(reversed(sizes))

    @cached_property
    def padded_numel(self) -> Size:
        return product(self.padded_sizes)

    @cached_property
    def _stored_sizes(self) -> Sizes:
        stored = self.padded_sizes[-self.rank :] if self.padded else self.sizes
        return stored if self.rank else (1,)

    @cached_property
    def strides(self) -> Sizes:
        """The distance between neighbours along each dim of a buffer, in elements."""
        strides: list[Size] = [1] * len(self.dim_order)
        for outer, inner in zip(self.dim_order[-2::-1], self.dim_order[::-1], strict=False):
            size = self._stored_sizes[inner]
            strides[outer] = strides[inner] * (size if isinstance(size, Expr) else max(size, 1))
        return tuple(strides)

    @cached_property
    def span(self) -> Size:
        """How many elements a buffer must hold."""
        return product(self._stored_sizes) + (0 if self.offset is None else self.offset)

    @cached_property
    def extents(self) -> Sizes:
        """How many texels a texture must hold along x, y and z."""
        padded, axes = self.padded_sizes[::-1], self.axis_map
        extents = [padded[axes.index(axis)] for axis in range(3)]
        extents[axes[axes[3]]] *= product(padded[3:])
        if self.packed_dim < 3:
            extents[axes[self.packed_dim]] //= 4
        return tuple(extents)

    @cached_property
    def nbytes(self) -> Size:
        """The size of the buffer or texture, which holds whole groups of four elements."""
        count = round_up(self.span, 4) if self.is_buffer else 4 * product(self.extents)
        return round_up(maximum(count, 4) * self.dtype.itemsize, 16)

    @cached_property
    def footprint(self) -> Sizes:
        """The bytes of a buffer, or the extents of a texture. Neither can be empty."""
        if self.is_buffer:
            return (self.nbytes,)
        return (1, 1, 1) if self.numel == 0 else tuple(maximum(n, 1) for n in self.extents)

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether this is a whole buffer in row-major order."""
        order = [dim for dim in self.dim_order if self._stored_sizes[dim] != 1]
        whole = self.is_buffer and self.offset is None and self.span == self.numel
        return whole and order == sorted(order)

    def address(self, index: Sequence[Size]) -> Size:
        """The position of an element in a buffer."""
        start = 0 if self.offset is None else self.offset
        return recombine(sum((i * s for i, s in zip(index, self.strides, strict=False)), start))

    def texel(self, index: Sequence[Size]) -> tuple[Sizes, Size]:
        """The coordinates and the component of an element in a texture."""
        whcn, axes = _whcn(index, 0), self.axis_map
        position = [whcn[axes.index(axis)] for axis in range(3)]
        position[axes[axes[3]]] += whcn[3] * self.padded_sizes[::-1][axes[3]]
        position[axes[self.packed_dim]] //= 4
        rank = 2 if self.storage is StorageType.TEXTURE_2D else 3
        return tuple(map(recombine, position[:rank])), whcn[self.packed_dim] % 4

    def evaluated(self, symbols: Symbols) -> TensorMeta:
        """The same with every size an int."""
        if self.is_static:
            return self
        return replace(self, sizes=tuple(map(symbols.evaluate, self.sizes)))

    def as_view_of(self, base: TensorMeta | None) -> TensorMeta:
        """The same, with an offset if its last texels may also hold elements of `base`."""
        if base is None or self.is_buffer or self.lane_dim is None or base.lane_dim is None:
            return self
        is_whole = self.sizes[self.lane_dim] == base.sizes[base.lane_dim]
        return replace(self, offset=None if is_whole else 0)

    def transposed(self, dim0: int, dim1: int) -> TensorMeta:
        """The same memory with two dims swapped."""
        dim0, dim1 = wrap_dim(dim0, self.rank), wrap_dim(dim1, self.rank)
        if dim0 == dim1:
            return self
        a, b = self.rank - 1 - dim0, self.rank - 1 - dim1
        axes = list(self.axis_map)
        if not self.is_buffer:
            if 3 in (a, b):
                raise ArgumentError("the batch dim of a texture cannot be transposed")
            axes[a], axes[b], axes[3] = axes[b], axes[a], _swap(axes[3], a, b)
        return replace(
            self,
            sizes=tuple(self.sizes[_swap(dim, dim0, dim1)] for dim in range(self.rank)),
            packed_dim=_swap(self.packed_dim, a, b),
            axis_map=tuple(axes),
            dim_order=tuple(_swap(dim, dim0, dim1) for dim in self.dim_order),
        )

    def reconfigured(self, sizes: Sizes, dim_order: Sequence[int]) -> TensorMeta:
        """The same buffer read with other sizes and another order of dims."""
        if not self.is_buffer:
            raise ArgumentError("only a buffer tensor can take a new dim order")
        if sorted(dim_order) != list(range(len(sizes))) and (sizes or list(dim_order) != [0]):
            raise ArgumentError(f"{list(dim_order)} is not a dim order of rank {len(sizes)}")
        packed_dim = len(sizes) - 1 - dim_order[-1] if sizes else 0
        return replace(self, sizes=sizes, dim_order=tuple(dim_order), packed_dim=packed_dim)


def _whcn(values: Sequence[Size], fill: int) -> Sizes:
    """`values` with the last dim first, extended to four."""
    return (*reversed(values), *[fill] * (4 - len(values)))


def _swap(value: int, a: int, b: int) -> int:
    return {a: b, b: a}.get(value, value)


# Metadata remember what has been worked out from them, which is most of a small copy's time.
cached_meta = lru_cache(maxsize=256)(TensorMeta)
