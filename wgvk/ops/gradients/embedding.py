"""The gradients of embeddings. The tokens are sorted, and each row adds up a segment of them."""

from typing import Any

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Size
from wgvk.ops.bags import MAX, MEAN, SUM, bag_edges, embedding_bag
from wgvk.ops.indexing import embedding, index_, ramp, take, take_or
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.kernels.segments import segment_totals
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import add, div, eq, gt, isnan, maximum, mul, ne, sub, true_divide, where
from wgvk.ops.registry import operator
from wgvk.ops.scatter import index_add, index_put, scatter_add
from wgvk.ops.sort import count_below
from wgvk.ops.statistics import vector_norm
from wgvk.ops.views import flip, require_sizes

Int = ScalarType.Int


@operator("aten.embedding_dense_backward")
def embedding_backward(
    grad: Operand, indices: Operand, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Operand:
    if grad.rank == 0:
        raise ArgumentError(f"needs a row for each index, not {grad}")
    require_sizes(grad, (*indices.sizes, grad.sizes[-1]))
    indices, rows = (
        indices.reshape(indices.numel),
        wide(grad).reshape(indices.numel, grad.sizes[-1]),
    )
    totals = add_rows(rows, indices, num_weights)
    if scale_grad_by_freq:
        counts = add_rows(Fill((indices.numel, 1), Int, 1), indices, num_weights)
        totals = div(totals, maximum(counts, 1))
    return where(eq(ramp((num_weights, 1), 0), padding_idx), 0, totals).to(grad.dtype)


def add_rows(rows: Operand, places: Operand, count: Size) -> Operand:
    """`count` rows, each the sum of those that `places` sends to it."""
    return index_add(Fill(as_sizes((count, rows.sizes[1])), rows.dtype, 0), 0, places, rows)


@operator("aten.embedding_renorm")
def embedding_renorm(
    weight: Operand, indices: Operand, max_norm: float, norm_type: float
) -> Operand:
    """Shortens the chosen rows that are too long, and touches no other."""
    if weight.rank != 2:
        raise ArgumentError(f"the weight must be a matrix, not {weight}")
    indices = indices.reshape(indices.numel)
    rows = wide(index_(weight, [indices]))
    norms = vector_norm(rows, norm_type, [1], keepdim=True)
    shortened = mul(rows, true_divide(max_norm, add(norms, 1e-7)))
    return index_put(weight, [indices], where(gt(norms, max_norm), shortened, rows))


def embedding_bag_for_training(
    weight: Operand, indices: Operand, offsets: Operand, *options: Any
) -> tuple[Operand, ...]:
    """The bags, each index's bag, the bags' sizes, and the index that has given each maximum."""
    _, mode, _, _, include_last_offset, padding_idx = options
    result = embedding_bag(weight, indices, offsets, *options)[0]
    edges = bag_edges(offsets, indices.numel, include_last_offset).unsqueeze(1)
    numbers, is_wanted = _bag_numbers(indices, offsets), ne(indices, padding_idx).unsqueeze(1)
    bags = sub(numbers, 1)
    chosen = sizes = segment_totals(is_wanted.to(Int), 0, "sum", bags, edges).select(1, 0)
    if mode == MAX:
        rows = embedding(weight, indices)
        is_largest = add(eq(rows, _of_bags(result, numbers)), isnan(rows))
        # Counted from the end, so that the first of several wins, and 0 stands for none.
        places = where(mul(is_wanted, is_largest), sub(indices.numel, ramp(rows.sizes, 0)), 0)
        first = maximum(segment_totals(places, 0, "max", bags, edges), 0)
        backwards = flip(indices, [0]).unsqueeze(1).expand(*rows.sizes)
        chosen = take_or(0, backwards, 0, first)
    return result, *(x.to(indices.dtype) for x in (bags.select(1, 0), sizes, chosen))


@operator("aten._embedding_bag_backward")
def embedding_bag_backward(
    grad: Operand,
    indices: Operand,
    offsets: Operand,
    offset2bag: Operand,
    bag_size: Operand,
    maximum_indices: Operand,
    num_weights: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Operand | None,
    padding_idx: int = -1,
) -> Operand:
    if sparse:
        raise UnsupportedError("there are no sparse gradients")
    numbers, shares = _bag_numbers(indices, offsets, grad), wide(grad)
    if mode != SUM:
        require_at_most(grad.sizes[0], bag_size.numel, f"needs a size for each bag, not {bag_size}")
        sizes = bag_size.reshape(bag_size.numel, 1).narrow(0, 0, grad.sizes[0])
    if mode == MAX:
        require_sizes(maximum_indices, grad.sizes)
        zeros = Fill(as_sizes((num_weights, grad.sizes[1])), shares.dtype, 0)
        places, shares = (where(gt(sizes, 0), x, 0) for x in (maximum_indices, shares))
        return scatter_add(zeros, 0, places, shares).to(grad.dtype)
    rows = _of_bags(div(shares, maximum(sizes, 1)) if mode == MEAN else shares, numbers)
    if per_sample_weights:
        require_sizes(per_sample_weights, indices.sizes)
        rows = mul(rows, per_sample_weights.unsqueeze(1))
    totals = embedding_backward(rows, indices, num_weights, padding_idx, scale_grad_by_freq)
    return totals.to(grad.dtype)


@operator("aten._embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    grad: Operand,
    weight: Operand,
    indices: Operand,
    offsets: Operand,
    offset2bag: Operand,
    mode: int,
    padding_idx: int = -1,
) -> Operand:
    if mode != SUM:
        raise ArgumentError("only the mode 0 (sum) has a weight for each sample")
    numbers, rows = _bag_numbers(indices, offsets, grad), embedding(weight, indices)
    require_sizes(grad, (grad.sizes[0], weight.sizes[1]))
    totals = reduce(mul(_of_bags(wide(grad), numbers), rows), [1], "sum")
    return where(eq(indices, padding_idx), 0, totals).to(grad.dtype)


def _bag_numbers(indices: Operand, offsets: Operand, grad: Operand | None = None) -> Operand:
    """A column with each index's bag, counted from 1. PyTorch's `offset2bag` may be empty."""
    if indices.rank != 1 or offsets.rank != 1:
        raise ArgumentError(f"the indices {indices} and the offsets {offsets} must be vectors")
    if grad:
        message = f"needs a row for each of the bags at {offsets}, not {grad}"
        require_equal(grad.rank, 2, message)
        require_at_most(offsets.numel - 1, grad.sizes[0], message)
    return count_below(offsets.to(Int), 0, ramp(indices.sizes, 0, 1)).unsqueeze(1)


def _of_bags(rows: Operand, numbers: Operand) -> Operand:
    """The row of each index's bag. An index past the last bag gets zeros."""
    return take(rows.pad(0, 1, 1), 0, numbers)
