"""Python's arithmetic on sizes, which a file spells out as operators."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from wgvk.errors import UnsupportedError
from wgvk.layout.symbolic import Expr, Size, ceil_div, is_less, maximum, minimum, product

_LARGEST_EXPONENT = 31  # sizes have 32 bits


class Ratio(NamedTuple):
    """A float that depends on a dynamic size."""

    numerator: Size
    denominator: Size


def _ratio(number: Any) -> Ratio:
    if isinstance(number, float):
        return Ratio(*Fraction(str(number)).as_integer_ratio())
    return number if isinstance(number, Ratio) else Ratio(number, 1)


def _differs(a: Size, b: Size) -> Size:
    return is_less(a, b) + is_less(b, a)


def _bounded_power(base: float, exponent: float) -> float:
    """Python would take any time and memory for an integer power."""
    result = math.pow(base, exponent)
    is_whole = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if is_whole else result


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= _LARGEST_EXPONENT:
        raise UnsupportedError(f"the power {exponent} of {base}; export it with that size fixed")
    return product([base] * exponent)


def _power_of_ratio(a: Size, b: Size, c: Size, d: Size) -> Ratio:
    if d != 1:
        raise UnsupportedError(f"a root of {a} / {b}; export it with that size fixed")
    return Ratio(_power(a, c), _power(b, c))


# For each name: the function on numbers, then on sizes, then on ratios a / b and c / d.
_FUNCTIONS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (operator.add, operator.add, lambda a, b, c, d: Ratio(a * d + c * b, b * d)),
    "sub": (operator.sub, operator.sub, lambda a, b, c, d: Ratio(a * d - c * b, b * d)),
    "mul": (operator.mul, operator.mul, lambda a, b, c, d: Ratio(a * c, b * d)),
    "truediv": (operator.truediv, Ratio, lambda a, b, c, d: Ratio(a * d, b * c)),
    "floordiv": (operator.floordiv, operator.floordiv, lambda a, b, c, d: a * d // (b * c)),
    "pow": (_bounded_power, _power, _power_of_ratio),
    "mod": (operator.mod, operator.mod, None),
    "neg": (operator.neg, operator.neg, lambda a, b: Ratio(-a, b)),
    "lt": (operator.lt, is_less, None),
    "gt": (operator.gt, lambda a, b: is_less(b, a), None),
    "le": (operator.le, lambda a, b: 1 - is_less(b, a), None),
    "ge": (operator.ge, lambda a, b: 1 - is_less(a, b), None),
    "eq": (operator.eq, lambda a, b: 1 - _differs(a, b), None),
    "ceil": (math.ceil, lambda a: a, ceil_div),
    "floor": (math.floor, lambda a: a, operator.floordiv),
    "round": (round, lambda a: a, None),
    **dict.fromkeys(
        ["trunc", "sym_int"],
        (int, lambda a: a, lambda a, b: maximum(a, 0) // b - maximum(-a, 0) // b),
    ),
    "sym_float": (float, _ratio, Ratio),
    "sym_max": (max, maximum, None),
    "sym_min": (min, minimum, None),
    "sym_not": (operator.not_, lambda a: 1 - a, None),
    "sym_ite": (lambda c, a, b: a if c else b, lambda c, a, b: b + c * (a - b), None),
}


def is_arithmetic(name: str) -> bool:
    return name in _FUNCTIONS


def calculate(name: str, *args: Any) -> Any:
    """A number, a size or a Ratio. A truth that depends on a size is 0 or 1."""
    on_numbers, on_sizes, on_ratios = _FUNCTIONS[name]
    if not any(isinstance(arg, Expr | Ratio) for arg in args):
        function = on_numbers
    elif not any(isinstance(arg, float | Ratio) for arg in args):
        function = on_sizes
    else:
        function, args = on_ratios, tuple(n for arg in args for n in _ratio(arg))
    if function is None:
        raise UnsupportedError(f"{name} of a fraction of {args}; export it with that size fixed")
    return function(*args)
