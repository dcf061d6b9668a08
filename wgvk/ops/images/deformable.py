"""torchvision's deformable convolution: sampling at each tap's own place, and then a GEMM."""

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_equal
from wgvk.ops.images.convolution import conv
from wgvk.ops.images.sampling import ZEROS, sample
from wgvk.ops.images.spatial import first_spatial_dim
from wgvk.ops.images.windows import make_windows
from wgvk.ops.pointwise import add, clamp, mul
from wgvk.ops.promotion import require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes


@operator("torchvision.deform_conv2d", factors=(0, 1), weight=1)
def deform_conv2d(
    x: Operand,
    weight: Operand,
    offset: Operand,
    mask: Operand,
    bias: Operand,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Operand:
    require_floats(x)
    require_one_dtype(x, weight, offset, mask if use_mask else None)
    message = f"weights {weight} and {offset_groups} group(s) of offsets do not suit the input {x}"
    if first_spatial_dim(x, 2) != 2 or weight.rank != 4 or offset_groups < 1:
        raise ArgumentError(message)
    (batch, channels, *lengths), (rows, columns) = x.sizes, weight.sizes[2:]
    require_equal(channels % offset_groups, 0, message)
    windows = make_windows(
        2, (rows, columns), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    )
    height, width = (window.count(n) for window, n in zip(windows, lengths, strict=True))
    # Each group of channels is an image of its own, and the taps lie above each other.
    images, taps = batch * offset_groups, rows * columns
    require_sizes(offset, (batch, offset_groups * taps * 2, height, width))
    shifts = offset.to(widened(x.dtype)).reshape(images, 1, rows, columns, 2, height, width)

    def coordinate(dim: int, stride: int, padding: int, dilation: int) -> Operand:
        shift = shifts.select(4, dim)
        regular = IndexValue(shift.sizes, lambda i: i[4 + dim] * stride + i[2 + dim] * dilation)
        finite = clamp(add(add(regular, -padding), shift), -2, lengths[dim] + 1)
        return finite.reshape(images, 1, taps * height, width)

    places = [
        coordinate(0, stride_h, pad_h, dilation_h),
        coordinate(1, stride_w, pad_w, dilation_w),
    ]
    samples = sample(
        x.reshape(images, channels // offset_groups, *lengths), places, padding_mode=ZEROS
    )
    if use_mask:
        require_sizes(mask, (batch, offset_groups * taps, height, width))
        samples = mul(samples, mask.reshape(*places[0].sizes))
    stacked = samples.reshape(batch, channels, taps, height, width)
    filters = weight.reshape(*weight.sizes[:2], taps, 1, 1)
    return conv(stacked, filters, bias, groups=groups).select(2, 0)
