"""The gradients of distances between rows: a reduction over a view of their differences."""

import math

from wgvk.codegen.operands import Fill, Operand
from wgvk.layout.symbolic import Size, Sizes, maximum, minimum
from wgvk.ops.distances import cdist as cdist_forward
from wgvk.ops.distances import pdist as pdist_forward
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.math import power
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import absolute, div, eq, mul, sign, sub, where
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes


@operator("aten._cdist_backward")
def cdist_backward(grad: Operand, x1: Operand, x2: Operand, p: float, cdist: Operand) -> Operand:
    """That of `x1`, with the batch dims of the distances."""
    sizes = cdist_forward(x1, x2, p).sizes
    for x in (grad, cdist):
        require_sizes(x, sizes)
    if p == 0:
        return Fill((*sizes[:-1], x1.sizes[-1]), x1.dtype, 0)
    gaps = sub(wide(x1).unsqueeze(x1.rank - 1), x2.unsqueeze(x2.rank - 2))
    grad, distances = (wide(x).unsqueeze(x.rank) for x in (grad, cdist))
    if p == 1:
        slopes = sign(gaps)
    elif p == math.inf:
        slopes = mul(sign(gaps), eq(absolute(gaps).to(cdist.dtype), distances))
    else:
        # The ratio is at most 1, so no power of it overflows where the result would not.
        ratios = div(gaps, distances)
        slopes = ratios if p == 2 else mul(sign(gaps), power(absolute(ratios), p - 1))
        slopes = where(eq(gaps, 0), 0, where(eq(distances, 0), 0, slopes))
    return reduce(mul(slopes, grad), [len(sizes) - 1], "sum").to(x1.dtype)


@operator("aten._pdist_backward")
def pdist_backward(grad: Operand, x: Operand, p: float, pdist: Operand) -> Operand:
    sizes, rows = pdist_forward(x, p).sizes, x.sizes[0]

    def pair_number(index: Sizes) -> list[Size]:
        """Counted from 1, with 0 for a row and itself."""
        first, gap = minimum(*index), maximum(*index) - minimum(*index)
        return [(first * maximum(2 * rows - first - 1, 0) // 2 + gap) * minimum(gap, 1)]

    def as_matrix(by_pair: Operand) -> Operand:
        require_sizes(by_pair, sizes)
        return by_pair.pad(0, 1, 0).view((rows, rows), pair_number)

    return cdist_backward(as_matrix(grad), x, x, p, as_matrix(pdist))
