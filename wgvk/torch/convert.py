"""ATen's Convert.h: a vTensor as a torch tensor on the device, and back, in the same memory."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import torch

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.fx.dim_orders import inverse
from wgvk.gpu.context import Context
from wgvk.layout import dtypes
from wgvk.layout.meta import MAX_BUFFER_RANK, TensorMeta, cached_meta
from wgvk.runtime.allocation import Allocation
from wgvk.tensor.torch_device import NewTensors, is_on_device
from wgvk.tensor.vtensor import require_vtensor, vTensor
from wgvk.torch.generator import generator
from wgvk.torch.memory import Layouts, Memory
from wgvk.torch.runtime import get_runtime
from wgvk.torch.tensors import (
    Blank,
    dense_strides,
    form_of,
    forms_of,
    memory_of,
    memory_order,
    new_tensor,
    torch_dtype,
    whole_order,
)


@overload
def convert(tensor: vTensor) -> torch.Tensor: ...
@overload
def convert(tensor: torch.Tensor) -> vTensor: ...
def convert(tensor: Any) -> Any:
    """A torch tensor for a vTensor, or a vTensor for a torch tensor. They share their memory."""
    return _as_torch(tensor) if isinstance(tensor, vTensor) else _as_vtensor(tensor)


def convert_quantized(tensor: vTensor) -> torch.Tensor:
    """`convert` for a quantized vTensor. The result's `is_quantized` is false all the same.

    It holds the integer codes. `convert(result)` has the `scale` and the `zero_point`.
    """
    require_vtensor(tensor)
    if not tensor.is_quantized:
        raise ArgumentError("Not a Quantized Tensor")
    return _as_torch(tensor)


def convert_dtype(dtype: Any) -> Any:
    """The ScalarType for a torch dtype, or the torch dtype for a ScalarType."""
    return torch_dtype(dtype) if isinstance(dtype, int) else dtypes.convert_dtype(dtype)


def _as_torch(tensor: vTensor) -> torch.Tensor:
    runtime, meta = get_runtime(), tensor.meta
    if tensor.context is not runtime.context:
        raise ArgumentError("the vTensor is in another context; see torch.wgvk.set_context")
    order = list(range(tensor.dim))
    if meta.is_buffer and not meta.padded and order:  # torch can have its real strides
        order = list(meta.dim_order)
        meta = TensorMeta(tuple(meta.sizes[dim] for dim in order), meta.dtype, offset=meta.offset)
    dtype = dtypes.convert_dtype(meta.dtype.numpy) if meta.dtype.is_quantized else meta.dtype
    with runtime.context.queue.lock:
        memory = Memory(runtime.layouts.of(replace(meta, dtype=dtype), True), tensor.allocation)
        memory.share(tensor)
        strides, nbytes = dense_strides(tensor.sizes, order), tensor.numel * dtype.itemsize
        return new_tensor(memory, torch_dtype(dtype), tensor.sizes, strides, nbytes)


def _as_vtensor(tensor: torch.Tensor) -> vTensor:
    if not is_on_device(tensor):
        where = tensor.device if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ArgumentTypeError(f"Vulkan tensor expected! Got {where}")
    runtime = get_runtime()
    with runtime.context.queue.lock:
        runtime.context.queue.release_held()  # a result that is dropped first is never written
        if view_as_vtensor(tensor) is None and not memory_of(tensor).shared:
            with runtime.contiguous(tensor, is_written=False):
                pass
        found, memory = view_as_vtensor(tensor), memory_of(tensor)
        if found is None:
            raise ArgumentError("a vTensor cannot be this view of its memory; clone() it first")
        known = memory.shared
        alike = known and replace(known.meta, dtype=found.dtype, packed_dim=found.packed_dim)
        if known and alike == found.meta and known.dtype.numpy == found.dtype.numpy:
            return known
        if not known:
            memory.share(found)
        return found


def view_as_vtensor(tensor: torch.Tensor) -> vTensor | None:
    """A vTensor in a tensor's memory, if one can be that view."""
    memory, dtype = memory_of(tensor), dtypes.convert_dtype(tensor.dtype)
    meta, start = memory.layout.meta, int(tensor.storage_offset())
    if meta.dtype is dtype and tensor.is_contiguous():
        if meta.sizes == (sizes := tensor.shape):
            return memory.as_vtensor()
        if meta.is_contiguous and meta.numel == sizes.numel() and len(sizes) <= MAX_BUFFER_RANK:
            return vTensor.over(memory.allocation, cached_meta(tuple(sizes), dtype))
    order = memory_order(tensor.shape, tensor.stride())
    is_linear = replace(meta, offset=None).is_contiguous and (
        meta.dtype is dtype or not meta.offset
    )
    if order is None or not is_linear or tensor.ndim > MAX_BUFFER_RANK:
        return None
    is_part = meta.offset is not None or tensor.nbytes != tensor.untyped_storage().nbytes()
    view = TensorMeta((), dtype, offset=(meta.offset or 0) + start if is_part else None)
    return vTensor.over(memory.allocation, view.reconfigured(tuple(tensor.shape), order or [0]))


