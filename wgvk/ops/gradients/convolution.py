"""The gradients of convolution. Plain and transposed convolution are each other's adjoint."""

from collections.abc import Sequence

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.layout.symbolic import Size, product, round_up
from wgvk.ops.images.convolution import convolution, convolve
from wgvk.ops.images.spatial import as_kernel
from wgvk.ops.images.windows import Window, make_windows, unfold
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.kernels.winograd import choose_tile_size, winograd_weight_gradient
from wgvk.ops.pointwise import mul
from wgvk.ops.promotion import require_floats, require_one_dtype, widened
from wgvk.ops.reduction import sum_
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes


@operator("aten.convolution_backward")
def convolution_backward(
    grad: Operand,
    x: Operand,
    weight: Operand,
    bias_sizes: Sequence[Size] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Operand, Operand, Operand]:
    """Returns all three gradients whatever the mask says: one that nobody reads is not computed."""
    y = convolution(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)
    require_sizes(grad, y.sizes)
    require_floats(grad)
    require_one_dtype(grad, x)
    windows = make_windows(x.rank - 2, weight.sizes[2:], stride, padding, dilation)
    if transposed:
        grad_x = convolve(grad, weight, windows, x.sizes[2:], groups)
        grad_weight = _correlate(grad, x, weight, windows, groups)
    else:
        lengths = zip(windows, x.sizes[2:], strict=True)
        unreached = [int((length + 2 * w.padding - w.reach) % w.stride) for w, length in lengths]
        grad_x = convolution(grad, weight, None, stride, padding, dilation, True, unreached, groups)
        grad_weight = _correlate(x, grad, weight, windows, groups)
    return grad_x, grad_weight, sum_(grad, [0, *range(2, grad.rank)])


def _correlate(
    image: Operand, factors: Operand, weight: Operand, windows: Sequence[Window], groups: int
) -> Operand:
    """Adds up the windows of `image`, each times its own `factors`, into the sizes of `weight`."""
    (batch, channels, *counts), (_, inputs, *taps) = factors.sizes, weight.sizes
    outputs, depth = channels // groups, batch * product(counts)

    def patches(builder: Builder) -> Operand:
        """[depth, *taps, groups, inputs]"""
        pixels = unfold(builder.vectorised(image, 1).move(1, -1), 1, windows, tuple(counts))
        return pixels.reshape(depth, *taps, groups, inputs)

    def by_reduction(builder: Builder) -> Operand:
        a = builder.vectorised(factors, 1).move(1, -1).reshape(depth, *[1] * len(taps), channels)
        b = patches(builder).expand(depth, *taps, groups, outputs).reshape(depth, *taps, channels)
        total = reduce(mul(a.to(widened(a.dtype)), b), [0], "sum")
        return total.move(-1, 0).unsqueeze(1).to(weight.dtype)

    def by_gemm(builder: Builder) -> Operand:
        y, pixels = factors.move(1, -1), image.move(1, -1)
        if groups == 1 and (size := choose_tile_size(builder, y, pixels, weight, windows, True)):
            y, pixels = builder.stored(y), builder.vectorised(image, 1).move(1, -1)
            return winograd_weight_gradient(builder, y, pixels, windows, size)
        a = builder.vectorised(factors.move(1, 0).reshape(groups, outputs, depth), 2)
        b = patches(builder).move(-2, 0)
        # Whole vectors of channels, so that no load straddles two taps.
        padded = 1 if inputs == 1 else round_up(inputs, 4)
        b = b.pad(b.rank - 1, 0, padded - inputs).reshape(groups, depth, product(taps) * padded)
        sizes = (groups, outputs, b.sizes[-1])
        total = KernelResult(
            sizes, weight.dtype, lambda inner, y: emit_gemm(inner, y, a, b, "weight_gradient"), 2
        )
        return total.reshape(channels, *taps, padded).move(-1, 1).narrow(1, 0, inputs)

    is_depthwise = inputs == 1 and groups > 1
    return as_kernel(weight.sizes, weight.dtype, None, by_reduction if is_depthwise else by_gemm)
