"""Winograd's convolution with 3 x 3 filters, which trades multiplications for memory traffic.

Each tile of `size` x `size` results takes `(size + 2) ** 2` products per pair of channels, where
the plain way takes `9 * size ** 2`. Kernels transform the filters and the input's tiles, one batch
of GEMMs multiplies them, and a last kernel transforms the sums back.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.symbolic import (
    Size,
    Sizes,
    ceil_div,
    index_variable,
    minimum,
    product,
    unflatten,
)
from wgvk.ops.images.windows import Window
from wgvk.ops.kernels.cost import streaming_microseconds
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.ops.kernels.tiling import Problem, timed_tilings
from wgvk.ops.pointwise import add

# Where the polynomials are evaluated. The usual 1 and 2 give three times the rounding error.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_MOST_KEPT_BYTES = 16 << 20  # larger filters are transformed in each run, to spare memory
_MOST_SCRATCH_BYTES = 256 << 20  # a larger image goes in several rounds
_LEAST_GAIN = 0.85  # of the time, to be worth the rounding error
_WORKGROUP = 128
_RUN = 8  # floats in a sector of memory

type _Locate = Callable[[int, int], Sequence[Size]]


class _Matrices(NamedTuple):
    input: Array
    filter: Array
    output: Array


class _Axis(NamedTuple):
    """The tiles along one dim. Those of a dilated convolution interleave, in phases."""

    window: Window
    length: Size  # of the result
    size: int

    @property
    def blocks(self) -> Size:
        return ceil_div(self.length, self.size * self.window.dilation)

    @property
    def phases(self) -> Size:
        return minimum(self.window.dilation, self.length) if self.window.dilation > 1 else 1

    def position(self, block: Size, phase: Size, element: Size) -> Size:
        return (block * self.size + element) * self.window.dilation + phase

    def padded(self, x: Operand, dim: int) -> Operand:
        return self.window.padded(x, dim, self.blocks * self.size * self.window.dilation, 0)


def choose_tile_size(
    builder: Builder,
    y: Operand,
    x: Operand,
    weight: Operand,
    windows: Sequence[Window],
    is_gradient: bool = False,
) -> int | None:
    """The fastest size for a convolution of one group, or None if the plain way is best.

    With `is_gradient`, it is for the gradient of the weight, given `y`, that of the result.
    """
    traits, outputs, inputs = builder.traits, *map(builder.typical, weight.sizes[:2])
    is_3x3 = [(w.size, w.stride) for w in windows] == [(3, 1)] * 2
    pixels = builder.typical(product(y.sizes[:-1]))
    if traits.is_cpu or not is_3x3 or y.dtype.wgsl != "f32" or pixels * inputs * outputs == 0:
        return None

    def gemm_time(batch: int, places: int, depth: int, halves: bool = False) -> float:
        m, n, k = (outputs, depth, places) if is_gradient else (places, outputs, depth)
        return timed_tilings(Problem(batch, m, n, k, halves=halves), traits)[0][0]

    def time(size: int) -> float:
        tiles, area = builder.typical(product(_tile_counts(y, windows, size))), (size + 2) ** 2
        moved = [(pixels + area * tiles) * channels for channels in (inputs, outputs)]
        moved += [(9 + area) * inputs * outputs] * (is_gradient or not _is_kept(weight, size))
        products = gemm_time(area, tiles, inputs)
        return products + sum(streaming_microseconds(4.0 * count, traits) for count in moved)

    plain = gemm_time(1, pixels, 9 * inputs, builder.multiplies_halves(x))
    best = min(_POINTS, key=time)
    return best if time(best) < _LEAST_GAIN * plain else None


def emit_winograd(
    builder: Builder, y: Operand, x: Operand, weight: Operand, windows: Sequence[Window], size: int
) -> None:
    """`y` and `x` are [batch, height, width, channels]."""
    matrices, span, (outputs, inputs) = _matrices(size), size + 2, weight.sizes[:2]
    rows, columns = (_Axis(*pair, size) for pair in zip(windows, y.sizes[1:3], strict=True))
    x, counts = columns.padded(rows.padded(x, 1), 2), _tile_counts(y, windows, size)
    filters = _transformed_filters(builder, weight, size)

    rounds = _count_rounds(builder, span**2 * product(counts), inputs + outputs)
    tiles = ceil_div(product(counts), rounds)
    tile, channel = _item(tiles, inputs)
    vector = _item(tiles, ceil_div(outputs, 4))[1]

    def emit_round(first: Size) -> None:
        image, row, row_phase, column, column_phase = unflatten(
            minimum(first + tile, product(counts) - 1), counts
        )

        def pixel(i: int, j: int) -> Sizes:
            return (
                image,
                rows.position(row, row_phase, i),
                columns.position(column, column_phase, j),
            )

        def transform_input(builder: Builder, target: Operand) -> None:
            source = _Side(x, lambda i, j: (*pixel(i, j), channel))
            dest = _Side(target, lambda a, b: (a * span + b, tile, channel))
            _transform(builder, "winograd_input", dest, matrices.input, source, (tiles, inputs))

        def multiply(builder: Builder, target: Operand) -> None:
            patches = KernelResult((span**2, tiles, inputs), ScalarType.Float, transform_input, 2)
            emit_gemm(builder, target, patches, filters, "winograd_product")

        sums = KernelResult((span**2, tiles, outputs), ScalarType.Float, multiply, 2)
        source = _Side(sums, lambda i, j: (i * span + j, tile, vector), lanes=2)
        dest = _Side(y, lambda a, b: (*pixel(a, b), vector), lanes=3)
        items, limits = (tiles, ceil_div(outputs, 4)), {1: rows.length, 2: columns.length}
        _transform(builder, "winograd_output", dest, matrices.output, source, items, limits)

    for number in range(rounds):
        emit_round(number * tiles)


def winograd_weight_gradient(
    builder: Builder, grad: Operand, x: Operand, windows: Sequence[Window], size: int
) -> Operand:
    """The adjoint of `emit_winograd` in its weight, whose GEMMs sum over the tiles."""
    matrices, span, inputs, outputs = _matrices(size), size + 2, x.sizes[3], grad.sizes[3]
    rows, columns = (_Axis(*pair, size) for pair in zip(windows, grad.sizes[1:3], strict=True))
    x, counts = columns.padded(rows.padded(x, 1), 2), _tile_counts(grad, windows, size)
    for dim, axis in enumerate((rows, columns), 1):
        grad = grad.pad(dim, 0, axis.blocks * size * axis.window.dilation - axis.length)
    rounds = _count_rounds(builder, span**2 * product(counts), inputs + outputs)
    runs = ceil_div(product(counts), rounds * _RUN)

    def transformed(name: str, image: Operand, matrix: Array, number: int, lanes: int) -> Operand:
        """A round's tiles, as [span ** 2, tiles, channels]. Zeros fill up the last round."""
        side, channels, tiles = matrix.shape[1], image.sizes[3], runs * _RUN

        def locate(index: Sizes) -> Sizes:
            batch, row, row_phase, column, column_phase = unflatten(index[0], counts)
            at = rows.position(row, row_phase, index[1])
            return batch, at, columns.position(column, column_phase, index[2]), index[3]

        patches = image.view((product(counts), side, side, channels), locate)
        patches = patches.pad(0, 0, rounds * tiles - product(counts))
        # Neighbouring invocations store side by side, and load from nearby too.
        items = (runs, channels, _RUN) if lanes == 1 else (tiles, channels, 1)
        run, channel, within = _item(*items)
        tile = run * items[2] + within

        def emit(builder: Builder, target: Operand) -> None:
            source = _Side(patches, lambda i, j: (number * tiles + tile, i, j, channel))
            dest = _Side(target, lambda a, b: (a * span + b, tile, channel))
            _transform(builder, name, dest, matrix, source, items)

        return KernelResult((span**2, tiles, channels), ScalarType.Float, emit, lanes)

    def multiply(number: int, builder: Builder, target: Operand) -> None:
        a = transformed("winograd_gradient", grad, matrices.output.T, number, 1).move(1, 2)
        b = transformed("winograd_input", x, matrices.input, number, 2)
        emit_gemm(builder, target, a, b, "winograd_product")

    def emit(builder: Builder, target: Operand) -> None:
        sums: Operand | None = None
        for number in range(rounds):
            sizes = (span**2, outputs, inputs)
            part = KernelResult(sizes, ScalarType.Float, partial(multiply, number), 2)
            sums = builder.stored(add(sums, part) if sums else part)
        assert sums
        channels = _item(outputs, inputs)
        source = _Side(sums, lambda i, j: (i * span + j, *channels))
        dest = _Side(target, lambda a, b: (*channels, a, b))
        _transform(builder, "winograd_filter", dest, matrices.filter.T, source, (outputs, inputs))

    return KernelResult((outputs, inputs, 3, 3), ScalarType.Float, emit)


