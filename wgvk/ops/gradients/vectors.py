"""The product of a matrix and a vector, which the gradients of `mv` and `addr` come down to."""

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.ops.matmul import addmm
from wgvk.ops.promotion import Scalar
from wgvk.ops.registry import operator


@operator("aten.addmv", factors=(1, 2))
def addmv(x: Operand, mat: Operand, vec: Operand, beta: Scalar = 1, alpha: Scalar = 1) -> Operand:
    if (mat.rank, vec.rank) != (2, 1) or x.rank > 1:
        raise ArgumentError(f"needs a vector, a matrix and a vector, not {x}, {mat} and {vec}")
    return addmm(x.reshape(x.numel, 1), mat, vec.unsqueeze(1), beta, alpha).select(1, 0)
