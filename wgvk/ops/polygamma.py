"""The derivatives of digamma, as multiples of Hurwitz's zeta(s, x): the sum of all (x + k)^-s."""

import math
from functools import reduce

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.math import power
from wgvk.ops.pointwise import add, lt, mul, reciprocal, sub, where
from wgvk.ops.promotion import float_pointwise, float_type, refuse_float64
from wgvk.ops.reduction import sum_
from wgvk.ops.registry import get_operator, operator
from wgvk.ops.views import cat

_HIGHEST_ORDER = 31
_TERMS = 8  # that are summed; Euler and Maclaurin's formula gives the rest


@operator("aten.polygamma", is_unbounded=True)
def polygamma(n: int, x: Operand) -> Operand:
    if n < 0:
        raise ArgumentError(f"the order cannot be {n}")
    if n > _HIGHEST_ORDER:
        raise UnsupportedError(f"orders above {_HIGHEST_ORDER}")
    if n == 0:
        digamma: Operand = get_operator("aten.digamma")(x)
        return digamma
    refuse_float64("polygamma", x)
    dtype, sizes, x = float_type(x), x.sizes, x.to(ScalarType.Float).reshape(1, x.numel)
    s, sign, is_left = n + 1, (-1) ** (n + 1), lt(x, 0)
    # Left of 0 it is the sum over all integers k, less that over the negative ones. The first has
    # two halves, which are added on their own, since they may cancel.
    r = float_pointwise("{fn.basic.fence}({0} - {fn.basic.nearest}({0}))", x)
    distance, row = float_pointwise("abs({0})", r), IndexValue([2, 1], lambda index: index[0])
    halves = mul(_zeta(s, cat([distance, sub(1, distance)], 0)), where(lt(row, 1), 1, sign))
    whole = mul(sum_(halves, [0]), where(lt(r, 0), sign, 1))
    own = _zeta(s, where(is_left, sub(1, x), x))
    total = where(is_left, sub(whole, own, sign), own)
    is_pole = "({0} <= vec4f()) & ({0} == floor({0})) & !{fn.basic.is_nan}({0})"
    total = float_pointwise(f"select({{1}}, {{fn.basic.infinity}}(), {is_pole})", x, total)
    return mul(total, float(sign * math.factorial(n))).to(dtype).reshape(*sizes)


def _zeta(s: int, x: Operand) -> Operand:
    """For x > 0."""
    t = reciprocal(add(x, _TERMS))
    factors = {0: 1 / (s - 1), 1: 1 / 2, 2: s / 12}
    factors |= {4: -math.perm(s + 2, 3) / 720, 6: math.perm(s + 4, 5) / 30240}
    rest = reduce(add, (mul(power(t, k), factor) for k, factor in factors.items()))
    terms = (power(reciprocal(add(x, k)), s) for k in reversed(range(_TERMS)))
    return reduce(add, terms, mul(power(t, s - 1), rest))
