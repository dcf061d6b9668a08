"""GGUF's block formats. Each says where its fields lie; all are then packed and read alike."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import IndexValue, Operand, PackedConstant, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.ops.pointwise import add, mul, neg
from wgvk.ops.quantized.packed import by_columns, extracted, in_words
from wgvk.ops.registry import operator
from wgvk.ops.views import cat

Int, Float = ScalarType.Int, ScalarType.Float


class _Fields(NamedTuple):
    """A weight is `level * product(scales) + product(offsets)`. All are [rows, blocks, count].

    Attributes:
        planes: The parts of a code, each with its number of bits, the lowest first.
        zero: The code of level 0, unless `levels` lists them all.
    """

    planes: Sequence[tuple[Operand, int]]
    scales: Sequence[Operand]
    offsets: Sequence[Operand] = ()
    zero: int = 0
    levels: Sequence[int] = ()


class _Blocks(NamedTuple):
    """A matrix of blocks, as int32 [rows, blocks, bytes]."""

    raw: Operand

    def plane(self, start: int, count: int, bits: int, run: int = 1) -> tuple[Operand, int]:
        """Codes that fill the lowest field of `run` bytes, then their next field, and so on."""
        sizes, span = (*self.raw.sizes[:2], count), run * 8 // bits
        holders = self.raw.view(sizes, lambda i: (*i[:2], start + i[2] // span * run + i[2] % run))
        shifts = IndexValue(sizes, lambda i: i[2] % span // run * bits, fixed=True)
        return _integers(f"({{0}} >> vec4u({{1}})) & vec4({2**bits - 1})", holders, shifts), bits

    def codes(self, start: int, count: int, bits: int = 8, run: int = 1) -> Operand:
        return self.plane(start, count, bits, run)[0]

    def half(self, start: int, sign: int = 1) -> Operand:
        word = _integers("{0} | ({1} << vec4(8u))", *(self.codes(start + n, 1) for n in (0, 1)))
        lanes = ", ".join(f"unpack2x16float(u32({{0}}.{lane})).x" for lane in "xyzw")
        value = Pointwise(f"vec4f({lanes})", [word], Float)
        return (value if sign > 0 else neg(value)).retyped(ScalarType.Half)


def _integers(code: str, *inputs: Operand) -> Operand:
    return Pointwise(code, inputs, Int)


def _signed(values: Operand) -> Operand:
    return values.to(ScalarType.Char)


def _six_bits(low: Operand, high: Operand, zero: int = 0) -> Operand:
    return _signed(_integers(f"({{0}} | ({{1}} << vec4(4u))) - {zero}", low, high))


def _with_minimums(b: _Blocks, *planes: tuple[Operand, int]) -> _Fields:
    """Eight scales and eight minimums of six bits share twelve bytes."""

    def factors(n: int) -> Operand:
        first, nibbles = b.codes(4 + 4 * n, 4), b.codes(12, 8, 4, 4).narrow(2, 4 * n, 4)
        last = _six_bits(nibbles, _integers("{0} >> vec4(6u)", first))
        return cat([_signed(_integers("{0} & vec4(63)", first)), last], 2)

    return _Fields(planes, [b.half(0), factors(0)], [b.half(2, -1), factors(1)])


def _q2_k(b: _Blocks) -> _Fields:
    scales, minimums = (_signed(b.codes(0, 32, 4, 16).narrow(2, at, 16)) for at in (0, 16))
    return _Fields([b.plane(16, 256, 2, 32)], [b.half(80), scales], [b.half(82, -1), minimums])


def _q3_k(b: _Blocks) -> _Fields:
    scales = _six_bits(b.codes(96, 16, 4, 8), b.codes(104, 16, 2, 4), 32)
    return _Fields([b.plane(32, 256, 2, 32), b.plane(0, 256, 1, 32)], [b.half(108), scales], zero=4)


def _q6_k(b: _Blocks) -> _Fields:
    planes = [b.plane(0, 256, 4, 64), b.plane(128, 256, 2, 32)]
    return _Fields(planes, [b.half(208), _signed(b.codes(192, 16))], zero=32)


def _q8_0(b: _Blocks) -> _Fields:
    return _Fields([(_integers("{0} ^ vec4(128)", b.codes(2, 32)), 8)], [b.half(0)], zero=128)


def _iq4_xs(b: _Blocks) -> _Fields:
    scales = _six_bits(b.codes(4, 8, 4), b.codes(2, 8, 2), 32)
    return _Fields([b.plane(8, 256, 4, 16)], [b.half(0), scales], levels=_IQ4_LEVELS)


def _mxfp4(b: _Blocks) -> _Fields:
    """The levels are twice those of E2M1, so the scale is half of the block's power of two."""
    bits = "select(({0} - 1) << vec4(23u), vec4(0x200000) << vec4u({0} & vec4(1)), {0} < vec4(2))"
    power = Pointwise(f"bitcast<vec4f>({bits})", [b.codes(0, 1)], Float)
    levels = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]
    return _Fields([b.plane(1, 32, 4, 16)], [power.retyped(ScalarType.BFloat16)], levels=levels)


