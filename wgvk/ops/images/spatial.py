"""What the operators on images, signals and volumes share."""

from collections.abc import Callable, Sequence
from functools import partial

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Expr, Size, Sizes, product, surely_less
from wgvk.ops.registry import operator

_INDEX_LIMIT = 1 << 31
_DIGIT = 256


def for_each_rank(*names: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    """Registers `function(rank, ...)` for 1, 2 and 3 spatial dims."""

    def register(function: Callable[..., object]) -> Callable[..., object]:
        for rank in (1, 2, 3):
            operator(*(name.format(rank) for name in names))(partial(function, rank))
        return function

    return register


def first_spatial_dim(x: Operand, rank: int) -> int:
    """Checks that `x` is channels of `rank` spatial dims, with or without a batch."""
    message = f"needs channels and {rank} non-empty spatial dim(s), and perhaps a batch; got {x}"
    if x.rank - rank not in (1, 2):
        raise ArgumentError(message)
    require_at_most(1, product(x.sizes[-rank:]), message)
    return x.rank - rank


def per_dim(rank: int, given: Sequence[Size] | Size, name: str) -> Sizes:
    """An argument's value for each spatial dim. A single number stands for all of them."""
    values = (given,) if isinstance(given, int | Expr) else tuple(given)
    if len(values) not in (1, rank):
        raise ArgumentError(f"the {name} {given} does not suit {rank} spatial dim(s)")
    return values * (rank // len(values))


def rescale(index: Size, count: Size, factor: Size, offset: Size, divisor: Size) -> Size:
    """`(index * factor + offset) // divisor` for `index < count`, even past 32 bits.

    No argument may be negative.
    """
    if factor % divisor == 0 or surely_less(count * factor + offset, _INDEX_LIMIT):
        return (index * factor + offset) // divisor
    message = f"cannot scale {count} positions by {factor} / {divisor} with 32-bit indices"
    require_at_most(
        (count // _DIGIT + _DIGIT + 1) * divisor, _INDEX_LIMIT, message, UnsupportedError
    )
    # Long multiplication in two digits. The host takes the whole multiples of `divisor` out first.
    terms = ((index // _DIGIT, factor * _DIGIT), (index % _DIGIT, factor), (1, offset))
    whole = sum(digit * (weight // divisor) for digit, weight in terms)
    return whole + sum(digit * (weight % divisor) for digit, weight in terms) // divisor


def as_kernel(
    sizes: Sequence[Size], dtype: ScalarType, lanes: int | None, build: Callable[[Builder], Operand]
) -> Operand:
    """The operand that `build` returns, as a kernel: neither it nor its inputs are recomputed."""
    return KernelResult(
        sizes, dtype, lambda builder, target: builder.assign(target, build(builder)), lanes
    )
