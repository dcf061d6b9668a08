"""Tensors that are made from numbers, and masks that put a number into a tensor.

A factory's `placement` is PyTorch's layout, device, pin_memory and memory_format: all ignored.
"""

import math
from collections.abc import Sequence

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Expr, Size, bounds, ceil_div, too_dynamic
from wgvk.ops.pointwise import add, ge, le, mul, where
from wgvk.ops.promotion import (
    OperandLike,
    Scalar,
    as_operand,
    category,
    dtype_of,
    integer_range,
    result_type,
    rounded,
    widened,
)
from wgvk.ops.registry import operator

_INT32 = integer_range(ScalarType.Int)


@operator("aten.full", takes_runtime_floats=True)
def full(
    size: Sequence[Size],
    fill_value: OperandLike,
    dtype: ScalarType | None = None,
    *placement: object,
) -> Operand:
    for length in size:
        require_at_most(0, length, f"sizes cannot be negative, as in {list(size)}")
    dtype = dtype_of(fill_value) if dtype is None else dtype
    if isinstance(fill_value, Operand) and fill_value.rank:
        raise ArgumentError(f"the value must be a number or have rank 0, not be {fill_value}")
    if isinstance(fill_value, int | float) and category(dtype) == 1:
        limits = integer_range(dtype)
        if not -limits.stop <= fill_value < limits.stop:  # PyTorch lets -1 stand for uint8's 255
            raise ArgumentError(f"{fill_value} cannot be converted to {dtype} without overflow")
    return rounded(as_operand(fill_value, dtype, size))


@operator("aten.zeros", "aten.empty.memory_format", "dim_order_ops._empty_dim_order")
def zeros(size: Sequence[Size], dtype: ScalarType | None = None, *placement: object) -> Operand:
    return full(size, 0.0, dtype)


@operator("aten.ones")
def ones(size: Sequence[Size], dtype: ScalarType | None = None, *placement: object) -> Operand:
    return full(size, 1.0, dtype)


@operator("aten.empty_strided")
def empty_strided(
    size: Sequence[Size], stride: object, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return zeros(size, dtype)


@operator("aten.scalar_tensor", takes_runtime_floats=True)
def scalar_tensor(value: Scalar, dtype: ScalarType | None = None, *placement: object) -> Operand:
    return full((), value, ScalarType.Float if dtype is None else dtype)


@operator("aten.full_like", "aten.fill.Scalar", "aten.fill.Tensor", takes_runtime_floats=True)
def full_like(
    x: Operand, fill_value: OperandLike, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return full(x.sizes, fill_value, x.dtype if dtype is None else dtype)


@operator("aten.zeros_like", "aten.empty_like")
def zeros_like(x: Operand, dtype: ScalarType | None = None, *placement: object) -> Operand:
    return full_like(x, 0, dtype)


@operator("aten.ones_like")
def ones_like(x: Operand, dtype: ScalarType | None = None, *placement: object) -> Operand:
    return full_like(x, 1, dtype)


@operator("aten.arange")
def arange_to(end: Scalar, dtype: ScalarType | None = None, *placement: object) -> Operand:
    return arange(0, end, 1, dtype)


@operator("aten.arange.start")
def arange_between(
    start: Scalar, end: Scalar, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return arange(start, end, 1, dtype)


@operator("aten.arange.start_step")
def arange(
    start: Scalar,
    end: Scalar,
    step: Scalar = 1,
    dtype: ScalarType | None = None,
    *placement: object,
) -> Operand:
    dtype = result_type(start, end, step, 0) if dtype is None else dtype
    if dtype is ScalarType.Bool:
        raise ArgumentTypeError("a range cannot be of bools")
    count = _count_steps(start, end, step)
    if dtype.is_floating_point and not (_is_whole(start) and _is_whole(step)):
        return rounded(_fractional_ramp(float(start), float(step), count, dtype))
    return _whole_ramp(_truncated(start), _truncated(step), count).to(dtype)


def _is_whole(number: Scalar) -> bool:
    return not isinstance(number, float) or (number.is_integer() and abs(number) < 2**53)


def _truncated(number: Scalar) -> Size:
    return number if isinstance(number, Expr) else int(number)


def _count_steps(start: Scalar, end: Scalar, step: Scalar) -> Size:
    numbers = (start, end, step)
    message = f"cannot count from {start} to {end} in steps of {step}"
    if step == 0 or any(isinstance(n, float) and not math.isfinite(n) for n in numbers):
        raise ArgumentError(message)
    if all(map(_is_whole, numbers)):
        first, last, stride = map(_truncated, numbers)
        span = last - first if stride > 0 else first - last
        require_at_most(0, span, message)
        return ceil_div(span, stride if stride > 0 else -stride)
    if sizes := [number for number in numbers if isinstance(number, Expr)]:
        raise too_dynamic(f"{message}: with a dynamic size, all three must be whole", *sizes)
    if (steps := (float(end) - float(start)) / float(step)) < 0:
        raise ArgumentError(message)
    return math.ceil(steps)


def _whole_ramp(start: Size, step: Size, count: Size) -> Operand:
    """In 32 bits where those are enough, which every adapter has."""
    ends = [end for size in (start, start + count * step) for end in bounds(size)]
    if all(abs(end) < _INT32.stop for end in ends) or (start, step) == (0, 1):
        return IndexValue([count], lambda index: start + index[0] * step)
    return add(mul(IndexValue([count], lambda index: index[0]).to(ScalarType.Long), step), start)


def _fractional_ramp(start: float, step: float, count: Size, dtype: ScalarType) -> Operand:
    """Counts from the element nearest to zero, so that the sum cannot cancel."""
    nearest = round(min(max(-start / step, 0), bounds(count)[1]))
    steps = IndexValue([count], lambda index: index[0] - nearest).to(widened(dtype))
    return add(mul(steps, step), start + nearest * step).to(dtype)


@operator("aten.masked_fill.Scalar", "aten.masked_fill.Tensor", takes_runtime_floats=True)
def masked_fill(x: Operand, mask: Operand, value: OperandLike) -> Operand:
    if mask.dtype is not ScalarType.Bool:
        raise ArgumentTypeError(f"the mask must be of bools, not {mask.dtype}")
    return where(mask, full_like(x, value), x)


@operator("aten.tril")
def tril(x: Operand, diagonal: Size = 0) -> Operand:
    return where(le(_diagonals(x), _within_int32(diagonal)), x, zeros_like(x))


@operator("aten.triu")
def triu(x: Operand, diagonal: Size = 0) -> Operand:
    return where(ge(_diagonals(x), _within_int32(diagonal)), x, zeros_like(x))


def _diagonals(x: Operand) -> Operand:
    """How far above the main diagonal each element is."""
    if x.rank < 2:
        raise ArgumentError(f"needs a tensor of at least 2 dims, not {x}")
    return IndexValue(x.sizes, lambda index: index[-1] - index[-2])


def _within_int32(size: Size) -> Size:
    return size if isinstance(size, Expr) else min(max(size, _INT32[0]), _INT32[-1])