class Format(NamedTuple):
    """A block of `weights` takes `nbytes`."""

    weights: int
    nbytes: int
    fields: Callable[[_Blocks], _Fields]


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMATS = {
    "Q4_0": Format(32, 18, lambda b: _Fields([b.plane(2, 32, 4, 16)], [b.half(0)], zero=8)),
    "Q4_1": Format(32, 20, lambda b: _Fields([b.plane(4, 32, 4, 16)], [b.half(0)], [b.half(2)])),
    "Q5_0": Format(
        32, 22, lambda b: _Fields([b.plane(6, 32, 4, 16), b.plane(2, 32, 1)], [b.half(0)], zero=16)
    ),
    "Q5_1": Format(
        32,
        24,
        lambda b: _Fields([b.plane(8, 32, 4, 16), b.plane(4, 32, 1)], [b.half(0)], [b.half(2)]),
    ),
    "Q8_0": Format(32, 34, _q8_0),
    "Q2_K": Format(256, 84, _q2_k),
    "Q3_K": Format(256, 110, _q3_k),
    "Q4_K": Format(256, 144, lambda b: _with_minimums(b, b.plane(16, 256, 4, 32))),
    "Q5_K": Format(
        256, 176, lambda b: _with_minimums(b, b.plane(48, 256, 4, 32), b.plane(16, 256, 1, 32))
    ),
    "Q6_K": Format(256, 210, _q6_k),
    "IQ4_NL": Format(
        32, 18, lambda b: _Fields([b.plane(2, 32, 4, 16)], [b.half(0)], levels=_IQ4_LEVELS)
    ),
    "IQ4_XS": Format(256, 136, _iq4_xs),
    "MXFP4": Format(32, 17, _mxfp4),
}
FLOATS = {"F32": Float, "F16": ScalarType.Half, "BF16": ScalarType.BFloat16}


