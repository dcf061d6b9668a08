"""Adds a registered operator to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wgvk.errors import ArgumentTypeError
from wgvk.graph.blit import ToCopyNode, are_like_textures
from wgvk.graph.nodes import ExecuteNode, OperatorNode
from wgvk.graph.prepack import PrepackNode
from wgvk.graph.tensors import Graph
from wgvk.graph.values import ValueRef
from wgvk.ops.registry import Operator, get_operator
from wgvk.tensor.vtensor import vTensor


def operator_node(
    graph: Graph, op: str | Callable[..., Any], args: Sequence[ValueRef]
) -> ExecuteNode | PrepackNode:
    """The node for `ComputeGraph.add_op`."""
    operator = Operator(getattr(op, "__name__", "custom"), op) if callable(op) else get_operator(op)
    if not args:
        raise ArgumentTypeError(f"{operator.name} needs its arguments, then its output")
    *given, last = map(graph.unpack, args)
    arguments, outputs = operator.bind(given), last if isinstance(last, tuple) else (last,)
    if not any(outputs) or not all(y is None or isinstance(y, vTensor) for y in outputs):
        raise ArgumentTypeError(f"{operator.name}: the last argument must be the output tensor")
    if operator.name == "et_vk.prepack.default":
        return PrepackNode(graph, args[0], args[-1])
    node = OperatorNode(graph, operator.name, operator, arguments, outputs)
    is_conversion = operator.name == "aten._to_copy.default" and are_like_textures(
        arguments[0], last
    )
    is_blit = is_conversion and arguments[1] in (None, last.dtype)
    return ToCopyNode(graph, args[0], args[-1], node) if is_blit else node
