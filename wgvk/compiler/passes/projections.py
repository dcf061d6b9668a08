"""Merges linear layers that read the same input, as attention's query, key and value do.

Their weights are joined by the kernel that packs them, so the host makes no copy.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from wgvk.compiler.fusion import Kind, kind_of
from wgvk.compiler.passes.patterns import Matcher, may_be_one_row
from wgvk.compiler.program import Node, Program, Value

_MOST_MERGED = 4  # each is a binding of the kernel that packs them


def merge_projections(program: Program) -> Program:
    match, fixed = Matcher(program), program.fixed_values()
    # Elementwise work after a layer is free in its stores, and would not be after a merge.
    # With a single row, it is as free in the next layer's loads.
    has_epilogue = {x for n in program.nodes if kind_of(n) is Kind.ELEMENTWISE for x in n.inputs}
    siblings: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in program.nodes:
        if node.op == "aten.linear.default":
            x, weight, bias = node.args
            pays = node.outputs[0] not in has_epilogue or may_be_one_row(x)
            is_own = fixed.issuperset(node.inputs[1:]) and match.uses[weight] == 1
            is_plain = len(weight.sizes) == 2 and (bias is None or bias.sizes == weight.sizes[:1])
            if pays and is_own and is_plain and x not in fixed:
                siblings[x, (bias or x).dtype, weight.dtype, _format(weight, match)].append(node)
    leaders = {found[0]: found[:_MOST_MERGED] for found in siblings.values() if len(found) > 1}
    merged = {node for layers in leaders.values() for node in layers}

    # The joined weights may be needed before some of their parts have been reached.
    early = [node for node in program.nodes if fixed.issuperset(node.outputs)]
    result, renames = program.rewritten(early), dict[Value, Value]()
    for node in program.nodes:
        if layers := leaders.get(node):
            call = partial(result.call, source=node.source)
            _, weights, biases = zip(*(layer.args for layer in layers), strict=True)
            if some := next(filter(None, biases), None):
                biases = tuple(
                    bias or call("aten.zeros", weight.sizes[:1], some.dtype)
                    for weight, bias in zip(weights, biases, strict=True)
                )
            weight, bias = _joined(weights, match, call), _joined(biases, match, call)
            whole = call("aten.linear", node.args[0], weight, bias)
            parts = call("aten.split_with_sizes", whole, [w.sizes[0] for w in weights], -1)
            renames.update(zip((layer.outputs[0] for layer in layers), parts, strict=True))
        elif node not in merged and not fixed.issuperset(node.outputs):
            result.nodes.append(node)
    return result.rewritten(result.nodes, renames)


def _format(weight: Value, match: Matcher) -> Hashable:
    """Equal for weights that are packed alike."""
    args = match.args(weight, "dequantize") or ()
    return tuple(x.dtype if isinstance(x, Value) else x for x in args)


def _joined(parts: Sequence[Any], match: Matcher, call: Callable[..., Any]) -> Any:
    if not isinstance(parts[0], Value):
        return parts[0]
    if match.args(parts[0], "dequantize"):
        arguments = zip(*(match.args(part, "dequantize") or () for part in parts), strict=True)
        return call("wgvk.dequantize", *(_joined(same, match, call) for same in arguments))
    return call("aten.cat", parts)
