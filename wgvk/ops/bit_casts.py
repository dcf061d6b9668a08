"""The bits of one dtype as another, of any width."""

from dataclasses import replace
from functools import reduce

from wgvk.codegen.operands import IndexValue, Operand, Pointwise, Stored, View
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import FLOAT8_MANTISSAS, ScalarType
from wgvk.layout.guards import require_equal
from wgvk.ops.bitwise import bitwise_and, bitwise_or, shift_left, shift_right
from wgvk.ops.promotion import dtype_of, rounded
from wgvk.ops.registry import Call, Tensor, composite, operator

BIT_CAST = "wgvk.bit_cast.default"

_INTEGERS = {1: ScalarType.Byte, 2: ScalarType.Short, 4: ScalarType.Int, 8: ScalarType.Long}
# For each float, the code that gives its bits and the code that takes them.
_CODES = {
    ScalarType.Half: ("{fn.half_bits.bits_of_half}({0})", "{fn.half_bits.half_of_bits}({0})"),
    ScalarType.BFloat16: ("bitcast<vec4i>({0}) >> vec4(16u)", "bitcast<vec4f>({0} << vec4(16u))"),
    ScalarType.Float: ("bitcast<vec4i>({0})", "bitcast<vec4f>({0})"),
    ScalarType.Double: ("bitcast<vec4<i64>>({0})", "bitcast<vec4<f64>>({0})"),
}


@composite("aten.view.dtype", "aten.view_copy.dtype")
def view_as_dtype(call: Call, x: Tensor, dtype: ScalarType) -> Tensor:
    """Passes know an operator by its name alone, and must not take this one for a reshape."""
    return call(BIT_CAST, x, dtype)


@operator(BIT_CAST, is_unbounded=True, only_moves=True)
def bit_cast(x: Operand, dtype: ScalarType) -> Operand:
    if dtype is dtype_of(x):
        return x
    if x.dtype.is_storage_only:
        return bit_cast(x.retyped(ScalarType.Int).to(_INTEGERS[x.dtype.itemsize]), dtype)
    if dtype.is_storage_only:
        whole = bit_cast(x, _INTEGERS[dtype.itemsize])
        return whole.retyped(dtype) if dtype in FLOAT8_MANTISSAS else whole.to(dtype)
    bits, integer = _bits(x), _INTEGERS[dtype.itemsize]
    if integer is not bits.dtype:
        if x.rank == 0:
            raise ArgumentError(f"{x} has no dim along which to become {dtype}")
        bits = (_split if dtype.itemsize < x.dtype.itemsize else _joined)(bits, integer)
    return Pointwise(_CODES[dtype][1], [bits], dtype) if dtype in _CODES else bits.to(dtype)


def _bits(x: Operand) -> Operand:
    """The integers of the same width that have the same bits."""
    integer = _INTEGERS[x.dtype.itemsize]
    if x.dtype is ScalarType.Half and (in_memory := _unconverted(x)):
        return in_memory
    if x.dtype in _CODES:
        return Pointwise(_CODES[x.dtype][0], [rounded(x)], integer)
    return x.to(integer)


def _unconverted(x: Operand) -> Operand | None:
    """The bits of halves that lie in a buffer. Loading them as floats may change a NaN's."""
    if isinstance(x, Stored) and x.dtype is ScalarType.Half and x.meta.is_buffer:
        return Stored(x.slot, replace(x.meta, dtype=ScalarType.Short), x.is_constant)
    source = _unconverted(x.source) if type(x) is View else None
    return source.view(x.sizes, x.locate) if source and isinstance(x, View) else None


def _split(bits: Operand, narrow: ScalarType) -> Operand:
    """Each element's parts, the lowest first."""
    ratio = bits.dtype.itemsize // narrow.itemsize
    sizes = (*bits.sizes[:-1], bits.sizes[-1] * ratio)
    wholes = bits.view(sizes, lambda index: (*index[:-1], index[-1] // ratio))
    shifts = IndexValue(sizes, lambda index: index[-1] % ratio * 8 * narrow.itemsize, fixed=True)
    return shift_right(wholes, shifts).to(narrow)


def _joined(bits: Operand, wide: ScalarType) -> Operand:
    ratio, width = wide.itemsize // bits.dtype.itemsize, 8 * bits.dtype.itemsize
    last, length = bits.rank - 1, bits.sizes[-1]
    require_equal(length % ratio, 0, f"the last size, {length}, must be a multiple of {ratio}")
    parts = (bits.narrow(last, at, length // ratio, ratio).to(wide) for at in range(ratio))
    unsigned = (bitwise_and(part, (1 << width) - 1) for part in parts)
    return reduce(bitwise_or, (shift_left(part, at * width) for at, part in enumerate(unsigned)))
