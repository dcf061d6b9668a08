"""ExecuTorch's names for a few ATen calls in a row."""

import math

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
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


def activated(call: Call, x: Tensor, activation: str, a: float = 0.0, b: float = 0.0) -> Tensor:
    """The activation that a layer names. `a` and `b` are a clamp's limits, or `a` is a slope."""
    if activation == "relu":
        return call("aten.relu", x)
    if activation == "clamp":
        return clamped(call, x, a, b)
    if activation == "leaky_relu":
        return call("aten.leaky_relu", x, a)
    if activation != "none":
        raise ArgumentError(f"there is no activation {activation!r}")
    return x


@composite("et_vk.conv2d.with_epilogue")
def conv2d_with_epilogue(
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
    residual: Tensor = None,
    residual_scale: Tensor = None,
    residual_op: str = "add",
    alpha: float = 1,
    activation: str = "none",
    activation_a: float = 0.0,
    activation_b: float = 0.0,
) -> Tensor:
    """`activation(residual_op(convolution, residual * residual_scale))`."""
    geometry = stride, padding, dilation, transposed, output_padding, groups
    y = call("aten.convolution", x, weight, bias, *geometry)
    if residual is not None:
        if residual_op not in ("add", "sub", "mul"):
            raise ArgumentError(f"there is no residual operation {residual_op!r}")
        if residual_scale is not None:
            residual = call("aten.mul.Tensor", residual, residual_scale)
        y = call(f"aten.{residual_op}.Tensor", y, residual, *[alpha] * (residual_op != "mul"))
    return activated(call, y, activation, activation_a, activation_b)


@composite("et_vk.swiglu")
def swiglu(call: Call, gate: Tensor, up: Tensor) -> Tensor:
    return call("aten.mul.Tensor", call("aten.silu", gate), up)


@composite("et_vk.rms_norm")
def rms_norm(call: Call, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return call("aten.rms_norm", x, x.sizes[-1:], weight, eps)


@composite("et_vk.sdpa")
def sdpa(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None, scale: float | None = None
) -> Tensor:
    if mask is not None and mask.dtype is ScalarType.Bool:
        mask = call("aten.where.self", mask, 0.0, -math.inf)
    scale = int(q.sizes[-1]) ** -0.5 if scale is None else scale
    return call("wgvk.attention", q, k, v, mask, scale, zero_if_masked=True)


@operator("et_vk.grid_priors", "et_vk.grid_priors_out")
def grid_priors(x: Operand, stride: Size, offset: float) -> Operand:
    """The centre (x, y) of each cell of a feature map, row by row."""
    height, width = x.sizes[-2:]
    cells = IndexValue(
        (height * width, 2), lambda i: (1 - i[1]) * (i[0] % width) + i[1] * (i[0] // width)
    )
    return mul(add(cells.to(ScalarType.Float), offset), stride).to(x.dtype)


@composite("preprocess.tile_crop")
def tile_crop(call: Call, image: Tensor, tile_size: int) -> Tensor:
    """The square tiles of an image [channels, height, width], row by row."""
    if len(image.sizes) != 3 or tile_size < 1:
        raise ArgumentError(f"cannot cut {image} into tiles of size {tile_size}")
    channels, rows, columns = image.sizes[0], *(size // tile_size for size in image.sizes[1:])
    cut = call("aten.view", image, (channels, rows, tile_size, columns, tile_size))
    tiles = call("aten.permute", cut, (1, 3, 0, 2, 4))
    return call("aten.view", tiles, (rows * columns, channels, tile_size, tile_size))


@composite("executorch.allclose")
def allclose(
    call: Call,
    x: Tensor,
    other: Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
    dummy_param: bool = False,
) -> Tensor:
    """`torch.allclose`, as a tensor of one element."""
    close = call("aten.eq.Tensor", x, other)
    if x.dtype.is_floating_point:
        gap = call("aten.abs", call("aten.sub.Tensor", x, other))
        limit = call("aten.add.Tensor", atol, call("aten.abs", other), rtol)
        near = call(
            "aten.logical_and", call("aten.isfinite", gap), call("aten.le.Tensor", gap, limit)
        )
        close = call("aten.logical_or", close, near)
        if equal_nan:
            both = call("aten.logical_and", call("aten.isnan", x), call("aten.isnan", other))
            close = call("aten.logical_or", close, both)
    return call("aten.view", call("aten.all", close), (1,))
