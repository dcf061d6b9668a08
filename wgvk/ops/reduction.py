"""Sums, means and extremes along dims."""

from collections.abc import Sequence
from typing import TypeAlias

from wgvk.errors import ArgumentError, OutOfRangeError
from wgvk.graph.registry import operator
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.symbolic import product
from wgvk.ops.pointwise import div
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.reduce import reduce
from wgvk.shaders.operands import Operand

Dims: TypeAlias = Sequence[int] | int | None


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
    return x.to(dtype).to(widened(dtype)), dtype


@operator("aten.sum.dim_IntList")
def sum_(
    x: Operand, dim: Dims = None, keepdim: bool = False, dtype: ScalarType | None = None
) -> Operand:
    terms, dtype = accumulating(x, dtype)
    return reduce(terms, reduced_dims(x, dim), "sum", keepdim).to(dtype)


@operator("aten.sum")
def sum_all(x: Operand, dtype: ScalarType | None = None) -> Operand:
    return sum_(x, dtype=dtype)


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
