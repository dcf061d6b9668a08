"""XNNPACK's nodes that only move elements. Codes stay codes in them."""

from functools import partial

from wgvk.errors import FileError
from wgvk.pte.xnnpack import schema
from wgvk.pte.xnnpack.registry import translates
from wgvk.pte.xnnpack.tensors import NHWC, Tensor, arranged, as_floats, plain
from wgvk.pte.xnnpack.values import Values


@translates("StaticTranspose")
def transpose(values: Values, node: schema.Transpose) -> Tensor:
    return values.get(node.input).transposed(node.dims)


@translates("StaticReshape")
def reshape(values: Values, node: schema.Reshape) -> Tensor:
    """A size of 0 is whatever is left."""
    x, sizes = values.get(node.input, True), [size or -1 for size in node.sizes]
    return plain(values.call("aten.view", arranged(values.call, x), sizes), x.affine)


@translates("StaticSlice")
def slice_(values: Values, node: schema.Slice) -> Tensor:
    """Dims that are taken whole may be dynamic, and the others cannot be."""
    x, declared = values.get(node.input), values.entry(node.input).sizes
    _require_one_per_dim(x, node.starts, node.sizes, declared)
    value = x.value
    for dim, start, size, whole in zip(x.order, node.starts, node.sizes, declared, strict=True):
        if start or size not in (0, whole):
            values.calls.dims.require_zero(value.sizes[dim] - whole)
            end = start + size if size else None
            value = values.call("aten.slice.Tensor", value, dim, start, end)
    return x._replace(value=value)


@translates("StaticConstantPad")
def pad(values: Values, node: schema.Pad) -> Tensor:
    x = as_floats(values.call, values.get(node.input))
    _require_one_per_dim(x, node.before, node.after)
    last_first = sorted(zip(x.order, node.before, node.after, strict=True), reverse=True)
    widths = [width for _, *pair in last_first for width in pair]
    return Tensor(values.call("aten.constant_pad_nd", x.value, widths, node.fill), x.order)


def _concatenate(count: int, values: Values, node: schema.Concatenation) -> Tensor:
    numbers = (node.first, node.second, node.third, node.fourth, node.fifth)[:count]
    parts = [values.get(number) for number in numbers]
    if len({part.affine for part in parts}) > 1:
        parts = [as_floats(values.call, part) for part in parts]
    tensors, order = values.together(parts)
    first = Tensor(tensors[0], order, parts[0].affine)
    return first._replace(value=values.call("aten.cat", tensors, first.dim(node.dim)))


for _count in range(2, 6):
    translates(f"Concatenate{_count}")(partial(_concatenate, _count))


@translates("DepthToSpace2d")
def depth_to_space(values: Values, node: schema.DepthToSpace) -> Tensor:
    """Unlike in `pixel_shuffle`, the channels of one output pixel lie together in the input."""
    x, block, call = values.get(node.input), node.block_size, values.call
    image, channels = arranged(call, x, NHWC), values.entry(node.output).sizes[-1]
    batch, depth, height, width = image.sizes
    values.calls.dims.require_zero(depth - block * block * channels)
    blocks = call("aten.view", image, (batch, block, block, channels, height, width))
    pixels = call("aten.permute", blocks, (0, 3, 4, 1, 5, 2))
    sizes = batch, channels, height * block, width * block
    return Tensor(call("aten.view", pixels, sizes), NHWC, x.affine)


def _require_one_per_dim(x: Tensor, *lists: list[int] | tuple[int, ...]) -> None:
    if any(len(numbers) != len(x.order) for numbers in lists):
        raise FileError(f"it is damaged: an XNNPACK node has no number for each dim of {x.value}")
