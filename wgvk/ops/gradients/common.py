"""What the gradients share."""

from collections.abc import Sequence

from wgvk.codegen.operands import Operand
from wgvk.layout.symbolic import Size
from wgvk.ops.kernels.reduce import reduce


def sum_to(x: Operand, sizes: Sequence[Size]) -> Operand:
    """The adjoint of broadcasting `sizes` to those of `x`."""
    own = (*[1] * (x.rank - len(sizes)), *sizes)
    dims = [dim for dim, size in enumerate(own) if size == 1 and x.sizes[dim] != 1]
    return reduce(x, dims, "sum").reshape(*sizes)
