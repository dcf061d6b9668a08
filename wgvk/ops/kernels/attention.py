"""The attention kernels, which store no scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import IndexValue, Operand
from wgvk.codegen.placement import buffer_for
from wgvk.gpu.adapter import LOOP_BUDGET, Traits
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, Sizes, ceil_div, minimum, product, round_up
from wgvk.ops.kernels.attention_tiling import Problem, Team, Tile, rank_schedules
from wgvk.ops.kernels.byproducts import Byproducts, Wanted
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.pointwise import eq, where

_MERGE_WORKGROUP, _MOST_MERGED_ALONE = 64, 8
# Finding the keys that a mask hides pays for so many rows and keys, and heads that share it.
_FEWEST_TO_SKIP, _FEWEST_SHARERS = 256, 4
_BINDINGS_TO_SKIP = 12


class Attention(NamedTuple):
    """The checked arguments of `wgvk.attention`. `bias` and `counts` have the result's heads."""

    query: Operand
    key: Operand
    value: Operand
    bias: Operand | None
    counts: Operand | None
    scale: float
    is_causal: bool
    masked_row: float  # the result for a query that sees no key
    keep: Operand | None = None  # false for each weight that dropout takes
    mask: Operand | None = None  # the bias before its broadcast


def emit_attention(
    builder: Builder,
    y: Operand,
    call: Attention,
    typical_rows: int,
    byproducts: Byproducts | None = None,
    wanted: Wanted = (),
) -> bool:
    """Stores the result, or its first row if `typical_rows` is 1, unless no kernel suits it.

    The one byproduct is the logsumexp of each query's scores.
    """
    *heads, queries, width = y.sizes
    keys, depth = call.key.sizes[-2:]
    sizes = (product(heads), typical_rows, keys, depth, width)
    count, rows, length, depth, width = (max(builder.typical(size), 1) for size in sizes)
    problem = Problem(count, rows, length, depth, width, call.is_causal)
    if not (t := choose_schedule(builder, "attention", problem, keys, rank_schedules)):
        return False

    def first_rows(x: Operand) -> Operand:
        return x.narrow(len(heads), 0, minimum(queries, 1) if rows == 1 else queries)

    # A team reads its queries only once.
    q = call.query if isinstance(t, Team) else builder.vectorised(call.query, call.query.rank - 1)
    k, v = (builder.vectorised(x, x.rank - 1) for x in (call.key, call.value))
    q, k, v = (x.expand(*heads, *x.sizes[-2:]) for x in (in_slabs(q, t), in_slabs(k, t), v))
    bias, counts, keep = (x and first_rows(x) for x in (call.bias, call.counts, call.keep))
    call = call._replace(query=first_rows(q), key=k, value=v, bias=bias, counts=counts, keep=keep)
    reach = {} if counts else find_reach(builder, call.mask, (*heads, queries, keys), t.block_rows)
    with builder.port_to_rows(y, first_rows, y.rank - 1) as port:
        if t.parts == 1:
            name, launch = "attention", partial(_dispatch, builder, port, call, t, reach)
        else:
            by_part = (t.parts, *port.operand.sizes[:-1], round_up(width, 4) + 4)
            sums = builder.scratch(buffer_for(by_part, ScalarType.Float, y.rank))
            _dispatch(builder, KernelArgument(sums, y.rank), call, t, reach, ())
            name, launch = "attention_merge", partial(_merge, builder, port, sums, call)
        (byproducts or Byproducts()).dispatch(builder, name, launch, wanted)
    return True


