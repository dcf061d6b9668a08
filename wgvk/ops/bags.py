"""`embedding_bag`: a reduction over segments of looked-up rows."""

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Size
from wgvk.ops.indexing import embedding, provided, ramp
from wgvk.ops.kernels.reduce import monoid
from wgvk.ops.kernels.segments import segment_ranges, segment_totals
from wgvk.ops.pointwise import div, eq, gt, le, maximum, mul, ne, sub, where
from wgvk.ops.promotion import as_operand, require_floats
from wgvk.ops.reduction import all_, as_terms
from wgvk.ops.registry import operator
from wgvk.ops.sort import count_below
from wgvk.ops.views import cat, require_sizes

Int = ScalarType.Int
SUM, MEAN, MAX = range(3)


@operator("aten._embedding_bag", "aten._embedding_bag_forward_only")
def embedding_bag(
    weight: Operand,
    indices: Operand,
    offsets: Operand,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Operand, Operand, Operand, Operand]:
    """The bags. The other three results serve only a backward pass, and are empty."""
    require_floats(weight)
    if indices.rank != 1 or offsets.rank != 1:
        raise ArgumentError(f"the indices {indices} and the offsets {offsets} must be vectors")
    if mode not in (SUM, MEAN, MAX) or (per_sample_weights and mode != SUM):
        raise ArgumentError("the mode must be 0 (sum) or, without weights, 1 (mean) or 2 (max)")
    rows = as_terms(embedding(weight, indices))
    if per_sample_weights:
        require_sizes(per_sample_weights, indices.sizes)
        rows = mul(rows, per_sample_weights.unsqueeze(1))

    edges = bag_edges(offsets, indices.numel, include_last_offset)
    bags = sub(count_below(edges, 0, ramp(indices.sizes, 0, 1)), 1).unsqueeze(1)
    edges, name = edges.unsqueeze(1), "max" if mode == MAX else "sum"
    starts, ends = segment_ranges(edges, 0)
    counts = sub(ends, starts)
    if padding_idx >= 0:
        is_wanted = ne(indices, padding_idx).unsqueeze(1)
        rows = where(is_wanted, rows, monoid(name, rows.dtype).identity)
        counts = segment_totals(is_wanted.to(Int), 0, "sum", bags, edges)
    totals = segment_totals(rows, 0, name, bags, edges)
    if mode != SUM:
        totals = (
            div(totals, maximum(counts, 1)) if mode == MEAN else where(gt(counts, 0), totals, 0)
        )
    unused = Fill((0,), indices.dtype, 0)
    return totals.to(weight.dtype), unused, unused, unused


def bag_edges(offsets: Operand, count: Size, include_last: bool) -> Operand:
    """Where each bag starts and the last one ends, checked, in int32."""
    end = as_operand(count, offsets.dtype, (1,))
    edges = offsets if include_last else cat([offsets, end])
    require_at_most(1, edges.numel, "with include_last_offset, there must be an offset")
    is_valid = where(
        eq(ramp(edges.sizes, 0), 0),
        eq(edges, 0),
        le(edges, end),
    )
    rises = le(*segment_ranges(edges, 0)).pad(0, 1, 0, True)
    complaint = "the offsets must start at 0, never fall, and not pass the end of the indices"
    return provided(all_(mul(is_valid, rises)), edges.to(Int), complaint)
