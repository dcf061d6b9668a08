"""The order in which the map kernel visits a tensor: the order of the destination's memory."""

from typing import NamedTuple

from wgvk.layout.symbolic import Size, Sizes, ceil_div, index_variable, product, unflatten
from wgvk.shaders.operands import Operand, Stored, replaced

_RUN = 4


class Traversal(NamedTuple):
    """`dest` and `value` rearranged so that consecutive items are neighbours in `dest`."""

    dest: Operand
    value: Operand
    lanes: int
    items: Size
    index: Sizes  # of the variables `item` and `step`
    run: int  # how many steps each item takes
    run_dim: int


def traverse(dest: Operand, value: Operand) -> Traversal:
    """Plans `dest[...] = value`."""
    meta = dest.meta if isinstance(dest, Stored) else None
    if meta and not meta.is_buffer:
        sizes = (1,) * (4 - dest.rank) + dest.sizes
        order = [0, *(3 - meta.axis_map.index(axis) for axis in (2, 1, 0))]
        lanes = order.index(3 - meta.packed_dim)
    else:
        sizes = dest.sizes or (1,)
        order = list(meta.dim_order if meta else range(len(sizes)))
        lanes = len(order) - 1
    dest, value = (x.reshape(*sizes).permute(*order) for x in (dest, value))

    # When the value's neighbours lie along another dim, an item takes several of them, so that
    # it uses all that it has fetched.
    across = value.lanes
    transposes = across is not None and across != lanes and product(dest.sizes[across + 1 :]) != 1
    kept = across + 1 if across is not None and transposes else 0
    if meta and meta.is_buffer and not meta.padded:
        if dest.dtype.itemsize < 4 and product(dest.sizes[kept:]) % 4 != 0:
            transposes, kept = False, 0  # whole words are worth more
        sizes, lanes = (*dest.sizes[:kept], product(dest.sizes[kept:])), kept
        dest, value = dest.reshape(*sizes), value.reshape(*sizes)

    counts = replaced(dest.sizes, lanes, ceil_div(dest.sizes[lanes], 4))
    run, run_dim = (_RUN, kept - 1) if transposes else (1, 0)
    counts = replaced(counts, run_dim, ceil_div(counts[run_dim], run))
    index = unflatten(index_variable("item", product(counts)), counts)
    index = replaced(index, run_dim, index[run_dim] * run + index_variable("step", run))
    return Traversal(dest, value, lanes, product(counts), index, run, run_dim)
