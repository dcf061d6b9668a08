"""The gradients of softmax and the norms. That of an input is one kernel over its rows."""

from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size, product
from wgvk.ops.kernels.byproducts import Byproducts
from wgvk.ops.kernels.reduce import reduce, sum_each
from wgvk.ops.kernels.rows import OverRow, rowwise_with_totals
from wgvk.ops.normalization import (
    batch_dims,
    in_groups,
    last_dims,
    per_channel,
    statistics_type,
    wide,
)
from wgvk.ops.pointwise import add, div, exp, mul, rsqrt, sub
from wgvk.ops.reduction import reduced_dims
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

_Gradients = tuple[Operand, Operand, Operand]


@operator("aten._softmax_backward_data")
def softmax_backward(grad: Operand, output: Operand, dim: int, input_dtype: ScalarType) -> Operand:
    def function(y: Operand, grad: Operand, over_row: OverRow) -> list[Operand]:
        return [mul(y, sub(grad, over_row(mul(grad, y), "sum")))]

    tensors, dims = _alike(output, grad), reduced_dims(output, dim)
    return rowwise_with_totals(tensors, dims, function, "softmax_backward")[0].to(input_dtype)


@operator("aten._log_softmax_backward_data")
def log_softmax_backward(
    grad: Operand, output: Operand, dim: int, input_dtype: ScalarType
) -> Operand:
    def function(y: Operand, grad: Operand, over_row: OverRow) -> list[Operand]:
        return [sub(grad, mul(exp(y), over_row(grad, "sum")))]

    tensors, dims = _alike(output, grad), reduced_dims(output, dim)
    return rowwise_with_totals(tensors, dims, function, "log_softmax_backward")[0].to(input_dtype)


@operator("aten.native_layer_norm_backward")
def layer_norm_backward(
    grad: Operand,
    x: Operand,
    normalized_shape: Sequence[Size],
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    bias: Operand | None,
    output_mask: Sequence[bool],
) -> _Gradients:
    dims, dtype = last_dims(x, normalized_shape, weight, bias), x.dtype
    x, grad = _alike(x, grad)
    mean, rstd = (_per_row(s, x, dims) for s in (mean, rstd))
    standard = mul(sub(x, mean), rstd)
    for_x = _before_standardising(_times(grad, weight), standard, dims, "layer_norm_backward")[0]
    totals = _for_parameters(grad, standard, range(dims.start), output_mask)
    own = next((p.dtype for p in (weight, bias) if p), dtype)
    for_weight, for_bias = (total.reshape(*normalized_shape).to(own) for total in totals)
    return mul(for_x, rstd).to(dtype), for_weight, for_bias


@operator("aten._fused_rms_norm_backward")
def rms_norm_backward(
    grad: Operand,
    x: Operand,
    normalized_shape: Sequence[Size],
    rstd: Operand,
    weight: Operand | None,
    output_mask: Sequence[bool],
) -> tuple[Operand, Operand]:
    def function(standard: Operand, grad: Operand, over_row: OverRow) -> list[Operand]:
        along = div(over_row(mul(grad, standard), "sum"), product(normalized_shape))
        return [sub(grad, mul(standard, along))]

    dims, dtypes = last_dims(x, normalized_shape, weight), (x.dtype, statistics_type(x, weight))
    (x, grad), rstd = _alike(x, grad), _per_row(rstd, x, dims)
    tensors = [standard := mul(x, rstd), _times(grad, weight)]
    (for_x,) = rowwise_with_totals(tensors, dims, function, "rms_norm_backward")
    for_weight = reduce(mul(grad, standard), range(dims.start), "sum")
    return mul(for_x, rstd).to(dtypes[0]), for_weight.to(dtypes[1])


@operator("aten.native_group_norm_backward")
def group_norm_backward(
    grad: Operand,
    x: Operand,
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    N: Size,
    C: Size,
    HxW: Size,
    group: int,
    output_mask: Sequence[bool],
) -> _Gradients:
    dtype, own = x.dtype, statistics_type(x, weight)
    x, grad = _alike(x, grad)
    grouped = in_groups(x, group)
    dims = range(2, grouped.rank)
    mean, rstd = (_per_row(s, grouped, dims) for s in (mean, rstd))
    standard = mul(sub(grouped, mean), rstd)
    weighted = in_groups(_times(grad, weight and per_channel(weight, x)), group)
    for_x = _before_standardising(weighted, standard, dims, "group_norm_backward")[0]
    totals = _for_parameters(grad, standard.reshape(*x.sizes), batch_dims(x), output_mask)
    for_weight, for_bias = (total.reshape(x.sizes[1]).to(own) for total in totals)
    return mul(for_x, rstd).reshape(*x.sizes).to(dtype), for_weight, for_bias


@operator("aten.native_batch_norm_backward")
def batch_norm_backward(
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    save_mean: Operand | None,
    save_invstd: Operand | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> _Gradients:
    dims, dtype, own = batch_dims(x), x.dtype, statistics_type(x, weight)
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    if mean is None or spread is None:
        raise ArgumentError(f"needs the {'saved' if train else 'running'} statistics")
    x, grad = _alike(x, grad)
    rstd = per_channel(spread, x) if train else rsqrt(add(per_channel(spread, x), eps))
    standard = mul(sub(x, per_channel(mean, x)), rstd)
    if train:
        for_x, *totals = _before_standardising(grad, standard, dims, "batch_norm_backward")
    else:
        for_x, totals = grad, [*_for_parameters(grad, standard, dims, output_mask)]
    for_weight, for_bias = (total.reshape(x.sizes[1]).to(own) for total in totals)
    for_x = mul(for_x, _times(rstd, weight and per_channel(weight, x)))
    return for_x.to(dtype), for_weight, for_bias


def _before_standardising(
    grad: Operand, standard: Operand, dims: Sequence[int], name: str
) -> Sequence[Operand]:
    """The input's gradient without its factor rstd, and the sums that give the parameters'."""
    count = product(standard.sizes[dim] for dim in dims)

    def function(standard: Operand, grad: Operand, over_row: OverRow) -> Sequence[Operand]:
        along, total = over_row(mul(grad, standard), "sum"), over_row(grad, "sum")
        return sub(sub(grad, div(total, count)), mul(standard, div(along, count))), along, total

    return rowwise_with_totals([standard, grad], dims, function, name, sums_at_once=True)


def _for_parameters(
    grad: Operand, standard: Operand, dims: Sequence[int], output_mask: Sequence[bool]
) -> Sequence[Operand]:
    """The gradients of the weight and the bias."""
    terms = mul(grad, standard), grad
    if all(output_mask[1:]):
        return Byproducts(*sum_each(terms, dims)).results
    return [reduce(term, dims, "sum") for term in terms]


def _alike(x: Operand, grad: Operand) -> tuple[Operand, Operand]:
    require_sizes(grad, x.sizes)
    return wide(x), wide(grad).to(wide(x).dtype)


def _per_row(statistic: Operand, x: Operand, dims: Sequence[int]) -> Operand:
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.sizes)]
    message = f"needs a value for each row of {x}, not {statistic}"
    require_equal(statistic.numel, product(sizes), message)
    return wide(statistic).reshape(*sizes)


def _times(x: Operand, weight: Operand | None) -> Operand:
    return x if weight is None else mul(x, weight.to(x.dtype))
