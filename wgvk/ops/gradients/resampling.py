"""The gradients of resizing and of replication padding, one dim at a time.

The places that the pixels were taken from never decrease, so each input's shares are a segment.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from wgvk.codegen.operands import Fill, IndexValue, Operand, replaced
from wgvk.layout.symbolic import Size
from wgvk.ops.images.coordinates import Axis, make_axes
from wgvk.ops.images.filters import CATMULL_ROM, LINEAR, Filter
from wgvk.ops.images.padding import clamped
from wgvk.ops.images.resampling import modes, repeat_count, source_places, to_index
from wgvk.ops.images.separable import Taps
from wgvk.ops.images.spatial import as_kernel, for_each_rank
from wgvk.ops.indexing import along, ramp
from wgvk.ops.kernels.segments import segment_totals
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import add, mul, where
from wgvk.ops.reduction import sum_
from wgvk.ops.registry import get_operator, operator
from wgvk.ops.scatter import index_add
from wgvk.ops.sort import count_below
from wgvk.ops.views import require_sizes

Adjoint = Callable[[Operand, int, Axis], Operand]


def _nearest(shift: float, grad: Operand, dim: int, axis: Axis) -> Operand:
    if not shift:  # unlike the forward kernel, PyTorch's takes these shortcuts at every size
        axis = axis.ignoring_scale(axis.grows_by(1) + axis.grows_by(2))
    if repeats := repeat_count(axis, shift, grad.dtype):
        sizes = (*grad.sizes[:dim], axis.length, repeats, *grad.sizes[dim + 1 :])
        return sum_(grad.reshape(*sizes), [dim + 1])
    return _add_at(settled(axis.scaled(grad.dtype, shift)), grad, dim, axis.length)


def _interpolated(kernel: Filter, grad: Operand, dim: int, axis: Axis) -> Operand:
    places = source_places(kernel, axis, grad.dtype)
    totals = (
        _add_at(place, mul(grad, along(weight, dim, grad.rank)), dim, axis.length)
        for place, weight in kernel.neighbours(settled(places))
    )
    return reduce(add, totals)


def settled(places: Operand) -> Operand:
    """Computed once, since two kernels might round a place to either side of a whole number."""
    return as_kernel(places.sizes, places.dtype, None, lambda _: places)


def _add_at(places: Operand, shares: Operand, dim: int, length: Size) -> Operand:
    keys = to_index(places, length)
    edges = count_below(keys, 0, ramp([length + 1], 0))
    return segment_totals(shares, dim, "sum", *(along(x, dim, shares.rank) for x in (keys, edges)))


def _antialiased(kernel: Filter, grad: Operand, dim: int, axis: Axis) -> Operand:
    if axis.pixels == axis.length:
        return grad
    windows = Taps(kernel, axis.ignoring_scale(axis.grows_by(1)), antialias=True)
    weights = settled(windows.weights(windows.rounded_distances(grad.dtype)))
    places = IndexValue(windows.sizes, lambda index: clamped(windows.place(index), axis.length))
    count, sizes = places.numel, replaced(grad.sizes, dim, places.numel)
    repeated = grad.view(sizes, lambda index: replaced(index, dim, index[dim] // windows.taps))
    weights, is_used = (along(x, dim, grad.rank) for x in (weights, windows.is_used()))
    zeros = Fill(replaced(grad.sizes, dim, axis.length), grad.dtype, 0)
    return index_add(zeros, dim, places.reshape(count), where(is_used, mul(repeated, weights), 0))


@for_each_rank("aten.replication_pad{}d_backward")
def replication_pad_backward(
    rank: int, grad: Operand, x: Operand, padding: Sequence[Size]
) -> Operand:
    require_sizes(grad, get_operator(f"aten.replication_pad{rank}d")(x, padding).sizes)
    total = wide(grad)
    for dim, before in zip(reversed(range(x.rank)), padding[::2], strict=False):
        total = _add_at(ramp([grad.sizes[dim]], 0, -before), total, dim, x.sizes[dim])
    return total.to(x.dtype)


def _register(name: str, rank: int, adjoint: Adjoint, aligns: bool) -> None:
    """Only filters have the parameter `align_corners`."""

    def backward(
        grad: Operand,
        output_size: Sequence[Size],
        input_size: Sequence[Size],
        align_corners: bool,
        *scales: float | None,
    ) -> Operand:
        scales += (None,) * (rank - len(scales))
        axes = make_axes(Fill(input_size, grad.dtype, 0), rank, output_size, scales, align_corners)
        require_sizes(grad, (*input_size[:2], *output_size))
        total = wide(grad)
        for dim, axis in enumerate(axes, 2):
            total = adjoint(total, dim, axis)
        return total.to(grad.dtype)

    def nearest_backward(
        grad: Operand,
        output_size: Sequence[Size],
        input_size: Sequence[Size],
        *scales: float | None,
    ) -> Operand:
        return backward(grad, output_size, input_size, False, *scales)

    operator(f"aten.{name}_backward")(backward if aligns else nearest_backward)


for _name, _rank, _mode in modes():
    if isinstance(_mode, Filter):
        _register(_name, _rank, partial(_interpolated, _mode), True)
    else:
        _register(_name, _rank, partial(_nearest, _mode), False)
_register("_upsample_bilinear2d_aa", 2, partial(_antialiased, LINEAR), True)
_register("_upsample_bicubic2d_aa", 2, partial(_antialiased, CATMULL_ROM), True)
