"""The sum of overlapping frames, with which `torch.istft` puts a signal together."""

from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.layout.guards import wrap_dim
from wgvk.layout.symbolic import Size, product
from wgvk.ops.creation import zeros
from wgvk.ops.images.patches import col2im
from wgvk.ops.registry import operator
from wgvk.ops.views import unfold


@operator("aten.unfold_backward")
def overlap_add(frames: Operand, sizes: Sequence[Size], dim: int, size: int, step: int) -> Operand:
    """The tensor of `sizes` in which each element is the sum of those that `unfold` makes of it."""
    total = zeros(sizes, frames.dtype)
    frames = frames.expand(*unfold(total, dim, size, step).sizes)
    if frames.numel == 0:
        return total
    if not sizes:
        return frames.reshape()
    dim = wrap_dim(dim, len(sizes))
    others = [*sizes[:dim], *sizes[dim + 1 :]]
    columns = frames.move(dim, -1).reshape(product(others), size, frames.sizes[dim])
    rows = col2im(columns, (1, sizes[dim]), (1, size), 1, 0, (1, step))
    return rows.reshape(*others, sizes[dim]).move(-1, dim)
