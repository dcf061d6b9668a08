"""The gradients of embeddings. The tokens are sorted, and each row adds up a segment of them."""

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Size
from wgvk.ops.indexing import ramp
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import div, eq, maximum, where
from wgvk.ops.registry import operator
from wgvk.ops.scatter import index_add
from wgvk.ops.views import require_sizes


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
        counts = add_rows(Fill((indices.numel, 1), ScalarType.Int, 1), indices, num_weights)
        totals = div(totals, maximum(counts, 1))
    return where(eq(ramp((num_weights, 1), 0), padding_idx), 0, totals).to(grad.dtype)


def add_rows(rows: Operand, places: Operand, count: Size) -> Operand:
    """`count` rows, each the sum of those that `places` sends to it."""
    return index_add(Fill(as_sizes((count, rows.sizes[1])), rows.dtype, 0), 0, places, rows)
