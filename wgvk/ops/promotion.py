"""PyTorch's rules for the dtype and the sizes of an elementwise result."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from wgvk.codegen.operands import Fill, IndexValue, Number, Operand, Pointwise, Stored
from wgvk.errors import ArgumentError, ArgumentTypeError, Float64Error, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.symbolic import Expr, Size, Sizes, bounds, substitute, symbol, symbols_in

type Scalar = Number | Expr
type OperandLike = Operand | Scalar
_DIGIT = 1 << 24  # which a float32 holds exactly


def category(dtype: ScalarType) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if dtype.is_floating_point else int(dtype is not ScalarType.Bool)


def dtype_of(value: OperandLike) -> ScalarType:
    """A tensor's dtype, or the one that PyTorch gives a Python number."""
    if isinstance(value, Operand):
        if value.dtype.is_quantized:
            raise UnsupportedError(f"cannot compute on the codes of a {value.dtype} tensor")
        return value.dtype
    for kind, dtype in ((bool, "Bool"), (int, "Long"), (Expr, "Long"), (float, "Float")):
        if isinstance(value, kind):
            return ScalarType[dtype]
    raise ArgumentTypeError(f"expected a tensor or a number, not {value!r}")


def promote_types(a: ScalarType, b: ScalarType) -> ScalarType:
    """The smallest dtype that holds both."""
    if a is not b and (category(a), a.itemsize) == (category(b), b.itemsize):
        return ScalarType.Float if a.is_floating_point else ScalarType.Short
    return max(a, b, key=lambda dtype: (category(dtype), dtype.itemsize))


def result_type(*values: OperandLike) -> ScalarType:
    """As `torch.result_type`: a number or a rank-0 tensor counts only by its category."""
    tiers: dict[int, list[ScalarType]] = {}
    for value in values:
        tier = (0 if value.rank else 1) if isinstance(value, Operand) else 2
        tiers.setdefault(tier, []).append(dtype_of(value))
    return max((reduce(promote_types, tiers[tier]) for tier in sorted(tiers)), key=category)


def float_type(*values: OperandLike) -> ScalarType:
    """The result's dtype for operators that turn integers into floats."""
    dtype = result_type(*values)
    return dtype if dtype.is_floating_point else ScalarType.Float


def widened(dtype: ScalarType) -> ScalarType:
    """The dtype for intermediate results: float32 in place of the 16-bit floats."""
    return ScalarType.Float if dtype.wgsl == "f32" else dtype


