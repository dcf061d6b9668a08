"""Operators that write elements at places given by a tensor.

None of them scatters. Each element of the result looks up the updates that are meant for it, so
nothing races, the last of several updates wins as on PyTorch's CPU, and sums have a fixed order.
"""

from collections.abc import Sequence
from functools import cached_property

from wgvk.codegen.operands import Fill, IndexValue, Lookup, Operand, Overlay, replaced
from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import wrap_dim
from wgvk.layout.symbolic import Size, bounds, flatten, product
from wgvk.ops.indexing import (
    Subscript,
    along,
    at_least_1d,
    corner,
    index_vector,
    is_mask,
    provided,
    ramp,
    range_complaint,
    require_within,
    take,
    take_or,
)
from wgvk.ops.kernels.put import patch
from wgvk.ops.kernels.reduce import monoid, reduce
from wgvk.ops.kernels.segments import segment_ends, segment_ranges, segment_totals
from wgvk.ops.pointwise import add, div, eq, ge, gt, lt, maximum, mul, sub, where
from wgvk.ops.promotion import (
    OperandLike,
    Scalar,
    as_operand,
    broadcast_sizes,
    pointwise,
    require_one_dtype,
)
from wgvk.ops.reduction import as_terms
from wgvk.ops.registry import operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below, ordering
from wgvk.ops.views import require_sizes

Int = ScalarType.Int

# Up to either of these, comparing every place with every update beats sorting the updates.
_FEW_UPDATES = 16
_FEW_COMPARISONS = 1 << 20

_REDUCTIONS = {"sum": "sum", "prod": "prod", "mean": "sum", "amax": "max", "amin": "min"}
_OLD_REDUCTIONS = {"add": "sum", "multiply": "prod"}


class _Routes:
    """Which updates go to each of `size` places along `dim`, given the place of each update."""

    def __init__(self, places: Operand, dim: int, size: Size) -> None:
        self._places, self._dim, self._size = places, dim, size
        self._sizes = replaced(places.sizes, dim, size)

    def last(self) -> Operand:
        """The number of each place's last update counted from 1, or 0 if it has none."""
        if self._are_few(self._places):
            return self._compared(ramp(self._places.sizes, self._dim, 1), "max", 0)
        order, _, edges = self._sorted
        return take_or(0, add(order, 1), self._dim, segment_ends(edges, self._dim))

    def count(self) -> Operand:
        """How many updates each place has."""
        if self._are_few(self._places):
            return self._compared(as_operand(1, Int, self._places.sizes), "sum", 0)
        starts, ends = segment_ranges(self._sorted[2], self._dim)
        return sub(ends, starts)

    def total(self, updates: Operand, name: str) -> Operand:
        """The reduction of each place's updates."""
        if self._are_few(updates):
            return self._compared(updates, name, monoid(name, updates.dtype).identity)
        order, keys, edges = self._sorted
        return segment_totals(take(updates, self._dim, order), self._dim, name, keys, edges)

    def _are_few(self, updates: Operand) -> bool:
        is_short = bounds(updates.sizes[self._dim])[1] <= _FEW_UPDATES
        return is_short or bounds(updates.numel * self._size)[1] <= _FEW_COMPARISONS

    def _compared(self, updates: Operand, name: str, otherwise: Scalar) -> Operand:
        dim = self._dim
        arrives = eq(self._places.unsqueeze(dim), ramp(self._sizes, dim).unsqueeze(dim + 1))
        return reduce(where(arrives, updates.unsqueeze(dim), otherwise), [dim + 1], name)

    @cached_property
    def _sorted(self) -> tuple[Operand, Operand, Operand]:
        """The updates in the order of their places, those places, and where each one's start."""
        order = ordering(self._places, self._dim)
        keys = take(self._places, self._dim, order)
        wanted = ramp(replaced(self._sizes, self._dim, self._size + 1), self._dim)
        return order, keys, count_below(keys, self._dim, wanted)


def tally(places: Operand, size: Size) -> Operand:
    """How often an int32 vector holds each number below `size`. It may also hold `size` itself."""
    return Fill([size], Int, 0) if places.numel == 0 else _Routes(places, 0, size).count()


