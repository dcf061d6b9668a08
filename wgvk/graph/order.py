"""Notices a staging node in the wrong place, where it would give the last run's data."""

from collections.abc import Sequence

from wgvk.errors import StateError
from wgvk.graph.nodes import ExecuteNode
from wgvk.graph.staging import StagingNode
from wgvk.runtime.allocation import Allocation
from wgvk.tensor.vtensor import vTensor


def check_staging_order(nodes: Sequence[ExecuteNode], prepacked: set[Allocation]) -> None:
    filled, read_unfilled = set(prepacked), dict[vTensor, ExecuteNode]()
    for node in nodes:
        read_unfilled.update({x: node for x in node.reads if x.allocation not in filled})
        for tensor in node.writes:
            reader = read_unfilled.get(tensor, node)
            if reader is not node and isinstance(reader, StagingNode):
                raise StateError(
                    f"{node.name} writes {tensor}, so it comes before set_output_tensor()"
                )
            if reader is not node and isinstance(node, StagingNode):
                raise StateError(f"{reader.name} reads {tensor}, so set_input_tensor() comes first")
            filled.add(tensor.allocation)
