"""Powers, logarithms, and circular, hyperbolic, error and gamma functions."""

from wgvk.codegen.operands import Operand, Pointwise
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.pointwise import mul, reciprocal, rsqrt, sqrt
from wgvk.ops.promotion import (
    OperandLike,
    approximation,
    as_operand,
    float_pointwise,
    pointwise,
    result_type,
)
from wgvk.ops.registry import operator

_LARGEST_POWER_BY_PRODUCTS = 32  # their rounding errors add up

_UNARY = {
    "exp2": "{fn.exponential.exp2}({0})",
    "expm1": "{fn.exponential.expm1}({0})",
    "log2": "{fn.exponential.log2}({0})",
    "log10": "{fn.exponential.log10}({0})",
    "log1p": "{fn.exponential.log1p}({0})",
    "sinh": "{fn.exponential.sinh}({0})",
    "cosh": "{fn.exponential.cosh}({0})",
    "asinh": "{fn.exponential.asinh}({0})",
    "acosh": "{fn.exponential.acosh}({0})",
    "atanh": "{fn.exponential.atanh}({0})",
    "sin": "{fn.trigonometric.sin_cos}({0})[0]",
    "cos": "{fn.trigonometric.sin_cos}({0})[1]",
    "tan": "{fn.trigonometric.tan}({0})",
    "asin": "{fn.trigonometric.atan2}({0}, {fn.trigonometric.other_leg}({0}))",
    "acos": "{fn.trigonometric.atan2}({fn.trigonometric.other_leg}({0}), {0})",
    "atan": "{fn.trigonometric.atan2}({0}, {V}(1.0))",
    "erf": "{fn.gaussian.erf}({0})",
    "erfc": "{fn.gaussian.erfc}({0})",
    "erfinv": "{fn.gaussian.erfinv}({0})",
    "lgamma": "{fn.gamma.lgamma}({0})",
    "digamma": "{fn.gamma.digamma}({0})",
}
_ONLY_FLOAT32 = ("erf", "erfc", "erfinv", "lgamma", "digamma")
_OF_ANGLES = ("sin", "cos", "tan")


def _register_unary(name: str) -> None:
    @operator(f"aten.{name}")
    def function(x: Operand) -> Operand:
        if name in _ONLY_FLOAT32:
            return approximation(name, _UNARY[name], x)
        y = float_pointwise(_UNARY[name], x)
        may_raise = name in _OF_ANGLES and y.dtype is ScalarType.Double
        return Pointwise(_UNARY[name], y.inputs, y.dtype, raises=True) if may_raise else y


for _name in _UNARY:
    _register_unary(_name)


@operator("aten.atan2")
def atan2(y: Operand, x: Operand) -> Operand:
    return float_pointwise("{fn.trigonometric.atan2}({0}, {1})", y, x)


@operator("aten.pow.Tensor_Tensor", "aten.pow.Tensor_Scalar", "aten.pow.Scalar", is_unbounded=True)
def power(x: OperandLike, y: OperandLike) -> Operand:
    dtype = result_type(x, y)
    if isinstance(x, Operand) and isinstance(y, int | float):
        if y < 0 and not dtype.is_floating_point:
            raise ArgumentError("integers cannot be raised to negative integer powers")
        if abs(y) == 0.5:
            return sqrt(x) if y > 0 else rsqrt(x)
        if abs(y) <= _LARGEST_POWER_BY_PRODUCTS and y == int(y):
            product = _whole_power(x.to(dtype), abs(int(y)))
            return reciprocal(product) if y < 0 else product
    if dtype.is_floating_point:
        return float_pointwise("{fn.exponential.pow}({0}, {1})", x, y)
    return pointwise(
        "{0} | !{1}" if dtype is ScalarType.Bool else "{fn.integer.power}({0}, {1})", x, y
    )


def _whole_power(x: Operand, n: int) -> Operand:
    if n <= 1:
        return x if n else as_operand(1, x.dtype, x.sizes)
    even = _whole_power(mul(x, x), n // 2)
    return mul(even, x) if n % 2 else even
