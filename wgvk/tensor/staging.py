"""The kernels that move a tensor to and from contiguous (NCHW) order."""

from dataclasses import dataclass, replace
from functools import lru_cache

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Stored
from wgvk.codegen.recipe import Recipe
from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import ScalarType, is_bitw8
from wgvk.layout.meta import StorageType, TensorMeta
from wgvk.layout.symbolic import Symbols, maximum
from wgvk.tensor.vtensor import require_vtensor, vTensor

_DTYPE_SUFFIXES = {
    ScalarType.Half: "half",
    ScalarType.Float: "float",
    ScalarType.Double: "double",
    ScalarType.Int: "int",
    ScalarType.QInt32: "int",
    ScalarType.QInt8: "int8",
    ScalarType.QUInt8: "uint8",
}


@dataclass(frozen=True)
class ShaderInfo:
    """A kernel's name, as profiles show it, and its WGSL."""

    kernel_name: str
    source: str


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


@lru_cache(maxsize=256)
def copy_recipe(
    traits: Traits, dst: TensorMeta, src: TensorMeta, aliased: bool, name: str
) -> Recipe:
    """Copies slot 1 to slot 0, or within slot 0, with kernels that other shapes share."""
    builder = Builder(traits, Symbols(), first_slot=2, generic=True)
    source = Stored(0 if aliased else 1, src)
    builder.assign_all([(Stored(0, dst), source)], {source.slot}, name)
    return builder.recipe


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
    (dispatch,) = copy_recipe(tensor.context.traits, dst, src, False, name).dispatches
    return ShaderInfo(name, dispatch.shader.source)
