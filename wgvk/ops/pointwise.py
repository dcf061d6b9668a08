"""Elementwise arithmetic, comparison and selection."""

from wgvk.codegen.operands import Operand, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.promotion import (
    OperandLike,
    as_operand,
    broadcast_sizes,
    float_pointwise,
    float_type,
    pointwise,
    result_type,
    stepwise,
    widened,
)
from wgvk.ops.registry import operator

Bool = ScalarType.Bool


def _factor(y: OperandLike, dtype: ScalarType) -> OperandLike:
    """PyTorch scales 16-bit floats by a rank-0 tensor without rounding that to 16 bits."""
    if isinstance(y, Operand) and y.rank == 0 and widened(dtype) is not dtype:
        return Pointwise("{0}", [y.to(widened(dtype))], dtype)
    return y


def _scaled(y: OperandLike, alpha: OperandLike, dtype: ScalarType) -> OperandLike:
    return (
        y
        if alpha == 1
        else pointwise("{0} & {1}" if dtype is Bool else "{0} * {1}", y, alpha, dtype=dtype)
    )


@operator("aten.add.Tensor", "aten.add.Scalar", takes_runtime_floats=True)
def add(x: OperandLike, y: OperandLike, alpha: OperandLike = 1) -> Operand:
    dtype = result_type(x, y)
    code = "{0} | {1}" if dtype is Bool else "{0} + {1}"
    return pointwise(code, x, _scaled(y, alpha, dtype), dtype=dtype)


@operator("aten.sub.Tensor", "aten.sub.Scalar", takes_runtime_floats=True)
def sub(x: OperandLike, y: OperandLike, alpha: OperandLike = 1) -> Operand:
    dtype = result_type(x, y)
    if dtype is Bool:
        raise ArgumentTypeError("bool tensors cannot be subtracted; use ^")
    return pointwise("{0} - {1}", x, _scaled(y, alpha, dtype), dtype=dtype)


@operator("aten.mul.Tensor", "aten.mul.Scalar", takes_runtime_floats=True)
def mul(x: OperandLike, y: OperandLike) -> Operand:
    dtype = result_type(x, y)
    return pointwise(
        "{0} & {1}" if dtype is Bool else "{0} * {1}", x, _factor(y, dtype), dtype=dtype
    )


def div(x: OperandLike, y: OperandLike) -> Operand:
    """The adapter's own division, which may be off in the last two bits."""
    return float_pointwise("{0} / {1}", x, y)


@operator("aten.div.Tensor", "aten.div.Scalar", takes_runtime_floats=True)
def true_divide(x: OperandLike, y: OperandLike) -> Operand:
    """Division that is exact whenever a float can hold the quotient."""
    dtype = float_type(x, y)
    return pointwise("{fn.division.divide}({0}, {1})", x, _factor(y, dtype), dtype=dtype)


@operator("aten.reciprocal")
def reciprocal(x: Operand) -> Operand:
    return true_divide(1, x)


@operator("aten.neg")
def neg(x: Operand) -> Operand:
    if x.dtype is Bool:
        raise ArgumentTypeError("a bool tensor cannot be negated; use ~")
    return pointwise("-{0}", x)


@operator("aten.abs")
def absolute(x: Operand) -> Operand:
    return x if x.dtype is Bool else pointwise("abs({0})", x)


@operator("aten.sign")
def sign(x: Operand) -> Operand:
    return x if x.dtype is Bool else stepwise("{V}({0} > {V}()) - {V}({V}() > {0})", x)


@operator("aten.signbit")
def signbit(x: Operand) -> Operand:
    return pointwise("{fn.basic.sign_bit}({0})", x, result=Bool)


@operator("aten.copysign.Tensor", "aten.copysign.Scalar")
def copysign(x: Operand, y: OperandLike) -> Operand:
    code = "select({0}, -{0}, {fn.basic.sign_bit}({0}) != {fn.basic.sign_bit}({1}))"
    return float_pointwise(code, x, y)


@operator("aten.exp", is_unbounded=True)
def exp(x: OperandLike) -> Operand:
    return float_pointwise("{fn.exponential.exp}({0})", x)


