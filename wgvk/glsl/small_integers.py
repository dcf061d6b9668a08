"""Computes 8- and 16-bit integers, which WGSL lacks, in 32 bits.

Each value is kept in the range of its own type, so only the results that can leave it are wrapped.
"""

from functools import partial

from wgvk.glsl.spirv import U32, Glsl, Instruction, Module, Numeric, Op

_CAN_OVERFLOW = {Op.IAdd, Op.ISub, Op.IMul, Op.SDiv, Op.SNegate, Op.Not, Op.ShiftLeftLogical}
_CAN_OVERFLOW |= {Op.ConvertFToS, Op.ConvertFToU, Op.BitFieldInsert, Op.ExtInst}
# Int16, Int8, and those for storing either.
_CAPABILITIES = {22, 39, 4448, 4449, 4450}
_EXTENSION = 10


def widen_small_integers(module: Module) -> None:
    module.rewrite(partial(_widened, module))
    small = set[int]()  # the types that hold some, whose offsets and strides no longer apply
    for op, _, result, operands in module.declarations:
        is_aggregate = op in (Op.TypeArray, Op.TypeRuntimeArray, Op.TypeStruct)
        is_number = op in (Op.TypeInt, Op.TypeVector)
        if (is_aggregate and small & set(operands)) or (
            is_number and is_small(module.numeric(result))
        ):
            small.add(result)
    module.declarations = [
        x._replace(operands=(max(x.operands[0], 32), x.operands[1])) if x.op == Op.TypeInt else x
        for x in module.declarations
        if not (x.op in (Op.Decorate, Op.MemberDecorate) and x.operands[0] in small)
        and x.op != _EXTENSION
        and not (x.op == Op.Capability and x.operands[0] in _CAPABILITIES)
    ]


def is_small(type: Numeric | None) -> bool:
    """Whether it is an integer type of 8 or 16 bits."""
    return type is not None and type.kind in "iu" and type.bits < 32


def _widened(module: Module, instruction: Instruction) -> int | None:
    op, type, _, operands = instruction
    if not type or not (result := module.numeric(type)):
        return None
    if op in _CAN_OVERFLOW and is_small(result):
        return _wrapped(module, module.emit(op, type, *operands), result)
    if op not in (Op.SConvert, Op.UConvert, Op.Bitcast):
        return None
    (value,) = operands
    source = module.numeric(value)
    assert source
    if op == Op.Bitcast:
        is_plain = source.bits == result.bits >= 32
        return None if is_plain else _regrouped(module, value, source, result)
    if not is_small(source) and not is_small(result):
        return None
    read_as = source._replace(kind="i" if op == Op.SConvert else "u")
    if read_as != source:
        value = _wrapped(module, module.emit(Op.Bitcast, read_as, value), read_as)
    if 64 in (source.bits, result.bits):
        value = module.emit(op, result._replace(kind=read_as.kind), value)
    value = value if read_as.kind == result.kind else module.emit(Op.Bitcast, result, value)
    return _wrapped(module, value, result)


def _wrapped(module: Module, value: int, type: Numeric) -> int:
    if not is_small(type):
        return value
    spare = module.constant(U32._replace(lanes=type.lanes), 32 - type.bits)
    down = Op.ShiftRightArithmetic if type.kind == "i" else Op.ShiftRightLogical
    return module.emit(down, type, module.emit(Op.ShiftLeftLogical, type, value, spare), spare)


def _regrouped(module: Module, value: int, source: Numeric, result: Numeric) -> int | None:
    """A bitcast, by way of pieces as wide as the narrower type, each in a word of its own."""
    if "f" in (type.kind for type in (source, result) if type.bits == 64):
        return None  # WGSL cannot take a float64 apart
    piece, emit = min(source.bits, result.bits), module.emit
    wide, whole = (Numeric("u", max(type.bits, 32)) for type in (source, result))
    pieces = []
    for scalar in module.components(value, source):
        bits = _bits_of(module, scalar, source._replace(lanes=1))
        for shift in range(0, source.bits, piece):
            part = emit(Op.ShiftRightLogical, wide, bits, module.constant(U32, shift))
            part = emit(Op.BitwiseAnd, wide, part, module.constant(wide, (1 << piece) - 1))
            pieces.append(part if wide == whole else emit(Op.UConvert, whole, part))
    scalars = []
    while pieces:
        bits = pieces.pop(0)
        for shift in range(piece, result.bits, piece):
            part = emit(Op.ShiftLeftLogical, whole, pieces.pop(0), module.constant(U32, shift))
            bits = emit(Op.BitwiseOr, whole, bits, part)
        scalars.append(_with_bits(module, bits, result._replace(lanes=1)))
    return scalars[0] if result.lanes == 1 else emit(Op.CompositeConstruct, result, *scalars)


_SINGLE, _PAIR = Numeric("f", 32), Numeric("f", 32, 2)


def _bits_of(module: Module, value: int, type: Numeric) -> int:
    if type != Numeric("f", 16):
        return module.emit(Op.Bitcast, Numeric("u", max(type.bits, 32)), value)
    single = module.emit(Op.FConvert, _SINGLE, value)
    pair = module.emit(Op.CompositeConstruct, _PAIR, single, single)
    return module.extended(Glsl.PackHalf2x16, U32, pair)


def _with_bits(module: Module, bits: int, type: Numeric) -> int:
    if type != Numeric("f", 16):
        return _wrapped(module, module.emit(Op.Bitcast, type, bits), type)
    pair = module.extended(Glsl.UnpackHalf2x16, _PAIR, bits)
    return module.emit(Op.FConvert, type, module.emit(Op.CompositeExtract, _SINGLE, pair, 0))
