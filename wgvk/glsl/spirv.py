"""A SPIR-V module as a list of instructions that passes can rewrite."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple


def _numbered(name: str, *runs: tuple[int, str]) -> type[IntEnum]:
    """An enum from runs of consecutive names, as the SPIR-V specification numbers them."""
    members = {word: first + at for first, words in runs for at, word in enumerate(words.split())}
    return IntEnum(name, members)  # type: ignore[return-value]


Op: Any = _numbered(
    "Op",
    (1, "Undef"),
    (7, "String Line"),
    (11, "ExtInstImport ExtInst"),
    (17, "Capability"),
    (19, "TypeVoid TypeBool TypeInt TypeFloat TypeVector TypeMatrix TypeImage TypeSampler"),
    (27, "TypeSampledImage TypeArray TypeRuntimeArray TypeStruct"),
    (32, "TypePointer TypeFunction"),
    (43, "Constant ConstantComposite"),
    (46, "ConstantNull"),
    (54, "Function FunctionParameter FunctionEnd FunctionCall"),
    (59, "Variable ImageTexelPointer Load Store"),
    (65, "AccessChain"),
    (68, "ArrayLength"),
    (71, "Decorate MemberDecorate"),
    (79, "VectorShuffle CompositeConstruct CompositeExtract CompositeInsert CopyObject"),
    (95, "ImageFetch"),
    (98, "ImageRead ImageWrite"),
    (109, "ConvertFToU ConvertFToS ConvertSToF ConvertUToF UConvert SConvert FConvert"),
    (124, "Bitcast"),
    (126, "SNegate FNegate IAdd FAdd ISub FSub IMul FMul UDiv SDiv FDiv UMod SRem SMod FRem FMod"),
    (149, "IAddCarry ISubBorrow UMulExtended SMulExtended"),
    (156, "IsNan IsInf"),
    (166, "LogicalOr LogicalAnd LogicalNot Select IEqual INotEqual UGreaterThan"),
    (176, "ULessThan SLessThan"),
    (180, "FOrdEqual FUnordEqual FOrdNotEqual FUnordNotEqual"),
    (186, "FOrdGreaterThan"),
    (194, "ShiftRightLogical ShiftRightArithmetic ShiftLeftLogical BitwiseOr BitwiseXor"),
    (199, "BitwiseAnd Not BitFieldInsert BitFieldSExtract BitFieldUExtract BitReverse BitCount"),
    (224, "ControlBarrier MemoryBarrier"),
    (227, "AtomicLoad AtomicStore"),
    (240, "AtomicAnd AtomicOr"),
    (245, "Phi LoopMerge SelectionMerge Label Branch BranchConditional Switch Kill Return"),
    (254, "ReturnValue Unreachable"),
    (317, "NoLine"),
)
Decoration: Any = _numbered(
    "Decoration",
    (2, "Block BufferBlock RowMajor ColMajor ArrayStride MatrixStride"),
    (24, "NonWritable"),
    (33, "Binding DescriptorSet Offset"),
)
# Of the extended instruction set GLSL.std.450.
Glsl: Any = _numbered(
    "Glsl",
    (4, "FAbs SAbs"),
    (58, "PackHalf2x16"),
    (62, "UnpackHalf2x16"),
    (73, "FindILsb FindSMsb FindUMsb"),
)
PRIVATE, STORAGE_BUFFER = 6, 12  # storage classes

CONTROL_FLOW = range(Op.LoopMerge, Op.Unreachable + 1)
_WITHOUT_TYPE = {*range(Op.TypeVoid, 39), Op.String, Op.ExtInstImport, Op.Label}
_GLOBAL_VALUES = {Op.Undef, Op.Variable, *range(41, 53)}  # the constants
_STATEMENTS = {*CONTROL_FLOW, Op.Line, Op.NoLine, Op.FunctionEnd, Op.Store, Op.ImageWrite, 63}
_STATEMENTS |= {Op.ControlBarrier, Op.MemoryBarrier, Op.AtomicStore}


class Instruction(NamedTuple):
    """`type` and `result` are ids, or 0 where the instruction has none."""

    op: int
    type: int
    result: int
    operands: tuple[int, ...]


class Numeric(NamedTuple):
    """A scalar or vector type. `kind` is "i", "u", "f" or "b"."""

    kind: str
    bits: int
    lanes: int = 1


U32 = Numeric("u", 32)
# Gives the id that takes an instruction's place, 0 to drop it, or None to keep it.
Rule = Callable[[Instruction], int | None]


class Module:
    """`declarations` are all that comes before the first function, and `code` the rest."""

    def __init__(self, binary: bytes) -> None:
        words = struct.unpack(f"<{len(binary) // 4}I", binary)
        self._header: list[int] = list(words[:5])
        at = 5
        self.declarations: list[Instruction] = []
        self.code: list[Instruction] = []
        self.definitions: dict[int, Instruction] = {}
        self.decorations: defaultdict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        self._declared: dict[Instruction, int] = {}
        while at < len(words):
            count, op = divmod(words[at], 1 << 16)
            self._read(op, words[at + 1 : at + count])
            at += count

    def _read(self, op: int, words: tuple[int, ...]) -> None:
        is_code = bool(self.code) or op == Op.Function
        if op in _WITHOUT_TYPE:
            instruction = Instruction(op, 0, words[0], words[1:])
        elif op not in _STATEMENTS if is_code else op in _GLOBAL_VALUES:
            instruction = Instruction(op, words[0], words[1], words[2:])
        else:
            instruction = Instruction(op, 0, 0, words)
        (self.code if is_code else self.declarations).append(instruction)
        self.definitions[instruction.result] = instruction
        if op in (Op.TypeBool, Op.TypeInt, Op.TypeFloat, Op.TypeVector, Op.Constant):
            self._declared[instruction._replace(result=0)] = instruction.result
        elif op in (Op.Decorate, Op.MemberDecorate):
            split = 1 if op == Op.Decorate else 2
            self.decorations[words[:split]][words[split]] = words[-1]

    def to_bytes(self) -> bytes:
        words = list(self._header)
        for op, type, result, operands in (*self.declarations, *self.code):
            own = [*filter(None, (type, result)), *operands]
            words += [(len(own) + 1) << 16 | op, *own]
        return struct.pack(f"<{len(words)}I", *words)

    def rewrite(self, rule: Rule) -> None:
        """Offers each instruction of the functions to `rule`, which may `emit` others."""
        old, self.code = self.code, []
        for instruction in old:
            if (replacement := rule(instruction)) is None:
                self.code.append(instruction)
            elif replacement:
                self.code.append(instruction._replace(op=Op.CopyObject, operands=(replacement,)))

    def emit(self, op: int, type: int | Numeric, *operands: int) -> int:
        """Appends an instruction, and returns its result. With a type of 0, it has none."""
        type = self.type(type) if isinstance(type, Numeric) else type
        return self._add(self.code, Instruction(op, type, type and self._new_id(), operands))

    def extended(self, function: int, type: Numeric, *operands: int) -> int:
        """Appends a call of a function of GLSL's."""
        library = next(x for x in self.declarations if x.op == Op.ExtInstImport)
        return self.emit(Op.ExtInst, type, library.result, function, *operands)

    def declare(self, op: int, type: int, *operands: int, is_unique: bool = False) -> int:
        """The id of a type, a constant or a global variable, which is added if need be."""
        wanted = Instruction(op, type, 0, operands)
        if is_unique or wanted not in self._declared:
            self._declared[wanted] = self._add(
                self.declarations, wanted._replace(result=self._new_id())
            )
        return self._declared[wanted]

    def decorate(self, target: tuple[int, ...], *decoration: int) -> None:
        """`target` is an id, or a struct's id and the number of a member."""
        op = Op.Decorate if len(target) == 1 else Op.MemberDecorate
        at = next(at for at, x in enumerate(self.declarations) if x.op in _WITHOUT_TYPE - {7, 11})
        self.declarations.insert(at, Instruction(op, 0, 0, (*target, *decoration)))

    def type(self, numeric: Numeric) -> int:
        kind, bits, count = numeric
        if count > 1:
            return self.declare(Op.TypeVector, 0, self.type(Numeric(kind, bits)), count)
        if kind in "iu":
            return self.declare(Op.TypeInt, 0, bits, int(kind == "i"))
        return self.declare(Op.TypeFloat, 0, bits) if kind == "f" else self.declare(Op.TypeBool, 0)

    def numeric(self, id: int) -> Numeric | None:
        """The type that an id is or has, if that is a scalar or a vector."""
        definition = self.definitions[id]
        op, _, _, operands = self.definitions[definition.type] if definition.type else definition
        if op == Op.TypeVector and (scalar := self.numeric(operands[0])):
            return scalar._replace(lanes=operands[1])
        if op in (Op.TypeInt, Op.TypeFloat):
            return Numeric("f" if op == Op.TypeFloat else "ui"[operands[1]], operands[0])
        return Numeric("b", 1) if op == Op.TypeBool else None

    def constant(self, type: Numeric, bits: int) -> int:
        """A scalar with these bits, or a vector of such."""
        if type.lanes > 1:
            scalar = self.constant(type._replace(lanes=1), bits)
            return self.declare(Op.ConstantComposite, self.type(type), *[scalar] * type.lanes)
        words = [bits >> shift & 0xFFFFFFFF for shift in range(0, type.bits, 32)]
        return self.declare(Op.Constant, self.type(type), *words)

    def components(self, value: int, type: Numeric) -> list[int]:
        """The scalars of a value."""
        scalar = type._replace(lanes=1)
        lanes = range(type.lanes) if type.lanes > 1 else ()
        return [self.emit(Op.CompositeExtract, scalar, value, k) for k in lanes] or [value]

    def _new_id(self) -> int:
        self._header[3] += 1
        return self._header[3] - 1

    def _add(self, section: list[Instruction], instruction: Instruction) -> int:
        section.append(instruction)
        self.definitions[instruction.result] = instruction
        return instruction.result
