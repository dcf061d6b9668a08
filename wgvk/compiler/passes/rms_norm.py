"""Recognises `x * rsqrt(mean(x ** 2, -1) + eps)`."""

from wgvk.compiler.passes.patterns import Matcher, is_number, rewrite
from wgvk.compiler.program import Node, Program, Value


def fuse_rms_norm(program: Program) -> Program:
    return rewrite(program, _replace)


def _replace(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.op != "aten.mul.Tensor":
        return None
    for x, factor in (node.args, node.args[::-1]):
        if (
            (root := match.args(factor, "rsqrt"))
            and (shifted := match.args(root[0], "add"))
            and is_number(eps := shifted[1])
            and shifted[2] == 1
            and (mean := match.args(shifted[0], "mean"))
            and len(mean) == 4
            and mean[1:] in (((-1,), True, None), ((len(mean[0].sizes) - 1,), True, None))
            and (match.args(mean[0], "pow") == (x, 2) or match.args(mean[0], "mul") == (x, x))
            and x.sizes
            and x.dtype is node.outputs[0].dtype
        ):
            value: Value = result.call(
                "aten.rms_norm", x, x.sizes[-1:], None, eps, source=node.source
            )
            return value
    return None
