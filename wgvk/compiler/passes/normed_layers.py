"""Joins an RMS norm to the one linear layer that reads it, where they may get a single row.

A step of text generation is bound by its number of kernels, and this saves two in each layer.
"""

from collections.abc import Sequence
from typing import Any

from wgvk.compiler.passes.patterns import RESHAPES, Matcher, may_be_one_row, rewrite
from wgvk.compiler.program import Node, Program, Value
from wgvk.layout.dtypes import ScalarType


def fuse_normed_layers(program: Program) -> Program:
    return rewrite(program, _replace)


def _replace(node: Node, match: Matcher, result: Program) -> Value | None:
    if node.op != "aten.linear.default" or not may_be_one_row(node.args[0]):
        return None
    normed, weight, bias = node.args
    sizes = normed.sizes
    while match.uses[normed] == 1 and (reshaped := match.args(normed, *RESHAPES)):
        normed = reshaped[0]
    factors: Sequence[Any] = match.args(normed, "mul") or (normed, None)
    for value, factor in (factors, factors[::-1]):
        if norm := match.args(value, "rms_norm"):
            x, shape, own_gain, eps = norm
            gains = [gain for gain in (factor, own_gain) if gain is not None]
            if (
                match.uses[normed] == match.uses[value] == 1
                and [getattr(gain, "sizes", None) for gain in gains] == [sizes[-1:]] == [shape]
                and {y.dtype for y in (x, *gains, weight)} == {ScalarType.Float}
                and eps is not None
            ):
                x = result.call("aten.view", x, sizes)
                args = x, *gains, eps, weight, bias
                fused: Value = result.call("wgvk.normed_linear", *args, source=node.source)
                return fused
    return None
