"""Weights that stay packed on the GPU, and are unpacked in the loads of whatever reads them."""

from collections.abc import Callable

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import IndexValue, Operand, PackedConstant, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType, is_bitw8
from wgvk.layout.symbolic import Size, ceil_div, round_up
from wgvk.ops.pointwise import add, mul, sub
from wgvk.ops.promotion import require_floats
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

Int, Float = ScalarType.Int, ScalarType.Float
# For each packing: the bits of a code, and in which of its byte's fields the first code lies.
_PACKINGS = {"bytes": (8, 0), "low_first": (4, 0), "high_first": (4, 1), "2bit": (2, 0)}


def codes_per_byte(packing: str) -> int:
    return 8 // _PACKINGS[packing][0]


@operator("wgvk.dequantize", stays_packed=True)
def dequantize(
    codes: Operand,
    scales: Operand | None,
    zero_points: Operand | None,
    group_size: int,
    packing: str = "bytes",
    dtype: ScalarType = Float,
) -> Operand:
    """The matrix `(code[n, k] - zero_points[n, g]) * scales[n, g]`, with `g = k // group_size`.

    With the packing "low_first" or "high_first", each byte holds two codes as `code + 8`, and the
    name says in which nibble the even k is. With "2bit", it holds four as `code + 2`, from its
    lowest bits up.
    """
    if codes.rank != 2 or not is_bitw8(codes.dtype):
        raise ArgumentTypeError(f"the codes must be a matrix of bytes, not {codes}")
    if packing not in _PACKINGS or group_size < 1:
        raise ArgumentError(f"there is no packing {packing!r} in groups of {group_size}")
    bits, unsigned, offset = _unsigned(codes, packing)
    n, k = unsigned.sizes
    require_floats(*filter(None, [scales]))
    for parameter in filter(None, (scales, zero_points)):
        require_sizes(parameter, (n, ceil_div(k, group_size)))

    def weights(levels: Operand, scales: Operand | None, zero_points: Operand | None) -> Operand:
        for apply, per_group in ((sub, zero_points), (mul, scales)):
            if per_group is not None:
                spread = per_group.view((n, k), lambda i: (i[0], i[1] // group_size))
                levels = apply(levels, spread.to(Float))
        return levels.retyped(dtype)

    def prepare(builder: Builder) -> Operand:
        levels = extracted(in_words(builder, unsigned, bits), bits, offset, scales is not None)
        return weights(levels, *(x and by_columns(builder, x) for x in (scales, zero_points)))

    plain = weights(sub(unsigned, offset).to(Float), scales, zero_points)
    return PackedConstant(plain, prepare) if plain.is_constant else plain


@operator("wgvk.tied_weight")
def tied_weight(weight: Operand) -> Operand:
    """`weight`, read from the copy that a linear layer has packed."""
    return PackedConstant(weight, lambda builder: by_columns(builder, weight))


def in_words(
    builder: Builder, codes: Operand, bits: int, place: Callable[[Size], Size] | None = None
) -> Operand:
    """For each of a matrix's codes, the word of a packed copy that holds it.

    A word holds neighbours along k, and one load gives the words of four neighbours along n.
    They lie in order, unless `place` gives each one's lowest bit.
    """
    k, per_word = codes.sizes[1], 32 // bits
    whole = codes.pad(1, 0, round_up(k, per_word) - k)
    parts = [whole.narrow(1, j, ceil_div(k, per_word), per_word) for j in range(per_word)]
    joined = " | ".join(
        f"({{{j}}} << vec4({place(j) if place else bits * j}u))" for j in range(per_word)
    )
    words = builder.copy_of(Pointwise(joined, parts, Int).permute(1, 0), 1, generic=not place)
    return words.view(codes.sizes, lambda index: (index[1] // per_word, index[0]))


def extracted(words: Operand, bits: int, offset: int, is_scaled: bool) -> Operand:
    """Each code, as a float, from the word that holds it."""
    count = 16 // bits
    half = IndexValue(words.sizes, lambda index: index[1] // count % 2 * 16)
    place = IndexValue(words.sizes, lambda index: index[1] % count * bits)
    code = f"(({{0}} >> vec4u({{1}})) & (vec4({2**bits - 1}) << vec4u({{2}})))"
    if is_scaled:
        # Where it lies, it counts units in the mantissa of a power of two: far cheaper than a
        # conversion. Only a driver's folding a constant factor into the difference could spoil it.
        power = "((vec4(150) - {2}) << vec4(23u))"
        code = f"bitcast<vec4f>({code} | {power}) - (bitcast<vec4f>{power} + {offset}.0)"
    else:
        code = f"vec4f(({code} >> vec4u({{2}})) - {offset})"
    return Pointwise(code, [words, half, place], Float)


def by_columns(builder: Builder, matrix: Operand) -> Operand:
    return builder.vectorised(matrix.permute(1, 0), 1).permute(1, 0)


def _unsigned(codes: Operand, packing: str) -> tuple[int, Operand, int]:
    """The bits of a code, each code as an int32 that is not negative, and what has been added."""
    if packing == "bytes":
        offset = 128 * (codes.dtype.numpy.kind == "i")
        return 8, add(codes.to(Int), offset), offset
    (bits, first), count = _PACKINGS[packing], codes_per_byte(packing)
    sizes = (codes.sizes[0], count * codes.sizes[1])
    holders = codes.to(Int).view(sizes, lambda index: (index[0], index[1] // count))
    shifts = IndexValue(sizes, lambda index: (index[1] + first) % count * bits, fixed=True)
    code = f"({{0}} >> vec4u({{1}})) & vec4({2**bits - 1})"
    return bits, Pointwise(code, [holders, shifts], Int), 2 ** (bits - 1)
