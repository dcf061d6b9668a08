"""Nodes that move tensors from and to staging buffers."""

from __future__ import annotations

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.graph.nodes import OperatorNode
from wgvk.graph.tensors import Graph
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import TensorMeta
from wgvk.runtime.copies import staging_kernel_name
from wgvk.tensor.staging_buffer import StagingBuffer
from wgvk.tensor.vtensor import vTensor


def _unchanged(x: Operand) -> Operand:
    return x


class StagingNode(OperatorNode):
    """Copies between a tensor and a staging buffer, which takes on the tensor's sizes."""

    def __init__(self, graph: Graph, staging: StagingBuffer, tensor: vTensor, upload: bool) -> None:
        self._staging, self._tensor = staging, tensor
        self._staged = vTensor.over(staging.allocation, self._staged_meta(), graph.symbols)
        src, dst = (self._staged, tensor) if upload else (tensor, self._staged)
        super().__init__(
            graph, staging_kernel_name(tensor.declared, upload), _unchanged, [src], [dst]
        )
        graph.link_staging(staging, tensor, is_output=not upload)

    def trigger_resize(self, graph: Graph) -> None:
        self._staged.redeclare(self._staged_meta())
        super().trigger_resize(graph)

    def _staged_meta(self) -> TensorMeta:
        if self._tensor.numel > self._staging.numel:
            raise ArgumentError(
                f"a staging buffer of {self._staging.numel} elements is too small for a tensor "
                f"of sizes {list(self._tensor.sizes)}"
            )
        return TensorMeta(self._tensor.declared.sizes, self._staging.dtype)


def add_staging_to_tensor_node(graph: Graph, in_staging: ValueRef, out_tensor: ValueRef) -> None:
    """Appends a node that packs a staging buffer's contiguous data into a tensor."""
    staging, tensor = graph.get_staging(in_staging), graph.get_tensor(out_tensor)
    graph.execute_nodes.append(StagingNode(graph, staging, tensor, upload=True))


def add_tensor_to_staging_node(graph: Graph, in_tensor: ValueRef, out_staging: ValueRef) -> None:
    """Appends a node that unpacks a tensor into a staging buffer."""
    tensor, staging = graph.get_tensor(in_tensor), graph.get_staging(out_staging)
    graph.execute_nodes.append(StagingNode(graph, staging, tensor, upload=False))
