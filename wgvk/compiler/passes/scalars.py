"""Turns a constant of rank 0 into a number, which needs no binding and which patterns can match."""

from wgvk.compiler.passes.patterns import Matcher, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType

_ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}
_EXACT = (ScalarType.Float, ScalarType.Int, ScalarType.Long)


def inline_scalars(program: Program) -> Program:
    return rewrite(program, _replace)


def _replace(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.op not in _ARITHMETIC or len(node.inputs) != 2:
        return None
    x, y, *rest = node.args
    source = cast[0] if (cast := match.args(y, "_to_copy")) else y
    is_exact = x.dtype is y.dtype and y.dtype in _EXACT and source.dtype is not ScalarType.BFloat16
    if y.sizes or not is_exact or source not in result.constants:
        return None
    number = result.constants[source].astype(y.dtype.numpy).item()
    value: Value = result.call(node.op, x, number, *rest, source=node.source)
    return value
