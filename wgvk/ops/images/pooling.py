"""Pooling: a reduction over a view of the windows."""

from collections.abc import Sequence

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Size, Sizes, flatten, is_less, maximum, minimum, product
from wgvk.ops.images.spatial import first_spatial_dim, for_each_rank, per_dim, rescale
from wgvk.ops.images.windows import Ints, Window, make_windows, unfold
from wgvk.ops.kernels.reduce import monoid, reduce
from wgvk.ops.pointwise import div, eq, isnan, where
from wgvk.ops.promotion import pointwise, widened


def slide(
    x: Operand, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[int, list[Window], Sizes]:
    first = first_spatial_dim(x, rank)
    windows = make_windows(rank, size, stride or size, padding, dilation)
    if any(2 * window.padding > window.reach for window in windows):
        raise ArgumentError(f"the padding {padding} is over half of the kernel size {size}")
    lengths = zip(windows, x.sizes[first:], strict=True)
    return first, windows, tuple(window.count(length, ceil_mode) for window, length in lengths)


@for_each_rank("aten.max_pool{}d_with_indices")
def max_pool_with_indices(
    rank: int,
    x: Operand,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> tuple[Operand, Operand]:
    first, windows, counts = slide(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    values = unfold(x, first, windows, counts, monoid("max", x.dtype).identity)
    places = IndexValue(x.sizes, lambda index: flatten(index[first:], x.sizes[first:]))
    return _largest(values, unfold(places, first, windows, counts, -1), x.rank)


@for_each_rank("aten.max_pool{}d")
def max_pool(
    rank: int,
    x: Operand,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Operand:
    first, windows, counts = slide(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    values = unfold(x, first, windows, counts, monoid("max", x.dtype).identity)
    return reduce(values, range(x.rank, values.rank), "max")


def _largest(values: Operand, places: Operand, rank: int) -> tuple[Operand, Operand]:
    """Each window's maximum and its place: as in PyTorch, the first one, or else the last NaN."""
    taps = range(rank, values.rank)
    largest = reduce(values, taps, "max")
    is_largest = eq(values, largest.reshape(*largest.sizes, *[1] * len(taps)))
    none = monoid("min", ScalarType.Int).identity
    # NaNs get negative keys, in reverse order, so that one minimum serves both rules.
    keys = where(isnan(values), pointwise("~{0}", places), where(is_largest, places, none))
    key = reduce(where(eq(places, -1), none, keys), taps, "min")
    return largest, pointwise("select({0}, ~{0}, {0} < {V}())", key).to(ScalarType.Long)


@for_each_rank("aten.avg_pool{}d")
def avg_pool(
    rank: int,
    x: Operand,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operand:
    first, windows, counts = slide(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    values = unfold(x.to(widened(x.dtype)), first, windows, counts)
    total = reduce(values, range(x.rank, values.rank), "sum")
    divisor = divisors(x, windows, total.sizes, count_include_pad, divisor_override)
    return _average(total, divisor, x.dtype)


def divisors(
    x: Operand,
    windows: Sequence[Window],
    sizes: Sizes,
    count_include_pad: bool,
    override: int | None,
) -> Operand | int:
    """What each window's sum is divided by."""
    first = x.rank - len(windows)
    if override == 0:
        raise ArgumentError("the divisor cannot be 0")

    def covered(index: Sizes) -> Size:
        total: Size = 1
        for window, length, at in zip(windows, x.sizes[first:], index[first:], strict=True):
            start, margin = at * window.stride - window.padding, window.padding * count_include_pad
            total *= minimum(start + window.size, length + margin) - maximum(start, -margin)
        return total

    return override or IndexValue(sizes, covered)


def _average(total: Operand, count: Operand | int, dtype: ScalarType) -> Operand:
    if dtype.is_floating_point:
        return div(total, count).to(dtype)
    return pointwise("{0} / {1}", total, count, dtype=dtype)


def adaptive_windows(x: Operand, output_size: Sequence[Size]) -> tuple[Operand, Operand, Operand]:
    """Each window's elements, padded to the longest; their places, or -1; and its element count."""
    rank = len(output_size)
    first = first_spatial_dim(x, rank)
    spatial = list(zip(x.sizes[first:], output_size, strict=True))
    longest = [
        n // m if m != 0 and n % m == 0 else minimum(n // maximum(m, 1) + 2, n) for n, m in spatial
    ]
    sizes = (*x.sizes[:first], *output_size, *longest)

    def ranges(index: Sizes) -> list[tuple[Size, Size]]:
        positions = zip(spatial, index[first:], strict=False)
        return [
            (rescale(at, m, n, 0, m), rescale(at, m, n, n + m - 1, m)) for (n, m), at in positions
        ]

    def clamped(index: Sizes) -> Sizes:
        taps = zip(ranges(index), index[x.rank :], strict=True)
        return tuple(minimum(start + tap, end - 1) for (start, end), tap in taps)

    def place(index: Sizes) -> Size:
        taps = zip(ranges(index), index[x.rank :], strict=True)
        is_inside = product(is_less(start + tap, end) for (start, end), tap in taps)
        return (flatten(clamped(index), x.sizes[first:]) + 1) * is_inside - 1

    count = IndexValue(sizes[: x.rank], lambda i: product(end - start for start, end in ranges(i)))
    return x.view(sizes, lambda i: (*i[:first], *clamped(i))), IndexValue(sizes, place), count


def _output_size(rank: int, output_size: Sequence[Size] | int) -> Sizes:
    return as_sizes(per_dim(rank, output_size, "output size"))


@for_each_rank("aten._adaptive_avg_pool{}d", "aten.adaptive_avg_pool{}d")
def adaptive_avg_pool(rank: int, x: Operand, output_size: Sequence[Size] | int) -> Operand:
    values, places, count = adaptive_windows(
        x.to(widened(x.dtype)), _output_size(rank, output_size)
    )
    if values.numel != x.numel:
        values = where(eq(places, -1), 0, values)
    return _average(reduce(values, range(x.rank, values.rank), "sum"), count, x.dtype)


@for_each_rank("aten.adaptive_max_pool{}d")
def adaptive_max_pool(
    rank: int, x: Operand, output_size: Sequence[Size] | int
) -> tuple[Operand, Operand]:
    values, places, _ = adaptive_windows(x, _output_size(rank, output_size))
    return _largest(values, places, x.rank)
