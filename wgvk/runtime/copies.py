"""Copies between the host and an Allocation, and between two, in any storage and layout."""

import numpy as np

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Stored
from wgvk.codegen.schedule import Schedule
from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import Array, ScalarType, is_bitw8
from wgvk.layout.meta import StorageType, TensorMeta, cached_meta
from wgvk.layout.symbolic import Symbols
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.executable import Executable
from wgvk.runtime.host import HostTensor, dense

_DTYPE_SUFFIXES = {
    ScalarType.Half: "half",
    ScalarType.Float: "float",
    ScalarType.Double: "double",
    ScalarType.Int: "int",
    ScalarType.QInt32: "int",
    ScalarType.QInt8: "int8",
    ScalarType.QUInt8: "uint8",
}


def upload(host: HostTensor, dst: Allocation, meta: TensorMeta) -> None:
    """Queues a copy into a tensor of the same sizes."""
    if not meta.numel:
        return
    (staged, array), context = _staged(host), dst.context
    staging = dst if _same_bytes(meta, staged) else Allocation.recycled(context, staged)
    context.transfers.upload(staging.buffer, dense(host._replace(array=array)))
    if staging is not dst:
        copy_on_gpu(dst, meta, staging, staged, staging_kernel_name(meta, True))


def download(src: Allocation, meta: TensorMeta, host: HostTensor) -> None:
    """Waits for a copy out of a tensor of the same sizes."""
    if not meta.numel:
        return
    (staged, array), context = _staged(host), src.context
    is_direct = array.flags.c_contiguous and array.dtype.isnative
    arrived = array if is_direct else np.empty(array.shape, host.dtype.numpy)
    staging = src if _same_bytes(meta, staged) else Allocation.recycled(context, staged)
    if staging is not src:
        copy_on_gpu(staging, staged, src, meta, staging_kernel_name(meta, False))
    with context.queue.lock:
        context.queue.release_held()  # which gives its results their tickets
    context.transfers.download(staging.buffer, arrived, staging.tickets)
    if not is_direct:
        array[...] = arrived


def copy_on_gpu(
    dst: Allocation, dst_meta: TensorMeta, src: Allocation, src_meta: TensorMeta, name: str
) -> None:
    """Queues a copy between tensors of equal sizes."""
    context, key = dst.context, (dst_meta, src_meta, dst is src, name)
    executable = context.copy_kernels.get(key)
    if executable is None:
        schedule = copy_schedule(context.traits, *key)
        executable = context.copy_kernels.keep(key, Executable(context, schedule, [0, 1]))
    with context.queue.lock:
        executable.enqueue([dst, src])


def dtype_suffix(dtype: ScalarType) -> str:
    """How kernel names spell a dtype."""
    return _DTYPE_SUFFIXES.get(dtype, str(dtype))


def staging_kernel_name(meta: TensorMeta, upload: bool, int8_buffer_enabled: bool = False) -> str:
    """The original's name for the kernel. WGSL has no 8-bit buffers, hence the default."""
    kind, tail = "buffer", ""
    if not meta.is_buffer:
        kind, tail = (
            "image",
            "_texture2d" if meta.storage is StorageType.TEXTURE_2D else "_texture3d",
        )
        if is_bitw8(meta.dtype) and not int8_buffer_enabled:
            kind, tail = "bitw8_image", f"_nobitw8buffer{tail}"
    stem = f"nchw_to_{kind}" if upload else f"{kind}_to_nchw"
    return f"{stem}{tail}_{dtype_suffix(meta.dtype)}"


def copy_schedule(
    traits: Traits, dst: TensorMeta, src: TensorMeta, aliased: bool, name: str
) -> Schedule:
    """Copies slot 1 to slot 0, or within slot 0, with kernels that other shapes share."""
    builder = Builder(traits, Symbols(), first_slot=2, generic=True)
    source = Stored(0 if aliased else 1, src)
    builder.assign_all([(Stored(0, dst), source)], {source.slot}, name)
    return builder.schedule


def is_channels_last(array: Array) -> bool:
    is_candidate = array.ndim == 4 and not array.flags.c_contiguous
    return is_candidate and array.transpose(0, 2, 3, 1).flags.c_contiguous


def _staged(host: HostTensor) -> tuple[TensorMeta, Array]:
    """How a host tensor will lie in a staging buffer, and its array with the dims in that order."""
    array = host.array
    if is_channels_last(array):
        return cached_meta(array.shape, host.dtype, packed_dim=2), array.transpose(0, 2, 3, 1)
    return cached_meta(array.shape, host.dtype), array


def _same_bytes(meta: TensorMeta, staged: TensorMeta) -> bool:
    is_whole = meta.is_buffer and meta.offset is None and meta.dtype.numpy == staged.dtype.numpy
    return is_whole and (
        (meta.is_contiguous and staged.is_contiguous) or meta.strides == staged.strides
    )
