"""Polar coordinates."""

import math

from wgvk.codegen.operands import Operand
from wgvk.ops.pointwise import (
    absolute,
    add,
    eq,
    isinf,
    isnan,
    maximum,
    minimum,
    mul,
    signbit,
    sqrt,
    true_divide,
    where,
)
from wgvk.ops.promotion import as_operand, float_type, widened
from wgvk.ops.registry import operator


@operator("aten.hypot")
def hypot(x: Operand, y: Operand) -> Operand:
    """It squares only a ratio, so that nothing overflows or vanishes unless the result does."""
    dtype = float_type(x, y)
    x, y = (absolute(leg.to(widened(dtype))) for leg in (x, y))
    longer = maximum(x, y)
    ratio = where(eq(longer, 0), 0, true_divide(minimum(x, y), longer))
    length = mul(longer, sqrt(add(mul(ratio, ratio), 1)))
    return where(add(isinf(x), isinf(y)), math.inf, length).to(dtype)


@operator("aten.angle")
def angle(x: Operand) -> Operand:
    """Of a real number. That of -0 is pi, as in NumPy."""
    x = x.to(float_type(x))
    return where(isnan(x), x, where(signbit(x), as_operand(math.pi, x.dtype, x.sizes), 0))
