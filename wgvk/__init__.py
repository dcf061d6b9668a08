"""wgvk runs PyTorch models on any Vulkan GPU, in Python and WGSL."""

from typing import TYPE_CHECKING

from wgvk import ops  # noqa: F401  (registers the operators)
from wgvk.api import compile, verify
from wgvk.codegen.custom import kernel
from wgvk.codegen.operands import Operand
from wgvk.compiler.program import Program, Value
from wgvk.errors import Error
from wgvk.glsl.translate import translate_glsl
from wgvk.gpu.context import Context, get_context
from wgvk.graph.blit import BlitNode
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.nodes import ExecuteNode
from wgvk.graph.prepack import (
    PrepackNode,
    prepack_direct_copy_buffer,
    prepack_standard,
    prepack_standard_like,
)
from wgvk.graph.shader import (
    ShaderNode,
    logical_limits_ubo,
    meta_ubo,
    numel_ubo,
    sizes_ubo,
    strides_ubo,
)
from wgvk.graph.staging import add_staging_to_tensor_node, add_tensor_to_staging_node
from wgvk.graph.tensors import TmpTensor
from wgvk.graph.values import IOValueRef, TypeTag, ValueRef, kDummyValueRef
from wgvk.layout.dtypes import ScalarType, convert_dtype, is_bitw8
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.loading import load
from wgvk.model.model import Model
from wgvk.ops.registry import get_operator, has_operator, list_operators, operator
from wgvk.runtime.prepack import TensorRef
from wgvk.tensor.copy import (
    MemoryFormat,
    copy_,
    from_vulkan,
    get_gpu_memory_layout,
    pack_cpu_to_vulkan,
    pack_vulkan_to_cpu,
    to_vulkan,
)
from wgvk.tensor.mapping import (
    MemoryAccessType,
    MemoryMap,
    memcpy_from_mapping,
    memcpy_from_mapping_bool,
    memcpy_from_mapping_impl,
    memcpy_to_mapping,
    memcpy_to_mapping_impl,
    memcpy_to_mapping_uint8,
)
from wgvk.tensor.staging import ShaderInfo, get_nchw_to_tensor_shader, get_tensor_to_nchw_shader
from wgvk.tensor.staging_buffer import StagingBuffer
from wgvk.tensor.transfer import transfer_cpu_to_vulkan, transfer_vulkan_to_cpu
from wgvk.tensor.vtensor import vTensor
from wgvk.tensor.wgpu_resources import wrap_resource
from wgvk.tuning import tune

if TYPE_CHECKING:
    from wgvk.text.language_model import LanguageModel

__version__ = "0.1.0"

__all__ = [
    "BlitNode",
    "ComputeGraph",
    "Context",
    "Error",
    "ExecuteNode",
    "GPUMemoryLayout",
    "GraphConfig",
    "IOValueRef",
    "LanguageModel",
    "MemoryAccessType",
    "MemoryFormat",
    "MemoryMap",
    "Model",
    "Operand",
    "PrepackNode",
    "Program",
    "ScalarType",
    "ShaderInfo",
    "ShaderNode",
    "StagingBuffer",
    "StorageType",
    "TensorRef",
    "TmpTensor",
    "TypeTag",
    "Value",
    "ValueRef",
    "add_staging_to_tensor_node",
    "add_tensor_to_staging_node",
    "compile",
    "convert_dtype",
    "copy_",
    "from_vulkan",
    "get_context",
    "get_gpu_memory_layout",
    "get_nchw_to_tensor_shader",
    "get_operator",
    "get_tensor_to_nchw_shader",
    "has_operator",
    "is_bitw8",
    "kDummyValueRef",
    "kernel",
    "list_operators",
    "load",
    "logical_limits_ubo",
    "memcpy_from_mapping",
    "memcpy_from_mapping_bool",
    "memcpy_from_mapping_impl",
    "memcpy_to_mapping",
    "memcpy_to_mapping_impl",
    "memcpy_to_mapping_uint8",
    "meta_ubo",
    "numel_ubo",
    "operator",
    "pack_cpu_to_vulkan",
    "pack_vulkan_to_cpu",
    "prepack_direct_copy_buffer",
    "prepack_standard",
    "prepack_standard_like",
    "sizes_ubo",
    "strides_ubo",
    "to_vulkan",
    "transfer_cpu_to_vulkan",
    "transfer_vulkan_to_cpu",
    "translate_glsl",
    "tune",
    "vTensor",
    "verify",
    "wrap_resource",
]


def __getattr__(name: str) -> object:
    """Imports text generation only when it is wanted, since it would slow every start."""
    if name != "LanguageModel":
        raise AttributeError(f"module 'wgvk' has no attribute {name!r}")
    from wgvk.text.language_model import LanguageModel

    return LanguageModel
