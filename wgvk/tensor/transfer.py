"""ATen's texture copies that use no kernel: the host does the packing."""

from typing import Any

import numpy as np

from wgvk.errors import ArgumentTypeError
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.runtime.host import as_host, to_numpy
from wgvk.tensor.copy import check_download, check_upload
from wgvk.tensor.vtensor import vTensor


def transfer_cpu_to_vulkan(src: Any, v_dst: vTensor) -> None:
    """Fills a texture from a host tensor, converting the dtype. `pack_cpu_to_vulkan` is faster."""
    host = as_host(src)
    _require_texture(v_dst)
    check_upload(host, v_dst)
    if v_dst.numel:
        texels, elements = _texel_array(v_dst)
        padded = np.zeros(v_dst.padded_sizes, v_dst.dtype.numpy)
        if v_dst.declared.offset is not None:  # the rest of its last texels is not its own
            v_dst.context.transfers.read_texture(v_dst.texture, texels, v_dst.allocation.tickets)
            padded[...] = elements.reshape(padded.shape)
        with np.errstate(all="ignore"):
            _unpadded(padded, v_dst)[...] = to_numpy(host.array, host.dtype)
        elements[...] = padded.reshape(elements.shape)
        v_dst.context.transfers.write_texture(v_dst.texture, texels)


def transfer_vulkan_to_cpu(v_src: vTensor, dst: Any) -> None:
    """Fills a host tensor from a texture, converting the dtype. `pack_vulkan_to_cpu` is faster."""
    host = as_host(dst, "the destination", writable=True)
    _require_texture(v_src)
    check_download(v_src, host)
    if host.dtype is ScalarType.BFloat16:
        raise ArgumentTypeError("NumPy cannot convert to bfloat16; use pack_vulkan_to_cpu")
    if v_src.numel:
        texels, elements = _texel_array(v_src)
        v_src.context.transfers.read_texture(v_src.texture, texels, v_src.allocation.tickets)
        with np.errstate(all="ignore"):
            host.array[...] = _unpadded(elements.reshape(v_src.padded_sizes), v_src)


def _require_texture(tensor: object) -> None:
    if not isinstance(tensor, vTensor) or tensor.declared.is_buffer or tensor.declared.is_unorm:
        raise ArgumentTypeError(
            f"expected a vTensor in a texture of its own dtype, not {tensor!r}; use copy_"
        )


def _unpadded(padded: Array, tensor: vTensor) -> Array:
    index: Any = (*[0] * (4 - tensor.dim), *map(slice, tensor.sizes), ...)
    view: Array = padded[index]
    return view


def _texel_array(tensor: vTensor) -> tuple[Array, Array]:
    """An array [z, y, x, 4], and a view of it as [N, C, H, W] with the packed dim split by four."""
    counts = dict(enumerate(reversed(tensor.padded_sizes)))  # by WHCN dim; -1 is the component
    counts[tensor.packed_dim] //= 4
    counts[-1] = 4
    axes, stored = tensor.axis_map, list[int]()
    for axis in (2, 1, 0):
        stored += [3] * (axis == axes[axes[3]]) + [axes.index(axis)]
    stored.append(-1)
    logical = [3, 2, 1, 0]
    logical.insert(logical.index(tensor.packed_dim) + 1, -1)
    texels = np.empty((*reversed(tensor.extents), 4), tensor.dtype.numpy)
    split = texels.reshape([counts[dim] for dim in stored])
    return texels, split.transpose([stored.index(dim) for dim in logical])
