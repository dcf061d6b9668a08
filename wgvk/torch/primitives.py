"""The few operators that make, view and move tensors. PyTorch builds the others on them."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from wgvk.errors import DeviceError, UnsupportedError
from wgvk.layout.dtypes import convert_dtype
from wgvk.layout.meta import TensorMeta
from wgvk.runtime.host import HostTensor, memory_of_torch
from wgvk.tensor.copy import copy_ as copy_vtensor
from wgvk.tensor.torch_device import is_on_device
from wgvk.torch.complex_tensors import copy_complex, pairs_meta
from wgvk.torch.dispatch import run_in_place, run_operator
from wgvk.torch.memory import Memory
from wgvk.torch.runtime import get_runtime
from wgvk.torch.tensors import (
    CPU_KERNEL,
    NAME,
    is_whole,
    memory_of,
    memory_order,
    new_tensor,
    plain_meta,
)

aten: Any = torch.ops.aten
Tensor = torch.Tensor
_OWN_USES = 2  # of a storage, by one tensor and by its own Python object
# These touch only sizes and strides, so the CPU's kernels serve.
_VIEWS: tuple[str, ...] = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "is_set_to",
    "set_.source_Tensor",
)
_VIEWS += ("view_as_real", "view_as_complex")


def register(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "empty.memory_format": empty,
        "empty_strided": empty_strided,
        "copy_": copy_,
        "_to_copy": _to_copy,
        "resize_": resize_,
        "set_": lambda x: x.set_(x.new_empty(0)),
        "set_.source_Storage": lambda x, s: set_(x, s, 0, [s.nbytes() // x.element_size()]),
        "set_.source_Storage_storage_offset": set_,
        "_local_scalar_dense": lambda x: x.cpu().item(),
        "zero_": lambda x: x.fill_(0),
        "_efficientzerotensor": lambda sizes, **options: torch.zeros(sizes, **options),
        "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
        "_nested_tensor_from_mask_left_aligned": lambda _, x: not (x[:, 1:] & ~x[:, :-1]).any(),
        "_index_put_impl_": lambda x, *args: aten.index_put_.default(x, *args[:3]),
        "record_stream": lambda x, stream: None,
        "randperm.generator_out": _randperm,
        "_neg_view": _negated,
        "conj_physical_": lambda x: x.copy_(x.conj_physical()),
        **{name: partial(_op(name)._handle.redispatch_boxed, CPU_KERNEL) for name in _VIEWS},
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")


def empty(sizes: Sequence[int], memory_format: Any = None, **options: Any) -> Tensor:
    return empty_strided(sizes, _strides((*sizes,), memory_format), **options)


def empty_strided(
    sizes: Sequence[int], strides: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    if device is not None and device.index not in (None, 0):
        raise DeviceError(f"there is no {device}; choose the adapter of {NAME}:0 with WGVK_ADAPTER")
    dtype = dtype or torch.get_default_dtype()
    meta = _holding(dtype, (*sizes,), (*strides,))
    memory = Memory(get_runtime().layouts.of(meta))
    return new_tensor(memory, dtype, sizes, strides, int(meta.numel) * meta.dtype.itemsize)


@lru_cache(4096)
def _strides(sizes: tuple[int, ...], memory_format: Any) -> tuple[int, ...]:
    return torch.empty(sizes, device="meta", memory_format=memory_format).stride()


@lru_cache(4096)
def _holding(dtype: Any, sizes: tuple[int, ...], strides: tuple[int, ...]) -> TensorMeta:
    if (order := memory_order(sizes, strides)) is None:
        held = [1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))]
    else:
        held = [sizes[dim] for dim in order]
    return pairs_meta(held, dtype) if dtype.is_complex else plain_meta(held, convert_dtype(dtype))


def _to_copy(x: Tensor, **options: Any) -> Any:
    """Without `non_blocking`, for which PyTorch would want pinned memory."""
    composite = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._to_copy.default._op_dk(composite, x, **options | {"non_blocking": False})


def copy_(dst: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    if not dst.numel():
        return dst
    if dst.is_complex() or src.is_complex():
        copy_complex(dst, src)
    elif is_on_device(dst) and is_on_device(src):
        run_in_place(aten.copy_.default, aten.copy.default, dst, src)
    elif is_on_device(src):
        _download(dst, src)
    else:
        _upload(dst, src.cpu())
    return dst


def _download(dst: Tensor, src: Tensor) -> None:
    src = src if is_whole(src) else src.clone(memory_format=torch.contiguous_format)
    is_direct = dst.is_cpu and (dst.dtype, dst.shape, dst.stride()) == (
        src.dtype,
        src.shape,
        src.stride(),
    )
    host = dst if is_direct else torch.empty_strided(src.shape, src.stride(), dtype=src.dtype)
    memory = memory_of(src)
    copy_vtensor(_as_stored(host, memory), memory.as_vtensor())
    if not is_direct:
        dst.copy_(host)


def _upload(dst: Tensor, src: Tensor) -> None:
    if not is_whole(dst) or src.shape != dst.shape:
        dst.copy_(_upload_new(src.to(dst.dtype)))
        return
    host = src.detach().resolve_neg()
    if (host.dtype, host.stride()) != (dst.dtype, dst.stride()):
        host = torch.empty_strided(dst.shape, dst.stride(), dtype=dst.dtype).copy_(host)
    memory = memory_of(dst)
    with memory.layout.owner.context.queue.lock:
        copy_vtensor(memory.as_vtensor(), _as_stored(host, memory))
        memory.note_write()


def _upload_new(src: Tensor) -> Tensor:
    return empty(src.shape, dtype=src.dtype).copy_(src)


def _as_stored(host: Tensor, memory: Memory) -> HostTensor:
    """A dense host tensor's elements, in the shape in which `memory` holds the same."""
    meta = memory.layout.meta
    return HostTensor(memory_of_torch(host, meta.dtype, [*map(int, meta.sizes)]), meta.dtype)


