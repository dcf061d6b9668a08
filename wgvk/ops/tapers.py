"""The windows that taper a frame of a signal before its transform."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from wgvk.codegen.operands import Operand
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, is_less, maximum
from wgvk.ops.creation import arange_to
from wgvk.ops.pointwise import absolute, add, mul, sub, true_divide, where
from wgvk.ops.promotion import approximation, as_operand, require_floats, widened
from wgvk.ops.registry import operator

type Shape = Callable[[Operand], Operand]  # of the place in the window, from 0 to 1


def _window(shape: Shape, n: Size, periodic: bool, dtype: ScalarType | None) -> Operand:
    dtype = ScalarType.Float if dtype is None else dtype
    steps = arange_to(n, widened(dtype))
    require_floats(steps)
    values = shape(true_divide(steps, maximum(n - (not periodic), 1)))
    return where(as_operand(is_less(1, n), ScalarType.Bool, ()), values, 1).to(dtype)


def _cosine_sum(weights: Sequence[float], place: Operand) -> Operand:
    total = as_operand(weights[0], place.dtype, place.sizes)
    for k, weight in enumerate(weights[1:], 1):
        angle = mul(place, 2 * math.pi * k)
        total = add(
            total, approximation("cos", "{fn.trigonometric.sin_cos}({0})[1]", angle), weight
        )
    return total


def _register(name: str, shape: Shape) -> None:
    @operator(f"aten.{name}_window.periodic")
    def window(
        n: Size, periodic: bool, dtype: ScalarType | None = None, *placement: object
    ) -> Operand:
        return _window(shape, n, periodic, dtype)

    @operator(f"aten.{name}_window")
    def periodic_window(n: Size, dtype: ScalarType | None = None, *placement: object) -> Operand:
        return _window(shape, n, True, dtype)


_register("hann", partial(_cosine_sum, (0.5, -0.5)))
_register("hamming", partial(_cosine_sum, (0.54, -0.46)))
_register("blackman", partial(_cosine_sum, (0.42, -0.5, 0.08)))
_register("bartlett", lambda place: sub(1, absolute(sub(mul(place, 2), 1))))


@operator("aten.hamming_window.periodic_alpha_beta")
def hamming(
    n: Size,
    periodic: bool,
    alpha: float,
    beta: float,
    dtype: ScalarType | None = None,
    *placement: object,
) -> Operand:
    return _window(partial(_cosine_sum, (alpha, -beta)), n, periodic, dtype)


@operator("aten.hamming_window.periodic_alpha")
def hamming_with_alpha(
    n: Size, periodic: bool, alpha: float, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return hamming(n, periodic, alpha, 0.46, dtype)
