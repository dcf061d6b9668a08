"""The layouts of uniform and storage blocks, and arrays of words for those that WGSL lacks."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from wgvk.glsl.small_integers import is_small
from wgvk.glsl.spirv import STORAGE_BUFFER, U32, Decoration, Instruction, Module, Numeric, Op

_UNIFORM = 2  # the storage class
_DEVICE, _RELAXED = 1, 0  # the scope and the memory order of an atomic


class Block(NamedTuple):
    """A buffer's variable and type."""

    variable: int
    type: int
    fields: list[tuple[int, ...]]  # each one's offset, then the strides that lead to its elements
    has_small_integers: bool
    is_read_only: bool


class _Place(NamedTuple):
    """A part of a block. A matrix has its strides from the struct that it is in."""

    type: int
    offset: int  # in bytes, to which `dynamic` is added if that is not 0
    dynamic: int = 0
    matrix_strides: tuple[int, ...] = ()  # between columns and between rows, then down a column


def read_blocks(module: Module) -> dict[int, Block]:
    """The blocks, by binding number."""
    found = {}
    for op, pointer, variable, _ in module.declarations:
        if op == Op.Variable and Decoration.Binding in module.decorations[variable,]:
            space, type = module.definitions[pointer].operands
            if (struct := module.definitions[type]).op == Op.TypeStruct:
                scalars = list(_scalars(module, _Place(type, 0), ()))
                members = (module.decorations[type, k] for k in range(len(struct.operands)))
                found[module.decorations[variable,][Decoration.Binding]] = Block(
                    variable,
                    type,
                    [field for _, field in scalars],
                    any(is_small(scalar) for scalar, _ in scalars),
                    space == _UNIFORM or all(Decoration.NonWritable in x for x in members),
                )
    return found


def _scalars(
    module: Module, place: _Place, strides: tuple[int, ...]
) -> Iterator[tuple[Numeric, tuple[int, ...]]]:
    op, _, _, operands = module.definitions[place.type]
    if op == Op.TypeStruct:
        for number in range(len(operands)):
            yield from _scalars(module, _part(module, place, number)[0], strides)
    elif (numeric := module.numeric(place.type)) and numeric.lanes == 1:
        yield numeric, (place.offset, *strides)
    else:
        first, stride = _part(module, place, 0)
        yield from _scalars(module, first, (*strides, stride))


