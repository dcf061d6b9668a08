"""XNNPACK's matrix products and convolutions, with float or quantized operands."""

from collections.abc import Callable
from functools import partial

from wgvk.compiler.program import Value
from wgvk.errors import FileError
from wgvk.layout.dtypes import ScalarType
from wgvk.pte.xnnpack import schema
from wgvk.pte.xnnpack.images import even_padding, padded
from wgvk.pte.xnnpack.registry import translates
from wgvk.pte.xnnpack.tensors import NHWC, Order, Tensor, arranged, as_floats, plain
from wgvk.pte.xnnpack.values import Values

_TRANSPOSED_WEIGHT = 0x1
_CHANNELS_LAST_WEIGHT: Order = (1, 2, 3, 0)  # [1, height, width, outputs]


def _layer(
    values: Values,
    node: schema.FullyConnected | schema.Convolution,
    weight_order: Order,
    apply: Callable[[Value, Value, Value | None], Value],
) -> Value:
    """`apply(x, weight, bias)`, with the weight's dims in ATen's order.

    Static int8 layers multiply the codes and scale the sums, which so are exact up to 2^24.
    """
    call, calls = values.call, values.calls
    x, entry = values.get(node.input), values.entry(node.weight)
    scale = None
    if x.affine and entry.is_packed and not isinstance(entry.quantization, schema.PerGroup):
        scale, x = x.affine.scale, x._replace(affine=x.affine._replace(scale=1))
    is_image = len(weight_order) == 4
    floats = arranged(call, as_floats(call, x), NHWC if is_image else None)
    if entry.is_packed:
        held = entry.weights(weight_order.index(0), floats.dtype, is_scaled=scale is None)
    else:
        held = values.get(node.weight)
    weight = calls.converted(arranged(call, as_floats(call, held), weight_order), floats.dtype)
    bias = None
    if node.bias != schema.NO_VALUE:
        bias = calls.converted(values.floats(node.bias), floats.dtype)
    if scale is None:
        return apply(floats, weight, bias)

    sizes = (int(weight.sizes[0]), 1, 1) if is_image else (int(weight.sizes[0]),)
    scales = (entry.scales(sizes[0], 1) * scale).reshape(sizes)
    y = call(
        "aten.mul.Tensor", apply(floats, weight, None), calls.constant(scales, ScalarType.Float)
    )
    result: Value = (
        y if bias is None else call("aten.add.Tensor", y, call("aten.view", bias, sizes))
    )
    return result


@translates("FullyConnected", _TRANSPOSED_WEIGHT)
def fully_connected(values: Values, node: schema.FullyConnected) -> Tensor:
    order = (1, 0) if node.flags else (0, 1)
    return plain(_layer(values, node, order, partial(values.call, "aten.linear")))


def _convolution(weight_order: Order, values: Values, node: schema.Convolution) -> Tensor:
    def apply(x: Value, weight: Value, bias: Value | None) -> Value:
        x, padding = padded(values.call, x, node, 0)
        return _convolve(values, node, x, weight, bias, padding, False)

    return Tensor(_layer(values, node, weight_order, apply), NHWC)


translates("Conv2d")(partial(_convolution, NHWC))
translates("DepthwiseConv2d")(partial(_convolution, _CHANNELS_LAST_WEIGHT))


@translates("ConvTranspose2d")
def transposed_convolution(values: Values, node: schema.Convolution) -> Tensor:
    """XNNPACK's weight has all groups' outputs along its first dim, and ATen's their inputs."""

    def apply(x: Value, weight: Value, bias: Value | None) -> Value:
        (outputs, inputs, *window), groups, call = weight.sizes, node.groups, values.call
        if not groups:
            raise FileError("it is damaged: a convolution has no groups")
        weight = call("aten.view", weight, (groups, outputs // groups, inputs, *window))
        weight = call("aten.transpose.int", weight, 1, 2)
        weight = call("aten.view", weight, (groups * inputs, outputs // groups, *window))
        return _convolve(values, node, x, weight, bias, even_padding(node), True)

    return Tensor(_layer(values, node, NHWC, apply), NHWC)


def _convolve(
    values: Values,
    node: schema.Convolution,
    x: Value,
    weight: Value,
    bias: Value | None,
    padding: tuple[int, int],
    transposed: bool,
) -> Value:
    windows = (node.stride_y, node.stride_x), padding, (node.dilation_y, node.dilation_x)
    options = transposed, (node.extra_y, node.extra_x), node.groups
    y: Value = values.call("aten.convolution", x, weight, bias, *windows, *options)
    return y


@translates("BatchMatrixMultiply")
def batch_matrix_multiply(values: Values, node: schema.Binary) -> Tensor:
    return plain(values.call("aten.matmul", values.floats(node.input), values.floats(node.other)))


@translates("ScaledDotProductAttention")
def attention(values: Values, node: schema.Attention) -> Tensor:
    """The scale is per feature of the query. Keys and values without a dim of heads serve all."""
    numbers, call = (node.query, node.key, node.value, node.scale, node.mask), values.call
    query, key, value, scale, mask = map(values.floats, numbers)
    if len(key.sizes) < len(query.sizes):
        key, value = (call("aten.unsqueeze", x, -3) for x in (key, value))
    query = call("aten.mul.Tensor", query, values.calls.converted(scale, query.dtype))
    return plain(call("wgvk.attention", query, key, value, mask, 1.0))
