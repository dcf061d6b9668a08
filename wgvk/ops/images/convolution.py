"""Convolution in any number of spatial dims: implicit GEMM, Winograd or the direct kernel."""

from collections.abc import Sequence

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Fill, KernelResult, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size, Sizes, product, round_up
from wgvk.ops.images.phases import PhaseRun, Phases, interleave
from wgvk.ops.images.spatial import as_kernel, per_dim
from wgvk.ops.images.windows import Window, make_windows, unfold
from wgvk.ops.kernels.direct import emit_direct, is_direct
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.ops.kernels.winograd import choose_tile_size, emit_winograd
from wgvk.ops.normalization import per_channel
from wgvk.ops.pointwise import add
from wgvk.ops.promotion import promote_types, require_one_dtype
from wgvk.ops.registry import operator
from wgvk.ops.views import cat


@operator("aten.convolution", factors=(0, 1), weight=1, is_layer=True)
def convolution(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
) -> Operand:
    require_one_dtype(x, weight, bias)
    message = f"weights {weight} in {groups} group(s) do not suit the input {x}"
    if x.rank != weight.rank or x.rank < 3 or groups < 1 or int(weight.sizes[0]) % groups:
        raise ArgumentError(message)
    windows = make_windows(x.rank - 2, weight.sizes[2:], stride, padding, dilation)
    if transposed:
        require_equal(x.sizes[1], weight.sizes[0], message)
        y = _convolve_transposed(x, weight, windows, output_padding, groups)
    else:
        require_equal(x.sizes[1], weight.sizes[1] * groups, message)
        counts = [window.count(size) for window, size in zip(windows, x.sizes[2:], strict=True)]
        y = convolve(x, weight, windows, counts, groups)
    return y if bias is None else add(y, per_channel(bias, y).to(y.dtype))


@operator("aten.conv1d", "aten.conv2d", "aten.conv3d", factors=(0, 1), weight=1, is_layer=True)
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Operand:
    if x.rank == weight.rank - 1:
        return conv(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).select(0, 0)
    return convolution(x, weight, bias, stride, padding, dilation, groups=groups)


def convolve(
    x: Operand, weight: Operand, windows: Sequence[Window], counts: Sequence[Size], groups: int
) -> Operand:
    """Convolution without a bias, at `counts` positions, on arguments that have been checked."""

    def emit(builder: Builder, target: Operand) -> None:
        if is_direct(builder, target, weight, groups):
            return emit_direct(builder, target, x, weight, windows)
        y, pixels = target.move(1, -1), builder.vectorised(x, 1).move(1, -1)
        if groups == 1 and (size := choose_tile_size(builder, y, pixels, weight, windows)):
            emit_winograd(builder, y, pixels, weight, windows, size)
        else:
            _emit_implicit_gemm(builder, y, pixels, weight, windows, groups)

    dtype = promote_types(x.dtype, weight.dtype)
    return KernelResult((x.sizes[0], weight.sizes[0], *counts), dtype, emit, lanes=1)


def _convolve_transposed(
    x: Operand,
    weight: Operand,
    windows: Sequence[Window],
    output_padding: Sequence[int],
    groups: int,
) -> Operand:
    """Convolves at stride 1, with a set of output channels for each phase, and interleaves those.

    Phases that differ in their number of taps get separate convolutions, so that nothing is
    multiplied by a filler: that would waste time, and turn an infinity into NaN.
    """
    rank, batch, dtype = len(windows), x.sizes[0], promote_types(x.dtype, weight.dtype)
    inputs, outputs = weight.sizes[0] // groups, weight.sizes[1]
    extras = per_dim(rank, output_padding, "output padding")
    axes = [
        Phases(window, window.span(size, int(extra)))
        for window, size, extra in zip(windows, x.sizes[2:], extras, strict=True)
    ]
    counts = [axis.positions for axis in axes]

    def by_phase(x: Operand, chosen: Sequence[PhaseRun]) -> Operand:
        """[batch, groups, *phases, outputs, *positions], for the `chosen` along the first dims."""
        if len(chosen) < rank:
            runs = axes[len(chosen)].runs
            return cat([by_phase(x, [*chosen, run]) for run in runs], 2 + len(chosen))
        phases, taps = [run.phases for run in chosen], [run.taps for run in chosen]
        sizes = (batch, groups, *phases, outputs, *counts)
        if 0 in taps:
            return Fill(sizes, dtype, 0)

        def locate(index: Sizes) -> Sizes:
            group, *phase, output, channel = index[:-rank]
            elements = map(Phases.element, axes, chosen, phase, index[-rank:])
            return (group * inputs + channel, output, *elements)

        filters = weight.view((groups, *phases, outputs, inputs, *taps), locate)
        filters = filters.reshape(groups * product(phases) * outputs, inputs, *taps)
        sliding = list(map(Phases.sliding, axes, chosen))
        return convolve(x, filters, sliding, counts, groups).reshape(*sizes)

    sizes = (batch, groups * outputs, *(axis.length for axis in axes))

    def build(builder: Builder) -> Operand:
        y = by_phase(builder.vectorised(x, 1), []).move(2 + rank, 2)
        return interleave(y, axes).reshape(*sizes)

    return as_kernel(sizes, dtype, 1, build)


def _emit_implicit_gemm(
    builder: Builder,
    y: Operand,
    x: Operand,
    weight: Operand,
    windows: Sequence[Window],
    groups: int,
) -> None:
    """A row of the product is a pixel's window, read straight from `x`; a batch is a group."""
    rows, (outputs, inputs) = y.sizes[:-1], (weight.sizes[0] // groups, weight.sizes[1])
    # Whole vectors of channels, so that no load straddles two taps.
    extra = 0 if inputs == 1 else round_up(inputs, 4) - inputs
    depth = product(window.size for window in windows) * (inputs + extra)

    x = x.reshape(*x.sizes[:-1], groups, inputs).move(-2, 0)
    a = unfold(x.pad(x.rank - 1, 0, extra), 2, windows, rows[1:]).reshape(groups, *rows, depth)
    b = weight.pad(1, 0, extra).move(1, -1).reshape(groups, outputs, depth).permute(0, 2, 1)
    y = y.reshape(*rows, groups, outputs).move(-2, 0)
    emit_gemm(builder, y, a, builder.vectorised(b, 2), "convolution")
