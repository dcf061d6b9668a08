"""ATen's copies between the host and a vTensor, and between vTensors."""

from enum import IntEnum
from typing import Any

import numpy as np

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context, context_or_default
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.runtime import copies
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.host import HostTensor, as_host
from wgvk.tensor.vtensor import make_meta, require_vtensor, vTensor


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
    format = (
        MemoryFormat.ChannelsLast
        if copies.is_channels_last(host.array)
        else MemoryFormat.Contiguous
    )
    layout = get_gpu_memory_layout(storage_type, format)
    meta = make_meta(host.array.shape, host.dtype, storage_type, layout)
    tensor = vTensor.over(Allocation.recycled(context_or_default(context), meta), meta)
    upload(host, tensor)
    return tensor


def from_vulkan(v_src: vTensor) -> Array:
    """A new array with the elements of `v_src`: the codes if quantized, float32 for bfloat16."""
    require_vtensor(v_src)
    return np.asarray(v_src)


def copy_[Tensor](dst: Tensor, src: Any) -> Tensor:
    """Copies to, from or within the GPU, converting the dtype, and returns `dst`."""
    if isinstance(dst, vTensor) and isinstance(src, vTensor):
        if dst.context is not src.context:
            raise ArgumentError(
                "Vulkan copy_: the tensors belong to different contexts; give tensors and models "
                "the same context="
            )
        _check_sizes(dst.sizes, src.sizes)
        _pass_quantization(dst, src.dtype, (src.scale, src.zero_point) if src.scale else None)
        copies.copy_on_gpu(dst.allocation, dst.meta, src.allocation, src.meta, "copy")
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
    copies.upload(host, dst.allocation, dst.meta)


def download(src: vTensor, host: HostTensor) -> None:
    """Waits for `host[...] = src`."""
    check_download(src, host)
    copies.download(src.allocation, src.meta, host)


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
