"""Hides from WGSL the constants that it refuses, and that GLSL takes.

Those are infinity and NaN, and a divisor of 0 or a shift past the width, as in a branch that a
specialization constant turns off.
"""

import math
import struct

from wgvk.glsl.spirv import PRIVATE, Instruction, Module, Numeric, Op

# How many of an instruction's operands are ids, where plain numbers follow.
_LEADING_IDS = {Op.CompositeExtract: 1, Op.CompositeInsert: 2, Op.VectorShuffle: 2, Op.Store: 2}
_LEADING_IDS |= {Op.ImageWrite: 3, Op.BranchConditional: 1, Op.Switch: 1, Op.Load: 1}
_LEADING_IDS |= dict.fromkeys([Op.ImageFetch, Op.ImageRead], 2)
_LEADING_IDS |= dict.fromkeys([Op.Line, Op.LoopMerge, Op.SelectionMerge, Op.Function, Op.Phi], 0)
_LEADING_IDS |= dict.fromkeys([Op.Variable, Op.ArrayLength], 0)
_DIVISIONS = (Op.UDiv, Op.SDiv, Op.UMod, Op.FDiv, Op.FMod)
_SHIFTS = (Op.ShiftLeftLogical, Op.ShiftRightLogical, Op.ShiftRightArithmetic)


def hide_constants(module: Module) -> None:
    numbers: dict[int, list[float]] = {}
    for op, _, result, operands in module.declarations:
        if op == Op.Constant:
            numbers[result] = [_number(module.numeric(result), operands)]
        elif op == Op.ConstantComposite:
            numbers[result] = [number for part in operands for number in numbers.get(part, ())]
    unwritable = {id for id, own in numbers.items() if not all(map(math.isfinite, own))}

    def hidden(id: int) -> int:
        op, type, _, operands = module.definitions[id]
        if op == Op.ConstantComposite:
            parts = (hidden(part) if part in numbers else part for part in operands)
            return module.emit(Op.CompositeConstruct, type, *parts)
        if id not in unwritable:
            return _through_variable(module, id)
        word, single = Numeric("u", 32), Numeric("f", 32)
        bits = module.constant(word, *struct.unpack("<I", struct.pack("<f", *numbers[id])))
        value = module.emit(Op.Bitcast, single, _through_variable(module, bits))
        return value if module.numeric(id) == single else module.emit(Op.FConvert, type, value)

    def rewrite(instruction: Instruction) -> int | None:
        op, type, _, operands = instruction
        ids = range(2 if op == Op.ExtInst else 0, min(_LEADING_IDS.get(op, 255), len(operands)))
        places = {at for at in ids if operands[at] in unwritable}
        if op in (*_DIVISIONS, *_SHIFTS):
            limits = range(32) if op in _SHIFTS else None
            if any(n not in limits if limits else n == 0 for n in numbers.get(operands[1], ())):
                places.add(1)
        if not places:
            return None
        return module.emit(
            op, type, *(hidden(x) if at in places else x for at, x in enumerate(operands))
        )

    module.rewrite(rewrite)
    module.declarations = [x for x in module.declarations if x.result not in unwritable]


def _number(type: Numeric | None, words: tuple[int, ...]) -> float:
    assert type
    raw = struct.pack(f"<{len(words)}I", *words)
    if type.kind == "f":
        return float(struct.unpack_from({16: "<e", 32: "<f", 64: "<d"}[type.bits], raw)[0])
    return int.from_bytes(raw, "little")


def _through_variable(module: Module, constant: int) -> int:
    type = module.definitions[constant].type
    pointer = module.declare(Op.TypePointer, 0, PRIVATE, type)
    return module.emit(Op.Load, type, module.declare(Op.Variable, pointer, PRIVATE, constant))
