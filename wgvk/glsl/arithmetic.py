"""Rewrites the arithmetic that naga would change or refuse."""

from functools import partial

from wgvk.glsl.spirv import Glsl, Instruction, Module, Numeric, Op

_INFINITY = 0x7F800000
_LARGEST_DOUBLE = 0x7FEFFFFFFFFFFFFF


def spell_out_arithmetic(module: Module) -> None:
    module.rewrite(partial(_spelled_out, module))


def _spelled_out(module: Module, instruction: Instruction) -> int | None:
    op, type, _, operands = instruction
    result = module.numeric(type) if type else None
    if op in (Op.IAddCarry, Op.ISubBorrow, Op.UMulExtended, Op.SMulExtended):
        return module.emit(Op.CompositeConstruct, type, *_double_word(module, op, *operands))
    if result is None:
        return None
    if op in (Op.SMod, Op.SRem):
        return _remainder(module, op, result, *operands)
    if op == Op.SNegate and result.kind == "u":
        return module.emit(Op.ISub, result, module.constant(result, 0), *operands)
    if op == Op.FUnordNotEqual:  # WGSL's `!=` is false for NaN on some drivers
        return module.emit(Op.LogicalNot, result, module.emit(Op.FOrdEqual, result, *operands))
    if op in (Op.IsNan, Op.IsInf):
        return _float_test(module, op, result, *operands)
    is_search = op == Op.ExtInst and operands[1] in (Glsl.FindILsb, Glsl.FindSMsb, Glsl.FindUMsb)
    if (op == Op.BitCount or is_search) and (own := module.numeric(operands[-1])) != result:
        assert own  # in WGSL, these give the type of their argument
        return module.emit(Op.Bitcast, result, module.emit(op, own, *operands))
    return None


def _remainder(module: Module, op: int, type: Numeric, a: int, b: int) -> int:
    """naga would take it through float32. SMod has the sign of `b`, and SRem that of `a`."""
    emit, zero, test = module.emit, module.constant(type, 0), Numeric("b", 1, type.lanes)
    rest = emit(Op.ISub, type, a, emit(Op.IMul, type, emit(Op.SDiv, type, a, b), b))
    if op == Op.SRem:
        return rest
    signs_differ = emit(Op.SLessThan, test, emit(Op.BitwiseXor, type, rest, b), zero)
    is_off = emit(Op.Select, test, signs_differ, emit(Op.INotEqual, test, rest, zero), signs_differ)
    return emit(Op.Select, type, is_off, emit(Op.IAdd, type, rest, b), rest)


def _float_test(module: Module, op: int, test: Numeric, x: int) -> int:
    """WGSL has no `isnan` or `isinf`, but can look at the bits."""
    own, single, words = (
        module.numeric(x),
        Numeric("f", 32, test.lanes),
        Numeric("u", 32, test.lanes),
    )
    assert own
    if op == Op.IsInf and own.bits == 64:
        magnitude = module.extended(Glsl.FAbs, own, x)
        return module.emit(
            Op.FOrdGreaterThan, test, magnitude, module.constant(own, _LARGEST_DOUBLE)
        )
    bits = module.emit(
        Op.Bitcast, words, x if own == single else module.emit(Op.FConvert, single, x)
    )
    magnitude = module.emit(Op.BitwiseAnd, words, bits, module.constant(words, 0x7FFFFFFF))
    compare = Op.UGreaterThan if op == Op.IsNan else Op.IEqual
    return module.emit(compare, test, magnitude, module.constant(words, _INFINITY))


def _double_word(module: Module, op: int, a: int, b: int) -> tuple[int, int]:
    """The low and the high word of a sum, a difference or a product."""
    own = module.numeric(a)
    assert own
    words, test = own._replace(kind="u"), Numeric("b", 1, own.lanes)
    number = partial(module.constant, words)

    def word(op: int, *operands: int) -> int:
        return module.emit(op, words, *operands)

    a, b = (x if own == words else word(Op.Bitcast, x) for x in (a, b))
    if op in (Op.IAddCarry, Op.ISubBorrow):
        low = word(Op.IAdd if op == Op.IAddCarry else Op.ISub, a, b)
        wraps = module.emit(Op.ULessThan, test, *((low, a) if op == Op.IAddCarry else (a, b)))
        return low, word(Op.Select, wraps, number(1), number(0))

    def halves(x: int) -> tuple[int, int]:
        return word(Op.BitwiseAnd, x, number(0xFFFF)), word(Op.ShiftRightLogical, x, number(16))

    (a0, a1), (b0, b1) = halves(a), halves(b)
    middle = halves(word(Op.IAdd, word(Op.IMul, a0, b1), halves(word(Op.IMul, a0, b0))[1]))
    crossed = halves(word(Op.IAdd, word(Op.IMul, a1, b0), middle[0]))
    high = word(Op.IAdd, word(Op.IAdd, word(Op.IMul, a1, b1), middle[1]), crossed[1])
    if op == Op.UMulExtended:
        return word(Op.IMul, a, b), high
    for x, other in ((a, b), (b, a)):  # a negative factor has counted as itself plus 2^32
        high = word(Op.ISub, high, word(Op.IMul, word(Op.ShiftRightLogical, x, number(31)), other))
    return module.emit(Op.Bitcast, own, word(Op.IMul, a, b)), module.emit(Op.Bitcast, own, high)
