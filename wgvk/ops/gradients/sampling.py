"""The gradients of grid sampling."""

from collections.abc import Sequence
from functools import partial, reduce

from wgvk.codegen.operands import Fill, Lookup, Operand, replaced
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, product
from wgvk.ops.gradients.embedding import add_rows
from wgvk.ops.gradients.resampling import settled
from wgvk.ops.images.filters import CUBIC, LINEAR
from wgvk.ops.images.sampling import (
    BICUBIC,
    NEAREST,
    REFLECTION,
    ZEROS,
    clip,
    confined,
    grid_sampler,
    to_pixels,
)
from wgvk.ops.indexing import ramp
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import add, eq, gt, lt, mul, sub, where
from wgvk.ops.promotion import as_operand, pointwise
from wgvk.ops.reduction import sum_
from wgvk.ops.registry import operator
from wgvk.ops.views import cat, require_sizes

Int = ScalarType.Int


def grid_sampler_backward(
    rank: int,
    grad: Operand,
    x: Operand,
    grid: Operand,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
    output_mask: Sequence[bool],
) -> tuple[Operand, Operand]:
    modes = interpolation_mode, padding_mode, align_corners
    require_sizes(grad, grid_sampler(rank, x, grid, *modes).sizes)
    (batch, channels, *lengths), points = x.sizes, product(grid.sizes[1:-1])
    coordinates = grid.reshape(batch, points, rank)
    axes = [
        _Taps(coordinates.select(2, rank - 1 - dim), dim, lengths, *modes) for dim in range(rank)
    ]
    # These are [batch, points, *taps, channels], with a dim of taps for each spatial one.
    is_inside = reduce(mul, (axis.is_inside for axis in axes))
    shares = wide(grad).reshape(batch, channels, points, *[1] * rank).move(1, -1)
    sizes = (*is_inside.sizes[:-1], channels)

    rows: Operand = ramp(is_inside.sizes, 0)
    for axis, length in zip(axes, lengths, strict=True):
        rows = add(mul(rows, length), axis.places)
    terms = where(is_inside, reduce(mul, (axis.weights for axis in axes), shares), 0)
    terms, count = terms.reshape(rows.numel, channels), batch * product(lengths)
    for_x = add_rows(terms, rows.reshape(rows.numel), count).reshape(batch, *lengths, channels)

    places = [axis.places.expand(*sizes) for axis in axes]
    pixels = Lookup(x, places, lengths, lambda index, picked: (index[0], index[-1], *picked))
    gains = sum_(where(is_inside, mul(shares, wide(pixels)), 0), [-1], keepdim=True)
    slopes = [
        reduce(mul, (other.slopes if other is axis else other.weights for other in axes), gains)
        for axis in reversed(axes)
    ]
    for_grid = sum_(cat(slopes, -1), range(2, 2 + rank)).reshape(*grid.sizes)
    if interpolation_mode == NEAREST:
        for_grid = Fill(grid.sizes, grid.dtype, 0)
    return for_x.move(-1, 1).to(x.dtype), for_grid.to(grid.dtype)


class _Taps:
    """The pixels along one dim that each point is taken from.

    Attributes:
        places: Their numbers, moved into the image where `is_inside` is false.
        slopes: The derivatives of their `weights` by the grid's coordinate.
    """

    def __init__(
        self,
        coordinate: Operand,
        dim: int,
        lengths: Sequence[Size],
        interpolation_mode: int,
        padding_mode: int,
        align_corners: bool,
    ) -> None:
        length, is_cubic = lengths[dim], interpolation_mode == BICUBIC
        confine = partial(confined, padding_mode, align_corners, length=length)
        given = to_pixels(coordinate, length, align_corners)
        # Computed once, since two kernels might round it to either side of a whole number.
        at = settled(given if is_cubic else confine(given))
        at = at.reshape(*at.sizes, *[1] * (len(lengths) + 1))
        slope = mul(as_operand(length - align_corners, at.dtype, ()), 0.5)
        if padding_mode != ZEROS and not is_cubic:
            if padding_mode == REFLECTION:
                code = "{fn.resampling.fold_slope}({0} + {2}, {1})"
                terms = given.reshape(*at.sizes), length - align_corners, 0.5 * (not align_corners)
                slope = mul(slope, pointwise(code, *terms))
            slope = where(mul(gt(at, 0), lt(at, length - 1)), slope, 0)

        if interpolation_mode == NEAREST:
            places = pointwise("{fn.basic.nearest}({0})", at)
            self.weights = self.slopes = as_operand(1, at.dtype, at.sizes)
        else:
            kernel = CUBIC if is_cubic else LINEAR
            sizes = replaced(at.sizes, 2 + dim, kernel.taps)
            steps, below = ramp(sizes, 2 + dim, 1 - kernel.taps // 2), pointwise("floor({0})", at)
            places, distances = add(below, steps), add(sub(below, at), steps)
            self.weights = kernel(distances)
            if is_cubic:  # it pads each neighbour, and not the coordinate
                places = confine(places)
                self.slopes = mul(
                    pointwise("-{fn.resampling.cubic_slope}({0}, -0.75)", distances), slope
                )
            else:
                self.slopes = mul(sub(mul(steps, 2), 1), slope)
        clipped = clip(places, length)
        self.places, self.is_inside = clipped.to(Int), eq(places, clipped)


for _rank in (2, 3):
    operator(f"aten.grid_sampler_{_rank}d_backward")(partial(grid_sampler_backward, _rank))
