"""Softmax and the norms. All compute in float32 at least, where a half's square would overflow."""

from collections.abc import Sequence

import numpy as np

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.symbolic import Size, product
from wgvk.ops.kernels.rows import OverRow, rowwise, rowwise_with_totals
from wgvk.ops.pointwise import add, div, exp, log, maximum, mul, rsqrt, sub, true_divide
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.reduction import reduced_dims
from wgvk.ops.registry import operator

_Results = tuple[Operand, Operand, Operand]


def wide(x: Operand) -> Operand:
    """A tensor of floats in the dtype in which they are added up."""
    require_floats(x)
    return x.to(widened(x.dtype))


@operator("aten._softmax")
def softmax(x: Operand, dim: int, half_to_float: bool = False) -> Operand:
    def function(row: Operand, over_row: OverRow) -> Operand:
        powers = exp(sub(row, over_row(row, "max")))
        return div(powers, over_row(powers, "sum"))

    result = rowwise(wide(x), reduced_dims(x, dim), function, "softmax")
    return result if half_to_float else result.to(x.dtype)


@operator("aten._safe_softmax")
def safe_softmax(x: Operand, dim: int, dtype: ScalarType | None = None) -> Operand:
    """Zeros for a row that is all -inf, where softmax gives NaN."""

    def function(row: Operand, over_row: OverRow) -> Operand:
        lowest = float(np.finfo(row.dtype.numpy).min)
        powers = exp(sub(row, maximum(over_row(row, "max"), lowest)))
        return div(powers, maximum(over_row(powers, "sum"), 1))  # any other row has a term of 1

    x = x if dtype is None else x.to(dtype)
    return rowwise(wide(x), reduced_dims(x, dim), function, "softmax").to(x.dtype)


@operator("aten._log_softmax")
def log_softmax(x: Operand, dim: int, half_to_float: bool = False) -> Operand:
    def function(row: Operand, over_row: OverRow) -> Operand:
        shifted = sub(row, over_row(row, "max"))
        return sub(shifted, log(over_row(exp(shifted), "sum")))

    result = rowwise(wide(x), reduced_dims(x, dim), function, "log_softmax")
    return result if half_to_float else result.to(x.dtype)


def _standardise(x: Operand, dims: Sequence[int], eps: float, name: str) -> Sequence[Operand]:
    """`(x - mean) * rstd` over `dims`, the mean, rstd and the variance.

    Two passes keep a large mean harmless.
    """
    count = product(x.sizes[dim] for dim in dims)

    def results(row: Operand, over_row: OverRow) -> Sequence[Operand]:
        mean = div(over_row(row, "sum"), count) if count != 0 else over_row(row, "sum")
        centred = sub(row, mean)
        variance = div(over_row(mul(centred, centred), "sum"), count)
        rstd = rsqrt(add(variance, eps))
        return mul(centred, rstd), mean, rstd, variance

    return rowwise_with_totals([wide(x)], dims, results, name)


def _affine(y: Operand, weight: Operand | None, bias: Operand | None) -> Operand:
    y = y if weight is None else mul(y, weight)
    return y if bias is None else add(y, bias)


def last_dims(x: Operand, shape: Sequence[Size], *parameters: Operand | None) -> range:
    """The dims of `x` that `shape` stands for, which must also be the parameters' sizes."""
    for sizes in (x.sizes[-len(shape) :], *(p.sizes for p in parameters if p is not None)):
        message = f"normalized_shape is {list(shape)}, and a tensor has {list(sizes)}"
        require_equal(len(sizes), len(shape), message)
        for size, expected in zip(sizes, shape, strict=True):
            require_equal(size, expected, message)
    return range(x.rank - len(shape), x.rank)


def statistics_type(x: Operand, weight: Operand | None) -> ScalarType:
    """The dtype of a norm's statistics, and of its parameters' gradients."""
    return x.dtype if weight is None else weight.dtype


def _saved(statistic: Operand, x: Operand, weight: Operand | None) -> Operand:
    """In the dtype that PyTorch's CPU gives it. It is not rounded, so a device can widen it."""
    dtype = statistics_type(x, weight)
    return statistic.retyped(dtype) if widened(dtype) is statistic.dtype else statistic.to(dtype)


