"""Padding with a tensor's own elements, as views. Negative amounts crop."""

from collections.abc import Callable, Sequence
from functools import partial

from wgvk.codegen.operands import Operand, replaced
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Size, maximum, minimum
from wgvk.ops.images.spatial import first_spatial_dim, for_each_rank


def clamped(position: Size, length: Size) -> Size:
    """The nearest position that exists."""
    return minimum(maximum(position, 0), length - 1)


def _mirrored(position: Size, length: Size) -> Size:
    return minimum(maximum(position, -position), 2 * (length - 1) - position)


@for_each_rank("aten.replication_pad{}d")
def replication_pad(rank: int, x: Operand, padding: Sequence[Size]) -> Operand:
    for dim, before, after in _sides(rank, x, padding):
        x = _extend(x, dim, before, after, partial(clamped, length=x.sizes[dim]))
    return x


@for_each_rank("aten.reflection_pad{}d")
def reflection_pad(rank: int, x: Operand, padding: Sequence[Size]) -> Operand:
    message = f"the padding {list(padding)} must be less than the sizes that it mirrors, of {x}"
    for dim, before, after in _sides(rank, x, padding):
        require_at_most(maximum(before, after), x.sizes[dim] - 1, message)
        x = _extend(x, dim, before, after, partial(_mirrored, length=x.sizes[dim]))
    return x


def _sides(rank: int, x: Operand, padding: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    dims = reversed(range(first_spatial_dim(x, rank), x.rank))
    if len(padding) != 2 * rank:
        raise ArgumentError(f"the padding {list(padding)} is not a pair for each of {rank} dim(s)")
    return list(zip(dims, padding[::2], padding[1::2], strict=True))


def _extend(
    x: Operand, dim: int, before: Size, after: Size, source: Callable[[Size], Size]
) -> Operand:
    length = before + x.sizes[dim] + after
    require_at_most(0, length, f"a padding of {before} and {after} removes more than dim {dim} has")
    return x.view(
        replaced(x.sizes, dim, length), lambda i: replaced(i, dim, source(i[dim] - before))
    )
