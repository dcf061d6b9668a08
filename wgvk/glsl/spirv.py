"""Reads the layout of a SPIR-V module's buffers, which naga can lose on the way to WGSL."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

# Opcodes and decorations, from the SPIR-V specification.
_ARRAY, _RUNTIME_ARRAY, _STRUCT, _POINTER, _VARIABLE = 28, 29, 30, 32, 59
_DECORATE, _MEMBER_DECORATE = 71, 72
_ROW_MAJOR, _ARRAY_STRIDE, _MATRIX_STRIDE, _NON_WRITABLE, _BINDING, _OFFSET = 4, 6, 7, 24, 33, 35


class Block(NamedTuple):
    """A uniform or storage buffer."""

    fields: list[tuple[int, ...]]  # each one's offset, then the strides that lead to its elements
    is_read_only: bool


def read_blocks(spirv: bytes) -> dict[int, Block]:
    """The buffers, by binding number."""
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    types: dict[int, tuple[int, tuple[int, ...]]] = {}
    variables: dict[int, int] = {}
    marks: defaultdict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    at = 5
    while at < len(words):
        count, opcode = divmod(words[at], 1 << 16)
        operands, at = words[at + 1 : at + count], at + count
        if opcode in (_ARRAY, _RUNTIME_ARRAY, _STRUCT, _POINTER):
            types[operands[0]] = opcode, operands[1:]
        elif opcode == _VARIABLE:
            variables[operands[1]] = types[operands[0]][1][1]
        elif opcode in (_DECORATE, _MEMBER_DECORATE):
            split = 1 if opcode == _DECORATE else 2
            marks[operands[:split]][operands[split]] = operands[-1]

    def fields(type: int, offset: int, strides: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        opcode, operands = types.get(type, (0, ()))
        if opcode == _STRUCT:
            for number, member in enumerate(operands):
                own = marks[type, number]
                matrix = (own.get(_MATRIX_STRIDE, 0), _ROW_MAJOR in own) * (_MATRIX_STRIDE in own)
                yield from fields(member, offset + own.get(_OFFSET, 0), (*strides, *matrix))
        elif opcode:
            yield from fields(operands[0], offset, (*strides, marks[type,].get(_ARRAY_STRIDE, 0)))
        else:
            yield offset, *strides

    return {
        marks[variable,][_BINDING]: Block(
            list(fields(type, 0, ())),
            all(_NON_WRITABLE in marks[type, number] for number in range(len(types[type][1]))),
        )
        for variable, type in variables.items()
        if _BINDING in marks[variable,] and types.get(type, (0,))[0] == _STRUCT
    }
