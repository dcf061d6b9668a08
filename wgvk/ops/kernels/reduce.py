"""The reduction kernel and its schedule."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, IndexValue, KernelResult, Number, Operand
from wgvk.gpu.adapter import LOOP_BUDGET, Traits
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import ceil_div, product, round_up
from wgvk.ops.pointwise import eq, where

# Beyond this, one invocation is slow and its running sum loses accuracy.
_MOST_TRIPS = 1024
_TRIPS_PER_PART = 32
_UNROLLED_TRIPS = 8  # a compiler then works out where the terms of a window lie


class Monoid(NamedTuple):
    """How to combine two values (as in Pointwise), and the value that changes nothing."""

    name: str
    code: str
    identity: Number


def monoid(name: str, dtype: ScalarType) -> Monoid:
    """The reduction "sum", "prod", "max" or "min" on `dtype`."""
    if dtype is ScalarType.Bool:
        is_any = name in ("sum", "max")
        return Monoid(name, "{0} | {1}" if is_any else "{0} & {1}", not is_any)
    low, high = -math.inf, math.inf
    if not dtype.is_floating_point:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    code, identity = {
        "sum": ("{0} + {1}", 0),
        "prod": ("{0} * {1}", 1),
        "max": ("{fn.basic.maximum}({0}, {1})", low),
        "min": ("{fn.basic.minimum}({0}, {1})", high),
    }[name]
    return Monoid(name, code, identity)


def sums_by_subgroups(traits: Traits, x: Operand, slices: int, workgroup: int) -> bool:
    """Whether subgroups can add up the slices. Only a whole workgroup's are sure to be whole."""
    return "subgroup" in traits.features and x.dtype.wgsl == "f32" and slices == workgroup


def reduce(x: Operand, dims: Collection[int], name: str, keepdim: bool = False) -> Operand:
    """Combines the elements along `dims`, which are counted from the front."""
    if x.dtype is ScalarType.Bool:  # NVIDIA's compiler garbles bools in workgroup memory
        counting = "sum" if name in ("sum", "max") else "prod"
        return reduce(x.to(ScalarType.Int), dims, counting, keepdim).to(ScalarType.Bool)
    combine = monoid(name, x.dtype)
    kept = [dim for dim in range(x.rank) if dim not in dims]
    sizes = [x.sizes[dim] for dim in kept]
    lanes = kept.index(x.lanes) if x.lanes in kept else None

    def emit(builder: Builder, target: Operand) -> None:
        outer, inner = (sorted(group, key=lambda d: d == x.lanes) for group in (kept, sorted(dims)))
        target = target.permute(*map(kept.index, outer))
        terms = x.permute(*outer, *inner)
        terms = terms.reshape(*target.sizes, product(terms.sizes[len(kept) :]))
        _emit(builder, target, terms, combine, by_columns=lanes is not None)

    terms = product(x.sizes[dim] for dim in dims)
    if terms == 0:
        result: Operand = Fill(sizes, x.dtype, combine.identity)
    else:
        result = x.reshape(*sizes) if terms == 1 else KernelResult(sizes, x.dtype, emit, lanes)
    return (
        result.reshape(*(1 if d in dims else n for d, n in enumerate(x.sizes)))
        if keepdim
        else result
    )


def sum_each(terms: Sequence[Operand], dims: Collection[int]) -> list[Operand]:
    """The sums of like operands, with their dims kept, in one pass over what they read.

    Every term is computed for each sum, which is cheaper than another kernel if they are few.
    """
    stacked = terms[0].expand(len(terms), *terms[0].sizes)
    numbers = IndexValue(stacked.sizes, lambda index: index[0])
    for number, term in enumerate(terms[1:], 1):
        stacked = where(eq(numbers, number), term, stacked)
    totals = reduce(stacked, [dim + 1 for dim in dims], "sum", keepdim=True)
    return [totals.select(0, number) for number in range(len(terms))]


def _emit(
    builder: Builder,
    target: Operand,
    x: Operand,
    combine: Monoid,
    by_columns: bool,
    whole: bool = False,
) -> None:
    """Reduces the last dim of `x`: in one kernel if `whole`, else in two steps where that pays."""
    last, traits = target.rank, builder.traits
    if by_columns:
        counts, per_trip = (*target.sizes[:-1], ceil_div(target.sizes[-1], 4)), 1
    else:
        counts, per_trip = target.sizes, 4
    trips = ceil_div(x.sizes[last], per_trip)
    workgroup = min(64 if traits.is_cpu else 256, traits.workgroup_size)
    items, typical_trips = max(builder.typical(product(counts)), 1), builder.typical(trips)

    wanted = traits.busy_invocations // items
    if not traits.is_cpu and not by_columns and typical_trips > _UNROLLED_TRIPS:
        wanted = max(wanted, 32, typical_trips // 16)  # neighbours should read side by side
    most = 1 if traits.is_cpu else workgroup // min(items, 8) if by_columns else workgroup
    slices = (
        1 << max(min(wanted, most, typical_trips // (4 if by_columns else 1)), 1).bit_length() - 1
    )

    is_idle = items * slices * (4 if traits.is_cpu else 1.5) < traits.busy_invocations
    is_long = typical_trips > slices * (128 if is_idle else _MOST_TRIPS)
    if not whole and (is_long or not builder.at_most(trips, slices * LOOP_BUDGET)):
        part = slices * _TRIPS_PER_PART * per_trip
        parts = ceil_div(x.sizes[last], part)
        x = x.pad(last, 0, parts * part - x.sizes[last], combine.identity)
        x = x.reshape(*target.sizes, parts, part)
        x = x.move(last, 0) if by_columns else x
        partial = KernelResult(
            x.sizes[:-1],
            ScalarType.Float if x.dtype.wgsl == "f32" else x.dtype,
            lambda b, dest: _emit(b, dest, x, combine, by_columns, whole=True),
            last if by_columns else None,
        )
        _emit(
            builder, target, partial.move(0, last) if by_columns else partial, combine, by_columns
        )
        return

    if not by_columns:
        x = x.pad(last, 0, round_up(x.sizes[last], 4) - x.sizes[last], combine.identity)
    builder.dispatch(
        "reduce/reduce.wgsl",
        f"reduce_{combine.name}",
        reads={"x": KernelArgument(x, last - 1 if by_columns else last)},
        writes={"y": KernelArgument(target, last - 1 if by_columns else None)},
        groups=ceil_div(product(counts), workgroup // slices),
        workgroup=workgroup,
        counts=counts,
        trips=trips,
        slices=slices,
        by_columns=by_columns,
        by_subgroups=combine.name == "sum" and sums_by_subgroups(traits, x, slices, workgroup),
        dtype=x.dtype,
        code=combine.code,
        identity=combine.identity,
    )