def _count_rounds(builder: Builder, places: Size, channels: Size) -> int:
    nbytes = 4 * places * builder.typical(channels)
    rounds = int(ceil_div(builder.typical(nbytes), _MOST_SCRATCH_BYTES))
    builder.at_most(nbytes, 2 * rounds * _MOST_SCRATCH_BYTES)
    return rounds


def _transformed_filters(builder: Builder, weight: Operand, size: int) -> Operand:
    """[(size + 2) ** 2, inputs, outputs]"""
    taps, span, is_kept = weight.permute(2, 3, 1, 0), size + 2, _is_kept(weight, size)
    taps = taps if is_kept else builder.vectorised(taps, 3)
    channels = _item(*taps.sizes[2:])

    def emit(builder: Builder, target: Operand) -> None:
        source = _Side(taps, lambda i, j: (i, j, *channels))
        dest = _Side(target, lambda a, b: (a * span + b, *channels))
        _transform(builder, "winograd_filter", dest, _matrices(size).filter, source, taps.sizes[2:])

    filters = KernelResult((span**2, *taps.sizes[2:]), ScalarType.Float, emit, 2)
    filters.is_constant = is_kept
    return builder.copy_of(filters, 2)


class _Side(NamedTuple):
    """What a transform reads or writes, and the index of each element of an item's tile."""

    operand: Operand
    locate: _Locate
    lanes: int | None = None