def integer_range(dtype: ScalarType) -> range:
    """The values of an integer dtype."""
    count = 1 << 8 * dtype.itemsize
    return range(count) if dtype.numpy.kind == "u" else range(-count // 2, count // 2)


def broadcast_sizes(*shapes: Sequence[Size]) -> Sizes:
    """The sizes that all of `shapes` broadcast to."""
    message = f"sizes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
    sizes: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[dim] == 1:
                sizes[dim] = size
            elif size != 1:
                require_equal(sizes[dim], size, message)
    return tuple(sizes)


def as_operand(value: OperandLike, dtype: ScalarType, sizes: Sequence[Size]) -> Operand:
    """A tensor or a number as an operand of this dtype and these sizes."""
    if isinstance(value, Operand):
        return value.to(dtype).expand(*sizes)
    if isinstance(value, Expr):
        return _size_as_operand(value, widened(dtype), sizes).retyped(dtype)
    dtype_of(value)
    if isinstance(value, float) and category(dtype) == 1 and not abs(value) < 2.0**63:
        raise ArgumentError(f"{value} cannot be converted to {dtype}")
    if category(dtype) == 1:
        limits = integer_range(dtype)
        value = limits.start + (int(value) - limits.start) % (limits.stop - limits.start)
    return Fill(sizes, dtype, value)


def _size_as_operand(size: Size, dtype: ScalarType, sizes: Sequence[Size]) -> Operand:
    """Kernels get sizes in 32 bits, so one that may need more, such as a square, goes in digits."""
    limits = {x.text: symbol(x.text, x.low, min(x.high, 2**31 - 2)) for x in symbols_in(size)}
    low, high = bounds(substitute(size, limits))
    if low >= -(2**31) and high < 2**31:
        return IndexValue(sizes, lambda _: size).to(dtype)
    for signed in (size, -1 - size):
        require_at_most(signed, 2**63 - 1, f"{size} does not fit in int64")
    wide = ScalarType.Float if dtype is ScalarType.Bool else dtype
    top, digits = size // _DIGIT**2, (size // _DIGIT % _DIGIT, size % _DIGIT)
    total = IndexValue(sizes, lambda _: top).to(wide)
    for digit in digits:
        total = pointwise(
            "{0} + {1}", pointwise("{0} * {1}", total, _DIGIT), as_operand(digit, wide, sizes)
        )
    return total.to(dtype)


def rounded(x: Operand) -> Operand:
    """`x` as it would be stored. Until then, a 16-bit float carries the digits of a float32.

    Those do no harm, except to an operator that jumps, such as a comparison or a floor.
    """
    if isinstance(x, Stored) or widened(x.dtype) is x.dtype:
        return x
    if isinstance(x, Fill):
        return Fill(x.sizes, x.dtype, _to_16_bits(x.value, x.dtype))
    return x.to(ScalarType.Float).to(x.dtype)


def _to_16_bits(value: Number, dtype: ScalarType) -> float:
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype is ScalarType.Half:
            return float(np.float16(single))
        fraction, exponent = np.frexp(single)
        return float(np.ldexp(np.rint(fraction * 256) / 256, exponent))


def broadcast(values: Sequence[OperandLike], dtype: ScalarType) -> list[Operand]:
    """The values as operands of one dtype and equal sizes."""
    sizes = broadcast_sizes(*(value.sizes for value in values if isinstance(value, Operand)))
    return [as_operand(value, dtype, sizes) for value in values]


def pointwise(
    code: str,
    *values: OperandLike,
    dtype: ScalarType | None = None,
    result: ScalarType | None = None,
) -> Operand:
    """`code` (see Pointwise) on the broadcast values, promoted or else converted to `dtype`."""
    dtype = result_type(*values) if dtype is None else dtype
    return Pointwise(code, broadcast(values, dtype), dtype if result is None else result)


def float_pointwise(code: str, *values: OperandLike) -> Operand:
    """`pointwise` for operators that turn integers into floats."""
    return pointwise(code, *values, dtype=float_type(*values))


def stepwise(code: str, *values: OperandLike, result: ScalarType | None = None) -> Operand:
    """`pointwise` for operators that jump, whose arguments must be `rounded`."""
    return pointwise(code, *map(rounded, broadcast(values, result_type(*values))), result=result)


def approximation(name: str, code: str, *values: OperandLike) -> Operand:
    """`float_pointwise` for a function that is only as accurate as float32 needs."""
    refuse_float64(name, *values)
    return float_pointwise(code, *values)


def refuse_float64(name: str, *values: OperandLike) -> None:
    """Raises where the function `name` would give a float64 result with float32's digits."""
    if result_type(*values) is ScalarType.Double:
        raise Float64Error(f"Vulkan has no float64 {name}")


def require_floats(*operands: Operand) -> None:
    """Refuses integers and bools, for operators that PyTorch does not promote."""
    for operand in operands:
        if not operand.dtype.is_floating_point:
            raise ArgumentTypeError(f"needs floating-point tensors, not {operand.dtype}")


def require_one_dtype(*operands: Operand | None) -> None:
    """Refuses mixed dtypes, for operators that PyTorch does not promote."""
    dtypes = dict.fromkeys(dtype_of(operand) for operand in operands if operand is not None)
    if len({dtype.wgsl if dtype.is_floating_point else dtype for dtype in dtypes}) > 1:
        raise ArgumentTypeError(f"needs tensors of one dtype, not {' and '.join(map(str, dtypes))}")