def _part(module: Module, place: _Place, number: int) -> tuple[_Place, int]:
    """A member, element, column or component, and the bytes from that to the next."""
    op, _, _, operands = module.definitions[place.type]
    if op == Op.TypeStruct:
        marks, inner = module.decorations[place.type, number], operands[number]
        strides: tuple[int, ...] = ()
        if between := marks.get(Decoration.MatrixStride):
            while not (column := module.numeric(inner)):
                inner = module.definitions[inner].operands[0]
            strides = (between, column.bits // 8)[:: -1 if Decoration.RowMajor in marks else 1]
        offset = place.offset + marks.get(Decoration.Offset, 0)
        return _Place(operands[number], offset, place.dynamic, strides), 0
    strides = place.matrix_strides
    if vector := module.numeric(place.type):
        stride, strides = (*strides, vector.bits // 8)[0], ()
    elif op == Op.TypeMatrix:
        stride, strides = strides[0], strides[1:]
    else:
        stride = module.decorations[place.type,][Decoration.ArrayStride]
    return _Place(operands[0], place.offset + number * stride, place.dynamic, strides), stride


def flatten_blocks(module: Module, blocks: Collection[Block]) -> None:
    """Declares each block as an array of words, and works out each access's place in that."""
    for block in blocks:
        words = module.declare(Op.TypeRuntimeArray, 0, module.type(U32), is_unique=True)
        struct = module.declare(Op.TypeStruct, 0, words, is_unique=True)
        module.decorate((words,), Decoration.ArrayStride, 4)
        module.decorate((struct,), Decoration.Block)
        module.decorate((struct, 0), Decoration.Offset, 0)
        pointer = module.declare(Op.TypePointer, 0, STORAGE_BUFFER, struct)
        module.declarations.remove(module.definitions[block.variable])
        module.declarations.append(
            Instruction(Op.Variable, pointer, block.variable, (STORAGE_BUFFER,))
        )
        module.rewrite(_Words(module, block).rewrite)


class _Words:
    """The accesses to one block. Neighbours share a word, so a written one takes atomics."""

    def __init__(self, module: Module, block: Block) -> None:
        self._module, self._block = module, block
        self._places = {block.variable: _Place(block.type, 0)}

    def rewrite(self, instruction: Instruction) -> int | None:
        op, _, result, operands = instruction
        accesses = (Op.AccessChain, Op.Load, Op.Store, Op.ArrayLength)
        if op not in accesses or not (place := self._places.get(operands[0])):
            return None
        if op == Op.Load:
            return self._load(place)
        if op == Op.ArrayLength:
            array = _part(self._module, place, operands[1])[0]
            count = self._module.emit(op, U32, self._block.variable, 0)
            room = self._word(Op.ISub, self._word(Op.IMul, count, 4), array.offset)
            return self._word(Op.UDiv, room, _part(self._module, array, 0)[1])
        if op == Op.Store:
            self._store(place, operands[1])
            return 0
        for index in operands[1:]:
            place = self._indexed(place, index)
        self._places[result] = place
        return 0

    def _word(self, op: int, value: int, number: int) -> int:
        return self._module.emit(op, U32, value, self._module.constant(U32, number))

    def _indexed(self, place: _Place, index: int) -> _Place:
        module = self._module
        if (definition := module.definitions[index]).op == Op.Constant:
            return _part(module, place, definition.operands[0])[0]
        first, stride = _part(module, place, 0)
        own = module.numeric(index)
        index = module.emit(Op.Bitcast if own and own.bits == 32 else Op.UConvert, U32, index)
        step = self._word(Op.IMul, index, stride)
        return first._replace(
            dynamic=module.emit(Op.IAdd, U32, place.dynamic, step) if place.dynamic else step
        )

    def _parts(self, place: _Place) -> list[_Place]:
        """Those of a composite; none for a scalar."""
        module = self._module
        op, _, _, operands = module.definitions[place.type]
        count = operands[1] if op in (Op.TypeVector, Op.TypeMatrix) else 0
        if op in (Op.TypeStruct, Op.TypeArray):
            count = (
                len(operands)
                if op == Op.TypeStruct
                else module.definitions[operands[1]].operands[0]
            )
        return [_part(module, place, number)[0] for number in range(count)]

    def _locate(self, place: _Place) -> tuple[int, int, Numeric]:
        """A pointer to the word that a scalar is in, its first bit there, and its bits' type."""
        module, scalar = self._module, self._module.numeric(place.type)
        assert scalar
        address = self._word(Op.IAdd, place.dynamic or module.constant(U32, 0), place.offset)
        pointer = module.emit(
            Op.AccessChain,
            module.declare(Op.TypePointer, 0, STORAGE_BUFFER, module.type(U32)),
            self._block.variable,
            module.constant(U32, 0),
            self._word(Op.UDiv, address, 4),
        )
        return (
            pointer,
            self._word(Op.IMul, self._word(Op.UMod, address, 4), 8),
            scalar._replace(kind="u"),
        )

    def _atomic(self, op: int, pointer: int, *value: int) -> int:
        order = (self._module.constant(U32, number) for number in (_DEVICE, _RELAXED))
        return self._module.emit(op, 0 if op == Op.AtomicStore else U32, pointer, *order, *value)

    def _load(self, place: _Place) -> int:
        emit = self._module.emit
        if parts := self._parts(place):
            return emit(Op.CompositeConstruct, place.type, *map(self._load, parts))
        pointer, shift, bits = self._locate(place)
        if bits.bits == 64:
            return emit(Op.Bitcast, place.type, self._load(self._as_pair(place)))
        is_plain = self._block.is_read_only
        word = emit(Op.Load, U32, pointer) if is_plain else self._atomic(Op.AtomicLoad, pointer)
        if bits != U32:
            word = emit(Op.UConvert, bits, emit(Op.ShiftRightLogical, U32, word, shift))
        return emit(Op.Bitcast, place.type, word)

    def _store(self, place: _Place, value: int) -> None:
        emit = self._module.emit
        if parts := self._parts(place):
            for number, part in enumerate(parts):
                self._store(part, emit(Op.CompositeExtract, part.type, value, number))
            return
        pointer, shift, bits = self._locate(place)
        if bits.bits == 64:
            pair = self._as_pair(place)
            return self._store(pair, emit(Op.Bitcast, pair.type, value))
        value = emit(Op.Bitcast, bits, value)
        if bits == U32:
            self._atomic(Op.AtomicStore, pointer, value)
            return
        mask = emit(
            Op.ShiftLeftLogical, U32, self._module.constant(U32, (1 << bits.bits) - 1), shift
        )
        self._atomic(Op.AtomicAnd, pointer, emit(Op.Not, U32, mask))
        placed = emit(Op.ShiftLeftLogical, U32, emit(Op.UConvert, U32, value), shift)
        self._atomic(Op.AtomicOr, pointer, placed)

    def _as_pair(self, place: _Place) -> _Place:
        return _Place(self._module.type(U32._replace(lanes=2)), place.offset, place.dynamic)
