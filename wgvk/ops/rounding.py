"""Rounding to whole numbers, and the quotients and remainders that go with it."""

from wgvk.codegen.operands import Fill, Operand, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.indexing import provided
from wgvk.ops.pointwise import mul, ne, true_divide
from wgvk.ops.promotion import (
    OperandLike,
    as_operand,
    broadcast,
    pointwise,
    require_floats,
    result_type,
    rounded,
    stepwise,
    widened,
)
from wgvk.ops.registry import operator

_BY_ZERO = "integer division by zero"


def _to_whole(function: str, x: Operand) -> Operand:
    return stepwise(f"{function}({{0}})", x) if x.dtype.is_floating_point else x


@operator("aten.floor")
def floor(x: Operand) -> Operand:
    return _to_whole("floor", x)


@operator("aten.ceil")
def ceil(x: Operand) -> Operand:
    return _to_whole("ceil", x)


@operator("aten.trunc")
def trunc(x: Operand) -> Operand:
    return _to_whole("{fn.basic.truncate}", x)


@operator("aten.round")
def round_half_to_even(x: Operand) -> Operand:
    return _to_whole("{fn.basic.nearest}", x)


@operator("aten.round.decimals")
def round_to_decimals(x: Operand, decimals: int) -> Operand:
    require_floats(x)
    there, back = (mul, true_divide) if decimals >= 0 else (true_divide, mul)
    scale = 10.0 ** abs(decimals)
    whole = round_half_to_even(there(rounded(x).to(widened(x.dtype)), scale))
    return back(whole, scale).to(x.dtype)


@operator("aten.fmod.Tensor", "aten.fmod.Scalar")
def fmod(x: OperandLike, y: OperandLike) -> Operand:
    return _long_division("{fn.division.fmod}({0}, {1})", x, y)


@operator("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def remainder(x: OperandLike, y: OperandLike) -> Operand:
    return _long_division("{fn.division.remainder}({0}, {1})", x, y)


@operator("aten.floor_divide", "aten.floor_divide.Scalar")
def floor_divide(x: OperandLike, y: OperandLike) -> Operand:
    return div_with_mode(x, y, "floor")


@operator("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def div_with_mode(x: OperandLike, y: OperandLike, rounding_mode: str | None = None) -> Operand:
    if rounding_mode is None:
        return true_divide(x, y)
    if rounding_mode not in ("floor", "trunc"):
        raise ArgumentError(
            f"rounding_mode must be 'floor', 'trunc' or None, not {rounding_mode!r}"
        )
    dtype = result_type(x, y)
    if widened(dtype) is not dtype and not (isinstance(y, Operand) and y.rank):
        # PyTorch divides 16-bit floats by a single number in float32.
        x = rounded(broadcast([x, y], dtype)[0]).to(widened(dtype))
        return div_with_mode(x, as_operand(y, x.dtype, ()), rounding_mode).to(dtype)
    if rounding_mode == "floor":
        return _long_division("{fn.division.floor_divide}({0}, {1})", x, y)
    if dtype.is_floating_point:
        return trunc(true_divide(x, y))
    return _long_division("{0} / {1}", x, y)


def _long_division(code: str, x: OperandLike, y: OperandLike) -> Operand:
    dtype = result_type(x, y)
    if dtype is ScalarType.Bool:
        raise ArgumentTypeError("bool tensors have no quotient or remainder; convert them first")
    if dtype is ScalarType.Double:
        return Pointwise(code, broadcast([x, y], dtype), dtype, raises=True)
    if dtype.is_floating_point:
        return stepwise(code, x, y)
    dividend, divisor = broadcast([x, y], dtype)
    return pointwise(code, dividend, _nonzero(divisor))


def _nonzero(divisor: Operand) -> Operand:
    """The same integers, of which a zero raises. WGSL would divide by 1 in its place."""
    if isinstance(divisor, Fill):
        if divisor.value == 0:
            raise ArgumentError(_BY_ZERO)
        return divisor
    return provided(ne(divisor, 0), divisor, _BY_ZERO)
