"""Counts of how many elements fall into each bin."""

import math

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, bounds
from wgvk.ops.indexing import provided
from wgvk.ops.pointwise import add, eq, ge, isfinite, le, minimum, mul, sub, true_divide, where
from wgvk.ops.promotion import as_operand, category, pointwise, rounded
from wgvk.ops.reduction import amax, amin
from wgvk.ops.registry import operator
from wgvk.ops.scatter import index_add, tally
from wgvk.ops.sort import sort_keys
from wgvk.ops.views import require_sizes

Int, Long = ScalarType.Int, ScalarType.Long


@operator("aten.histc", is_unbounded=True)
def histc(x: Operand, bins: int = 100, min: float = 0, max: float = 0) -> Operand:
    """Rounds at each step as PyTorch's CPU does, so that an element on an edge gets the same bin.

    Integers, which only its CUDA kernel takes, are binned exactly.
    """
    if x.dtype is ScalarType.Bool:
        raise ArgumentTypeError("bool tensors have no histogram; convert them first")
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise ArgumentError(f"needs bins in a finite range, not {bins} from {min} to {max}")
    if x.numel == 0:
        return Fill([bins], x.dtype, 0)
    is_float = x.dtype.is_floating_point
    values = rounded(x if is_float else x.to(Long)).reshape(x.numel)
    low, high = (rounded(as_operand(end, values.dtype, ())) for end in (min, max))
    if min == max:
        low, high = amin(values), amax(values)
        is_finite = mul(isfinite(low), isfinite(high))
        if is_float and bounds(x.numel)[0] > 0:
            low = provided(is_finite, low, "the range of a histogram's elements is not finite")
    is_point = eq(low, high)
    low, high = (rounded(where(is_point, add(y, step), y)) for y, step in ((low, -1), (high, 1)))
    # A GPU may compare a subnormal as 0. It would also find such a range, which must lose none.
    key, first, last = (y if min == max else sort_keys(y) for y in (values, low, high))
    is_inside = mul(ge(key, first), le(key, last))
    offsets, width = rounded(sub(where(is_inside, values, low), low)), rounded(sub(high, low))
    scaled = rounded(mul(offsets, rounded(as_operand(bins, values.dtype, ()))))
    quotient = true_divide(scaled, width) if is_float else pointwise("{0} / {1}", scaled, width)
    places = minimum(rounded(quotient).to(Int), bins - 1)
    return tally(where(is_inside, places, bins), bins).to(x.dtype)


@operator("wgvk.bincount", is_unbounded=True)
def bincount(x: Operand, weights: Operand | None, size: Size) -> Operand:
    """`torch.bincount` with `size` bins. An element that would need more raises an IndexError."""
    if x.rank != 1 or category(x.dtype) != 1:
        raise ArgumentTypeError(f"needs a vector of integers, not {x}")
    index = x if x.dtype is Long else x.to(Int)
    if weights is None:
        return index_add(Fill([size], Int, 0), 0, index, Fill(x.sizes, Int, 1)).to(Long)
    require_sizes(weights, x.sizes)
    dtype = weights.dtype if weights.dtype is ScalarType.Float else ScalarType.Double
    return index_add(Fill([size], dtype, 0), 0, index, weights.to(dtype))