def _places(indices: Sequence[Operand], limits: Sequence[Size], complaint: str) -> Operand:
    """The row-major place, in int32, that checked indices into several dims stand for.

    An index that is out of range raises, and stands for the place past the end, so changes nothing.
    """
    numbered = IndexValue(limits, lambda index: flatten(index, limits))
    places: Operand = Lookup(numbered, indices, limits, lambda _, picked: picked, complaint)
    for index, limit in zip(indices, limits, strict=True):
        places = where(mul(ge(index, 0), lt(index, limit)), places, product(limits))
    return places


def _scatter(
    x: Operand,
    dim: int,
    places: Operand,
    updates: Operand,
    reduction: str | None,
    include_self: bool = True,
) -> Operand:
    """`updates` has the sizes of `x` but for `dim`, and `places` broadcasts to it."""
    if updates.numel == 0:
        return x
    routes = _Routes(places, dim, x.sizes[dim])
    if reduction is None:
        last = routes.last()
        return where(gt(last, 0), take_or(0, updates, dim, last), x)

    own, count = as_terms(x), routes.count()
    combine = monoid(_REDUCTIONS[reduction], own.dtype)
    total = routes.total(as_terms(updates), combine.name)
    if include_self:
        total, count = pointwise(combine.code, own, total), add(count, 1)
    else:
        total = where(gt(count, 0), total, own)
    if reduction == "mean":
        total = _mean(total.to(x.dtype) if own.dtype is Int else total, maximum(count, 1))
    return total.to(x.dtype)


def _mean(total: Operand, count: Operand) -> Operand:
    if total.dtype is ScalarType.Bool:
        raise ArgumentTypeError("bool tensors have no mean")
    if total.dtype.is_floating_point:
        return div(total, count)
    return pointwise("select(~(~{0} / {1}), {0} / {1}, {0} >= {V}())", total, count)  # rounds down


def _scatter_elements(
    x: Operand,
    dim: int,
    index: Operand,
    src: OperandLike,
    reduction: str | None,
    include_self: bool = True,
) -> Operand:
    dim, whole, index = wrap_dim(dim, x.rank), at_least_1d(x), at_least_1d(index)
    if index.numel == 0:
        return x
    require_within(index, whole, dim)
    if isinstance(src, Operand):
        require_one_dtype(x, src)
        require_within(index, at_least_1d(src))
        src = corner(at_least_1d(src), index.sizes)
    places = _places([index], [whole.sizes[dim]], range_complaint(index, whole, dim))
    updates = as_operand(src, x.dtype, index.sizes)

    def updated(part: Operand, d: int) -> Operand:
        """The index may cover only a corner of the tensor."""
        if d == part.rank:
            return _scatter(part, dim, places, updates, reduction, include_self)
        if d == dim or part.sizes[d] == index.sizes[d]:
            return updated(part, d + 1)
        return Overlay(part, updated(part.narrow(d, 0, index.sizes[d]), d + 1), d, 0)

    return updated(whole, 0).reshape(*x.sizes)


def _require_one_of(reduction: str, known: Sequence[str]) -> None:
    if reduction not in known:
        raise ArgumentError(f"the reduction must be one of {', '.join(known)}, not {reduction!r}")


@operator(
    "aten.scatter.src", "aten.scatter.value", "aten.scatter.reduce", "aten.scatter.value_reduce"
)
def scatter(
    x: Operand, dim: int, index: Operand, src: OperandLike, reduce: str | None = None
) -> Operand:
    if reduce is not None:
        _require_one_of(reduce, list(_OLD_REDUCTIONS))
    return _scatter_elements(x, dim, index, src, reduce and _OLD_REDUCTIONS[reduce])


@operator("aten.scatter_add")
def scatter_add(x: Operand, dim: int, index: Operand, src: Operand) -> Operand:
    return _scatter_elements(x, dim, index, src, "sum")


@operator("aten.scatter_reduce.two")
def scatter_reduce(
    x: Operand, dim: int, index: Operand, src: Operand, reduce: str, include_self: bool = True
) -> Operand:
    _require_one_of(reduce, list(_REDUCTIONS))
    return _scatter_elements(x, dim, index, src, reduce, include_self)