def set_(
    x: Tensor, storage: Any, offset: int, sizes: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    if not hasattr(storage, "memory"):
        raise DeviceError(f"a {NAME} tensor cannot take a storage on {storage.device}")
    _op("set_.source_Storage_storage_offset")._handle.redispatch_boxed(
        CPU_KERNEL, x, storage, offset, sizes, strides
    )
    return x


def resize_(x: Tensor, sizes: Sequence[int], memory_format: Any = None) -> Tensor:
    if list(x.shape) == list(sizes) and memory_format is None:
        return x
    strides = _strides((*sizes,), memory_format)
    storage, offset = x.untyped_storage(), int(x.storage_offset())
    if (needed := offset + math.prod(sizes)) * x.element_size() > storage.nbytes():
        storage = _grown(x, needed)
    return set_(x, storage, offset, sizes, strides)


def _grown(x: Tensor, numel: int) -> Any:
    """A storage cannot grow, so this is a new one. If the old has other users, they share it."""
    old: Any = x.untyped_storage()
    family = getattr(old, "family", None)
    if old.memory.shared and not family:
        raise DeviceError("a tensor cannot outgrow the memory that it shares with a vTensor")
    has_views = old.nbytes() and torch._C._storage_Use_Count(old._cdata) > _OWN_USES
    nbytes = int(old.memory.layout.meta.numel) * old.memory.layout.meta.dtype.itemsize
    held = new_tensor(old.memory, x.dtype, [nbytes // x.element_size()], (), nbytes)
    grown = x.new_empty(max(numel, len(held)))
    grown[: len(held)] = held
    new: Any = grown.untyped_storage()
    if family or has_views:
        new.memory.share(new.memory.as_vtensor())
        family = family or weakref.WeakSet([old])
        family.add(new)
        for storage in family:
            storage.memory, storage.family = new.memory, family
    return new


def _randperm(n: int, generator: Any, out: Tensor) -> Tensor:
    if generator is None:
        return out.resize_(n).copy_(run_operator(aten.randperm.default, n, dtype=torch.int32))
    return out.resize_(n).copy_(torch.randperm(n, generator=generator, device="cpu"))


def _negated(x: Tensor) -> Tensor:
    """PyTorch's gradient formulas never write to such a view, so a copy serves them."""
    if torch._C._current_graph_task_id() < 0:
        raise UnsupportedError(
            "wgvk has no negated views, such as a conjugate's `imag`; call resolve_conj() first"
        )
    return x.neg()


def _op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")
