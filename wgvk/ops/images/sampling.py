"""Grid sampling: interpolation at coordinates that are data."""

from collections.abc import Sequence
from functools import partial, reduce

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Lookup, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size
from wgvk.ops.images.filters import CUBIC, LINEAR, blend
from wgvk.ops.images.spatial import as_kernel, first_spatial_dim
from wgvk.ops.pointwise import add, eq, mul, where
from wgvk.ops.promotion import pointwise, require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator

BILINEAR, NEAREST, BICUBIC = _INTERPOLATION_MODES = range(3)
ZEROS, BORDER, REFLECTION = _PADDING_MODES = range(3)


def grid_sampler(
    rank: int,
    x: Operand,
    grid: Operand,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Operand:
    require_floats(x, grid)
    require_one_dtype(x, grid)
    message = f"{grid} is not a grid of {rank} coordinates for each image of {x}"
    if first_spatial_dim(x, rank) != 2 or grid.rank != x.rank:
        raise ArgumentError(message)
    require_equal(grid.sizes[0], x.sizes[0], message)
    require_equal(grid.sizes[-1], rank, message)
    if interpolation_mode not in _INTERPOLATION_MODES or padding_mode not in _PADDING_MODES:
        raise ArgumentError(f"{interpolation_mode} and {padding_mode} are not both known modes")

    coordinates = [
        to_pixels(grid.select(rank + 1, rank - 1 - dim).unsqueeze(1), length, align_corners)
        for dim, length in enumerate(x.sizes[2:])
    ]
    return sample(x, coordinates, interpolation_mode, padding_mode, align_corners)


def sample(
    x: Operand,
    coordinates: Sequence[Operand],
    interpolation_mode: int = BILINEAR,
    padding_mode: int = BORDER,
    align_corners: bool = True,
) -> Operand:
    """`x` at coordinates in pixels: a tensor [batch, 1, ...] for each spatial dim."""
    dtype, lengths, sizes = widened(x.dtype), x.sizes[2:], (*x.sizes[:2], *coordinates[0].sizes[2:])
    confine = partial(confined, padding_mode, align_corners)

    def fetch(image: Operand, places: Sequence[Operand]) -> Operand:
        if interpolation_mode == BICUBIC:  # it pads each neighbour, and not the coordinate
            places = list(map(confine, places, lengths))
        clipped = list(map(clip, places, lengths))
        indices = [place.to(ScalarType.Int).expand(*sizes) for place in clipped]
        found = Lookup(image, indices, lengths, lambda index, picked: (*index[:2], *picked))
        return where(reduce(mul, map(eq, places, clipped)), found.to(dtype), 0)

    if interpolation_mode != BICUBIC:
        coordinates = list(map(confine, coordinates, lengths))

    def sampled(builder: Builder) -> Operand:
        """By four channels, which share their coordinates and lie side by side."""
        source = partial(fetch, builder.vectorised(x, 1))
        if interpolation_mode == NEAREST:
            y = source([pointwise("{fn.basic.nearest}({0})", place) for place in coordinates])
        else:
            kernel = CUBIC if interpolation_mode == BICUBIC else LINEAR
            y = blend(list(map(kernel.neighbours, coordinates)), source)
        y.lanes = None if sizes[1] == 1 else 1
        return y.to(x.dtype)

    return as_kernel(sizes, x.dtype, 1, sampled)


for _rank in (2, 3):
    operator(f"aten.grid_sampler_{_rank}d")(partial(grid_sampler, _rank))


def to_pixels(coordinate: Operand, length: Size, align_corners: bool) -> Operand:
    """From -1 and 1 at the edges, or at the centres of the corner pixels."""
    coordinate = coordinate.to(widened(coordinate.dtype))
    scaled = pointwise("({0} + 1.0) * ({1} * 0.5)", coordinate, length - align_corners)
    return scaled if align_corners else add(scaled, -0.5)


def confined(padding_mode: int, align_corners: bool, coordinate: Operand, length: Size) -> Operand:
    """Moves a coordinate into the image, unless the padding is zeros."""
    if padding_mode == REFLECTION:
        code, margin = "{fn.resampling.fold}({0} + {2}, {1}) - {2}", 0.0 if align_corners else 0.5
        coordinate = pointwise(code, coordinate, length - align_corners, margin)
    return coordinate if padding_mode == ZEROS else clip(coordinate, length)


def clip(coordinate: Operand, length: Size) -> Operand:
    return pointwise("{fn.resampling.clip}({0}, {1})", coordinate, length - 1)
