"""Resizing in any number of spatial dims: nearest, linear and cubic, and antialiased."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from wgvk.codegen.operands import Lookup, Operand, replaced
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, is_less, maximum
from wgvk.ops.images.coordinates import Axis, make_axes
from wgvk.ops.images.filters import CATMULL_ROM, CUBIC, LINEAR, Filter, blend
from wgvk.ops.images.separable import resize_separably
from wgvk.ops.images.spatial import as_kernel
from wgvk.ops.indexing import along, take
from wgvk.ops.pointwise import add
from wgvk.ops.promotion import pointwise, require_floats, widened
from wgvk.ops.registry import operator

Resize = Callable[[Operand, Sequence[Axis]], Operand]


def nearest(shift: float, x: Operand, axes: Sequence[Axis]) -> Operand:
    """Takes the pixel under each new one's corner, or with a `shift` of 0.5 under its centre."""
    if len(axes) == 2 and not shift:
        # For small images, PyTorch's CPU kernel has shortcuts that overlook the scale.
        is_small = is_less(axes[0].pixels + axes[1].pixels, 129)
        axes = [a.ignoring_scale(is_small * (a.grows_by(1) + a.grows_by(2))) for a in axes]
    dtype = ScalarType.Double if x.dtype is ScalarType.Double else ScalarType.Float
    for dim, axis in enumerate(axes, 2):
        x = _nearest_along(x, dim, axis, shift, dtype)
    return x


def _nearest_along(x: Operand, dim: int, axis: Axis, shift: float, dtype: ScalarType) -> Operand:
    if repeats := repeat_count(axis, shift, dtype):
        sizes = replaced(x.sizes, dim, axis.pixels)
        return x.view(sizes, lambda index: replaced(index, dim, index[dim] // repeats))
    places = to_index(axis.scaled(dtype, shift), axis.length)
    return take(x, dim, along(places, dim, x.rank))


def repeat_count(axis: Axis, shift: float, dtype: ScalarType) -> int | None:
    """How often each pixel is repeated, if PyTorch's rounding surely leaves that the same."""
    factor = axis.pixels // axis.length
    if axis.scale or not isinstance(factor, int) or axis.pixels != factor * axis.length:
        return None
    if factor.bit_count() == 1:
        return factor
    if not isinstance(axis.pixels, int):
        return None
    pixels = np.arange(axis.pixels)
    places = (pixels + shift).astype(dtype.numpy) * dtype.numpy.type(1 / factor)
    return factor if np.array_equal(np.floor(places), pixels // factor) else None


def interpolate(kernel: Filter, x: Operand, axes: Sequence[Axis]) -> Operand:
    """Weighs a fixed number of neighbours, all dims in one kernel."""
    if x.dtype is ScalarType.Byte:
        return resize_separably(kernel, x, axes, antialias=False)
    require_floats(x)
    dtype, sizes = widened(x.dtype), (*x.sizes[:2], *(axis.pixels for axis in axes))

    def neighbours(dim: int, axis: Axis) -> list[tuple[Operand, Operand]]:
        places = source_places(kernel, axis, dtype)
        return [
            (to_index(place, axis.length).expand(*sizes), weight)
            for place, weight in kernel.neighbours(along(places, dim, x.rank))
        ]

    def fetch(indices: Sequence[Operand]) -> Operand:
        found = Lookup(x, indices, x.sizes[2:], lambda index, picked: (*index[:2], *picked))
        return found.to(dtype)

    y = blend([neighbours(dim, axis) for dim, axis in enumerate(axes, 2)], fetch)
    return as_kernel(sizes, x.dtype, x.lanes, lambda _: y.to(x.dtype))


def source_places(kernel: Filter, axis: Axis, dtype: ScalarType) -> Operand:
    """Where each new pixel lies among the old ones."""
    if kernel is LINEAR:
        axis = axis.ignoring_scale(axis.grows_by(1))
    places = axis.scaled(dtype, 0) if axis.align_corners else add(axis.scaled(dtype, 0.5), -0.5)
    if kernel is LINEAR:
        places = pointwise("max({0}, {V}())", places)
    return places


def to_index(place: Operand, length: Size) -> Operand:
    return pointwise("clamp({0}, {V}(), {1})", place, maximum(length - 1, 0), dtype=ScalarType.Int)


def _register(name: str, rank: int, resize: Resize, aligns: bool) -> None:
    """Registers both overloads. Only filters have the parameter `align_corners`."""

    def vec(
        x: Operand,
        output_size: Sequence[Size] | None,
        align_corners: bool,
        scale_factors: Sequence[float] | None,
    ) -> Operand:
        if (output_size is None) == (scale_factors is None):
            raise ArgumentError("needs either output_size or scale_factors")
        return resize(x, make_axes(x, rank, output_size, scale_factors, align_corners))

    def default(
        x: Operand, output_size: Sequence[Size], align_corners: bool, *scales: float | None
    ) -> Operand:
        scales += (None,) * (rank - len(scales))
        return resize(x, make_axes(x, rank, output_size, scales, align_corners))

    def nearest_vec(
        x: Operand, output_size: Sequence[Size] | None, scale_factors: Sequence[float] | None
    ) -> Operand:
        return vec(x, output_size, False, scale_factors)

    def nearest_default(x: Operand, output_size: Sequence[Size], *scales: float | None) -> Operand:
        return default(x, output_size, False, *scales)

    operator(f"aten.{name}.vec")(vec if aligns else nearest_vec)
    operator(f"aten.{name}.default")(default if aligns else nearest_default)


def modes() -> Iterator[tuple[str, int, Filter | float]]:
    """The name and rank of each plain way to resize, with its filter or the shift for `nearest`."""
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
        yield f"upsample_nearest{rank}d", rank, 0
        yield f"_upsample_nearest_exact{rank}d", rank, 0.5
        yield f"upsample_{linear}{rank}d", rank, LINEAR
    yield "upsample_bicubic2d", 2, CUBIC


for _name, _rank, _mode in modes():
    if isinstance(_mode, Filter):
        _register(_name, _rank, partial(interpolate, _mode), True)
    else:
        _register(_name, _rank, partial(nearest, _mode), False)
_register("_upsample_bilinear2d_aa", 2, partial(resize_separably, LINEAR), True)
_register("_upsample_bicubic2d_aa", 2, partial(resize_separably, CATMULL_ROM), True)