@operator("aten.log")
def log(x: OperandLike) -> Operand:
    return float_pointwise("{fn.exponential.log}({0})", x)


@operator("aten.sqrt")
def sqrt(x: OperandLike) -> Operand:
    return float_pointwise("sqrt({0})", x)


@operator("aten.rsqrt")
def rsqrt(x: OperandLike) -> Operand:
    is_double = float_type(x) is ScalarType.Double  # whose inverseSqrt may be an estimate
    return float_pointwise("1.0 / sqrt({0})" if is_double else "inverseSqrt({0})", x)


@operator("aten.maximum")
def maximum(x: OperandLike, y: OperandLike) -> Operand:
    return pointwise("{fn.basic.maximum}({0}, {1})", x, y)


@operator("aten.minimum")
def minimum(x: OperandLike, y: OperandLike) -> Operand:
    return pointwise("{fn.basic.minimum}({0}, {1})", x, y)


@operator("aten.fmax")
def fmax(x: Operand, y: Operand) -> Operand:
    return where(isnan(x), y, where(isnan(y), x, maximum(x, y)))


@operator("aten.fmin")
def fmin(x: Operand, y: Operand) -> Operand:
    return where(isnan(x), y, where(isnan(y), x, minimum(x, y)))


@operator("aten.clamp", "aten.clamp.Tensor", takes_runtime_floats=True)
def clamp(x: Operand, min: OperandLike | None = None, max: OperandLike | None = None) -> Operand:
    limits = [limit for limit in (min, max) if limit is not None]
    if not limits:
        raise ArgumentError("needs min, max or both")
    x = x.to(result_type(x, *limits))
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@operator("aten.isnan")
def isnan(x: Operand) -> Operand:
    return pointwise("{fn.basic.is_nan}({0})", x, result=Bool)


@operator("aten.isinf")
def isinf(x: Operand) -> Operand:
    return stepwise("{fn.basic.is_infinite}({0})", x, result=Bool)


@operator("aten.isfinite")
def isfinite(x: Operand) -> Operand:
    return stepwise("{fn.basic.is_finite}({0})", x, result=Bool)


def _compare(code: str, x: OperandLike, y: OperandLike) -> Operand:
    if result_type(x, y) is Bool:
        return pointwise(code, x, y, dtype=ScalarType.Int, result=Bool)
    return stepwise(code, x, y, result=Bool)


@operator("aten.eq.Tensor", "aten.eq.Scalar", takes_runtime_floats=True)
def eq(x: OperandLike, y: OperandLike) -> Operand:
    return _compare("{0} == {1}", x, y)


@operator("aten.ne.Tensor", "aten.ne.Scalar", takes_runtime_floats=True)
def ne(x: OperandLike, y: OperandLike) -> Operand:
    return _compare("!({0} == {1})", x, y)  # `!=` is false for NaN on some drivers


@operator("aten.lt.Tensor", "aten.lt.Scalar", takes_runtime_floats=True)
def lt(x: OperandLike, y: OperandLike) -> Operand:
    return _compare("({0}) < ({1})", x, y)


@operator("aten.le.Tensor", "aten.le.Scalar", takes_runtime_floats=True)
def le(x: OperandLike, y: OperandLike) -> Operand:
    return _compare("{0} <= {1}", x, y)


@operator("aten.gt.Tensor", "aten.gt.Scalar", takes_runtime_floats=True)
def gt(x: OperandLike, y: OperandLike) -> Operand:
    return lt(y, x)


@operator("aten.ge.Tensor", "aten.ge.Scalar", takes_runtime_floats=True)
def ge(x: OperandLike, y: OperandLike) -> Operand:
    return le(y, x)


@operator("aten.where.self")
def where(condition: Operand, x: OperandLike, y: OperandLike) -> Operand:
    dtype = result_type(x, y)
    sizes = broadcast_sizes(*(v.sizes for v in (condition, x, y) if isinstance(v, Operand)))
    choices = [as_operand(value, dtype, sizes) for value in (x, y)]
    return Pointwise("select({2}, {1}, {0})", [as_operand(condition, Bool, sizes), *choices], dtype)
