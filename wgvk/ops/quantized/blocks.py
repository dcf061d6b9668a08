"""GGUF's block formats. Each says where its fields lie; all are then packed and read alike."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import IndexValue, Operand, PackedConstant, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.ops.kernels.gemv import BlockMatrix, Factored
from wgvk.ops.pointwise import add, mul, neg, sub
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


@operator("wgvk.dequantize_blocks", stays_packed=True)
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
        return PackedConstant(plain, partial(_widened, data)) if data.is_constant else plain
    (weights, nbytes, find_fields), (rows, length) = FORMATS[format], data.sizes
    if length % nbytes != 0:
        raise ArgumentError(f"the rows of {data} are no whole blocks of {format}")
    fields = find_fields(_Blocks(data.to(Int).reshape(rows, length // nbytes, nbytes)))
    plain = _weights(fields, weights, None)
    if not data.is_constant:
        return plain
    return BlockMatrix(plain, *(partial(make, fields, weights) for make in (_weights, _factored)))


def _widened(data: Operand, builder: Builder) -> Operand:
    return by_columns(builder, data).to(Float)


def _weights(fields: _Fields, per_block: int, builder: Builder | None) -> Operand:
    """The matrix, from packed copies of the fields if there is a builder to make them."""
    codes, scales, offsets = _read(fields, per_block, builder)
    if fields.levels:
        levels = _looked_up(codes, fields.levels)
    elif len(fields.planes) > 1 or offsets:
        levels = sub(_lifted(codes), 2.0**codes.bits + fields.zero)
    else:
        levels = extracted(codes.words, codes.bits, fields.zero, is_scaled=True)
    return add(mul(levels, scales), offsets) if offsets else mul(levels, scales)


def _factored(fields: _Fields, per_block: int, builder: Builder) -> Factored:
    """A weight then takes a shift, a mask and its multiply-add."""
    codes, scales, offsets = _read(fields, per_block, builder)
    levels = _looked_up(codes, fields.levels) if fields.levels else _lifted(codes)
    excess = mul(scales, 0.0 if fields.levels else -(2.0**codes.bits + fields.zero))
    parts = levels, scales, add(offsets, excess) if offsets else excess
    block = per_block // max(int(x.sizes[2]) for x in (*fields.scales, *fields.offsets))
    return Factored(*(x.permute(1, 0) for x in parts), block)  # type: ignore[call-arg, arg-type]


class _Codes(NamedTuple):
    """Each weight's code is `bits` bits of a word, from a place on."""

    words: Operand
    places: Operand
    bits: int


def _read(
    fields: _Fields, per_block: int, builder: Builder | None
) -> tuple[_Codes, Operand, Operand | None]:
    """Each weight's code, scale and offset."""
    rows, blocks = fields.scales[0].sizes[:2]
    sizes, are_joined = (rows, blocks * per_block), len(fields.planes) > 1

    def by_column(compute: Callable[[Size], Size]) -> Operand:
        return IndexValue(sizes, lambda index: compute(index[1]), fixed=True)

    def place(k: Size, bits: int) -> Size:
        """In planes that are joined, neighbours are a byte apart, so four are joined at once."""
        return k % 4 * 8 + k // 4 % (8 // bits) * bits if are_joined else k % (32 // bits) * bits

    def words_of(codes: Operand, bits: int) -> Operand:
        """Without a builder, each word holds only the code that is asked of it."""
        codes, own = codes.reshape(*sizes), partial(place, bits=bits)
        if builder:
            return in_words(builder, codes, bits, own)
        return _integers("{0} << vec4u({1})", codes, by_column(own))

    def spread(factor: Operand) -> Operand:
        group, flat = per_block // factor.sizes[2], factor.reshape(rows, blocks * factor.sizes[2])
        if builder:
            flat = builder.copy_of(flat.permute(1, 0), 1, generic=False).permute(1, 0)
        return flat.view(sizes, lambda index: (index[0], index[1] // group)).to(Float)

    def in_bytes(codes: Operand, bits: int, at: int) -> Operand:
        fields = f"({{0}} >> vec4u({{1}})) & vec4({(2**bits - 1) * 0x01010101})"
        shifts = by_column(lambda k: place(k // 4 * 4, bits))
        return _integers(f"({fields}) << vec4({at}u)", words_of(codes, bits), shifts)

    (low, bits), *others = fields.planes
    if are_joined:
        ((high, more),) = others
        words = _integers("{0} | {1}", in_bytes(low, bits, 0), in_bytes(high, more, bits))
        codes = _Codes(words, by_column(lambda k: k % 4 * 8), bits + more)
    else:
        codes = _Codes(words_of(low, bits), by_column(partial(place, bits=bits)), bits)
    offsets = reduce(mul, map(spread, fields.offsets)) if fields.offsets else None
    return codes, reduce(mul, map(spread, fields.scales)), offsets


def _lifted(codes: _Codes) -> Operand:
    """Each code plus `2 ** bits`: it fills the top of that power's mantissa.

    A driver may regroup the terms of a sum, which `extracted`'s large powers would not survive.
    """
    words, places, bits = codes
    top = f"(vec4u({{0}}) << ({32 - bits}u - vec4u({{1}}))) >> vec4(9u)"
    mantissa = f"({top}) & vec4({2**bits - 1 << 23 - bits}u)"
    return Pointwise(
        f"bitcast<vec4f>(({mantissa}) | vec4({127 + bits << 23}u))", [words, places], Float
    )


def _looked_up(codes: _Codes, levels: Sequence[int]) -> Operand:
    """The level of each 4-bit code, from a table of bytes in four constants."""
    packed = bytes(level % 256 for level in levels)
    table = [f"vec4({int.from_bytes(packed[at : at + 4], 'little')}u)" for at in range(0, 16, 4)]
    has_4, has_8 = (f"({{0}} & vec4({bit})) != vec4(0)" for bit in (4, 8))
    pairs = (f"select({table[at]}, {table[at + 1]}, {has_4})" for at in (0, 2))
    top = f"select({', '.join(pairs)}, {has_8}) << vec4u((~{{0}} & vec4(3)) * 8)"
    lowest = _integers("{0} >> vec4u({1})", codes.words, codes.places)
    return Pointwise(f"vec4f(bitcast<vec4i>({top}) >> vec4(24u))", [lowest], Float)
