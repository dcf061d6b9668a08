"""Where a resized image's pixels lie in the original, by PyTorch's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from wgvk.codegen.operands import Fill, IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Size, is_less, maximum, minimum
from wgvk.ops.images.spatial import as_kernel, first_spatial_dim
from wgvk.ops.pointwise import where
from wgvk.ops.promotion import as_operand, pointwise

# As fine as float32, and small enough for `rescale`.
_LARGEST_DENOMINATOR = 1 << 21


class Axis(NamedTuple):
    """A dim that is resized from `length` to `pixels`.

    Pixels lie `1 / scale` apart. With no scale, or if `ignores_scale` is 1, the sizes decide.
    """

    length: Size
    pixels: Size
    scale: float | None
    align_corners: bool
    ignores_scale: Size = 0

    def grows_by(self, factor: int) -> Size:
        """1 if the sizes are in this ratio, and else 0."""
        excess = self.pixels - factor * self.length
        return 1 - minimum(maximum(excess, -excess), 1)

    def ignoring_scale(self, when: Size) -> Axis:
        if when == 1 or self.scale is None:
            return self._replace(scale=None)
        return self._replace(ignores_scale=when)

    @property
    def ratio(self) -> tuple[Size, Size]:
        """The distance between pixels, as a numerator and a denominator."""
        if self.align_corners:
            return (self.length - 1) * minimum(self.pixels - 1, 1), maximum(self.pixels - 1, 1)
        if self.scale is None:
            return self.length, self.pixels
        limit = max(int(_LARGEST_DENOMINATOR * min(self.scale, 1)), 1)
        p, q = Fraction(1 / self.scale).limit_denominator(limit).as_integer_ratio()
        return p + (self.length - p) * self.ignores_scale, q + (
            self.pixels - q
        ) * self.ignores_scale

    def step(self, dtype: ScalarType) -> Operand:
        """The same distance as a float, rounded as PyTorch's is to the last bit."""
        if self.scale is not None:
            given = Fill((), dtype, 1 / self.scale)
            if self.ignores_scale == 0:
                return given
            ignores = IndexValue((), lambda _: self.ignores_scale)
            return where(ignores, self._replace(scale=None).step(dtype), given)
        p, q = self.ratio
        if isinstance(p, int) and isinstance(q, int):
            return Fill((), dtype, p / q)
        if q == (factor := q // p) * p and isinstance(factor, int):
            return Fill((), dtype, 1 / factor)
        terms = (as_operand(term, dtype, ()) for term in (p, q))
        quotient = pointwise("{fn.resampling.nearest_ratio}({0}, {1})", *terms)
        return as_kernel((), dtype, None, lambda _: quotient)

    def scaled(self, dtype: ScalarType, shift: float) -> Operand:
        """`(i + shift) * step` for each pixel."""
        ramp = IndexValue((self.pixels,), lambda index: index[0])
        return pointwise("({0} + {1}) * {2}", ramp, shift, self.step(dtype), dtype=dtype)


def make_axes(
    x: Operand,
    rank: int,
    output_size: Sequence[Size] | None,
    scales: Sequence[float | None] | None,
    align_corners: bool = False,
) -> list[Axis]:
    """The spatial dims of `x`. Their sizes follow from the scales if none are given."""
    if first_spatial_dim(x, rank) != 2:
        raise ArgumentError(f"needs a batch, channels and {rank} spatial dim(s); got {x}")
    scales = [None] * rank if scales is None else scales
    if len(scales) != rank or (output_size is not None and len(output_size) != rank):
        raise ArgumentError(f"needs {rank} output size(s) or scale(s); got {output_size}, {scales}")
    axes = []
    for dim, (length, scale) in enumerate(zip(x.sizes[2:], scales, strict=True)):
        scale = scale if scale is not None and 0 < scale < math.inf else None
        count = scaled_size(length, scale or 0) if output_size is None else output_size[dim]
        require_at_most(1, count, f"resizing {x} to {output_size or scales} leaves no pixels")
        is_implied = scale is None or align_corners or _is_exact(length, count, scale)
        axes.append(Axis(length, count, None if is_implied else scale, align_corners))
    return axes


def _is_exact(length: Size, count: Size, scale: float) -> bool:
    numerator, denominator = float(scale).as_integer_ratio()
    return count * denominator == length * numerator


def scaled_size(length: Size, scale: float) -> Size:
    """`int(length * scale)`, whose float64 product may round up to a whole number."""
    if isinstance(length, int):
        return int(length * scale)
    numerator, denominator = float(scale).as_integer_ratio()
    whole = length * numerator // denominator
    if numerator < 1 << 22:  # then the product is exact
        return whole
    binade = 1 + sum((1 << k) * is_less((2 << k) - 1, whole) for k in range(30))
    return ((length * numerator * 2**53) + binade * denominator) // (denominator * 2**53)