def _scatter_slices(
    x: Operand, dim: int, index: Operand, source: Operand, reduction: str | None
) -> Operand:
    require_one_dtype(x, source)
    dim, whole, index = wrap_dim(dim, x.rank), at_least_1d(x), index_vector(index)
    source, sizes = at_least_1d(source), replaced(whole.sizes, dim, index.numel)
    require_sizes(source, sizes)
    places = _places([index], [whole.sizes[dim]], range_complaint(index, whole, dim))
    updates = as_operand(source, x.dtype, sizes)
    result = _scatter(whole, dim, along(places, dim, whole.rank), updates, reduction)
    result = result.reshape(*x.sizes)
    return result if reduction else patch(result, x, dim, places, updates, at_least_1d)


@operator("aten.index_copy", placed=(3,))
def index_copy(x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    return _scatter_slices(x, dim, index, source, None)


@operator("aten.index_add")
def index_add(x: Operand, dim: int, index: Operand, source: Operand, alpha: Scalar = 1) -> Operand:
    if alpha != 1:
        source = mul(source, as_operand(alpha, source.dtype, ()))
    return _scatter_slices(x, dim, index, source, "sum")


@operator("aten.index_put", "aten._unsafe_index_put")
def index_put(
    x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> Operand:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        return _put_masked(x, *given[0], values.to(x.dtype), accumulate)
    order, first, picked, limits, sizes, complaint = Subscript.of(x, indices)
    moved = x.permute(*order)
    before, after = moved.sizes[:first], moved.sizes[first + len(limits) :]

    def flattened(x: Operand) -> Operand:
        return x.permute(*order).reshape(*before, product(limits), *after)

    places = _places([index.reshape(index.numel) for index in picked], limits, complaint)
    updates = as_operand(values, x.dtype, sizes).reshape(*before, places.numel, *after)
    spread = along(places, first, updates.rank)
    result = _scatter(flattened(x), first, spread, updates, "sum" if accumulate else None)
    result = result.reshape(*moved.sizes).permute(*map(order.index, range(x.rank)))
    return result if accumulate else patch(result, x, first, places, updates, flattened)


def _put_masked(x: Operand, dim: int, mask: Operand, values: Operand, accumulate: bool) -> Operand:
    """`x[:, ..., mask] = values`, where the mask covers the dims from `dim` on."""
    before, after = x.sizes[:dim], x.sizes[dim + mask.rank :]
    if dim + mask.rank > x.rank:
        raise OutOfRangeError(f"the mask {mask} has more dims than are left of {x}")
    require_sizes(mask, x.sizes[dim : dim + mask.rank])
    flat = x.reshape(*before, mask.numel, *after)
    chosen = along(mask.to(ScalarType.Bool), dim, flat.rank)
    count = values.sizes[-1 - len(after)] if values.rank > len(after) else 1
    values = values.expand(*before, count, *after)
    if count != 1:
        numbers = scan(chosen.to(Int), dim, "sum")
        selected = numbers.pad(dim, 1, 0).narrow(dim, mask.numel, 1)
        complaint = f"a mask selects other than the {count} elements that it has values for"
        values = take_or(0, values, dim, provided(eq(selected, count), numbers, complaint))
        chosen = mul(chosen, eq(selected, count))
    return where(chosen, add(flat, values) if accumulate else values, flat).reshape(*x.sizes)


@operator("aten.masked_scatter")
def masked_scatter(x: Operand, mask: Operand, source: Operand) -> Operand:
    require_one_dtype(x, source)
    if mask.dtype is not ScalarType.Bool:
        raise ArgumentTypeError(f"the mask must be bool, not {mask.dtype}")
    sizes = broadcast_sizes(x.sizes, mask.sizes)
    mask = mask.expand(*sizes)
    numbers = scan(mask.reshape(mask.numel).to(Int), 0, "sum")
    complaint = f"a mask selects more elements than its source {source} has"
    taken = take_or(0, source.to(x.dtype).reshape(source.numel), 0, numbers, complaint)
    has_value = lt(numbers, source.numel + 1).reshape(*sizes)
    return where(mul(mask, has_value), taken.reshape(*sizes), x)