@operator("wgvk.dequantize_blocks")
def dequantize_blocks(data: Operand, format: str) -> Operand:
    """A float32 matrix from its rows in one of GGUF's formats. A constant stays packed.

    `data` is a matrix of bytes, or for "F32", "F16" and "BF16", of those floats.
    """
    if format not in FORMATS and format not in FLOATS:
        raise ArgumentError(f"there is no format {format!r}; there are {[*FLOATS, *FORMATS]}")
    if data.rank != 2 or data.dtype is not FLOATS.get(format, ScalarType.Byte):
        raise ArgumentTypeError(f"{data} is no matrix in the format {format}")
    if format == "F32":
        return data
    if format in FLOATS:
        plain = data.to(Float)
        prepare = partial(_widened, data)
    else:
        (weights, nbytes, find_fields), (rows, length) = FORMATS[format], data.sizes
        if length % nbytes != 0:
            raise ArgumentError(f"the rows of {data} are no whole blocks of {format}")
        fields = find_fields(_Blocks(data.to(Int).reshape(rows, length // nbytes, nbytes)))
        plain = _weights(fields, weights, None)
        prepare = partial(_weights, fields, weights)
    return PackedConstant(plain, prepare) if data.is_constant else plain


def _widened(data: Operand, builder: Builder) -> Operand:
    return by_columns(builder, data).to(Float)


def _weights(fields: _Fields, per_block: int, builder: Builder | None) -> Operand:
    """The matrix, from packed copies of the fields if there is a builder to make them."""
    rows, blocks = fields.scales[0].sizes[:2]
    sizes = (rows, blocks * per_block)

    def words_of(codes: Operand, bits: int) -> Operand:
        """Without a builder, each word holds only the code that is asked of it."""
        if builder:
            return in_words(builder, codes.reshape(*sizes), bits, generic=False)
        places = _places(sizes, bits)
        return _integers("{0} << vec4u({1})", codes.reshape(*sizes), places)

    def spread(factor: Operand) -> Operand:
        group, flat = per_block // factor.sizes[2], factor.reshape(rows, blocks * factor.sizes[2])
        if builder:
            flat = builder.copy_of(flat.permute(1, 0), 1, generic=False).permute(1, 0)
        return flat.view(sizes, lambda index: (index[0], index[1] // group)).to(Float)

    planes = [(words_of(codes, bits), bits) for codes, bits in fields.planes]
    if fields.levels:
        levels = _looked_up(planes[0][0], fields.levels)
    elif len(planes) > 1 or fields.offsets:
        levels = _joined(planes, fields.zero)
    else:
        levels = extracted(*planes[0], fields.zero, is_scaled=True)
    weights = mul(levels, reduce(mul, map(spread, fields.scales)))
    return add(weights, reduce(mul, map(spread, fields.offsets))) if fields.offsets else weights


def _places(sizes: Sequence[Size], bits: int) -> Operand:
    return IndexValue(sizes, lambda index: index[1] % (32 // bits) * bits, fixed=True)


def _joined(planes: Sequence[tuple[Operand, int]], zero: int) -> Operand:
    """Each code less `zero`, from the words of its planes, for a weight that is a sum.

    A driver may regroup the terms of that sum, which `extracted`'s large powers of two would not
    survive. Here the code fills the top of the mantissa of a power that is barely larger.
    """
    width = sum(bits for _, bits in planes)
    terms, inputs, at = [f"vec4({127 + width << 23}u)"], list[Operand](), 23 - width
    for words, bits in planes:
        word, place = (f"vec4u({{{len(inputs) + n}}})" for n in range(2))
        lifted = f"(({word} << ({32 - bits}u - {place})) >> vec4({32 - bits - at}u))"
        terms.append(f"({lifted} & vec4({2**bits - 1 << at}u))")
        inputs += [words, _places(words.sizes, bits)]
        at += bits
    return Pointwise(f"(bitcast<vec4f>({' | '.join(terms)}) - {2**width + zero}.0)", inputs, Float)


def _looked_up(words: Operand, levels: Sequence[int]) -> Operand:
    """The level of each 4-bit code, from a table of bytes in four constants."""
    packed = bytes(level % 256 for level in levels)
    table = [f"vec4({int.from_bytes(packed[at : at + 4], 'little')}u)" for at in range(0, 16, 4)]
    has_4, has_8 = (f"({{0}} & vec4({bit})) != vec4(0)" for bit in (4, 8))
    pairs = (f"select({table[at]}, {table[at + 1]}, {has_4})" for at in (0, 2))
    top = f"select({', '.join(pairs)}, {has_8}) << vec4u((~{{0}} & vec4(3)) * 8)"
    codes = _integers("{0} >> vec4u({1})", words, _places(words.sizes, 4))
    return Pointwise(f"vec4f(bitcast<vec4i>({top}) >> vec4(24u))", [codes], Float)
