"""Tensors in buffers and textures that other wgpu code has created."""

from collections.abc import Iterable
from dataclasses import replace

from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.resources import Buffer, Texture, check_usable
from wgvk.layout.dtypes import ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.meta import UNORM_FORMAT, GPUMemoryLayout, StorageType
from wgvk.runtime.allocation import Allocation
from wgvk.tensor.vtensor import make_meta, vTensor


def wrap_resource(
    resource: Buffer | Texture,
    sizes: Iterable[int] | None = None,
    dtype: ScalarTypeLike | None = None,
    memory_layout: GPUMemoryLayout | None = None,
    *,
    context: Context | None = None,
) -> vTensor:
    """A vTensor in an existing wgpu buffer or texture of the context's device.

    By default a texture of extents (x, y, z) is channels-packed with sizes [4 * z, y, x], and a
    buffer is a vector of float32. An rgba8unorm texture holds float32 values from 0 to 1.
    """
    context = context_or_default(context)
    check_usable(resource, context.device)
    if isinstance(resource, Buffer):
        dtype = ScalarType.Float if dtype is None else convert_dtype(dtype)
        storage, layout = StorageType.BUFFER, GPUMemoryLayout.TENSOR_WIDTH_PACKED
        whole: tuple[int, ...] = (resource.size // dtype.itemsize,)
    else:
        fitting = [dtype for dtype in ScalarType if dtype.texel_format == resource.format]
        fitting += [ScalarType.Float] * (resource.format == UNORM_FORMAT)
        dtype = next(iter(fitting), None) if dtype is None else convert_dtype(dtype)
        if dtype is None or dtype not in fitting:
            raise ArgumentTypeError(
                f"a {resource.format} texture cannot hold {'a tensor' if dtype is None else dtype}"
            )
        storage = StorageType[f"TEXTURE_{resource.dimension.upper()}"]
        x, y, z = resource.size
        layout, whole = GPUMemoryLayout.TENSOR_CHANNELS_PACKED, (4 * z, y, x)
    layout = layout if memory_layout is None else memory_layout
    meta = make_meta(whole if sizes is None else sizes, dtype, storage, layout)
    meta = replace(meta, is_unorm=getattr(resource, "format", None) == UNORM_FORMAT)
    allocation = Allocation.wrapping(context, meta, resource)
    if not allocation.holds(meta):
        need = f"{meta.nbytes} bytes" if meta.is_buffer else f"extents {meta.extents}"
        raise ArgumentError(f"sizes {list(meta.sizes)} need {need}, not {resource.size}")
    # The rest of a buffer is its owner's, so stores must not spill into it.
    return vTensor.over(allocation, replace(meta, offset=0) if meta.is_buffer else meta)
