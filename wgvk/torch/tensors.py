"""torch tensors whose storage holds a Memory, and the operands that they stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wgvk.codegen.operands import Operand, Stored
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType, convert_dtype
from wgvk.layout.meta import MAX_BUFFER_RANK, TensorMeta, cached_meta
from wgvk.torch.memory import Layout, Memory

NAME = "wgvk"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_C: Any = torch._C
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_device = _C._acc.create_empty_tensor((), torch.uint8).device
_TORCH_DTYPES: dict[ScalarType, torch.dtype] = {x: getattr(torch, str(x)) for x in ScalarType}
# PyTorch tells storages apart by address. Nothing can be read at these, even on AArch64, which
# ignores the top byte.
_next_address = 1 << 54
_memory, _layout, _dtype, _shape = map(attrgetter, ("memory", "layout", "dtype", "shape"))
# How a tensor lies in its Memory: that one's Layout, and its dtype, sizes, strides and offset.
type Form = tuple[Layout, torch.dtype, torch.Size, tuple[int, ...], Any]


def torch_dtype(dtype: object) -> torch.dtype:
    """The torch dtype for a ScalarType."""
    if not isinstance(dtype, ScalarType):
        raise ArgumentTypeError(f"Not a supported c10::ScalarType! Got {dtype!r}")
    return _TORCH_DTYPES[dtype]


def new_tensor(
    memory: Memory, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], nbytes: int
) -> torch.Tensor:
    """A tensor with a storage of its own."""
    global _next_address
    address, _next_address = _next_address, _next_address + (nbytes | 255) + 1
    storage = _C._construct_storage_from_data_pointer(address, _device, nbytes)
    storage.memory = memory  # a tensor's own attributes would not survive `detach`
    tensor: torch.Tensor = _C._acc.create_empty_tensor((), dtype)
    _set(CPU_KERNEL, tensor, storage, 0, sizes, strides)
    return tensor


def memory_of(tensor: torch.Tensor) -> Memory:
    storage: Any = tensor.untyped_storage()
    memory: Memory = storage.memory
    return memory


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dims from the slowest to the fastest, if the elements lie side by side."""
    order = list(range(len(sizes)))
    places = [dim for dim in order if sizes[dim] != 1]
    for place, dim in zip(places, sorted(places, key=lambda dim: -strides[dim]), strict=True):
        order[place] = dim
    expected = dense_strides(sizes, order)
    is_dense = all(strides[dim] == expected[dim] for dim in places)
    return order if is_dense or 0 in sizes else None


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(sizes[dim], 1)
    return tuple(strides)


def plain_meta(sizes: Sequence[int], dtype: ScalarType) -> TensorMeta:
    """A contiguous buffer, flat if it has more dims than a buffer can."""
    held = tuple(sizes) if len(sizes) <= MAX_BUFFER_RANK else (math.prod(sizes),)
    return cached_meta(held, dtype)


def form_of(tensor: torch.Tensor) -> Form:
    return (
        memory_of(tensor).layout,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
    )


def forms_of(tensors: Sequence[torch.Tensor]) -> tuple[list[Memory], tuple[Form, ...]]:
    """`memory_of` and `form_of` for many, in loops that run no Python."""
    memories = [*map(_memory, map(Tensor.untyped_storage, tensors))]
    columns = (
        map(part, tensors) for part in (_dtype, _shape, Tensor.stride, Tensor.storage_offset)
    )
    return memories, (*zip(map(_layout, memories), *columns, strict=True),)


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether a tensor has each element of its Memory once."""
    return whole_order(form_of(tensor)) is not None


@lru_cache(4096)
def whole_order(form: Form) -> Sequence[int] | None:
    """The `memory_order` of a tensor that is whole."""
    layout, dtype, sizes, strides, start = form
    is_all = (sizes.numel(), convert_dtype(dtype)) == (layout.meta.numel, layout.meta.dtype)
    return memory_order(sizes, strides) if is_all and not start else None


class Blank(NamedTuple):
    """A tensor that is yet to be made, but for its Memory."""

    layout: Layout
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # none if it is contiguous: PyTorch is slow to parse them
    nbytes: int

    @classmethod
    def of(cls, layout: Layout, sizes: Sequence[int], order: Sequence[int]) -> "Blank":
        """One whose dims lie in that order."""
        dtype = layout.meta.dtype
        strides = () if list(order) == sorted(order) else dense_strides(sizes, order)
        return cls(
            layout, torch_dtype(dtype), (*sizes,), strides, math.prod(sizes) * dtype.itemsize
        )


@dataclass(frozen=True)
class Strided:
    """How a tensor lies in the Memory of a slot."""

    slot: int
    dtype: ScalarType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: torch.Tensor, slot: int) -> "Strided":
        where = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(slot, convert_dtype(tensor.dtype), *where)

    def over(self, base: Operand) -> Operand:
        """As a view of the Memory's elements. For another dtype, those must be contiguous."""
        sizes, strides, start = self.sizes, self.strides, self.start
        if self.dtype is not base.dtype:
            assert isinstance(base, Stored)
            count = base.numel * base.dtype.itemsize // self.dtype.itemsize
            base = Stored(base.slot, TensorMeta((count,), self.dtype), base.is_constant)
        order = memory_order(sizes, strides)
        if order is not None and not start and math.prod(sizes) == base.numel:
            stored = base.reshape(*(sizes[dim] for dim in order))
            return stored.permute(*map(order.index, range(len(order))))
        last = start + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        if math.prod(sizes) and last >= int(base.numel):
            raise ArgumentError(
                f"a tensor of sizes {list(sizes)} reaches past the end of its storage"
            )
        return base.reshape(base.numel).view(
            sizes, lambda index: [sum((i * s for i, s in zip(index, strides, strict=True)), start)]
        )
