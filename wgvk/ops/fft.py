"""Discrete Fourier transforms of any length, as a few matrix products.

A length that has small factors is split by them (Cooley and Tukey), and each factor is one GEMM.
Any other length, or a dynamic one, becomes a convolution of a power of two (Bluestein).

Below the operator, a signal is [rows, parts, length]. Its parts are the real and the imaginary one,
or the real one alone.
"""

import math
from collections.abc import Callable, Sequence

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import IndexValue, KernelResult, Operand, PackedConstant, replaced
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, wrap_dim
from wgvk.layout.symbolic import (
    Size,
    Sizes,
    ceil_div,
    index_variable,
    is_less,
    maximum,
    minimum,
    product,
    symbols_in,
)
from wgvk.ops.matmul import matmul
from wgvk.ops.pointwise import add, mul, neg, sqrt, true_divide, where
from wgvk.ops.promotion import as_operand, pointwise, widened
from wgvk.ops.registry import operator

Float = ScalarType.Float
_LONGEST = 1 << 26  # keeps the angles' arithmetic within 32 bits
_LARGEST_RADIX = 64
_LARGEST_MATRIX = 256  # for a prime or a dynamic length; up to here it beats the convolution


@operator("wgvk.fft", is_unbounded=True)
def fft(
    x: Operand, dim: int, n: Size, count: Size, parts: int, inverse: bool, roots: int = 0
) -> Operand:
    """The first `count` terms of the transform along `dim`, which is padded with zeros to `n`.

    The first dim of `x` holds its real part and, if it has one, its imaginary part. That of the
    result holds `parts` of them. The result is divided by the square root of `n`, `roots` times.
    """
    if x.dtype is not Float:
        raise ArgumentTypeError(f"needs float32, not {x.dtype}")
    dim = wrap_dim(dim, x.rank)
    if dim == 0 or not {x.sizes[0], parts} <= {1, 2} or roots not in (0, 1, 2):
        raise ArgumentError(f"cannot transform dim {dim} of {x} into {parts} parts")
    require_at_most(n, _LONGEST, f"a transform's length is at most {_LONGEST:,}, not {n}")
    for length in (x.sizes[dim], count):
        require_at_most(1, length, "a transform needs at least one point")
        require_at_most(length, n, f"{length} points are more than a transform of {n} has")
    others = [d for d in range(1, x.rank) if d != dim]
    batch = [x.sizes[d] for d in others]

    def emit(builder: Builder, target: Operand) -> None:
        rows = x.permute(*others, 0, dim).reshape(product(batch), x.sizes[0], x.sizes[dim])
        y = _Transform(builder, 1 if inverse else -1)(rows, n, count, parts)
        if roots:
            length = as_operand(n, Float, ())
            y = mul(y, true_divide(1, length if roots == 2 else sqrt(length)))
        builder.assign(target, y.reshape(*batch, parts, count).move(-2, 0).move(-1, dim), "fft")

    return KernelResult(replaced((parts, *x.sizes[1:]), dim, count), Float, emit, x.rank - 1)


