"""ExecuTorch's layers on int8 activations. A value is `(code - zero) * scale`.

The float kernels multiply the codes, and the scales come last. So sums are exact up to 2^24, and
the `sums` of the weights, with which integer kernels take out the zero point, are not needed.
"""

from collections.abc import Sequence

from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, product
from wgvk.ops.executorch.fused import activated
from wgvk.ops.quantized.codes import dequantized
from wgvk.ops.quantized.weight_only import linear_q4gsw, unpadded
from wgvk.ops.registry import Call, Tensor, composite

Char, Float = ScalarType.Char, ScalarType.Float


def to_int8(call: Call, x: Tensor, scale: float, zero: int, activation: str = "none") -> Tensor:
    if activation not in ("none", "relu"):
        raise ArgumentError(f"there is no activation {activation!r}")
    x = activated(call, x, activation)
    return call("quantized_decomposed.quantize_per_tensor", x, scale, zero, -128, 127, Char)


def _levels(call: Call, x: Tensor, scale: float, zero: int) -> Tensor:
    """`code - zero` as floats, for codes or for floats that are yet to be quantized."""
    codes = to_int8(call, x, scale, zero) if x.dtype.is_floating_point else x
    return dequantized(call, codes, 1, zero)


def _weight_levels(call: Call, codes: Tensor, n: Size, k: Size) -> Tensor:
    return call("wgvk.dequantize", unpadded(call, codes, n, k), None, None, 1)


def _rescaled(
    call: Call, sums: Tensor, x_scale: float, scales: Tensor, bias: Tensor, dim: int
) -> Tensor:
    """The values for sums of products of codes, whose channels are along `dim`, from the end."""
    n = sums.sizes[dim]

    def per_channel(vector: Tensor) -> Tensor:
        vector = call("aten._to_copy", unpadded(call, vector, n), Float)
        return call("aten.view", vector, (n, *[1] * (-1 - dim)))

    y = call("aten.mul.Tensor", sums, call("aten.mul.Tensor", per_channel(scales), x_scale))
    return y if bias is None else call("aten.add.Tensor", y, per_channel(bias))


@composite("et_vk.linear_q8ta_q8csw")
def linear_q8ta_q8csw(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    bias: Tensor = None,
) -> Tensor:
    """The result is float32. Some exporters give `x` as floats, and others as codes."""
    weight = _weight_levels(call, weight, weight.sizes[0], x.sizes[-1])
    y = call("aten.linear", _levels(call, x, x_scale, x_zero), weight)
    return _rescaled(call, y, x_scale, scales, bias, -1)


@composite("et_vk.q8ta_linear", "et_vk.q8ta_linear_gemv")
def q8ta_linear(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    out_scale: float,
    out_zero: int,
    bias: Tensor = None,
    activation: str = "none",
) -> Tensor:
    y = linear_q8ta_q8csw(call, x, x_scale, x_zero, weight, sums, scales, bias)
    return to_int8(call, y, out_scale, out_zero, activation)


@composite("et_vk.linear_dq8ca_q4gsw")
def linear_dq8ca_q4gsw(
    call: Call,
    x: Tensor,
    x_scales: Tensor,
    x_zeros: Tensor,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    group_size: int,
    bias: Tensor = None,
) -> Tensor:
    per_row = (*[1] * (len(x.sizes) - 1), x.sizes[-1]), x_scales, x_zeros, Char
    codes = call("torchao.quantize_affine", x, *per_row)
    x = call("torchao.dequantize_affine", codes, *per_row, output_dtype=x.dtype)
    return linear_q4gsw(call, x, weight, scales, group_size, bias)


