"""Writes a few slices of a tensor in place, as into a cache, and leaves the rest alone."""

from collections.abc import Callable

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import IndexValue, Operand, Patch
from wgvk.layout.symbolic import ceil_div, product

_MOST_COMPARED = 2048  # each slice looks for a later one with the same place
_WORKGROUP = 64


def patch(
    whole: Operand,
    x: Operand,
    dim: int,
    places: Operand,
    slices: Operand,
    arrange: Callable[[Operand], Operand] = lambda x: x,
) -> Operand:
    """`whole`, which is `x` with `slices` at `places` along `dim` of `arrange(x)`.

    `places` is an int32 vector. Unless it is an IndexValue, it may name a place twice, or the one
    past the end, which stands for none.
    """

    def write(builder: Builder, dest: Operand) -> bool:
        dest, value = arrange(dest), slices
        if dim == dest.rank - 1:
            dest, value = dest.unsqueeze(dest.rank), value.unsqueeze(value.rank)
        last, may_repeat = dest.rank - 1, not isinstance(places, IndexValue)
        if not builder.can_store(dest, last) or (
            may_repeat and not builder.at_most(places.numel, _MOST_COMPARED)
        ):
            return False
        counts = (*value.sizes[:dim], *value.sizes[dim + 1 : -1], ceil_div(value.sizes[-1], 4))
        blocks = ceil_div(product(counts), _WORKGROUP)
        builder.dispatch(
            "scatter/put.wgsl",
            "put",
            reads={
                "place": KernelArgument(builder.apart_from(dest, places)),
                "x": KernelArgument(builder.apart_from(dest, value).move(dim, 0), last),
            },
            writes={"y": KernelArgument(dest.move(dim, 0), last)},
            groups=value.sizes[dim] * blocks,
            workgroup=_WORKGROUP,
            slices=value.sizes[dim],
            blocks=blocks,
            counts=counts,
            length=dest.sizes[dim],
            stops_at_fault=builder.stops_at_fault,
            may_repeat=may_repeat,
        )
        return True

    return Patch(whole, x, write)