@operator("wgvk.fold_spectrum")
def fold_spectrum(x: Operand, dim: int, n: Size) -> Operand:
    """A real signal's half spectrum, with each term doubled that stands for its mirror image too.

    The real part of its transform of length `n` is then that of the whole spectrum.
    """
    dim = wrap_dim(dim, x.rank)
    x = x.narrow(dim, 0, minimum(x.sizes[dim], n // 2 + 1))
    return mul(x, IndexValue(x.sizes, lambda i: 1 + is_less(0, i[dim]) * is_less(2 * i[dim], n)))


class _Transform:
    """Makes the lazy operands of transforms whose exponent has this `sign`."""

    def __init__(self, builder: Builder, sign: int) -> None:
        self._builder, self._sign = builder, sign

    def __call__(self, x: Operand, n: Size, count: Size, parts: int) -> Operand:
        if isinstance(n, int) and (radix := _first_radix(n)) < n:
            return self._split(x.pad(2, 0, n - x.sizes[2]), radix, count, parts)
        if self._builder.at_most(n, _LARGEST_MATRIX):
            return self._by_matrix(x, n, count, parts)
        return self._by_convolution(x, n, count, parts)

    def _by_matrix(self, x: Operand, n: Size, count: Size, parts: int) -> Operand:
        *batch, given, length = x.sizes
        matrix = self._cosines(
            (given, length, parts, count), lambda i: i[1] * i[3] % n, n, lambda i: i[0] - i[2]
        ).reshape(given * length, parts * count)
        if matrix.is_constant:  # it stays float32 where weights become halves
            plain = matrix
            matrix = PackedConstant(plain, lambda builder: builder.copy_of(plain, 1, generic=False))
        return matmul(x.reshape(*batch, given * length), matrix).reshape(*batch, parts, count)

    def _split(self, x: Operand, radix: int, count: Size, parts: int) -> Operand:
        """Transforms the index's slowest digit, which is the result's fastest, then the rest."""
        rows, given, n = x.sizes
        rest, wanted = n // radix, ceil_div(count, radix)
        y = self._by_matrix(x.reshape(rows, given, radix, rest).move(3, 1), radix, radix, 2)
        twiddles = self._cosines((rest, 2, radix), lambda i: i[0] * i[2], n, lambda i: -i[1])
        y = _times(y, self._builder.copy_of(twiddles, 2, generic=False))
        y = self(y.permute(0, 3, 2, 1).reshape(rows * radix, 2, rest), rest, wanted, parts)
        y = y.reshape(rows, radix, parts, wanted).move(1, 3)
        return y.reshape(rows, parts, wanted * radix).narrow(2, 0, count)

    def _by_convolution(self, x: Operand, n: Size, count: Size, parts: int) -> Operand:
        """Uses `2 j k = j² + k² - (k - j)²`."""
        builder, length = self._builder, x.sizes[2]
        span = length + count - 1
        size = 1 << (builder.typical(span) - 1).bit_length()
        builder.at_most(span, size)  # so that a dynamic length gets another size as it grows
        builder.at_most(span, size // 4)  # or shrinks

        def chirp(sign: int, positions: Operand) -> Operand:
            period = _table(positions.sizes, lambda _: 2 * n)
            angles = pointwise("{fn.fourier.square_modulo}({0}, {1})", positions, period)
            quarters = _table(positions.sizes, lambda i: -i[0])
            return builder.copy_of(_cosine(angles, 2 * n, sign, quarters), 1, generic=False)

        def distance(index: Sizes) -> Size:
            """From 0, around the circle. No wanted term reads where that is `n` or more."""
            is_ahead = is_less(index[1], count)
            return minimum(is_ahead * index[1] + (1 - is_ahead) * (size - index[1]), n)

        turns = chirp(self._sign, _table((2, maximum(length, count)), lambda i: i[1]))
        taps = mul(chirp(-self._sign, _table((2, size), distance)), 1 / size)
        forward, backward = _Transform(builder, -1), _Transform(builder, 1)
        response = builder.stored(forward(taps.unsqueeze(0), size, size, 2))
        y = _times(x, turns.narrow(1, 0, length))
        y = _times(forward(y, size, size, 2), response)
        return _times(backward(y, size, count, 2), turns.narrow(1, 0, count)).narrow(1, 0, parts)

    def _cosines(
        self, sizes: Sizes, angle: Callable[[Sizes], Size], n: Size, shift: Callable[[Sizes], Size]
    ) -> Operand:
        return _cosine(_table(sizes, angle), n, self._sign, _table(sizes, shift))


def _first_radix(n: int) -> int:
    """A factor of `n`, such that it takes the fewest and the most even steps; or else `n`."""
    steps = max(math.ceil(math.log2(n) / math.log2(_LARGEST_RADIX)), 1)
    factors = [f for f in range(2, _LARGEST_MATRIX + 1) if n % f == 0]
    return min(factors, key=lambda f: abs(math.log(f**steps / n)), default=n)


def _table(sizes: Sizes, compute: Callable[[Sizes], Size]) -> Operand:
    """Integers that are worked out only once, unless they depend on a dynamic size."""
    probe = compute(tuple(index_variable(str(dim), size) for dim, size in enumerate(sizes)))
    return IndexValue(sizes, compute, fixed=not any(map(symbols_in, (probe, *sizes))))


def _cosine(angles: Operand, n: Size, sign: int, quarters: Operand) -> Operand:
    """The cosine of `sign * angles / n` turns plus `quarters` quarter turns, for angles below `n`.

    Whole quarter turns are taken out in integers, so they cost no digit.
    """
    whole = _table(angles.sizes, lambda _: n)
    nearest = pointwise("(4 * {0} + {1} / 2) / {1}", angles, whole)
    rest = pointwise("4 * {0} - {1} * {2}", angles, nearest, whole)
    small = mul(true_divide(rest, whole), sign * math.pi / 2)
    quadrant = pointwise("({0} + {1}) & vec4(3)", mul(nearest, sign), quarters)
    sine, cosine = (pointwise(f"{{fn.trigonometric.sin_cos}}({{0}})[{k}]", small) for k in (0, 1))
    magnitude = where(pointwise("{0} & vec4(1)", quadrant), sine, cosine)
    return where(pointwise("({0} + 1) & vec4(2)", quadrant), neg(magnitude), magnitude)


def _times(x: Operand, factor: Operand) -> Operand:
    """The complex product. Both have their parts in the last dim but one."""
    dim, own = x.rank - 2, factor.rank - 2
    straight = mul(x.narrow(dim, 0, 1), factor)
    if x.sizes[dim] == 1:
        return straight
    swapped = factor.view(factor.sizes, lambda i: replaced(i, own, 1 - i[own]))
    turned = mul(swapped, IndexValue(factor.sizes, lambda i: 2 * i[own] - 1))
    return add(straight, mul(x.narrow(dim, 1, 1), turned))


@operator("aten.fft_fftfreq")
def fftfreq(
    n: Size, d: float = 1.0, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return _frequencies([n], lambda i: i[0] - n * is_less(n, 2 * i[0] + 1), n, d, dtype)


@operator("aten.fft_rfftfreq")
def rfftfreq(
    n: Size, d: float = 1.0, dtype: ScalarType | None = None, *placement: object
) -> Operand:
    return _frequencies([n // 2 + 1], lambda i: i[0], n, d, dtype)


def _frequencies(
    sizes: Sequence[Size],
    cycles: Callable[[Sizes], Size],
    n: Size,
    spacing: float,
    dtype: ScalarType | None,
) -> Operand:
    require_at_most(0, n, f"a length cannot be negative, as {n} is")
    dtype = Float if dtype is None else dtype
    if not dtype.is_floating_point:
        raise ArgumentTypeError(f"frequencies are floats, not {dtype}")
    duration = mul(as_operand(n, widened(dtype), ()), spacing)
    return true_divide(IndexValue(sizes, cycles).to(duration.dtype), duration).to(dtype)
