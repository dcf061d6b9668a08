"""Logic on bits and on truth values."""

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.promotion import OperandLike, pointwise, result_type, rounded
from wgvk.ops.registry import operator

Bool = ScalarType.Bool


def _spellings(name: str, method: str) -> list[str]:
    """The overloads of `torch.bitwise_NAME` and of the Python operator."""
    names = [f"aten.bitwise_{name}", f"aten.__{method}__"]
    by_scalar = "Tensor_Scalar" if "shift" in name else "Scalar"
    return [
        *(f"{names[0]}.{overload}" for overload in ("Tensor", by_scalar, "Scalar_Tensor")),
        *(f"{names[1]}.{overload}" for overload in ("Tensor", "Scalar")),
    ]


def _on_bits(on_integers: str, on_bools: str | None, *values: OperandLike) -> Operand:
    dtype = result_type(*values)
    code = on_bools if dtype is Bool else on_integers
    if code is None or dtype.is_floating_point:
        raise ArgumentTypeError(f"needs integers{' or bools' if on_bools else ''}, not {dtype}")
    return pointwise(code, *values)


@operator(*_spellings("and", "and"))
def bitwise_and(x: OperandLike, y: OperandLike) -> Operand:
    return _on_bits("{0} & {1}", "{0} & {1}", x, y)


@operator(*_spellings("or", "or"))
def bitwise_or(x: OperandLike, y: OperandLike) -> Operand:
    return _on_bits("{0} | {1}", "{0} | {1}", x, y)


@operator(*_spellings("xor", "xor"))
def bitwise_xor(x: OperandLike, y: OperandLike) -> Operand:
    return _on_bits("{0} ^ {1}", "{0} != {1}", x, y)


@operator("aten.bitwise_not")
def bitwise_not(x: Operand) -> Operand:
    return _on_bits("~{0}", "!{0}", x)


@operator(*_spellings("left_shift", "lshift"))
def shift_left(x: OperandLike, count: OperandLike) -> Operand:
    return _on_bits("{fn.integer.shift_left}({0}, {1})", None, x, count)


@operator(*_spellings("right_shift", "rshift"))
def shift_right(x: OperandLike, count: OperandLike) -> Operand:
    return _on_bits("{fn.integer.shift_right}({0}, {1})", None, x, count)


def _truth(x: Operand) -> Operand:
    return rounded(x).to(Bool)


@operator("aten.logical_and")
def logical_and(x: Operand, y: Operand) -> Operand:
    return bitwise_and(_truth(x), _truth(y))


@operator("aten.logical_or")
def logical_or(x: Operand, y: Operand) -> Operand:
    return bitwise_or(_truth(x), _truth(y))


@operator("aten.logical_xor")
def logical_xor(x: Operand, y: Operand) -> Operand:
    return bitwise_xor(_truth(x), _truth(y))


@operator("aten.logical_not")
def logical_not(x: Operand) -> Operand:
    return bitwise_not(_truth(x))
