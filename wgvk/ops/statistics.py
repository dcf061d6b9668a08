"""Variance and standard deviation."""

import math
from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import product
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.math import power
from wgvk.ops.pointwise import absolute, div, gt, mul, ne, sqrt, sub, where
from wgvk.ops.promotion import Scalar, as_operand, require_floats, widened
from wgvk.ops.reduction import Dims, mean, reduced_dims
from wgvk.ops.registry import operator
from wgvk.ops.views import cat


def _moments(
    x: Operand, dim: Dims, correction: Scalar | None, keepdim: bool
) -> tuple[Operand, Operand]:
    """The variance and the mean, unrounded. Two passes, since `E[x^2] - E[x]^2` cancels."""
    require_floats(x)
    x, dims = x.to(widened(x.dtype)), reduced_dims(x, dim)
    centre = mean(x, dim, keepdim=True)
    deviation = sub(x, centre)
    squares = reduce(mul(deviation, deviation), dims, "sum", keepdim)
    count = as_operand(product(x.sizes[d] for d in dims), x.dtype, ())
    freedom = sub(count, 1 if correction is None else correction)
    by_zero = where(gt(squares, 0), math.inf, as_operand(math.nan, x.dtype, ()))  # open in WGSL
    return where(gt(freedom, 0), div(squares, freedom), by_zero), centre.reshape(*squares.sizes)


@operator("aten.var_mean.correction")
def var_mean(
    x: Operand, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Operand, Operand]:
    variance, centre = _moments(x, dim, correction, keepdim)
    return variance.to(x.dtype), centre.to(x.dtype)


@operator("aten.var.correction")
def var(
    x: Operand, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> Operand:
    return var_mean(x, dim, correction, keepdim)[0]


@operator("aten.var.dim")
def var_dim(x: Operand, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> Operand:
    return var(x, dim, int(unbiased), keepdim)


@operator("aten.std.correction")
def std(
    x: Operand, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> Operand:
    """Not left to `sqrt(var(x))`, whose float16 variance overflows from a deviation of 256 on."""
    return sqrt(_moments(x, dim, correction, keepdim)[0]).to(x.dtype)


@operator("aten.linalg_vector_norm")
def vector_norm(
    x: Operand,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: ScalarType | None = None,
) -> Operand:
    require_floats(x)
    dtype = x.dtype if dtype is None else dtype
    sizes, dims = absolute(x.to(dtype).to(widened(dtype))), reduced_dims(x, dim)
    if ord < 0 or ord == math.inf:
        require_at_most(1, product(x.sizes[d] for d in dims), f"no elements have a norm of {ord}")
    if math.isinf(ord):
        return reduce(sizes, dims, "max" if ord > 0 else "min", keepdim).to(dtype)
    if ord == 0:
        return reduce(ne(sizes, 0).to(sizes.dtype), dims, "sum", keepdim).to(dtype)
    return power(reduce(power(sizes, ord), dims, "sum", keepdim), 1 / ord).to(dtype)


@operator("wgvk.norms")
def norms(tensors: Sequence[Operand], ord: float) -> Operand:
    """A vector with the norm of each tensor. They have equally many elements."""
    return vector_norm(cat([x.reshape(1, x.numel) for x in tensors]), ord, [1])
