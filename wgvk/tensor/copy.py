"""ATen's copies between the host and a vTensor, and between vTensors."""

from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.memory import Allocation
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.meta import GPUMemoryLayout, StorageType, TensorMeta
from wgvk.tensor.host import HostTensor, as_host, dense, to_numpy
from wgvk.tensor.launch import static_launches
from wgvk.tensor.staging import copy_recipe, staging_kernel_name
from wgvk.tensor.vtensor import cached_meta, make_meta, require_vtensor, vTensor

_Tensor = TypeVar("_Tensor")


class MemoryFormat(IntEnum):
    """How a host tensor lies in memory, as in `torch.memory_format`."""

    Contiguous = 0
    Preserve = 1
    ChannelsLast = 2
    ChannelsLast3d = 3


_TORCH_FORMATS = {
    "torch.contiguous_format": MemoryFormat.Contiguous,
    "torch.channels_last": MemoryFormat.ChannelsLast,
}


def get_gpu_memory_layout(storage_type: StorageType, memory_format: Any) -> GPUMemoryLayout:
    """The layout that `to_vulkan` gives a tensor of a MemoryFormat or a `torch.memory_format`."""
    memory_format = _TORCH_FORMATS.get(str(memory_format), memory_format)
    if storage_type != StorageType.BUFFER or memory_format is MemoryFormat.ChannelsLast:
        return GPUMemoryLayout.TENSOR_CHANNELS_PACKED
    if memory_format is MemoryFormat.Contiguous:
        return GPUMemoryLayout.TENSOR_WIDTH_PACKED
    raise ArgumentError(f"Invalid memory format used to create vTensor! Got {memory_format!r}")


def to_vulkan(
    src: Any, storage_type: StorageType = StorageType.TEXTURE_3D, *, context: Context | None = None
) -> vTensor:
    """A new vTensor with the elements of a NumPy array or a CPU torch tensor."""
    host = as_host(src, "Vulkan to_vulkan(): input tensor")
    format = MemoryFormat.ChannelsLast if _is_channels_last(host.array) else MemoryFormat.Contiguous
    layout = get_gpu_memory_layout(storage_type, format)
    meta = make_meta(host.array.shape, host.dtype, storage_type, layout)
    tensor = vTensor.over(Allocation.recycled(context_or_default(context), meta), meta)
    upload(host, tensor)
    return tensor


def from_vulkan(v_src: vTensor) -> Array:
    """A new array with the elements of `v_src`: the codes if quantized, float32 for bfloat16."""
    require_vtensor(v_src)
    array = np.empty(v_src.sizes, v_src.dtype.numpy)
    download(v_src, HostTensor(array, v_src.dtype))
    return to_numpy(array, v_src.dtype)


def copy_(dst: _Tensor, src: Any) -> _Tensor:
    """Copies to, from or within the GPU, converting the dtype, and returns `dst`."""
    if isinstance(dst, vTensor) and isinstance(src, vTensor):
        if dst.context is not src.context:
            raise ArgumentError(
                "Vulkan copy_: the tensors belong to different contexts; give tensors and models "
                "the same context="
            )
        _check_sizes(dst.sizes, src.sizes)
        _pass_quantization(dst, src.dtype, (src.scale, src.zero_point) if src.scale else None)
        copy_on_gpu(dst.allocation, dst.meta, src.allocation, src.meta, "copy")
    elif isinstance(dst, vTensor):
        pack_cpu_to_vulkan(src, dst)
    elif isinstance(src, vTensor):
        pack_vulkan_to_cpu(src, dst)
    else:
        raise ArgumentTypeError("Vulkan copy_: neither tensor is a vTensor")
    return dst


def pack_cpu_to_vulkan(src: Any, dst: vTensor) -> None:
    """Fills `dst` from a host tensor, packing on the GPU. It does not wait for the GPU."""
    require_vtensor(dst)
    upload(as_host(src), dst)


def pack_vulkan_to_cpu(src: vTensor, dst: Any) -> None:
    """Fills a host tensor from `src`, unpacking on the GPU."""
    require_vtensor(src)
    download(src, as_host(dst, "the destination", writable=True))


