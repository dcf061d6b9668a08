"""ExecuTorch's names for a few ATen calls in a row."""

import math

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.ops.pointwise import add, mul
from wgvk.ops.registry import Call, Tensor, composite, operator

_LARGEST_FLOAT = 3.4028234663852886e38


def clamped(call: Call, x: Tensor, low: float | None, high: float | None) -> Tensor:
    """`aten.clamp`, where the largest float stands for no limit."""
    low, high = (None if n is None or abs(n) >= _LARGEST_FLOAT else n for n in (low, high))
    return x if low is None and high is None else call("aten.clamp", x, low, high)


@composite("et_vk.conv_with_clamp")
def conv_with_clamp(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_min: float | None = None,
    output_max: float | None = None,
) -> Tensor:
    geometry = stride, padding, dilation, transposed, output_padding, groups
    y = call("aten.convolution", x, weight, bias, *geometry)
    return clamped(call, y, output_min, output_max)


@composite("et_vk.rms_norm")
def rms_norm(call: Call, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return call("aten.rms_norm", x, x.sizes[-1:], weight, eps)


@composite("et_vk.sdpa")
def sdpa(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None, scale: float | None = None
) -> Tensor:
    if mask is not None and mask.dtype is ScalarType.Bool:
        mask = call("aten.where.self", mask, 0.0, -math.inf)
    return call(
        "wgvk.attention", q, k, v, mask, int(q.sizes[-1]) ** -0.5 if scale is None else scale
    )


@operator("et_vk.grid_priors")
def grid_priors(x: Operand, stride: Size, offset: float) -> Operand:
    """The centre (x, y) of each cell of a feature map, row by row."""
    height, width = x.sizes[-2:]
    cells = IndexValue(
        (height * width, 2), lambda i: (1 - i[1]) * (i[0] % width) + i[1] * (i[0] // width)
    )
    return mul(add(cells.to(ScalarType.Float), offset), stride).to(x.dtype)