class DeviceTensors:
    """`torch.wgvk.tensors`, through which compiled code takes and returns these tensors."""

    @property
    def context(self) -> Context:
        return get_runtime().context

    def read(self, tensor: torch.Tensor) -> vTensor:
        _release_held(memory_of(tensor).allocation.context)
        found = view_as_vtensor(tensor)
        return found or self.read(tensor.new_empty(tensor.shape).copy_(tensor.detach()))

    def describe(self, arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        _release_held(self.context)
        try:
            memories, forms = forms_of(arguments)
        except (AttributeError, TypeError):  # not all are on the device
            pairs = (
                (form_of(x), memory_of(x).allocation)
                if is_on_device(x)
                else (getattr(x, "shape", x), None)
                for x in arguments
            )
            forms, allocations = zip(*pairs, strict=True)
            return forms, list(allocations)
        return forms, [x.allocation for x in memories]

    def allocator(
        self, context: Context, metas: Sequence[TensorMeta], orders: Sequence[Sequence[int] | None]
    ) -> NewTensors:
        blanks = []
        for meta, given in zip(metas, orders, strict=True):
            order = given or range(meta.rank)
            sizes = [int(meta.sizes[at]) for at in inverse(order)]
            blanks.append(Blank.of(self._layouts(context).of(meta), sizes, order))
        layouts, *columns = zip(*blanks, strict=True) if blanks else ((), ())

        def allocate() -> tuple[list[Allocation], Iterator[Any]]:
            self._layouts(context)
            memories = [*map(Memory, layouts)]
            return [x.allocation for x in memories], map(new_tensor, memories, *columns)

        return allocate

    def extent(self, tensor: torch.Tensor) -> tuple[object, int, int]:
        start, steps = int(tensor.storage_offset()), zip(tensor.shape, tensor.stride(), strict=True)
        end = (
            start + 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else start
        )
        return memory_of(tensor).allocation, start * tensor.itemsize, end * tensor.itemsize

    def allocate(self, context: Context, meta: TensorMeta) -> Allocation:
        return self._layouts(context).allocate(context, meta)

    def donate(self, tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu or source.is_cpu or memory_of(tensor).shared:
            return tensor.copy_(source)
        old, new = form_of(tensor), form_of(source)
        if old[1:] != new[1:] or whole_order(old) is None or whole_order(new) is None:
            return tensor.copy_(source)
        storage: Any = tensor.untyped_storage()
        storage.memory.note_write()
        storage.memory = memory_of(source)
        return tensor

    def take_seed(self, draws: int) -> dtypes.Array:
        return generator.take(draws)

    def adopt(self, tensor: vTensor) -> torch.Tensor:
        meta, dtype = tensor.declared, torch_dtype(tensor.dtype)
        memory = Memory(get_runtime().layouts.of(meta), tensor.allocation)
        return new_tensor(memory, dtype, tensor.sizes, (), int(meta.numel) * dtype.itemsize)

    def watch(self, tensor: torch.Tensor) -> object | None:
        memory = memory_of(tensor)
        if memory.watched is None and not memory.shared:
            memory.watched = set()
        return memory.watched

    def _layouts(self, context: Context) -> Layouts:
        if context is not self.context:
            raise ArgumentError("the model is in another context; see torch.wgvk.set_context")
        return get_runtime().layouts


def _release_held(context: Context) -> None:
    if (queue := context.queue).held_back:
        with queue.lock:
            queue.release_held()
