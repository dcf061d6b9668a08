"""Triangular systems of equations, as in the chunks of a gated delta rule."""

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import bounds, ceil_div, product, round_up
from wgvk.ops.matmul import matmul
from wgvk.ops.pointwise import sub
from wgvk.ops.promotion import broadcast_sizes, require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import cat, flip

_BLOCK = 64  # the unknowns that an invocation keeps
_WORKGROUP = 32


@operator("aten.linalg_solve_triangular", is_unbounded=True)
def solve_triangular(
    a: Operand, b: Operand, upper: bool, left: bool = True, unitriangular: bool = False
) -> Operand:
    """The `x` for which `a @ x` is `b`, or else `x @ a`. It reads only one triangle of `a`."""
    require_floats(a)
    require_one_dtype(a, b)
    message = f"{a} is not a square matrix that suits the right-hand sides {b}"
    if min(a.rank, b.rank) < 2:
        raise ArgumentError(message)
    for size in (a.sizes[-2], b.sizes[-2 if left else -1]):
        require_equal(size, a.sizes[-1], message)
    if not left:
        x = solve_triangular(a.move(-1, -2), b.move(-1, -2), not upper, True, unitriangular)
        return x.move(-1, -2)
    batch = broadcast_sizes(a.sizes[:-2], b.sizes[:-2])
    matrices, sides = (
        y.to(widened(y.dtype)).expand(*batch, *y.sizes[-2:]).reshape(product(batch), *y.sizes[-2:])
        for y in (a, b)
    )
    if upper:  # in reverse order, it is a lower one
        x = flip(_solve_lower(flip(matrices, [1, 2]), flip(sides, [1]), unitriangular), [1])
    else:
        x = _solve_lower(matrices, sides, unitriangular)
    return x.reshape(*batch, *b.sizes[-2:]).to(b.dtype)


def _solve_lower(a: Operand, b: Operand, has_unit_diagonal: bool) -> Operand:
    """A large system is halved, so that most of the work is a GEMM's."""
    count, n, columns = b.sizes
    if bounds(n)[1] > _BLOCK:
        half = int(round_up(int(n) // 2, _BLOCK))
        top, bottom = a.narrow(1, 0, half), a.narrow(1, half, n - half)
        first = _solve_lower(top.narrow(2, 0, half), b.narrow(1, 0, half), has_unit_diagonal)
        rest = sub(b.narrow(1, half, n - half), matmul(bottom.narrow(2, 0, half), first))
        second = _solve_lower(bottom.narrow(2, half, n - half), rest, has_unit_diagonal)
        return cat([first, second], 1)

    def emit(builder: Builder, target: Operand) -> None:
        places = count, ceil_div(columns, 4)
        builder.dispatch(
            "gemm/substitution.wgsl",
            "solve_triangular",
            reads={"a": KernelArgument(builder.stored(a)), "b": KernelArgument(b, 2)},
            writes={"x": KernelArgument(target, 2)},
            groups=ceil_div(product(places), _WORKGROUP),
            workgroup=_WORKGROUP,
            flops=b.numel * n,
            places=places,
            n=n,
            most=int(bounds(n)[1]),
            has_unit_diagonal=has_unit_diagonal,
            dtype=b.dtype,
        )

    return KernelResult(b.sizes, b.dtype, emit, lanes=2)