@operator("aten.native_layer_norm")
def layer_norm(
    x: Operand,
    normalized_shape: Sequence[Size],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> _Results:
    dims = last_dims(x, normalized_shape, weight, bias)
    y, mean, rstd, _ = _standardise(x, dims, eps, "layer_norm")
    return _affine(y, weight, bias).to(x.dtype), _saved(mean, x, weight), _saved(rstd, x, weight)


@operator("aten.rms_norm")
def rms_norm(
    x: Operand,
    normalized_shape: Sequence[Size],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Operand:
    return rms_norm_with_rstd(x, normalized_shape, weight, eps)[0]


@operator("aten._fused_rms_norm")
def rms_norm_with_rstd(
    x: Operand, normalized_shape: Sequence[Size], weight: Operand | None, eps: float | None
) -> tuple[Operand, Operand]:
    def results(row: Operand, over_row: OverRow) -> Sequence[Operand]:
        mean_square = div(over_row(mul(row, row), "sum"), product(normalized_shape))
        rstd = rsqrt(add(mean_square, float(np.finfo(row.dtype.numpy).eps) if eps is None else eps))
        return mul(row, rstd), rstd

    dims = last_dims(x, normalized_shape, weight)
    y, rstd = rowwise_with_totals([wide(x)], dims, results, "rms_norm")
    return _affine(y, weight, None).to(x.dtype), rstd


def per_channel(parameter: Operand, x: Operand) -> Operand:
    """A vector with a value for each channel of `x`, ready to broadcast against it."""
    message = f"needs a value for each channel of {x}, not {parameter}"
    require_at_most(2, x.rank, message)
    require_equal(parameter.numel, x.sizes[1], message)
    return parameter.reshape(x.sizes[1], *[1] * (x.rank - 2)).to(widened(x.dtype))


def _affine_per_channel(y: Operand, weight: Operand | None, bias: Operand | None) -> Operand:
    return _affine(y, *(None if p is None else per_channel(p, y) for p in (weight, bias)))


def in_groups(x: Operand, groups: int) -> Operand:
    """`x` with its channels split into two dims."""
    if x.rank < 2 or groups < 1:
        raise ArgumentError(f"cannot split {x} into {groups} groups of channels")
    batch, channels, *spatial = x.sizes
    require_equal(channels % groups, 0, f"{groups} groups do not divide the channels of {x}")
    return x.reshape(batch, groups, channels // groups, *spatial)


@operator("aten.native_group_norm")
def group_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    N: Size,
    C: Size,
    HxW: Size,
    group: int,
    eps: float,
) -> _Results:
    grouped = in_groups(x, group)
    y, *statistics, _ = _standardise(grouped, range(2, grouped.rank), eps, "group_norm")
    mean, rstd = (s.reshape(x.sizes[0], group).to(statistics_type(x, weight)) for s in statistics)
    return _affine_per_channel(y.reshape(*x.sizes), weight, bias).to(x.dtype), mean, rstd


@operator("aten._native_batch_norm_legit_no_training")
def batch_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    momentum: float,
    eps: float,
) -> _Results:
    centred = sub(wide(x), per_channel(running_mean, x))
    y = mul(centred, rsqrt(add(per_channel(running_var, x), eps)))
    unused = Fill((0,), running_mean.dtype, 0)
    return _affine_per_channel(y, weight, bias).to(x.dtype), unused, unused


@operator("aten._native_batch_norm_legit", "aten.native_batch_norm")
def batch_norm_in_either_mode(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> _Results:
    if running_mean is None or running_var is None:
        return batch_norm_without_statistics(x, weight, bias, training, momentum, eps)
    if training:
        raise UnsupportedError("a batch norm in training mode; call .eval() on the module first")
    return batch_norm(x, weight, bias, running_mean, running_var, momentum, eps)


@operator("aten._native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> _Results:
    """Instance norm comes down to this."""
    return _batch_norm_in_training(x, weight, bias, eps)[0]


@operator("aten._native_batch_norm_legit_functional")
def batch_norm_with_new_statistics(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Operand, ...]:
    """The usual three results, and then what becomes of the running statistics."""
    old = running_mean, running_var
    if not training:
        return *batch_norm(x, weight, bias, *old, momentum, eps), *old
    results, mean, variance = _batch_norm_in_training(x, weight, bias, eps)
    require_at_most(1, x.numel, f"{x} is empty, and has no statistics")
    count = product((x.sizes[0], *x.sizes[2:]))
    new = mean, true_divide(mul(variance, count), count - 1)
    return *results, *(
        add(mul(per_channel(kept, x).reshape(*now.sizes), 1 - momentum), now, momentum)
        .reshape(*kept.sizes)
        .to(kept.dtype)
        for kept, now in zip(old, new, strict=True)
    )


def _batch_norm_in_training(
    x: Operand, weight: Operand | None, bias: Operand | None, eps: float
) -> tuple[_Results, Operand, Operand]:
    """The usual three results, and the unrounded mean and variance."""
    y, *statistics = _standardise(x, batch_dims(x), eps, "batch_norm")
    mean, rstd, variance = (s.reshape(x.sizes[1]) for s in statistics)
    y = _affine_per_channel(y, weight, bias).to(x.dtype)
    return (y, _saved(mean, x, weight), _saved(rstd, x, weight)), mean, variance


def batch_dims(x: Operand) -> list[int]:
    """All dims but that of the channels."""
    require_at_most(2, x.rank, f"needs a batch and channels, not {x}")
    return [0, *range(2, x.rank)]
