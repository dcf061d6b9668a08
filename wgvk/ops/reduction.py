"""Sums, products, means, extremes and truth along dims."""

from collections.abc import Sequence

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError, OutOfRangeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.symbolic import flatten, product
from wgvk.ops.kernels.reduce import monoid, reduce
from wgvk.ops.pointwise import div, eq, isnan, where
from wgvk.ops.promotion import pointwise, require_floats, widened
from wgvk.ops.registry import operator

type Dims = Sequence[int] | int | None


def reduced_dims(x: Operand, dim: Dims) -> list[int]:
    """The dims that `dim` names. None and an empty list name all."""
    named = [dim] if isinstance(dim, int) else dim or range(x.rank)
    dims = [wrap_dim(d, x.rank) for d in named]
    if len(set(dims)) < len(dims):
        raise ArgumentError(f"the dims {dim} name one twice")
    return dims if x.rank else []


def accumulating(x: Operand, dtype: ScalarType | None) -> tuple[Operand, ScalarType]:
    """`x` in the dtype in which PyTorch adds it up, and the dtype of the result."""
    if dtype is None:
        dtype = x.dtype if x.dtype.is_floating_point else ScalarType.Long
    return as_terms(x.to(dtype)), dtype


def as_terms(x: Operand) -> Operand:
    """`x` in 32 bits or more. Converting a total back rounds or wraps it, once."""
    return x.to(ScalarType.Int if x.dtype.wgsl in ("i32", "bool") else widened(x.dtype))


@operator("aten.sum.dim_IntList", is_unbounded=True)
def sum_(
    x: Operand, dim: Dims = None, keepdim: bool = False, dtype: ScalarType | None = None
) -> Operand:
    terms, dtype = accumulating(x, dtype)
    return reduce(terms, reduced_dims(x, dim), "sum", keepdim).to(dtype)


@operator("aten.sum", is_unbounded=True)
def sum_all(x: Operand, dtype: ScalarType | None = None) -> Operand:
    return sum_(x, dtype=dtype)


@operator("aten.prod.dim_int", is_unbounded=True)
def prod(
    x: Operand, dim: Dims = None, keepdim: bool = False, dtype: ScalarType | None = None
) -> Operand:
    factors, dtype = accumulating(x, dtype)
    return reduce(factors, reduced_dims(x, dim), "prod", keepdim).to(dtype)


@operator("aten.prod", is_unbounded=True)
def prod_all(x: Operand, dtype: ScalarType | None = None) -> Operand:
    return prod(x, dtype=dtype)


@operator("aten.mean.dim")
def mean(
    x: Operand, dim: Dims = None, keepdim: bool = False, dtype: ScalarType | None = None
) -> Operand:
    terms, dtype = accumulating(x, dtype)
    require_floats(x.to(dtype))
    dims = reduced_dims(x, dim)
    return div(reduce(terms, dims, "sum", keepdim), product(x.sizes[d] for d in dims)).to(dtype)


@operator("aten.mean")
def mean_all(x: Operand, dtype: ScalarType | None = None) -> Operand:
    return mean(x, dtype=dtype)


def _extreme(x: Operand, dim: Dims, keepdim: bool, name: str) -> Operand:
    dims = reduced_dims(x, dim)
    for d in dims:
        require_at_most(
            1, x.sizes[d], f"dim {d} of {x} is empty, and has no {name}", OutOfRangeError
        )
    return reduce(x, dims, name, keepdim)


@operator("aten.amax", "aten.max")
def amax(x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return _extreme(x, dim, keepdim, "max")


@operator("aten.amin", "aten.min")
def amin(x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return _extreme(x, dim, keepdim, "min")


def _extreme_and_place(x: Operand, dim: Dims, keepdim: bool, name: str) -> tuple[Operand, Operand]:
    """As in PyTorch, the place is that of the first NaN, or else of the first extreme."""
    dims, extreme = reduced_dims(x, dim), _extreme(x, dim, True, name)
    sizes = [x.sizes[d] for d in dims]
    places = IndexValue(x.sizes, lambda index: flatten([index[d] for d in dims], sizes))
    is_extreme = pointwise("{0} | {1}", eq(x, extreme), isnan(x))
    candidates = where(is_extreme, places, monoid("min", places.dtype).identity)
    place = reduce(candidates, dims, "min", keepdim)
    return extreme.reshape(*place.sizes), place.to(ScalarType.Long)


@operator("aten.max.dim")
def max_dim(x: Operand, dim: int, keepdim: bool = False) -> tuple[Operand, Operand]:
    return _extreme_and_place(x, dim, keepdim, "max")


@operator("aten.min.dim")
def min_dim(x: Operand, dim: int, keepdim: bool = False) -> tuple[Operand, Operand]:
    return _extreme_and_place(x, dim, keepdim, "min")


@operator("aten.argmax")
def argmax(x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    return _extreme_and_place(x, dim, keepdim, "max")[1]


@operator("aten.argmin")
def argmin(x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    return _extreme_and_place(x, dim, keepdim, "min")[1]


def _truth(x: Operand, dim: Dims, keepdim: bool, name: str) -> Operand:
    """Unlike the other reductions, these take an empty list for no dims, and keep uint8."""
    dims = [] if isinstance(dim, Sequence) and not dim else reduced_dims(x, dim)
    result = reduce(x.to(ScalarType.Bool), dims, name, keepdim)
    return result.to(x.dtype) if x.dtype is ScalarType.Byte else result


@operator("aten.any", "aten.any.dim", "aten.any.dims")
def any_(x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return _truth(x, dim, keepdim, "max")


@operator("aten.all", "aten.all.dim", "aten.all.dims")
def all_(x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return _truth(x, dim, keepdim, "min")
