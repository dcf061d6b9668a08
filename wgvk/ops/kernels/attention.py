"""The attention kernels, which store no scores."""

from typing import Any, NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Operand
from wgvk.codegen.placement import buffer_for
from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, ceil_div, minimum, product, round_up
from wgvk.ops.kernels.attention_tiling import Problem, Team, Tile, rank_schedules

_MERGE_WORKGROUP = 64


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


def emit_attention(builder: Builder, y: Operand, call: Attention, typical_rows: int) -> bool:
    """Stores the result, or its first row if `typical_rows` is 1, unless no kernel suits it."""
    *heads, queries, width = y.sizes
    keys, depth = call.key.sizes[-2:]
    sizes = (product(heads), typical_rows, keys, depth, width)
    count, rows, length, depth, width = (max(builder.typical(size), 1) for size in sizes)
    problem = Problem(count, rows, length, depth, width, call.is_causal)
    if not (schedules := rank_schedules(problem, builder.traits)):
        return False
    t = builder.choose(f"attention {' x '.join(map(str, problem))}", schedules)
    loops = 1 if isinstance(t, Team) else 1 + depth // 4 + t.block_keys // t.slab_keys
    if not builder.at_most(keys, t.block_keys * t.parts * (LOOP_BUDGET // loops)):
        return False

    def first_rows(x: Operand) -> Operand:
        return x.narrow(len(heads), 0, minimum(queries, 1) if rows == 1 else queries)

    # A team reads its queries only once.
    q = call.query if isinstance(t, Team) else builder.vectorised(call.query, call.query.rank - 1)
    k, v = (builder.vectorised(x, x.rank - 1) for x in (call.key, call.value))
    if isinstance(t, Tile) and (vectors := ceil_div(depth, 4)) % t.steps:
        q, k = (x.pad(x.rank - 1, 0, 4 * round_up(vectors, t.steps) - depth) for x in (q, k))
    q, k, v = (x.expand(*heads, *x.sizes[-2:]) for x in (q, k, v))
    bias, counts = (x and first_rows(x) for x in (call.bias, call.counts))
    call = call._replace(query=first_rows(q), key=k, value=v, bias=bias, counts=counts)
    with builder.port_to_rows(y, first_rows, y.rank - 1) as port:
        if t.parts == 1:
            _dispatch(builder, port, call, t)
        else:
            by_part = (t.parts, *port.operand.sizes[:-1], round_up(width, 4) + 4)
            partial = builder.scratch(buffer_for(by_part, ScalarType.Float, y.rank))
            _dispatch(builder, KernelArgument(partial, y.rank), call, t)
            _merge(builder, port, partial, call)
    return True


def _dispatch(builder: Builder, y: KernelArgument, call: Attention, t: Team | Tile) -> None:
    *heads, rows, depth = call.query.sizes
    keys, width = call.value.sizes[-2:]
    row_blocks = ceil_div(rows, t.block_rows)
    reads = {name: KernelArgument(x, x.rank - 1) for name, x in zip("qkv", call[:3], strict=True)}
    reads |= {n: KernelArgument(x) for n, x in (("bias", call.bias), ("count", call.counts)) if x}
    builder.dispatch(
        "attention/teams.wgsl" if isinstance(t, Team) else "attention/tiles.wgsl",
        "attention",
        reads=reads,
        writes={"y": y},
        groups=product(heads) * row_blocks * t.parts,
        workgroup=t.workgroup,
        flops=2 * product(heads) * _scores(rows, keys, call.is_causal) * (depth + width),
        skips=call.counts is not None,
        t=t,
        row_blocks=row_blocks,
        queries=rows,
        keys=keys,
        query_vectors=ceil_div(depth, 4),
        value_vectors=ceil_div(width, 4),
        **_settings(call),
    )


def _merge(builder: Builder, y: KernelArgument, partial: Operand, call: Attention) -> None:
    counts = (*y.operand.sizes[:-1], ceil_div(y.operand.sizes[-1], 4))
    builder.dispatch(
        "attention/merge.wgsl",
        "attention_merge",
        reads={"x": KernelArgument(partial, partial.rank - 1)},
        writes={"y": y},
        groups=ceil_div(product(counts), _MERGE_WORKGROUP),
        workgroup=_MERGE_WORKGROUP,
        counts=counts,
        parts=partial.sizes[0],
        **_settings(call),
    )


def _settings(call: Attention) -> dict[str, Any]:
    """What wgsl/attention/common.wgsl needs."""
    return {
        "head_sizes": call.query.sizes[:-2],
        "scale": call.scale,
        "has_bias": call.bias is not None,
        "has_counts": call.counts is not None,
        "is_causal": call.is_causal,
        "masked_row": call.masked_row,
        "dtype": ScalarType.Float,
    }


def _scores(queries: Size, keys: Size, is_causal: bool) -> Size:
    """How many pairs of a query and a key see each other."""
    diagonal = minimum(queries, keys)
    hidden = diagonal * keys - diagonal * (diagonal + 1) // 2
    return queries * keys - hidden * is_causal
