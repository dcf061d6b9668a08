"""The Walsh-Hadamard transform, with which SpinQuant rotates activations.

Its matrix is a Kronecker product of small ones, so it is a few matrix products.
"""

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.ops.indexing import ramp
from wgvk.ops.matmul import matmul
from wgvk.ops.pointwise import mul
from wgvk.ops.promotion import pointwise, require_floats, widened
from wgvk.ops.registry import operator

_LARGEST_FACTOR = 64
# Williamson's matrix of order 28 has 4 x 4 blocks. Each is one of four circulants, whose first
# rows are these, and is negated or not.
_CIRCULANTS = "+------", "++----+", "+-+--+-", "+--++--"
_BLOCK_SIGNS = "++++", "-+-+", "-++-", "--++"


def _negatives(rows: tuple[str, ...]) -> int:
    """A bit for each sign, which is set for a minus."""
    return sum(1 << at for at, sign in enumerate("".join(rows)) if sign == "-")


def _sylvester(order: int) -> Operand:
    """Odd where Sylvester's matrix is negative."""
    return pointwise("countOneBits({0} & {1})", *(ramp((order, order), dim) for dim in (0, 1)))


def _williamson() -> Operand:
    """Odd where the transpose of Williamson's matrix is negative."""
    sizes = 28, 28
    column, row = IndexValue(sizes, lambda i: i[0] // 7), IndexValue(sizes, lambda i: i[1] // 7)
    shift = IndexValue(sizes, lambda index: (index[0] + 28 - index[1]) % 7)
    code = "({3} >> vec4u(({0} ^ {1}) * 7 + {2})) ^ ({4} >> vec4u({0} * 4 + {1}))"
    return pointwise(code, row, column, shift, _negatives(_CIRCULANTS), _negatives(_BLOCK_SIGNS))


@operator("llama.fast_hadamard_transform")
def fast_hadamard_transform(x: Operand) -> Operand:
    """Along the last dim, whose size is `n` or `28 * n` for a power of two, over `sqrt(n)`."""
    require_floats(x)
    size = int(x.sizes[-1]) if x.rank else 0
    n = size if size % 28 else size // 28
    if n.bit_count() != 1:
        raise ArgumentError(f"the last dim of {x} must be a power of two, or 28 times one")
    factors, rest = [], n
    while rest > 1:
        factors.append(_sylvester(order := min(rest, _LARGEST_FACTOR)))
        rest //= order
    if n != size:
        factors.append(_williamson())

    # Each product transforms the fastest digit of the index, which then becomes the slowest.
    y = x.to(widened(x.dtype))
    for parity in factors:
        order = int(parity.sizes[0])
        signs = pointwise("1 - 2 * ({0} & vec4(1))", parity).to(y.dtype)
        y = matmul(y.reshape(x.numel // order, order), signs)
        y = y.reshape(x.numel // size, size // order, order).permute(0, 2, 1)
    return mul(y.reshape(*x.sizes), n**-0.5).to(x.dtype)