def upload(host: HostTensor, dst: vTensor) -> None:
    """Queues `dst[...] = host`. The host's memory is free to change on return."""
    check_upload(host, dst)
    if not dst.numel:
        return
    staged, array = _staged(host)
    context, meta = dst.context, dst.meta
    with context.queue.lock:
        if _same_bytes(meta, staged):
            context.transfers.upload(dst.allocation.buffer, dense(host._replace(array=array)))
        else:
            staging = Allocation.recycled(context, staged)
            context.transfers.upload(staging.buffer, dense(host._replace(array=array)))
            copy_on_gpu(dst.allocation, meta, staging, staged, staging_kernel_name(meta, True))


def download(src: vTensor, host: HostTensor) -> None:
    """Waits for `host[...] = src`."""
    check_download(src, host)
    if not src.numel:
        return
    staged, array = _staged(host)
    context, meta, staging = src.context, src.meta, src.allocation
    is_direct = array.flags.c_contiguous and array.dtype.isnative
    arrived = array if is_direct else np.empty(array.shape, host.dtype.numpy)
    with context.queue.lock:
        if not _same_bytes(meta, staged):
            staging = Allocation.recycled(context, staged)
            copy_on_gpu(staging, staged, src.allocation, meta, staging_kernel_name(meta, False))
        context.transfers.download(staging.buffer, arrived)
    if not is_direct:
        array[...] = arrived


def check_upload(host: HostTensor, dst: vTensor) -> None:
    """Refuses a copy that makes no sense. Otherwise `dst` takes over the scale and zero point."""
    _check_sizes(dst.sizes, host.array.shape)
    _pass_quantization(dst, host.dtype, host.quantization)


def check_download(src: vTensor, host: HostTensor) -> None:
    """Refuses a copy that makes no sense."""
    _check_sizes(host.array.shape, src.sizes)
    _check_codes(host.dtype, src.dtype)
    if host.quantization not in (None, (src.scale, src.zero_point)):
        raise ArgumentError("the destination has another scale or zero point than the vTensor")


def copy_on_gpu(
    dst: Allocation, dst_meta: TensorMeta, src: Allocation, src_meta: TensorMeta, name: str
) -> None:
    """Queues a copy between tensors of equal sizes."""
    context = dst.context
    key = (dst.resource, dst_meta, src.resource, src_meta)
    launches = context.spares.get(key)
    if launches is None:
        recipe = copy_recipe(context.traits, dst_meta, src_meta, dst is src, name)
        scratch = {slot: Allocation(context, meta) for slot, meta in recipe.scratch.items()}
        launches = static_launches(context, recipe.dispatches, {0: dst, 1: src, **scratch})
        if dst.is_recycled and src.is_recycled:
            context.keep_spare(key, launches)
    context.queue.enqueue(launches)


def _is_channels_last(array: Array) -> bool:
    is_candidate = array.ndim == 4 and not array.flags.c_contiguous
    return is_candidate and array.transpose(0, 2, 3, 1).flags.c_contiguous


def _staged(host: HostTensor) -> tuple[TensorMeta, Array]:
    """How a host tensor will lie in a staging buffer, and its array with the dims in that order."""
    array = host.array
    if _is_channels_last(array):
        return cached_meta(array.shape, host.dtype, packed_dim=2), array.transpose(0, 2, 3, 1)
    return cached_meta(array.shape, host.dtype), array


def _same_bytes(meta: TensorMeta, staged: TensorMeta) -> bool:
    is_whole = meta.is_buffer and meta.offset is None and meta.dtype.numpy == staged.dtype.numpy
    return is_whole and (
        (meta.is_contiguous and staged.is_contiguous) or meta.strides == staged.strides
    )


def _check_sizes(dst: tuple[int, ...], src: tuple[int, ...]) -> None:
    if dst != src:
        raise ArgumentError(
            f"Vulkan copy_: Tensor sizes are mismatched! {list(src)} does not go into {list(dst)}"
        )


def _check_codes(a: ScalarType, b: ScalarType) -> None:
    if (a.is_quantized or b.is_quantized) and a.numpy != b.numpy:
        raise ArgumentTypeError(
            f"quantized codes are copied as they are, never between {a} and {b}"
        )


def _pass_quantization(
    dst: vTensor, dtype: ScalarType, quantization: tuple[float, int] | None
) -> None:
    _check_codes(dst.dtype, dtype)
    if quantization and dst.dtype.is_quantized:
        dst.set_quantization(*quantization)
