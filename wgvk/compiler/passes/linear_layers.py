"""Puts together again the linear layers that PyTorch's tracing has spelled out as products."""

from wgvk.compiler.passes.patterns import RESHAPES, Matcher, rewrite
from wgvk.compiler.program import Node, Program, Value


def restore_linear_layers(program: Program) -> Program:
    return rewrite(rewrite(program, _product_as_layer), _without_flattening)


def _product_as_layer(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.op == "aten.mm.default":
        bias, (x, other) = None, node.args
    elif node.op == "aten.addmm.default" and node.args[3:] == (1, 1):
        bias, x, other = node.args[:3]
    else:
        return None
    if not (transposed := match.args(other, "t")):
        return None
    layer: Value = result.call("aten.linear", x, transposed[0], bias, source=node.source)
    return layer


def _without_flattening(node: Node, match: Matcher, result: Program) -> Value | None:
    if not node.outputs or not (folded := match.args(node.outputs[0], *RESHAPES)):
        return None
    if match.uses[folded[0]] > 1 or not (args := match.args(folded[0], "linear")):
        return None
    flat, weight, bias = args
    source = match.args(flat, *RESHAPES)
    if not source or (bias and bias.sizes != weight.sizes[:1]) or len(weight.sizes) != 2:
        return None
    *rows, _ = sizes = source[0].sizes or (None,)
    if sizes[-1] != weight.sizes[1] or node.outputs[0].sizes != (*rows, weight.sizes[0]):
        return None
    layer: Value = result.call("aten.linear", source[0], weight, bias, source=node.source)
    return layer
