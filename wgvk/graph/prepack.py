"""Nodes that fill tensors once, before the first run."""

from __future__ import annotations

import numpy as np

from wgvk.errors import ArgumentError
from wgvk.graph.tensors import Graph
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.runtime.copies import dtype_suffix, staging_kernel_name
from wgvk.runtime.host import HostTensor
from wgvk.tensor.copy import upload


class PrepackNode:
    """Fills the tensor `packed` from the TensorRef `tref`, or with zeros if that is None."""

    def __init__(
        self, graph: Graph, tref: ValueRef, packed: ValueRef, name: str | None = None
    ) -> None:
        self.tref, self.packed = tref, packed
        tensor = graph.get_tensor(packed)
        self.name = name or staging_kernel_name(tensor.declared, upload=True)
        if not graph.val_is_none(tref) and graph.get_tref(tref).sizes != tensor.sizes:
            raise ArgumentError(
                f"cannot prepack data of sizes {list(graph.sizes_of(tref))} into a tensor of "
                f"sizes {list(tensor.sizes)}"
            )

    def __repr__(self) -> str:
        return f"<PrepackNode {self.name}>"

    def encode(self, graph: Graph) -> None:
        """Reads the data, and queues its upload."""
        tensor = graph.get_tensor(self.packed)
        if graph.val_is_none(self.tref):
            upload(HostTensor(np.zeros(tensor.sizes, tensor.dtype.numpy), tensor.dtype), tensor)
        else:
            upload(graph.get_tref(self.tref).host, tensor)


def prepack_standard(
    graph: Graph,
    tensor_data: ValueRef,
    storage_type: StorageType,
    layout: GPUMemoryLayout,
    passthrough: bool = False,
) -> ValueRef:
    """Adds a tensor that `graph.prepack()` fills from a TensorRef.

    With `passthrough`, `tensor_data` may be a tensor, which is returned as it is.
    """
    if passthrough and graph.val_is_tensor(tensor_data):
        return tensor_data
    graph.get_tref(tensor_data)
    tensor = graph.add_tensor_like(tensor_data, storage_type, layout)
    graph.prepack_nodes.append(PrepackNode(graph, tensor_data, tensor))
    return tensor


def prepack_standard_like(
    graph: Graph, tensor_data: ValueRef, to_copy: ValueRef, passthrough: bool = False
) -> ValueRef:
    """`prepack_standard` with the storage and layout of the tensor `to_copy`."""
    storage, layout = graph.storage_type_of(to_copy), graph.estimate_memory_layout_of(to_copy)
    return prepack_standard(graph, tensor_data, storage, layout, passthrough)


def prepack_direct_copy_buffer(graph: Graph, tensor_data: ValueRef) -> ValueRef:
    """Adds a width-packed buffer tensor that `graph.prepack()` fills element for element."""
    layout = GPUMemoryLayout.TENSOR_WIDTH_PACKED
    tensor = prepack_standard(graph, tensor_data, StorageType.BUFFER, layout)
    graph.prepack_nodes[-1].name = f"buffer_to_buffer_{dtype_suffix(graph.dtype_of(tensor))}"
    return tensor
