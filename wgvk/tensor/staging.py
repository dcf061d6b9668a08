"""The kernels that move a tensor to and from contiguous (NCHW) order."""

from dataclasses import dataclass, replace

from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import maximum
from wgvk.runtime.copies import copy_schedule, staging_kernel_name
from wgvk.tensor.vtensor import require_vtensor, vTensor


@dataclass(frozen=True)
class ShaderInfo:
    """A kernel's name, as profiles show it, and its WGSL."""

    kernel_name: str
    source: str


def get_nchw_to_tensor_shader(v_dst: vTensor, int8_buffer_enabled: bool = True) -> ShaderInfo:
    """The kernel that fills `v_dst` from a staging buffer."""
    return _shader_info(v_dst, True, int8_buffer_enabled)


def get_tensor_to_nchw_shader(v_src: vTensor, int8_buffer_enabled: bool = True) -> ShaderInfo:
    """The kernel that fills a staging buffer from `v_src`."""
    return _shader_info(v_src, False, int8_buffer_enabled)


def _shader_info(tensor: vTensor, upload: bool, int8_buffer_enabled: bool) -> ShaderInfo:
    require_vtensor(tensor)
    # An empty tensor has a kernel too, although it is never launched.
    meta = replace(tensor.meta, sizes=tuple(maximum(size, 1) for size in tensor.sizes))
    name = staging_kernel_name(meta, upload, int8_buffer_enabled)
    staged = TensorMeta(meta.sizes, meta.dtype)
    dst, src = (meta, staged) if upload else (staged, meta)
    (dispatch,) = copy_schedule(tensor.context.traits, dst, src, False, name).dispatches
    return ShaderInfo(name, dispatch.shader.source)
