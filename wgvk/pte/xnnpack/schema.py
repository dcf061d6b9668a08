"""The tables of an XNNPACK delegate, as far as wgvk reads them."""

from typing import Any

from wgvk.errors import FileError
from wgvk.pte.schema import Bytes
from wgvk.pte.tables import Field, Table, child, children, number, numbers, text, union

NO_VALUE = 2**32 - 1


def _uints(count: int, first: int = 0) -> list[Field[Any]]:
    return [number(slot, "I") for slot in range(first, first + count)]


class PerChannel(Table):
    scales, channel_dim, scales_index = numbers(0, "f4"), number(1, "i"), number(2, "I")


class PerTensor(Table):
    scale, zero_point = number(0, "f"), number(1, "i")


class PerToken(Table):
    token_rank = number(0, "i")  # how many of the last dims share a scale


class PerGroup(Table):
    scales, channel_dim, group_size = numbers(0, "f4"), number(1, "i"), number(2, "i")
    scales_index = number(4, "I")


class Tensor(Table):
    """The sizes of a dynamic one are only those of the exporter's example."""

    datatype, sizes = number(0, "h"), numbers(2, "u4")
    constant, argument, flags, id = _uints(4, first=3)


class QuantizedTensor(Table):
    tensor, quantization = child(0, Tensor), union(1, PerChannel, PerTensor, PerToken, PerGroup)


class XValue(Table):
    content = union(0, Tensor, QuantizedTensor)


class Unary(Table):
    input, output, flags = _uints(3)


class Binary(Table):
    input, other, output, flags = _uints(4)


class Activation(Table):
    parameter = number(0, "f")
    input, output, flags = _uints(3, first=1)


class FullyConnected(Table):
    input, weight, bias, output, flags = _uints(5)


class Padded(Table):
    top, right, bottom, left = _uints(4)


class Convolution(Padded):
    stride_y, stride_x, dilation_y, dilation_x = _uints(4, first=6)
    groups, extra_y, extra_x, input, weight, bias, output, flags = _uints(8, first=12)


class Pooling(Padded):
    height, width, stride_y, stride_x, dilation_y, dilation_x = _uints(6, first=4)
    input, output, flags = _uints(3, first=10)


class ArgMaxPooling(Padded):
    height, width, input, output, indices, flags = _uints(6, first=4)


class Resize(Table):
    height, width, input, output, flags = _uints(5)


class DepthToSpace(Table):
    block_size, input, output, flags = _uints(4)


class Reduction(Table):
    dims = numbers(0, "u4")
    input, output, flags = _uints(3, first=1)


class Transpose(Table):
    dims = numbers(1, "u4")
    input, output, flags = _uints(3, first=2)


class Reshape(Table):
    sizes = numbers(1, "u4")
    input, output, flags = _uints(3, first=2)


class Slice(Table):
    starts, sizes = numbers(1, "u4"), numbers(2, "u4")
    input, output, flags = _uints(3, first=3)


class Pad(Table):
    before, after, fill = numbers(0, "u4"), numbers(1, "u4"), number(2, "f")
    input, output, flags = _uints(3, first=3)


class Concatenation(Table):
    dim, first, second, third, fourth, output, flags, fifth = _uints(8)


class Attention(Table):
    query, key, value, scale, mask, output, flags = _uints(7)


# In the order of their tags, which count from 1.
NODE_KINDS: dict[str, type[Table]] = {
    "Add": Binary,
    "FullyConnected": FullyConnected,
    "Softmax": Unary,
    "Sigmoid": Unary,
    "StaticTranspose": Transpose,
    "Clamp": Unary,
    "Conv2d": Convolution,
    "Div": Binary,
    "StaticResizeBilinear2D": Resize,
    "StaticConstantPad": Pad,
    "AvgPooling2d": Pooling,
    "Minimum": Binary,
    "DepthwiseConv2d": Convolution,
    "MaxPooling2d": Pooling,
    "Multiply": Binary,
    "Subtract": Binary,
    "Floor": Unary,
    "Convert": Unary,
    "GlobalAvgPooling2d": Unary,
    "StaticReshape": Reshape,
    "ArgMaxPooling2d": ArgMaxPooling,
    "SquareRoot": Unary,
    "Ceiling": Unary,
    "Hardswish": Unary,
    "LeakyReLU": Activation,
    "Maximum": Binary,
    "Negate": Unary,
    "Square": Unary,
    "ELU": Activation,
    "Abs": Unary,
    "PReLU": Binary,
    "Concatenate2": Concatenation,
    "Concatenate3": Concatenation,
    "Concatenate4": Concatenation,
    "StaticSlice": Slice,
    "ScaledDotProductAttention": Attention,
    "BatchMatrixMultiply": Binary,
    "Concatenate5": Concatenation,
    "ConvTranspose2d": Convolution,
    "ReciprocalSquareRoot": Unary,
    "Log": Unary,
    "Gelu": Unary,
    "Tanh": Unary,
    "Exp": Unary,
    "Sin": Unary,
    "Copy": Unary,
    "Cos": Unary,
    "ApproxGelu": Unary,
    "DepthToSpace2d": DepthToSpace,
    "StaticMean": Reduction,
}
_NAMES = dict(enumerate(NODE_KINDS, 1))


class Limits(Table):
    low, high = number(0, "f"), number(1, "f")


class Node(Table):
    tag, limits = number(0, "B"), child(3, Limits)
    fields: Field[Any] = union(0, *NODE_KINDS.values())

    @property
    def kind(self) -> str:
        return _NAMES.get(self.tag, f"number {self.tag}")


class ConstantData(Table):
    offset, size, key = number(0, "Q"), number(1, "Q"), text(2)


class Graph(Table):
    version, nodes, values = text(0), children(1, Node), children(2, XValue)
    inline_constants, constants = children(6, Bytes), children(8, ConstantData)


def described(value: XValue) -> tuple[Tensor, Table | None]:
    """A value's tensor, and how it is quantized."""
    content = value.content
    if isinstance(content, Tensor):
        return content, None
    if not isinstance(content, QuantizedTensor) or content.tensor is None:
        raise FileError("it is damaged: a quantized value of an XNNPACK delegate has no tensor")
    return content.tensor, content.quantization
