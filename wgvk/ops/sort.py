"""Sorting and searching.

Tiles are sorted in workgroup memory and then merged, several at a time. Each step keeps only as
many of a run's elements as are wanted in the end, so `topk` is the same kernels with less to do.
"""

from typing import Any

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, KernelResult, Operand, Pointwise, replaced
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Size, bounds, ceil_div, is_less, minimum, product
from wgvk.ops.indexing import at_least_1d, ramp, range_complaint, take
from wgvk.ops.kernels.reduce import monoid, reduce
from wgvk.ops.pointwise import add, isnan, sub, where
from wgvk.ops.promotion import OperandLike, as_operand, pointwise, result_type, rounded, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import flip, require_sizes

Int, Long = ScalarType.Int, ScalarType.Long

_LARGEST_TILE = 1024  # with 64-bit keys, this fits the 16 KB that every adapter has
# How many runs one kernel merges. An element searches each of them, which is quick in short ones.
_WAYS, _WAYS_FOR_SHORT_RUNS, _SHORT_RUN = 8, 64, 64
_LONG, _SPARSE = 4096, 32  # from such a row, so small a share is found by a reduction first


def ordering(x: Operand, dim: int, descending: bool = False, count: Size | None = None) -> Operand:
    """The int32 places of the first `count` elements along `dim`, in a stable sort.

    As in PyTorch, NaN is larger than infinity, and the two zeros are equal.
    """
    keys = pointwise("~{0}", sort_keys(x)) if descending else sort_keys(x)
    length = x.sizes[dim]
    if isinstance(length, int) and isinstance(count, int) and 0 < count * _SPARSE <= length - _LONG:
        return _first_few(keys, dim, count)
    return KernelResult(
        x.sizes if count is None else replaced(x.sizes, dim, count),
        Int,
        lambda builder, target: _emit_sort(builder, _as_rows(target, dim), _as_rows(keys, dim)),
    )


