"""wgvk runs PyTorch models on any Vulkan GPU, in Python and WGSL."""

from wgvk import ops  # noqa: F401  (registers the operators)
from wgvk.api import compile
from wgvk.compiler.model import Model
from wgvk.compiler.program import Program, Value
from wgvk.errors import Error
from wgvk.gpu.context import Context, get_context
from wgvk.gpu.staging import StagingBuffer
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
from wgvk.graph.registry import get_operator, has_operator, list_operators, operator
from wgvk.graph.staging import add_staging_to_tensor_node, add_tensor_to_staging_node
from wgvk.graph.tensors import TmpTensor
from wgvk.graph.values import IOValueRef, TensorRef, TypeTag, ValueRef, kDummyValueRef
from wgvk.layout.dtypes import ScalarType, convert_dtype, is_bitw8
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.tensor.copy import (
    MemoryFormat,
    copy_,
    from_vulkan,
    get_gpu_memory_layout,
    pack_cpu_to_vulkan,
    pack_vulkan_to_cpu,
    to_vulkan,
)
from wgvk.tensor.external import wrap_resource
from wgvk.tensor.staging import ShaderInfo, get_nchw_to_tensor_shader, get_tensor_to_nchw_shader
from wgvk.tensor.vtensor import vTensor
