"""The order in which the map kernel visits a tensor: the order of the destination's memory."""

from typing import NamedTuple

from wgvk.codegen.operands import Operand, Stored
from wgvk.layout.symbolic import Size, Sizes, ceil_div, index_variable, product, unflatten

_STRIP = 32


class Traversal(NamedTuple):
    """`dest` and `value` rearranged so that consecutive items are neighbours in `dest`.

    An item is four elements along `lanes`. If the value's neighbours lie along another dim,
    `across`, it is four of those groups, which it loads that way and transposes.
    """

    dest: Operand
    value: Operand
    lanes: int
    across: int
    items: Size
    place: Sizes  # of the variable `item`, in groups of four along `lanes` and `across`
    last: Size | None = None  # the highest place along the last dim, if items overshoot it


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

    across = lanes if value.lanes is None else value.lanes
    # Along the fastest dim, neighbouring invocations already read neighbouring elements.
    transposes = across != lanes and product(dest.sizes[across + 1 :]) != 1
    if meta and meta.is_buffer and not meta.padded:
        if dest.dtype.itemsize < 4 and product(dest.sizes[across + 1 :]) % 4 != 0:
            transposes = False  # whole words are worth more
        lanes = (across + 1) * transposes
        sizes = (*dest.sizes[:lanes], product(dest.sizes[lanes:]))
        dest, value = dest.reshape(*sizes), value.reshape(*sizes)

    across = across if transposes else lanes
    inner = lanes
    if transposes and meta and meta.is_buffer and not meta.padded and dest.sizes[lanes] % 4 != 0:
        lanes = across  # stores go one by one anyway, and are best side by side with a neighbour's
    counts = [ceil_div(n, 4) if dim in (lanes, across) else n for dim, n in enumerate(dest.sizes)]
    if across != inner - 1 or inner != dest.rank - 1:
        index = unflatten(index_variable("item", product(counts)), counts)
        return Traversal(dest, value, lanes, across, product(counts), index)
    # In strips, so that what one item leaves of a cache line is soon taken by another.
    strip = min(counts[inner], _STRIP) if isinstance(counts[inner], int) else _STRIP
    digits = (*counts[:across], ceil_div(counts[inner], strip), counts[across], strip)
    *outer, high, middle, low = unflatten(index_variable("item", product(digits)), digits)
    place = (*outer, middle, high * strip + low)
    return Traversal(dest, value, lanes, across, product(digits), place, counts[inner] - 1)
