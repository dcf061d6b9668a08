"""Operators that move an image's patches into its channels, or back."""

from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size, Sizes, product
from wgvk.ops.images.phases import Phases, interleave
from wgvk.ops.images.spatial import first_spatial_dim, per_dim
from wgvk.ops.images.windows import Ints, make_windows, unfold
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.promotion import widened
from wgvk.ops.registry import operator


@operator("aten.im2col")
def im2col(x: Operand, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Operand:
    first = first_spatial_dim(x, 2)
    windows = make_windows(2, kernel_size, stride, padding, dilation)
    counts = tuple(w.count(size) for w, size in zip(windows, x.sizes[first:], strict=True))
    patches = unfold(x, first, windows, counts).move(first, -1).move(first, -1)
    rows = product(patches.sizes[first - 1 : -2])
    return patches.reshape(*x.sizes[: first - 1], rows, product(counts))


@operator("aten.col2im")
def col2im(
    x: Operand,
    output_size: Sequence[Size],
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> Operand:
    first = first_spatial_dim(x, 1)
    windows = make_windows(2, kernel_size, stride, padding, dilation)
    lengths = per_dim(2, output_size, "output size")
    counts = [window.count(length) for window, length in zip(windows, lengths, strict=True)]
    area = product(window.size for window in windows)
    message = f"{x} is not {product(counts)} patches of {area} elements for each channel"
    require_equal(x.sizes[-2] % area, 0, message)
    require_equal(x.sizes[-1], product(counts), message)
    planes = (*x.sizes[:-2], x.sizes[-2] // area)

    # Each output adds up the taps of its phase. Those that a short phase lacks are zeros.
    axes = list(map(Phases, windows, lengths))
    runs = [axis.runs[0]._replace(phases=axis.count) for axis in axes]
    terms = x.to(widened(x.dtype)).reshape(*planes, *(w.size for w in windows), *counts)
    for dim, (axis, run) in enumerate(zip(axes, runs, strict=True), first):
        terms = terms.pad(dim, 0, run.phases * run.taps - axis.window.size)
    positions = tuple(axis.positions for axis in axes)
    terms = unfold(terms, first + 2, list(map(Phases.sliding, axes, runs)), positions)

    def locate(index: Sizes) -> Sizes:
        taps, phases = index[first : first + 2], index[first + 2 : first + 4]
        return (*index[:first], *map(Phases.element, axes, runs, phases, taps), *index[-2:], *taps)

    sizes = (*planes, *(run.taps for run in runs), *(run.phases for run in runs), *positions)
    return reduce(interleave(terms.view(sizes, locate), axes), [first, first + 1], "sum").to(
        x.dtype
    )


@operator("aten.pixel_shuffle")
def pixel_shuffle(x: Operand, upscale_factor: int) -> Operand:
    *batch, channels, height, width = _image_sizes(x, upscale_factor)
    k = upscale_factor
    require_equal(channels % k**2, 0, f"the channels of {x} are not a multiple of {k} squared")
    blocks = x.reshape(*batch, channels // k**2, k, k, height, width).move(-3, -1).move(-4, -3)
    return blocks.reshape(*batch, channels // k**2, height * k, width * k)


@operator("aten.pixel_unshuffle")
def pixel_unshuffle(x: Operand, downscale_factor: int) -> Operand:
    *batch, channels, height, width = _image_sizes(x, downscale_factor)
    k = downscale_factor
    require_equal(height % k + width % k, 0, f"the last two sizes of {x} are not multiples of {k}")
    blocks = x.reshape(*batch, channels, height // k, k, width // k, k).move(-3, -4).move(-1, -3)
    return blocks.reshape(*batch, channels * k**2, height // k, width // k)


def _image_sizes(x: Operand, factor: int) -> Sizes:
    if x.rank < 3 or factor < 1:
        raise ArgumentError(
            f"needs a rank of 3 or more and a positive factor, not {x} and {factor}"
        )
    return x.sizes
