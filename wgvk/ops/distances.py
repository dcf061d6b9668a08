"""Distances between rows: a reduction over a view of their differences."""

import math

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size, maximum
from wgvk.ops.indexing import ramp, take
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.math import power
from wgvk.ops.pointwise import absolute, add, mul, sqrt, sub
from wgvk.ops.promotion import pointwise, require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.sort import count_below


def _distance(a: Operand, b: Operand, p: float) -> Operand:
    """The `p`-norm of `a - b` along the last dim."""
    require_floats(a, b)
    if not p >= 0:
        raise ArgumentError(f"p cannot be {p}")
    gaps = absolute(sub(a.to(widened(a.dtype)), b))
    last = [gaps.rank - 1]
    if p == math.inf:
        result = pointwise("{fn.basic.maximum}({0}, {1})", reduce(gaps, last, "max"), 0)
    elif p == 0:
        result = reduce(pointwise("{fn.basic.minimum}(ceil({0}), {1})", gaps, 1), last, "sum")
    elif p == 1:
        result = reduce(gaps, last, "sum")
    elif p == 2:
        result = sqrt(reduce(mul(gaps, gaps), last, "sum"))
    else:
        result = power(reduce(power(gaps, p), last, "sum"), 1 / p)
    return result.to(a.dtype)


@operator("aten._cdist_forward")
def cdist(x1: Operand, x2: Operand, p: float, compute_mode: int | None = None) -> Operand:
    require_one_dtype(x1, x2)
    message = f"needs matrices with rows of one length, not {x1} and {x2}"
    if x1.rank < 2 or x2.rank < 2:
        raise ArgumentError(message)
    require_equal(x1.sizes[-1], x2.sizes[-1], message)
    return _distance(x1.unsqueeze(x1.rank - 1), x2.unsqueeze(x2.rank - 2), p)


@operator("aten._pdist_forward")
def pdist(x: Operand, p: float = 2.0) -> Operand:
    if x.rank != 2:
        raise ArgumentError(f"needs a matrix, not {x}")
    rows = x.sizes[0]

    def pairs_before(row: Size) -> Size:
        return row * maximum(2 * rows - row - 1, 0) // 2

    starts = IndexValue((rows, 1), lambda index: pairs_before(index[0]))
    number = ramp((pairs_before(rows), 1), 0, 1)
    first = sub(count_below(starts, 0, number), 1)
    second = add(first, sub(number, take(starts, 0, first)))
    return _distance(take(x, 0, first), take(x, 0, second), p)
