"""Warping of images by an optical flow, as in frame interpolation."""

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.ops.images.sampling import sample
from wgvk.ops.indexing import ramp
from wgvk.ops.pointwise import add
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.registry import Call, Tensor, composite, operator
from wgvk.ops.views import require_sizes


@operator("et_vk.warp")
def warp(x: Operand, flow: Operand) -> Operand:
    """Bilinear samples of `x` at each pixel plus its flow (x, y), with border padding."""
    require_floats(x, flow)
    if x.rank != 4:
        raise ArgumentError(f"needs images [batch, channels, height, width], not {x}")
    require_sizes(flow, (x.sizes[0], 2, *x.sizes[2:]))
    across, down = (flow.narrow(1, at, 1).to(widened(x.dtype)) for at in (0, 1))
    return sample(x, [add(y, ramp(y.sizes, dim)) for dim, y in ((2, down), (3, across))])


@composite("et_vk.warp_blend")
def warp_blend(call: Call, first: Tensor, second: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """Two warped images, mixed by `sigmoid(mask)` and clamped to [0, 1].

    `flow` has two channels for each image. It and `mask` may have fewer pixels than the images.
    """
    if any(len(x.sizes) != 4 for x in (first, second, flow, mask)):
        raise ArgumentError("needs four tensors [batch, channels, height, width]")
    pixels = first.sizes[2:]
    if flow.sizes[2:] != pixels:
        stretches = [
            call("aten.div.Tensor", call("aten.full", (1, 1, 1), new, flow.dtype), old)
            for new, old in zip(pixels, flow.sizes[2:], strict=True)
        ]
        flow, mask = (
            call("aten.upsample_bilinear2d.vec", x, pixels, False, None) for x in (flow, mask)
        )
        flow = call("aten.mul.Tensor", flow, call("aten.cat", stretches[::-1] * 2))
    flows = call("aten.split_with_sizes", flow, (2, 2), 1)
    a, b = (call("et_vk.warp", *pair) for pair in zip((first, second), flows, strict=True))
    share = call("aten.mul.Tensor", call("aten.sub.Tensor", a, b), call("aten.sigmoid", mask))
    return call("aten.clamp", call("aten.add.Tensor", b, share), 0.0, 1.0)
