"""Complex arithmetic and functions, as a Program's calls on real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from wgvk.compiler.program import Value
from wgvk.ops.registry import Call

_LARGEST_POWER_BY_PRODUCTS = 32  # their rounding errors add up
_TANH_IS_ONE = 20  # beyond this real part, to the last bit


@dataclass(frozen=True, eq=False)
class Real:
    """A Program's tensor with Python's operators. `x.name(...)` calls `aten.name(x, ...)`."""

    call: Call
    value: Value

    def apply(self, name: str, *args: Any) -> Any:
        return self.call(f"aten.{name}", self, *args)

    def _reflected(self, name: str, other: Any) -> Any:
        return self.call(f"aten.{name}", other, self)

    __add__ = __radd__ = partialmethod(apply, "add.Tensor")
    __mul__ = __rmul__ = partialmethod(apply, "mul.Tensor")
    __sub__, __rsub__ = partialmethod(apply, "sub.Tensor"), partialmethod(_reflected, "sub.Tensor")
    __truediv__ = partialmethod(apply, "div.Tensor")
    __rtruediv__ = partialmethod(_reflected, "div.Tensor")
    __ge__, __neg__ = partialmethod(apply, "ge.Tensor"), partialmethod(apply, "neg")
    __abs__, equals = partialmethod(apply, "abs"), partialmethod(apply, "eq.Tensor")
    choose = partialmethod(apply, "where.self")


@dataclass(frozen=True, eq=False)
class Complex:
    """Two float32 tensors of equal sizes. In arithmetic, the other side may be real."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __abs__(self) -> Any:
        return self.real.apply("hypot", self.imag)

    def angle(self) -> Any:
        return self.imag.apply("atan2", self.real)


def bilinear(multiply: Callable[[Any, Any], Any], x: Any, y: Any) -> Complex:
    """A product of any kind, given that of real tensors. One factor may be real."""
    if not isinstance(x, Complex):
        return Complex(multiply(x, y.real), multiply(x, y.imag))
    if not isinstance(y, Complex):
        return x.map(lambda part: multiply(part, y))
    return Complex(
        multiply(x.real, y.real) - multiply(x.imag, y.imag),
        multiply(x.real, y.imag) + multiply(x.imag, y.real),
    )


def mul(x: Any, y: Any) -> Complex:
    return bilinear(lambda a, b: a * b, x, y)


def div(x: Any, y: Any) -> Complex:
    """Smith's method, which squares nothing that could overflow."""
    if not isinstance(y, Complex):
        return Complex(x.real / y, x.imag / y)
    c, d = y.real, y.imag
    is_wide = abs(c) >= abs(d)
    ratio = c.equals(0).choose(0, is_wide.choose(d, c) / is_wide.choose(c, d))
    scaled = Complex(is_wide.choose(1, ratio), is_wide.choose(ratio, 1))
    divisor = c * scaled.real + d * scaled.imag
    return mul(x, scaled.conjugate()).map(lambda part: part / divisor)


def polar(length: Any, angle: Any) -> Complex:
    return Complex(length * angle.apply("cos"), length * angle.apply("sin"))


def exp(z: Complex) -> Complex:
    length = z.real.apply("exp")
    turned = polar(length, z.imag).map(lambda part: length.equals(0).choose(0, part))
    return Complex(turned.real, z.imag.equals(0).choose(z.imag, turned.imag))


def log(z: Complex) -> Complex:
    return Complex(abs(z).apply("log"), z.angle())


def sqrt(z: Complex) -> Complex:
    """The smaller part comes from the larger one, since its own formula would cancel."""
    larger = (abs(z) * 0.5 + abs(z.real) * 0.5).apply("sqrt")
    smaller = larger.equals(0).choose(0, abs(z.imag) / (larger * 2))
    is_right = z.real >= 0
    imag = is_right.choose(smaller, larger).apply("copysign.Tensor", z.imag)
    return Complex(is_right.choose(larger, smaller), imag)


def power(z: Complex, exponent: Any) -> Complex:
    if isinstance(exponent, int | float):
        size = abs(exponent)
        if size == 0.5 or (size <= _LARGEST_POWER_BY_PRODUCTS and size == int(size)):
            result = sqrt(z) if size == 0.5 else _whole_power(z, int(size))
            return div(1, result) if exponent < 0 else result
    return exp(mul(log(z), exponent))


def _whole_power(z: Complex, n: int) -> Complex:
    if n <= 1:
        return z if n else Complex(z.real.apply("ones_like"), z.imag.apply("zeros_like"))
    even = _whole_power(mul(z, z), n // 2)
    return mul(even, z) if n % 2 else even


def cosh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(x.apply("cosh") * y.apply("cos"), x.apply("sinh") * y.apply("sin"))


def sinh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(x.apply("sinh") * y.apply("cos"), x.apply("cosh") * y.apply("sin"))


def tanh(z: Complex) -> Complex:
    x = z.real.apply("clamp", -_TANH_IS_ONE, _TANH_IS_ONE)
    growth, cosine = x.apply("sinh"), z.imag.apply("cos")
    divisor = growth * growth + cosine * cosine
    return Complex(growth * x.apply("cosh") / divisor, z.imag.apply("sin") * cosine / divisor)


def _swapped(z: Complex) -> Complex:
    """`i` times the conjugate, which turns the hyperbolic functions into the circular ones."""
    return Complex(z.imag, z.real)


def cos(z: Complex) -> Complex:
    return cosh(_swapped(z)).conjugate()


def sin(z: Complex) -> Complex:
    return _swapped(sinh(_swapped(z)))


def tan(z: Complex) -> Complex:
    return _swapped(tanh(_swapped(z)))


def sigmoid(z: Complex) -> Complex:
    """Takes the exponential on the side where it cannot overflow."""
    is_right = z.real >= 0
    small = exp(z.map(lambda part: is_right.choose(-part, part)))
    above = Complex(is_right.choose(1, small.real), is_right.choose(0, small.imag))
    return div(above, Complex(small.real + 1, small.imag))