def _transform(
    builder: Builder,
    name: str,
    dest: _Side,
    matrix: Array,
    source: _Side,
    items: Sizes,
    limits: Mapping[int, Size] = {},
) -> None:
    builder.dispatch(
        "convolution/winograd.wgsl",
        name,
        reads={"x": KernelArgument(source.operand, source.lanes)},
        writes={"y": KernelArgument(dest.operand, dest.lanes)},
        groups=ceil_div(product(items), _WORKGROUP),
        workgroup=_WORKGROUP,
        counts=items,
        matrix=matrix.tolist(),
        source=source.locate,
        dest=dest.locate,
        limits=limits,
        lanes="" if source.lanes is None else 4,
    )


def _item(*counts: Size) -> Sizes:
    """An invocation's place among so many, by the template's names."""
    return tuple(index_variable(f"at_{dim}", count) for dim, count in enumerate(counts))


def _tile_counts(y: Operand, windows: Sequence[Window], size: int) -> Sizes:
    rows, columns = (_Axis(*pair, size) for pair in zip(windows, y.sizes[1:3], strict=True))
    return y.sizes[0], rows.blocks, rows.phases, columns.blocks, columns.phases


def _is_kept(weight: Operand, size: int) -> bool:
    return weight.is_constant and 4 * (size + 2) ** 2 * int(weight.numel) <= 9 * _MOST_KEPT_BYTES


@cache
def _matrices(size: int) -> _Matrices:
    """By Toom-Cook interpolation at the points and at infinity."""
    points = np.array(_POINTS[size], float)
    others = [np.delete(points, at) for at in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def evaluation(terms: int, factors: Array | float = 1.0) -> Array:
        powers = np.vander(points, terms, increasing=True)
        return np.vstack([(powers.T * factors).T, np.eye(terms)[-1]])

    basis = [np.append(polyfromroots(rest), 0) for rest in others]
    interpolation = np.vstack([*basis, polyfromroots(points)])
    return _Matrices(interpolation, evaluation(3, 1 / scales), evaluation(size).T)