def _first_few(keys: Operand, dim: int, count: int) -> Operand:
    """The first `count` keys all lie in the `count` stretches whose own first keys come first."""
    length = int(keys.sizes[dim])
    stretch = 1 << (length // count).bit_length() // 2
    keys = keys.pad(dim, 0, -length % stretch, monoid("min", keys.dtype).identity)
    before, after = keys.sizes[:dim], keys.sizes[dim + 1 :]
    firsts = reduce(
        keys.reshape(*before, keys.sizes[dim] // stretch, stretch, *after), [dim + 1], "min"
    )
    chosen = ordering(firsts, dim, count=count)
    chosen = take(chosen, dim, ordering(chosen, dim))  # in their own order, for stability
    within = ramp((*before, count, stretch, *after), dim + 1)
    places = add(within, chosen.unsqueeze(dim + 1), stretch).reshape(
        *before, count * stretch, *after
    )
    return take(places, dim, ordering(take(keys, dim, places), dim, count=count))


def count_below(keys: Operand, dim: int, x: Operand) -> Operand:
    """For each integer in `x`, how many of the `keys`, which are sorted along `dim`, are less."""

    def emit(builder: Builder, target: Operand) -> None:
        (rows, count), workgroup = _as_rows(x, dim).sizes, _workgroup(builder)
        builder.dispatch(
            "sort/search.wgsl",
            "search",
            reads={
                "keys": KernelArgument(_as_rows(keys, dim)),
                "x": KernelArgument(_as_rows(x, dim)),
            },
            writes={"y": KernelArgument(_as_rows(target, dim))},
            groups=ceil_div(rows * count, workgroup),
            workgroup=workgroup,
            rows=rows,
            count=count,
            length=keys.sizes[dim],
            dtype=keys.dtype,
        )

    return KernelResult(x.sizes, Int, emit)


def sort_keys(x: Operand) -> Operand:
    """Integers in the same order as `x`. Comparing those is safe from fast math and flushing."""
    dtype = Long if x.dtype.itemsize == 8 else Int
    if not x.dtype.is_floating_point:
        return x.to(dtype)
    bits = Pointwise(f"bitcast<vec4<{dtype.wgsl}>>({{0}})", [x], dtype)
    largest = monoid("min", dtype).identity
    signed = pointwise("select(-({0} & {1}), {0}, {0} >= {V}())", bits, largest)
    return where(isnan(x), largest, signed)


def _as_rows(x: Operand, dim: int) -> Operand:
    x = x.move(dim, -1)
    return x.reshape(product(x.sizes[:-1]), x.sizes[-1])


def _workgroup(builder: Builder) -> int:
    return 1 << min(256, builder.traits.workgroup_size).bit_length() - 1


def _tile(length: Size) -> Size:
    """The power of two that holds a row or a part of it, as a size that may be dynamic."""
    # Each power below the length doubles the sum.
    powers = (1 << bit for bit in range(_LARGEST_TILE.bit_length()))
    return minimum(sum((power * is_less(power, length) for power in powers), 1), _LARGEST_TILE)


def _emit_sort(builder: Builder, target: Operand, keys: Operand) -> None:
    (rows, length), count, workgroup = keys.sizes, target.sizes[1], _workgroup(builder)

    def results(span: int, is_last: bool) -> dict[str, KernelArgument]:
        """Room for the first `count` of each `span` elements."""
        if is_last:
            return {"new_places": KernelArgument(target)}
        sizes = rows, length // span * minimum(count, span) + minimum(count, length % span)
        return {
            name: KernelArgument(builder.scratch(TensorMeta(sizes, dtype)))
            for name, dtype in (("new_keys", keys.dtype), ("new_places", Int))
        }

    # A dynamic length that may outgrow a tile is always merged, so that it needs no new kernel.
    span, is_last, tile = _LARGEST_TILE, bounds(length)[1] <= _LARGEST_TILE, _tile(length)
    tiles, runs = ceil_div(length, span), results(span, is_last)
    shared: dict[str, Any] = {"rows": rows, "dtype": keys.dtype}
    builder.dispatch(
        "sort/tiles.wgsl",
        "sort_tiles",
        reads={"keys": KernelArgument(keys)},
        writes=runs,
        groups=ceil_div(rows * tiles * tile, _LARGEST_TILE),
        workgroup=_LARGEST_TILE // 8,
        length=length,
        tile=tile,
        tiles=tiles,
        capacity=_LARGEST_TILE,
        kept=minimum(count, span),
        largest=monoid("min", keys.dtype).identity,
        is_last=is_last,
        **shared,
    )
    ways = _WAYS_FOR_SHORT_RUNS if bounds(count)[1] <= _SHORT_RUN else _WAYS
    while not is_last:
        is_last = builder.at_most(length, span * ways)
        merged, width = results(span * ways, is_last), runs["new_keys"].operand.sizes[1]
        builder.dispatch(
            "sort/merge.wgsl",
            "sort_merge",
            reads={"keys": runs["new_keys"], "places": runs["new_places"]},
            writes=merged,
            groups=ceil_div(rows * width, workgroup),
            workgroup=workgroup,
            length=width,
            ways=ways,
            together=int(min(max(bounds(ceil_div(length, span))[1], 1), _WAYS)),
            run=minimum(count, span),
            kept=minimum(count, span * ways),
            is_last=is_last,
            **shared,
        )
        runs, span = merged, span * ways


def _first(x: Operand, dim: int, descending: bool, count: Size | None) -> tuple[Operand, Operand]:
    dim = wrap_dim(dim, x.rank)
    if x.rank == 0:
        return x, Fill((), Long, 0)
    places = ordering(x, dim, descending, count)
    return take(x, dim, places), places.to(Long)


@operator("aten.sort")
def sort(x: Operand, dim: int = -1, descending: bool = False) -> tuple[Operand, Operand]:
    return _first(x, dim, descending, None)


@operator("aten.sort.stable")
def stable_sort(
    x: Operand, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Operand, Operand]:
    return sort(x, dim, descending)


@operator("aten.topk")
def topk(
    x: Operand, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Operand, Operand]:
    message = f"dim {dim} of {x} does not have {k} elements"
    require_at_most(0, k, message)
    require_at_most(k, at_least_1d(x).sizes[wrap_dim(dim, x.rank)], message)
    return _first(x, dim, largest, k)


@operator("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(
    x: OperandLike, boundaries: Operand, out_int32: bool = False, right: bool = False
) -> Operand:
    if boundaries.rank != 1:
        raise ArgumentError(f"the boundaries must be a vector, not {boundaries}")
    return searchsorted(boundaries, x, out_int32, right)


@operator("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    sorted_sequence: Operand,
    x: OperandLike,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand | None = None,
) -> Operand:
    if side not in (None, "right", "right" if right else "left"):
        raise ArgumentError(f"side must be 'left' or 'right', and agree with right; got {side!r}")
    dtype, sizes = result_type(x, sorted_sequence), x.sizes if isinstance(x, Operand) else ()
    edges, last = sorted_sequence, sorted_sequence.rank - 1
    if last < 0 or (last and len(sizes) != edges.rank):
        raise ArgumentError(f"cannot search the rows of {edges} for {x}")
    if sorter is not None:
        require_sizes(sorter, edges.sizes)
        edges = take(edges, last, sorter, range_complaint(sorter, edges, last))
    values = as_operand(x, dtype, sizes)
    if last:
        require_sizes(values, (*edges.sizes[:-1], sizes[-1]))
    else:
        values = values.reshape(values.numel)
    edges, keys = (sort_keys(rounded(y.to(dtype)).to(widened(dtype))) for y in (edges, values))
    if edges.numel == 0:
        counts: Operand = Fill(keys.sizes, Int, 0)
    elif right or side == "right":  # all but the greater, which are the lesser in reverse order
        edges, keys = (pointwise("~{0}", y) for y in (flip(edges, [last]), keys))
        counts = sub(edges.sizes[last], count_below(edges, last, keys))
    else:
        counts = count_below(edges, last, keys)
    return counts.reshape(*sizes).to(Int if out_int32 else Long)