def choose_schedule(
    builder: Builder,
    name: str,
    problem: Problem,
    keys: Size,
    rank: Callable[[Problem, Traits], Sequence[Team | Tile]],
) -> Team | Tile | None:
    """The best that `rank` finds, unless that would loop too long over so many keys."""
    if not (schedules := rank(problem, builder.traits)):
        return None
    t = builder.choose(f"{name} {' x '.join(map(str, problem))}", schedules)
    loops = 1 if isinstance(t, Team) else 1 + problem.depth // 4 + t.block_keys // t.slab_keys
    return t if builder.at_most(keys, t.block_keys * t.parts * (LOOP_BUDGET // loops)) else None


def find_reach(
    builder: Builder, mask: Operand | None, sizes: Sizes, block: int, is_transposed: bool = False
) -> dict[str, KernelArgument]:
    """The load that lets a kernel skip what a causal or a padding mask hides, if that pays."""
    *heads, queries, keys = sizes
    if (
        mask is None
        or builder.traits.buffer_bindings < _BINDINGS_TO_SKIP
        or min(map(builder.typical, (queries, keys))) < _FEWEST_TO_SKIP
        or builder.typical(product(heads) - _FEWEST_SHARERS * product(mask.sizes[:-2])) < 0
    ):
        return {}
    mask = mask.expand(*mask.sizes[:-2], queries, keys)
    *own, rows, length = (mask := mask.move(-1, -2) if is_transposed else mask).sizes
    name, nothing = ("min", length) if is_transposed else ("max", 0)
    numbers = IndexValue(mask.sizes, lambda index: index[-1] + (not is_transposed))
    seen = where(eq(mask, -math.inf), IndexValue(mask.sizes, lambda _: nothing), numbers)
    blocks, dim = ceil_div(rows, block), len(own)
    by_block = reduce(seen, [dim + 1], name).view(
        (*own, blocks, block), lambda i: (*i[:-2], minimum(i[-2] * block + i[-1], rows - 1))
    )
    return {"reach": KernelArgument(reduce(by_block, [dim + 1], name).expand(*heads, blocks))}


def in_slabs(x: Operand, t: Team | Tile) -> Operand:
    """Queries or keys, padded to the length that a tile takes at a time."""
    if isinstance(t, Tile) and (vectors := ceil_div(x.sizes[-1], 4)) % t.steps:
        return x.pad(x.rank - 1, 0, 4 * round_up(vectors, t.steps) - x.sizes[-1])
    return x


def dispatch_blocks(
    builder: Builder,
    name: str,
    t: Team | Tile,
    factors: Mapping[str, tuple[Operand, Operand]],
    value: Operand,
    reads: Mapping[str, KernelArgument],
    **settings: Any,
) -> None:
    """Adds the kernel for `t`. `factors` has queries and keys, by the prefix of their loads."""
    *heads, rows, _ = factors[""][0].sizes
    keys, width = value.sizes[-2:]
    row_blocks, depth = ceil_div(rows, t.block_rows), sum(q.sizes[-1] for q, _ in factors.values())
    named = {tag + n: x for tag, pair in factors.items() for n, x in zip("qk", pair, strict=True)}
    matrices = {n: KernelArgument(x, x.rank - 1) for n, x in (named | {"v": value}).items()}
    pairs = (keys, rows) if settings["is_transposed"] else (rows, keys)
    builder.dispatch(
        "attention/teams.wgsl" if isinstance(t, Team) else "attention/tiles.wgsl",
        name,
        reads={**matrices, **reads},
        groups=product(heads) * row_blocks * t.parts,
        workgroup=t.workgroup,
        flops=2 * product(heads) * _scores(*pairs, settings["is_causal"]) * (depth + width),
        skips="count" in reads or "reach" in reads,
        t=t,
        row_blocks=row_blocks,
        queries=rows,
        keys=keys,
        factors={tag: ceil_div(q.sizes[-1], 4) for tag, (q, _) in factors.items()},
        value_vectors=ceil_div(width, 4),
        has_bias="bias" in reads,
        has_counts="count" in reads,
        has_reach="reach" in reads,
        has_keep="keep" in reads,
        **settings,
    )


def _dispatch(
    builder: Builder,
    y: KernelArgument,
    call: Attention,
    t: Team | Tile,
    reach: Mapping[str, KernelArgument],
    wanted: Wanted,
) -> None:
    reads = {n: KernelArgument(x) for n, x in (("bias", call.bias), ("count", call.counts)) if x}
    reads |= reach
    if call.keep:
        reads["keep"] = KernelArgument(call.keep, call.keep.rank - 2)
    factors = {"": (call.query, call.key)}
    dispatch_blocks(
        builder, "attention", t, factors, call.value, reads, **_settings(y, call, wanted)
    )


def _merge(
    builder: Builder, y: KernelArgument, sums: Operand, call: Attention, wanted: Wanted
) -> None:
    counts = (*y.operand.sizes[:-1], ceil_div(y.operand.sizes[-1], 4))
    parts = int(sums.sizes[0])
    slices = math.gcd(parts, 8) if parts > _MOST_MERGED_ALONE else 1
    builder.dispatch(
        "attention/merge.wgsl",
        "attention_merge",
        reads={"x": KernelArgument(sums, sums.rank - 1)},
        groups=ceil_div(product(counts) * slices, _MERGE_WORKGROUP),
        workgroup=_MERGE_WORKGROUP,
        counts=counts,
        parts=parts,
        slices=slices,
        **_settings(y, call, wanted),
    )


def _settings(y: KernelArgument, call: Attention, wanted: Wanted) -> dict[str, Any]:
    """The stores, and what wgsl/attention/common.wgsl needs."""
    byproducts = {f"logsumexp{at}": KernelArgument(x) for at, (_, x) in enumerate(wanted)}
    return {
        "writes": {"y": y, **byproducts},
        "byproducts": byproducts,
        "head_sizes": call.query.sizes[:-2],
        "scale": call.scale,
        "is_softmax": True,
        "is_causal": call.is_causal,
        "is_transposed": False,
        "masked_row": call.masked_row,
        "dtype": ScalarType.Float,
    }


def _scores(queries: Size, keys: Size, is_causal: bool) -> Size:
    """How many pairs of a query and a key see each other."""
    diagonal = minimum(queries, keys)
    hidden = diagonal * keys - diagonal * (diagonal + 1) // 2
    return queries * keys - hidden * is_causal
