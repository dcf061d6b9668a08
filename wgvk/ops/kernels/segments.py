"""Reductions over consecutive segments whose lengths are data."""

from collections.abc import Sequence

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand, replaced
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, bounds, ceil_div, product
from wgvk.ops.indexing import ramp
from wgvk.ops.kernels.reduce import monoid
from wgvk.ops.pointwise import add, eq, lt, mul, where

_BLOCK = 64
_LONGEST_DYNAMIC_LEVEL = 1024  # a kernel that is compiled already is kept for longer


def segment_totals(x: Operand, dim: int, name: str, keys: Operand, edges: Operand) -> Operand:
    """Reduces each segment along `dim`. Segment `k` has the key `k`, and starts at `edges[k]`.

    So that no invocation has a long way to go, blocks that lie within one segment are reduced
    first, then blocks of those, and so on.
    """

    def needs_level(builder: Builder, count: Size, is_first: bool) -> bool:
        """A dynamic length that can be long gets one level ahead of time, and more as it grows."""
        if (bounds(count)[1] if is_first else builder.typical(count)) > 2 * _BLOCK:
            return True
        return not builder.at_most(count, _LONGEST_DYNAMIC_LEVEL)

    def emit(builder: Builder, target: Operand) -> None:
        levels, width = [x], 1
        while needs_level(builder, levels[-1].sizes[dim], is_first=len(levels) == 1):
            count, width = levels[-1].sizes[dim] // _BLOCK, width * _BLOCK
            first, last = (keys.narrow(dim, at, count, width) for at in (0, width - 1))
            starts = mul(ramp(first.sizes, dim), _BLOCK)
            ends = add(starts, eq(first, last).to(ScalarType.Int), _BLOCK)
            levels.append(_range_totals(levels[-1:], dim, name, starts, ends))
        builder.assign(target, _range_totals(levels, dim, name, *segment_ranges(edges, dim)))

    return KernelResult(replaced(x.sizes, dim, edges.sizes[dim] - 1), x.dtype, emit, x.lanes)


def segment_ends(edges: Operand, dim: int) -> Operand:
    """The place of each segment's last element counted from 1, or 0 if it has none."""
    starts, ends = segment_ranges(edges, dim)
    return where(lt(starts, ends), ends, 0)


def segment_ranges(edges: Operand, dim: int) -> tuple[Operand, Operand]:
    """Where each segment starts, and where the next one does."""
    count = edges.sizes[dim] - 1
    return edges.narrow(dim, 0, count), edges.narrow(dim, 1, count)


def _range_totals(
    levels: Sequence[Operand], dim: int, name: str, starts: Operand, ends: Operand
) -> Operand:
    x, combine = levels[0], monoid(name, levels[0].dtype)
    sizes = replaced(x.sizes, dim, starts.sizes[dim])
    order = sorted(range(x.rank), key=lambda d: d == x.lanes)
    shares_ranges = order[-1] != dim and starts.sizes[order[-1]] == 1

    def arranged(operand: Operand) -> Operand:
        """With a last dim along which the ranges are the same."""
        operand = operand.permute(*order)
        return operand if shares_ranges else operand.unsqueeze(x.rank)

    def emit(builder: Builder, target: Operand) -> None:
        y, workgroup = arranged(target), min(128, builder.traits.workgroup_size)
        last, counts = y.rank - 1, (*y.sizes[:-1], ceil_div(y.sizes[-1], 4))
        reads = {
            f"level{at}": KernelArgument(arranged(level), last) for at, level in enumerate(levels)
        }
        for key, places in (("start", starts), ("end", ends)):
            reads[key] = KernelArgument(arranged(places.expand(*sizes)).select(last, 0))
        builder.dispatch(
            "reduce/ranges.wgsl",
            f"segment_{name}",
            reads=reads,
            writes={"y": KernelArgument(y, last)},
            groups=ceil_div(product(counts), workgroup),
            workgroup=workgroup,
            counts=counts,
            dim=order.index(dim),
            length=x.sizes[dim],
            levels=len(levels),
            block=_BLOCK,
            dtype=x.dtype,
            code=combine.code,
            identity=combine.identity,
        )

    return KernelResult(sizes, x.dtype, emit, x.lanes)
