"""The gradients of resizing, one dim at a time.

The places that the pixels were taken from never decrease, so each input's shares are a segment.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from wgvk.codegen.operands import Fill, Operand
from wgvk.layout.symbolic import Size
from wgvk.ops.images.coordinates import Axis, make_axes
from wgvk.ops.images.filters import Filter
from wgvk.ops.images.resampling import modes, repeat_count, source_places, to_index
from wgvk.ops.images.spatial import as_kernel
from wgvk.ops.indexing import along, ramp
from wgvk.ops.kernels.segments import segment_totals
from wgvk.ops.pointwise import add, mul
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.reduction import sum_
from wgvk.ops.registry import operator
from wgvk.ops.sort import count_below
from wgvk.ops.views import require_sizes

Adjoint = Callable[[Operand, int, Axis], Operand]


def _nearest(shift: float, grad: Operand, dim: int, axis: Axis) -> Operand:
    if not shift:  # unlike the forward kernel, PyTorch's takes these shortcuts at every size
        axis = axis.ignoring_scale(axis.grows_by(1) + axis.grows_by(2))
    if repeats := repeat_count(axis, shift, grad.dtype):
        sizes = (*grad.sizes[:dim], axis.length, repeats, *grad.sizes[dim + 1 :])
        return sum_(grad.reshape(*sizes), [dim + 1])
    return _add_at(_settled(axis.scaled(grad.dtype, shift)), grad, dim, axis.length)


def _interpolated(kernel: Filter, grad: Operand, dim: int, axis: Axis) -> Operand:
    places = source_places(kernel, axis, grad.dtype)
    totals = (
        _add_at(place, mul(grad, along(weight, dim, grad.rank)), dim, axis.length)
        for place, weight in kernel.neighbours(_settled(places))
    )
    return reduce(add, totals)


def _settled(places: Operand) -> Operand:
    """Computed once, since two kernels might round a place to either side of a whole number."""
    return as_kernel(places.sizes, places.dtype, None, lambda _: places)


def _add_at(places: Operand, shares: Operand, dim: int, length: Size) -> Operand:
    keys = to_index(places, length)
    edges = count_below(keys, 0, ramp([length + 1], 0))
    return segment_totals(shares, dim, "sum", *(along(x, dim, shares.rank) for x in (keys, edges)))


def _register(name: str, rank: int, adjoint: Adjoint, aligns: bool) -> None:
    """Only filters have the parameter `align_corners`."""

    def backward(
        grad: Operand,
        output_size: Sequence[Size],
        input_size: Sequence[Size],
        align_corners: bool,
        *scales: float | None,
    ) -> Operand:
        require_floats(grad)
        scales += (None,) * (rank - len(scales))
        axes = make_axes(Fill(input_size, grad.dtype, 0), rank, output_size, scales, align_corners)
        require_sizes(grad, (*input_size[:2], *output_size))
        total = grad.to(widened(grad.dtype))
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