def int8_convolution(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    bias: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Tensor:
    """The result is float32. With an `output_padding`, the convolution is transposed."""
    if len(x.sizes) != 4 or len(kernel_size) != 2 or groups < 1:
        raise ArgumentError(f"cannot convolve {x} in {groups} group(s) by {list(kernel_size)}")
    n, inputs = weight.sizes[0], x.sizes[1] // groups
    if len(weight.sizes) == 3:  # depthwise, with the channels last
        n, weight = groups, call("aten.t", call("aten.view", weight, (-1, weight.sizes[2])))
    weight = _weight_levels(call, weight, n, product(kernel_size) * inputs)
    weight = call("aten.view", weight, (groups, n // groups, *kernel_size, inputs))
    if transposed := output_padding is not None:
        order, channels = (0, 4, 1, 2, 3), (groups * inputs, n // groups)
        # PyTorch's weight has one group's outputs along its dim 1, so the groups share scales.
        scales = call("aten.repeat", unpadded(call, scales, n // groups), [groups])
    else:
        order, channels = (0, 1, 4, 2, 3), (n, inputs)
    weight = call("aten.view", call("aten.permute", weight, order), (*channels, *kernel_size))
    geometry = stride, padding, dilation, transposed, output_padding or (0,), groups
    y = call("aten.convolution", _levels(call, x, x_scale, x_zero), weight, None, *geometry)
    return _rescaled(call, y, x_scale, scales, bias, -3)


@composite("et_vk.q8ta_conv2d_transposed")
def q8ta_conv2d_transposed(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    out_scale: float,
    out_zero: int,
    bias: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str = "none",
) -> Tensor:
    geometry = kernel_size, stride, padding, dilation, groups, output_padding
    y = int8_convolution(call, x, x_scale, x_zero, weight, sums, scales, bias, *geometry)
    return to_int8(call, y, out_scale, out_zero, activation)


@composite("et_vk.q8ta_conv2d", "et_vk.q8ta_conv2d_pw", "et_vk.q8ta_conv2d_dw")
def q8ta_conv2d(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    weight: Tensor,
    sums: Tensor,
    scales: Tensor,
    out_scale: float,
    out_zero: int,
    bias: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str = "none",
) -> Tensor:
    geometry = kernel_size, stride, padding, dilation, groups
    y = int8_convolution(call, x, x_scale, x_zero, weight, sums, scales, bias, *geometry)
    return to_int8(call, y, out_scale, out_zero, activation)


@composite("et_vk.q8ta_add")
def q8ta_add(
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    out_scale: float,
    out_zero: int,
    alpha: float = 1,
) -> Tensor:
    a, b = dequantized(call, a, a_scale, a_zero), dequantized(call, b, b_scale, b_zero)
    return to_int8(call, call("aten.add.Tensor", a, b, alpha), out_scale, out_zero)


@composite("quantized_decomposed.add")
def add(
    call: Call,
    a: Tensor,
    a_scale: float,
    a_zero: int,
    a_min: int,
    a_max: int,
    b: Tensor,
    b_scale: float,
    b_zero: int,
    b_min: int,
    b_max: int,
    out_scale: float,
    out_zero: int,
    out_min: int,
    out_max: int,
) -> Tensor:
    """The result has codes of the dtype of `a`."""
    terms = dequantized(call, a, a_scale, a_zero), dequantized(call, b, b_scale, b_zero)
    out = out_scale, out_zero, out_min, out_max, a.dtype
    return call("quantized_decomposed.quantize_per_tensor", call("aten.add.Tensor", *terms), *out)


@composite("et_vk.q8ta_relu")
def q8ta_relu(
    call: Call, x: Tensor, x_scale: float, x_zero: int, out_scale: float, out_zero: int
) -> Tensor:
    return to_int8(call, dequantized(call, x, x_scale, x_zero), out_scale, out_zero, "relu")


@composite("et_vk.q8ta_pixel_shuffle", "et_vk.q8ta_pixel_shuffle.with_activation")
def q8ta_pixel_shuffle(
    call: Call,
    x: Tensor,
    x_scale: float,
    x_zero: int,
    inverse_out_scale: float,
    out_zero: int,
    factor: int,
    activation: str = "none",
) -> Tensor:
    y = call("aten.pixel_shuffle", dequantized(call, x, x_scale, x_zero), factor)
    return to_int8(call, call("aten.mul.Tensor", y, inverse_out_scale), 1, out_zero, activation)
