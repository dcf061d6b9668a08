"""Convolution whose groups have too few channels for a matrix product, as depthwise ones do."""

import math
from collections.abc import Sequence

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Operand
from wgvk.layout.symbolic import Sizes, ceil_div, index_variable, product, round_up, unflatten
from wgvk.ops.images.windows import Window, unfold

# Larger windows than this make the kernel's text or its loop too long.
_MOST_WIDTH = 64
_MOST_TAPS = 4096
_MOST_INPUTS = 16
_SHORTEST_ROW = 24  # that neighbouring invocations can share


def is_direct(builder: Builder, y: Operand, weight: Operand, groups: int) -> bool:
    """Whether `emit_direct` suits a convolution. It does not share a sum among invocations."""
    outputs, inputs, *window = map(int, weight.sizes)
    is_small = max(window) <= _MOST_WIDTH and math.prod(window) * inputs <= _MOST_TAPS
    is_busy = builder.typical(y.numel) >= 8 * builder.traits.busy_invocations
    most = _MOST_INPUTS if is_busy else 4
    mixes_few = inputs % 4 == outputs // groups % 4 == 0 and 0 < inputs <= most
    return groups > 1 and is_small and (inputs == 1 or (mixes_few and not builder.traits.is_cpu))


def emit_direct(
    builder: Builder, y: Operand, x: Operand, weight: Operand, windows: Sequence[Window]
) -> None:
    """Neighbouring invocations take neighbours in the memory of `x`: channels, or else columns.

    Each slides along a dim that its neighbours do not, and loads its inputs once.
    """
    has_long_rows = x.lanes == x.rank - 1 and builder.typical(y.sizes[-1]) >= _SHORTEST_ROW
    is_planar = x.rank > 3 and has_long_rows and not builder.traits.is_cpu
    if is_planar:
        y, x, weight = (z.move(-1, -2) for z in (y, builder.stored(x), weight))
        windows = [*windows[:-2], windows[-1], windows[-2]]
    else:
        x = builder.vectorised(x, 1)
    y, x, (*outer, window) = y.move(1, -1), x.move(1, -1), windows
    *lines, length, channels = y.sizes
    inputs = int(weight.sizes[1])
    span = _span(builder, y, window, 7 if builder.traits.is_cpu or inputs > 1 else 4)
    # A group's outputs, and how many of its inputs one load brings.
    outputs, mixed = channels * inputs // x.sizes[-1], min(inputs, 4)

    def by_output(index: Sizes) -> Sizes:
        *pixel, part, channel = index
        return (*pixel, channel // outputs * inputs + mixed * part + channel % mixed)

    x = x.view((*x.sizes[:-1], inputs // mixed, channels), by_output).move(-2, -3)
    x = window.padded(x, x.rank - 2, round_up(length, span), 0)
    taps = product(w.size for w in outer) * (inputs // mixed)
    x = unfold(x, 1, outer, tuple(lines[1:])).reshape(*lines, taps, *x.sizes[-2:])
    weight = weight.reshape(
        channels, inputs // mixed, mixed, product(w.size for w in outer), window.size
    )
    weight = weight.permute(3, 1, 4, 2, 0).reshape(taps, window.size * mixed, channels)

    counts = (*lines, ceil_div(length, span), ceil_div(channels, 4))
    last = len(counts) - 1
    order = [0, last, *range(1, last - 2), last - 1, last - 2] if is_planar else range(last + 1)
    digits = unflatten(index_variable("item", product(counts)), [counts[dim] for dim in order])
    offsets = {
        o * window.stride + s * window.dilation for o in range(span) for s in range(window.size)
    }
    workgroup = min(64 if builder.traits.is_cpu else 128, builder.traits.workgroup_size)
    builder.dispatch(
        "convolution/direct.wgsl",
        "depthwise_convolution" if inputs == 1 else "grouped_convolution",
        reads={
            "x": KernelArgument(x, x.rank - 1),
            "w": KernelArgument(builder.vectorised(weight, 2), 2),
        },
        writes={"y": KernelArgument(y, y.rank - 1)},
        groups=ceil_div(product(counts), workgroup),
        workgroup=workgroup,
        flops=2 * y.numel * taps * mixed * window.size,
        T=y.dtype.wgsl,
        items=product(counts),
        place=[digits[order.index(dim)] for dim in range(len(counts))],
        length=length,
        span=span,
        taps=taps,
        mixed=mixed,
        offsets=sorted(offsets),
        window=window,
    )


def _span(builder: Builder, y: Operand, window: Window, most: int) -> int:
    """As many neighbours per invocation as leave the adapter busy and waste little at the edge."""
    length, vectors = builder.typical(y.sizes[-2]), builder.typical(y.numel) // 4
    most = min(max(vectors // builder.traits.busy_invocations, 1), most)
    return min(range(1, most + 1), key=lambda span: ceil_div(length, span) * (span + window.size))
