"""XNNPACK's pooling and resizing nodes, on NHWC images."""

import math

from wgvk.compiler.program import Value
from wgvk.errors import FileError, UnsupportedError
from wgvk.ops.registry import Call
from wgvk.pte.xnnpack import schema
from wgvk.pte.xnnpack.registry import KEEP_DIMS, translates
from wgvk.pte.xnnpack.tensors import NHWC, Tensor
from wgvk.pte.xnnpack.values import Values

_ALIGN_CORNERS = 0x8


def padded(
    call: Call, x: Value, node: schema.Padded, fill: float, is_own: bool = False
) -> tuple[Value, tuple[int, int]]:
    """Splits a node's padding into a view of `x` and what is equal on both sides, as ATen's is.

    With `is_own`, all of it goes into the view.
    """
    rows, columns = (0, 0) if is_own else (min(node.top, node.bottom), min(node.left, node.right))
    rest = node.left - columns, node.right - columns, node.top - rows, node.bottom - rows
    return call("aten.constant_pad_nd", x, rest, fill) if any(rest) else x, (rows, columns)


def even_padding(node: schema.Padded) -> tuple[int, int]:
    """For the nodes in which a view cannot stand for padding. No exporter pads those unevenly."""
    if (node.top, node.left) != (node.bottom, node.right):
        raise UnsupportedError("an XNNPACK average or transposed convolution is padded unevenly")
    return node.top, node.left


@translates("MaxPooling2d", KEEP_DIMS)
def max_pool(values: Values, node: schema.Pooling) -> Tensor:
    x, padding = padded(values.call, values.floats(node.input, NHWC), node, -math.inf)
    size, stride = (node.height, node.width), (node.stride_y, node.stride_x)
    dilation = node.dilation_y, node.dilation_x
    return Tensor(values.call("aten.max_pool2d", x, size, stride, padding, dilation), NHWC)


@translates("AvgPooling2d", KEEP_DIMS)
def average_pool(values: Values, node: schema.Pooling) -> Tensor:
    """The padding does not count."""
    windows = (node.height, node.width), (node.stride_y, node.stride_x), even_padding(node)
    x = values.floats(node.input, NHWC)
    return Tensor(values.call("aten.avg_pool2d", x, *windows, False, False), NHWC)


@translates("ArgMaxPooling2d")
def argmax_pool(values: Values, node: schema.ArgMaxPooling) -> Tensor:
    """The windows tile the image. An index counts down each column of its window in turn."""
    call, size = values.call, (node.height, node.width)
    if 0 in size:
        raise FileError("it is damaged: an XNNPACK node has an empty window")
    x, _ = padded(call, values.floats(node.input, NHWC), node, -math.inf, is_own=True)
    batch, channels, height, width = x.sizes
    rows, columns = height // node.height, width // node.width
    x = call("aten.slice.Tensor", x, 2, 0, rows * node.height)
    x = call("aten.slice.Tensor", x, 3, 0, columns * node.width)
    x = call("aten.view", x, (batch, channels, rows, node.height, columns, node.width))
    x = call("aten.permute", x, (0, 1, 2, 4, 5, 3))
    x = call("aten.view", x, (batch, channels, rows, columns, math.prod(size)))
    largest, indices = call("aten.max.dim", x, -1)
    values.current[node.indices] = Tensor(indices, NHWC)  # the exporter declares them as floats
    return Tensor(largest, NHWC)


@translates("StaticResizeBilinear2D", _ALIGN_CORNERS)
def resize(values: Values, node: schema.Resize) -> Tensor:
    x, size = values.floats(node.input, NHWC), (node.height, node.width)
    return Tensor(
        values.call("aten.upsample_bilinear2d.vec", x, size, bool(node.flags), None), NHWC
    )
