"""Resizing one dim at a time, as PyTorch does to antialias and for uint8.

Each pass is a reduction over a view of the windows, with a table of weights. The windows are
found in integers, so that no rounding can move one.
"""

from collections.abc import Sequence

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import IndexValue, Operand, replaced
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, Sizes, ceil_div, is_less, maximum
from wgvk.ops.images.coordinates import Axis
from wgvk.ops.images.filters import Filter
from wgvk.ops.images.padding import clamped
from wgvk.ops.images.spatial import as_kernel, rescale
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.pointwise import div, mul, where
from wgvk.ops.promotion import pointwise, require_floats, widened

Byte, Float, Int = ScalarType.Byte, ScalarType.Float, ScalarType.Int

# In a table, marks a tap outside the window. A weight of 0 would turn an infinity into NaN.
_UNUSED = 1e30


def resize_separably(
    kernel: Filter, x: Operand, axes: Sequence[Axis], antialias: bool = True
) -> Operand:
    """Resizes the dims after the channels. To antialias, the filter widens as an image shrinks."""
    if x.dtype is not Byte:
        require_floats(x)
    passes = [
        (dim, Taps(kernel, axis.ignoring_scale(axis.grows_by(1)), antialias))
        for dim, axis in enumerate(axes, 2)
        if axis.pixels != axis.length
    ]

    def build(builder: Builder) -> Operand:
        if x.dtype is Byte:  # each pass rounds, so they must come in PyTorch's order
            y = x
            for dim, windows in reversed(passes):
                y = _filter_bytes(builder, builder.stored(y), dim, windows)
            return y
        y = x.to(widened(x.dtype))
        for dim, windows in passes:  # outer dims first, which reads the large image by whole rows
            y = _filter_floats(builder, y, dim, windows)
        return y.to(x.dtype)

    return as_kernel((*x.sizes[:2], *(axis.pixels for axis in axes)), x.dtype, x.lanes, build)


class Taps:
    """The taps of each pixel along an axis. Tables have sizes [pixels, taps]."""

    def __init__(self, kernel: Filter, axis: Axis, antialias: bool) -> None:
        self.kernel, self.axis, self.antialias = kernel, axis, antialias
        # In units of 1 / 2q, pixel i is centred on 2 * i * p + origin.
        self._p, self._q = p, q = axis.ratio
        self._origin = q if axis.align_corners and not antialias else p
        self._stretch = maximum(p, q) if antialias else q
        self._support = kernel.taps * self._stretch
        self.taps = ceil_div(self._support, q)
        self.sizes = (axis.pixels, self.taps)

    def place(self, index: Sizes) -> Size:
        """Which input pixel a tap is. It may lie outside the image."""
        pixel, tap = index
        bias = self.taps  # keeps the dividend positive
        start = self._origin - self._support + self._q * (2 * bias + 1)
        return rescale(pixel, self.axis.pixels, 2 * self._p, start, 2 * self._q) - bias + tap

    def gather(self, x: Operand, dim: int) -> Operand:
        """`x` resized along `dim`, with a last dim for the taps."""

        def locate(index: Sizes) -> Sizes:
            place = self.place((index[dim], index[-1]))
            return replaced(index[:-1], dim, clamped(place, self.axis.length))

        return x.view((*replaced(x.sizes, dim, self.axis.pixels), self.taps), locate)

    def is_used(self) -> Operand:
        """Whether a tap is both in its window and in the image."""

        def compute(index: Sizes) -> Size:
            place = self.place(index)
            is_in_image = is_less(-1, place) * is_less(place, self.axis.length)
            return is_in_image * is_less(self._offset(index), self._support + 1)

        return IndexValue(self.sizes, compute)

    def exact_distances(self) -> Operand:
        """The filter's argument at each tap."""
        return div(IndexValue(self.sizes, self._offset), 2 * self._stretch)

    def rounded_distances(self, dtype: ScalarType) -> Operand:
        """The same, with the rounding error that PyTorch's centres have in `dtype`."""
        places, centres = IndexValue(self.sizes, self.place), self.axis.scaled(dtype, 0.5)
        code = "({0} - {1} + 0.5) * {2} / {3}"
        return pointwise(code, places, centres.unsqueeze(1), self._q, self._stretch, dtype=dtype)

    def weights(self, distances: Operand) -> Operand:
        """Antialiasing drops the taps outside the image. Otherwise the edge gets their weight."""
        weights = self.kernel(distances)
        if self.antialias:
            weights = where(self.is_used(), weights, 0)
            total = reduce(weights, [1], "sum", keepdim=True)
            return pointwise("select({0} / {1}, {0}, {1} == {V}())", weights, total)

        def lands_on(index: Sizes) -> Size:
            pixel, tap, other = index
            gap = clamped(self.place((pixel, other)), self.axis.length) - self.place((pixel, tap))
            return is_less(maximum(gap, -gap), 1)

        lands = IndexValue((*self.sizes, self.taps), lands_on)
        return reduce(where(lands, weights.unsqueeze(1), 0), [2], "sum")

    def _offset(self, index: Sizes) -> Size:
        """From a pixel's centre to a tap's. Both may overflow, but not their difference."""
        return (2 * self.place(index) + 1) * self._q - 2 * index[0] * self._p - self._origin


def _filter_floats(builder: Builder, x: Operand, dim: int, windows: Taps) -> Operand:
    weights = windows.weights(windows.rounded_distances(x.dtype))
    table = _stored_table(builder, where(windows.is_used(), weights, _UNUSED), x, dim)
    code = "select({0} * {1}, {V}(), {1} == {2})"
    return reduce(pointwise(code, windows.gather(x, dim), table, _UNUSED), [x.rank], "sum")


def _filter_bytes(builder: Builder, x: Operand, dim: int, windows: Taps) -> Operand:
    """In fixed point, with as many bits as keep the largest weight an int16."""
    weights = builder.stored(windows.weights(windows.exact_distances()))
    largest = reduce(weights, [0, 1], "max")
    exponent = "frexp({0} * (1.0 + 1.0 / 65536.0)).exp"  # once rounded to 15 bits
    unit = pointwise("ldexp({V}(1.0), min(15 - " + exponent + ", vec4(22)))", largest)
    fixed = pointwise("sign({0}) * floor(abs({0}) * {1} + 0.5)", weights, unit).to(Int)
    terms = mul(windows.gather(x, dim).to(Int), _stored_table(builder, fixed, x, dim))
    total = reduce(terms, [x.rank], "sum")
    code = "clamp(({0} + {1} / 2) >> vec4u(firstTrailingBit({1})), {V}(), {V}(255))"
    return pointwise(code, total, unit, dtype=Int).to(Byte)


def _stored_table(builder: Builder, table: Operand, x: Operand, dim: int) -> Operand:
    """A table in memory, ready to broadcast against the gathered `x`."""
    pixels, taps = table.sizes
    return builder.copy_of(table, 1).reshape(*replaced([1] * x.rank, dim, pixels), taps)
