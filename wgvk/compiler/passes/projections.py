"""Merges linear layers that read the same input, as attention's query, key and value do."""

from collections import defaultdict

import numpy as np

from wgvk.compiler.fusion import Kind, kind_of
from wgvk.compiler.program import Node, Program, Value


def merge_projections(program: Program) -> Program:
    # Elementwise work after a layer is free in its stores, and would not be after a merge.
    has_epilogue = {x for n in program.nodes if kind_of(n) is Kind.ELEMENTWISE for x in n.inputs}
    uses = program.count_uses()
    siblings: defaultdict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in program.nodes:
        if node.op == "aten.linear.default" and node.outputs[0] not in has_epilogue:
            x, weight, bias = node.args
            is_own = all(p in program.constants and uses[p] == 1 for p in node.inputs[1:])
            if (
                is_own
                and len(weight.sizes) == 2
                and (bias is None or bias.sizes == weight.sizes[:1])
            ):
                siblings[x, bias and bias.dtype, weight.dtype].append(node)
    leaders = {layers[0]: layers for layers in siblings.values() if len(layers) > 1}
    merged = {node for layers in leaders.values() for node in layers}

    result, renames = program.rewritten([]), dict[Value, Value]()
    for node in program.nodes:
        if node not in merged:
            result.nodes.append(node)
        elif layers := leaders.get(node):
            weight, bias = (_joined(result, [layer.args[at] for layer in layers]) for at in (1, 2))
            whole = result.call("aten.linear", node.args[0], weight, bias, source=node.source)
            widths = [layer.outputs[0].sizes[-1] for layer in layers]
            parts = result.call("aten.split_with_sizes", whole, widths, -1, source=node.source)
            renames.update(zip((layer.outputs[0] for layer in layers), parts, strict=True))
    return result.rewritten(result.nodes, renames)


def _joined(program: Program, parts: list[Value]) -> Value | None:
    if parts[0] is None:
        return None
    data = np.concatenate([program.constants[part] for part in parts])
    value = program.value(data.shape, parts[0].dtype)
    program.constants[value] = data
    return value
