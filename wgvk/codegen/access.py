"""Writes the load and store functions through which a kernel reaches its operands.

Every value is a vector of four. Its lanes are told apart by the index variable `LANE`, and where
an address works out as `4 * group + LANE` they take one memory access instead of four.
`last` is the highest lane that holds an element; the lanes past it must not be dereferenced.

Drivers treat floats as real numbers, and would turn `(1 - p) + 1e-8` into `1 - p`. So a float that
one operator hands to the next goes through a fence, which no compiler can see through.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from wgvk.codegen import int64_emulation
from wgvk.codegen.module import Module
from wgvk.codegen.operands import (
    Epilogue,
    Fill,
    IndexValue,
    Lookup,
    Operand,
    Overlay,
    PackedConstant,
    Pointwise,
    Stored,
    Variable,
    View,
    replaced,
)
from wgvk.errors import OutOfRangeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import (
    Size,
    Sizes,
    bounds,
    ceil_div,
    index_variable,
    indices_in,
    minimum,
    substitute,
    surely_less,
)

_LANE = "(lane)"  # no symbol can have this name
LANE = index_variable(_LANE, 4)
Replacements = Mapping[Operand, Operand]

# Narrow integers are computed in 32 bits, and must still overflow as they would in their own.
_WRAP = {
    ScalarType.Byte: "({}) & vec4(255)",
    ScalarType.Char: "(({}) << vec4(24u)) >> vec4(24u)",
    ScalarType.Short: "(({}) << vec4(16u)) >> vec4(16u)",
}


def moves_whole_groups(operand: Operand, lanes: int | None, storing: bool = False) -> bool:
    """Whether a view of a stored tensor takes one memory access per four elements along `lanes`."""
    index, last = _signature(operand, lanes)[1:]
    is_whole = True
    while isinstance(operand, View | Epilogue):
        if isinstance(operand, View):
            index, is_whole = tuple(operand.locate(index)), is_whole and bool(operand.undo)
        operand = operand.inputs[0]
    if not isinstance(operand, Stored):
        return False
    if storing and last != 3 and not (is_whole and operand.meta.offset is None):
        return False  # the spare lanes would land on someone else's elements
    return _group(operand.meta, index, last) is not None


def define_loads(
    module: Module,
    name: str,
    operand: Operand,
    lanes: int | None,
    replacements: Replacements,
    mode: str = "read",
) -> None:
    """Defines `NAME_load(i0, i1, ...)`, or `NAME_load4` if `lanes` names a dim.

    `load4` counts that dim in groups of four, and gives 0 for the lanes past its end.
    """
    body = _Body(module, replacements, mode)
    counts, index, last = body.start(name, operand, lanes)
    value = body.value(operand, index, last)
    result = body.fenced(value, operand.dtype) if body.has_arithmetic else value.text
    if lanes is None:
        body.define(f"{name}_load", counts, "", f" -> {operand.dtype.wgsl}", f"return {result}.x;")
    else:
        result, vector = body.masked(result, operand.dtype, last), module.vector(operand.dtype)
        body.define(f"{name}_load4", counts, "", f" -> {vector}", f"return {result};")


def define_stores(
    module: Module,
    name: str,
    operand: Operand,
    lanes: int | None,
    replacements: Replacements,
    mode: str = "write",
) -> None:
    """Defines `NAME_store(i0, i1, ..., value)`, or `NAME_store4` if `lanes` names a dim."""
    by_groups = mode == "write" and moves_whole_groups(operand, lanes, storing=True)
    body = _Body(module, replacements, "read")
    counts, index, last = body.start(name, operand, lanes)
    vector = module.vector(operand.dtype)
    parameter = f"value: {operand.dtype.wgsl if lanes is None else vector}"
    value = body.let(f"{vector}(value)")
    while isinstance(operand, View | Epilogue):
        if isinstance(operand, View):
            index = tuple(operand.locate(index))
        else:
            body.given[operand.result] = value
            value = body.value(operand.value, index, last).text
        operand = operand.inputs[0]
    assert isinstance(operand, Stored)
    memory = module.bind(operand, "write4" if by_groups else mode)
    if by_groups:
        group = body.coordinates(_group(operand.meta, index, last) or ())
        body.add(f"{memory}_put4({group}, {body.masked(value, operand.dtype, last)});")
    else:
        for lane in range(int(bounds(last)[1]) + 1):
            address = module.u32(operand.meta.address(_at_lane(index, lane)))
            put = f"{memory}_put({address}, {value}[{lane}]);"
            is_sure = bounds(last)[0] >= lane
            body.add(put if is_sure else f"if {module.u32(last)} >= {lane}u {{ {put} }}")
    body.define(f"{name}_store{'' if lanes is None else 4}", counts, parameter, "", "")


class _Value(NamedTuple):
    text: str
    is_splat: bool  # known to be the same in all lanes
    needs_fence: bool = False  # a compiler could simplify it together with what reads it


class _Body:
    """The statements of one function."""

    def __init__(self, module: Module, replacements: Replacements, mode: str) -> None:
        self.given: dict[Operand, str] = {}
        self._module, self._replacements, self._mode = module, replacements, mode
        self._lines: list[str] = []
        self._known: ChainMap[object, _Value] = ChainMap()
        self._is_unpacking = self.has_arithmetic = False

    def start(self, name: str, operand: Operand, lanes: int | None) -> tuple[Sizes, Sizes, Size]:
        counts, index, last = _signature(operand, lanes)
        if self._module.traits.check_bounds and counts:
            beyond = " | ".join(f"(i{d} >= {self._module.u32(n)})" for d, n in enumerate(counts))
            complaint = f"a kernel reached outside its operand {name}, {operand}"
            self.add(self._module.fail(OutOfRangeError, complaint, beyond))
        return counts, index, self._named(last, 4)

    def define(self, name: str, counts: Sizes, extra: str, returns: str, ending: str) -> None:
        parameters = ", ".join(filter(None, [*(f"i{d}: u32" for d in range(len(counts))), extra]))
        self.add(ending)
        lines = "\n".join(line for line in self._lines if line.strip())
        self._module.define(name, f"fn {name}({parameters}){returns} {{\n{lines}\n}}")

    def add(self, statement: str) -> None:
        self._lines.append("    " * len(self._known.maps) + statement)

    def let(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = _Value(f"v{len(self._lines)}", False)
            self.add(f"let {self._known[text].text} = {text};")
        return self._known[text].text

    def coordinates(self, position: Sizes) -> str:
        texts = ", ".join(map(self._module.u32, position))
        return texts if len(position) == 1 else f"vec{len(position)}u({texts})"

    def masked(self, value: str, dtype: ScalarType, last: Size, fill: str = "") -> str:
        if last == 3:
            return value
        valid = f"vec4u(0u, 1u, 2u, 3u) <= vec4u({self._module.u32(last)})"
        return self.let(f"select({fill or self._module.vector(dtype) + '()'}, {value}, {valid})")

    def fenced(self, value: _Value, dtype: ScalarType) -> str:
        if value.needs_fence and dtype.is_floating_point and not self._is_unpacking:
            return self.let(f"{self._module.include('basic', 'fence', dtype)}({value.text})")
        return value.text

    def value(self, operand: Operand, index: Sizes, last: Size) -> _Value:
        if operand in self.given:
            return _Value(self.given[operand], False, True)
        if operand in self._replacements:
            # Unpacking a weight is one operator, and is in the innermost loop of a GEMM.
            outer = self._is_unpacking
            self._is_unpacking |= isinstance(operand, PackedConstant)
            found = self.value(self._replacements[operand], index, last)
            self._is_unpacking = outer
            return found
        if last == 0 or not _varies(*index):
            index, last = _at_lane(index, 0), 0
        key = (operand, index, last)
        if key not in self._known:
            self._known[key] = self._compute(operand, index, last)
        return self._known[key]

    def _compute(self, operand: Operand, index: Sizes, last: Size) -> _Value:
        module, vector = self._module, self._module.vector(operand.dtype)
        match operand:
            case View():
                return self.value(operand.source, tuple(operand.locate(index)), last)
            case Fill():
                number = self._variable(f"{vector}({module.literal(operand.value, operand.dtype)})")
                # `x * 0` and `x - inf` would be folded, whatever NaN or infinity x may hold.
                return _Value(number, True, operand.value == 0 or not math.isfinite(operand.value))
            case Variable():
                return _Value(operand.name, False, True)
            case Pointwise():
                return self._pointwise(operand, index, last)
            case IndexValue():
                found = self._position(operand, index)
            case Stored():
                found = self._stored(operand, index, last)
                if found and module.emulates_int64(operand.dtype):
                    check = module.include("int64_emulation", "loaded", operand.dtype)
                    self.let(f"{check}({self.masked(found.text, operand.dtype, last)})")
            case Overlay():
                found = self._overlay(operand, index, last)
                found = found and found._replace(needs_fence=True)
            case Lookup():
                found = self._lookup(operand, index, last)
            case _:
                raise AssertionError(f"{operand} has not been scheduled")
        if found:
            return found
        lanes = [self.value(operand, _at_lane(index, minimum(k, last)), 0) for k in range(4)]
        gathered = self.let(f"{vector}({', '.join(f'{v.text}.x' for v in lanes)})")
        return _Value(gathered, False, any(lane.needs_fence for lane in lanes))

    def _pointwise(self, operand: Pointwise, index: Sizes, last: Size) -> _Value:
        args = [self.value(x, index, last) for x in operand.inputs]
        code, dtypes = operand.code, [x.dtype for x in operand.inputs]
        if self._module.emulates_int64(operand.dtype, *dtypes):
            code = int64_emulation.checked(code, dtypes, operand.dtype)
        self.has_arithmetic |= operand.dtype.is_floating_point and not self._is_unpacking
        texts: list[str] = []
        for arg, dtype, source in zip(args, dtypes, operand.inputs, strict=True):
            # `select(x, c, x < c)` would become `max(x, c)`, which drops a NaN.
            is_chosen = dtypes[0] is ScalarType.Bool and not isinstance(source, Fill)
            text = self.fenced(arg._replace(needs_fence=True) if is_chosen else arg, dtype)
            if text in texts:  # `x - x` is not 0 for NaN
                text = self.fenced(_Value(text, arg.is_splat, True), dtype)
            if (operand.raises or code != operand.code) and not arg.is_splat:
                text = self.masked(text, dtype, last)
            texts.append(text)
        code = _WRAP.get(operand.dtype, "{}").format(self._module.expand(code, dtypes[-1], *texts))
        return _Value(self.let(code), all(arg.is_splat for arg in args), True)

    # Each of the next four gives None when the lanes have to be taken one by one.

    def _position(self, operand: IndexValue, index: Sizes) -> _Value | None:
        position = operand.compute(index)
        if _varies(position):
            return None
        return _Value(self.let(f"vec4i(signed({self._module.u32(position)}))"), True)

    def _stored(self, operand: Stored, index: Sizes, last: Size) -> _Value | None:
        meta, memory = operand.meta, self._module.bind(operand, self._mode)
        vector = self._module.vector(meta.dtype)
        if _varies(*index):
            if (group := _group(meta, index, last)) is None:
                return None
            return _Value(self.let(f"{memory}_get4({self.coordinates(group)})"), False)
        if meta.is_buffer:
            element = f"{memory}_get({self._module.u32(meta.address(index))})"
        else:
            position, component = meta.texel(index)
            texel = self.let(f"{memory}_get4({self.coordinates(position)})")
            element = f"{texel}[{self._module.u32(component)}]"
        return _Value(self.let(f"{vector}({element})"), True)

    def _overlay(self, operand: Overlay, index: Sizes, last: Size) -> _Value | None:
        over, under, dim = operand.over, operand.under, operand.dim
        length, position = over.sizes[dim], index[dim] - operand.start
        inner = replaced(index, dim, position)
        reaches_end = operand.start + length == operand.sizes[dim]
        first = _at_lane((position,), 0)[0]
        if surely_less(position, 0) or surely_less(length - 1, position) or length == 0:
            return self.value(under, index, last)
        if surely_less(-1, position) and (reaches_end or surely_less(position, length)):
            return self.value(over, inner, last)
        if _varies(position) and (position != first + LANE or first % 4 != 0):
            return None
        is_ragged = _varies(position) and length % 4 != 0 and not reaches_end
        if is_ragged and not isinstance(under, Fill):
            return None

        def inside(start: Size = first, is_cut: bool = is_ragged) -> _Value:
            place = replaced(index, dim, position - first + start)
            if not is_cut:
                return self.value(over, place, last)
            end = self._named(minimum(last, length - 1 - start), 4)
            fill = self.value(under, index, last).text
            return _Value(
                self.masked(self.value(over, place, end).text, over.dtype, end, fill), False
            )

        if surely_less(-1, first) and surely_less(first, length):
            return inside()
        # A position before the start wraps around to a huge one.
        condition = f"{self._module.u32(first)} < {self._module.u32(length)}"
        if isinstance(under, Fill) and surely_less(0, length):
            # With no branch around them, a compiler can have several loads in flight, and
            # SwiftShader's time does not double with each.
            is_inside, step = self.let(condition), 4 if _varies(position) else 1
            safe = self.let(f"select(0u, {self._module.u32(first // step)}, {is_inside})")
            found = inside(step * index_variable(safe, ceil_div(length, step)), length % step != 0)
            fill = self.value(under, index, last).text
            return _Value(self.let(f"select({fill}, {found.text}, {is_inside})"), found.is_splat)
        return self._branch(condition, inside, lambda: self.value(under, index, last), over.dtype)

    def _lookup(self, operand: Lookup, index: Sizes, last: Size) -> _Value | None:
        values = [self.value(x, index, last) for x in operand.indices]
        if not all(value.is_splat for value in values) and last != 0:
            return None
        picked = []
        for value, x, limit in zip(values, operand.indices, operand.limits, strict=True):
            kind, count = x.dtype.wgsl, self._module.u32(limit)
            valid = self.let(f"({value.text}.x >= {kind}(0)) & ({value.text}.x < {kind}({count}))")
            if operand.complaint:
                self.add(self._module.fail(OutOfRangeError, operand.complaint, f"!{valid}"))
            picked.append(
                index_variable(self.let(f"select(0u, u32({value.text}.x), {valid})"), limit)
            )
        return self.value(operand.source, tuple(operand.locate(index, tuple(picked))), last)

    def _branch(
        self,
        condition: str,
        then: Callable[[], _Value],
        other: Callable[[], _Value],
        dtype: ScalarType,
    ) -> _Value:
        name, is_splat = f"v{len(self._lines)}", True
        self.add(f"var {name}: {self._module.vector(dtype)};")
        for opening, compute in ((f"if {condition} {{", then), ("} else {", other)):
            self.add(opening)
            with self._scope():
                value = compute()
                self.add(f"{name} = {value.text};")
            is_splat &= value.is_splat
        self.add("}")
        return _Value(name, is_splat)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _variable(self, text: str) -> str:
        """Like `let`, but hides the value from naga, which rejects `1.0 / 0.0` and its kind."""
        name = f"v{len(self._lines)}"
        self.add(f"var {name} = {text};")
        return name

    def _named(self, size: Size, count: int) -> Size:
        """`size` as a variable that is known to be below `count`."""
        if isinstance(size, int):
            return size
        return index_variable(self.let(self._module.u32(size)), count)


def _signature(operand: Operand, lanes: int | None) -> tuple[Sizes, Sizes, Size]:
    """For a load or store function: each parameter's count, the index it means, and `last`."""
    counts = operand.sizes
    if lanes is not None:
        counts = replaced(counts, lanes, ceil_div(counts[lanes], 4))
    index = tuple(index_variable(f"i{dim}", count) for dim, count in enumerate(counts))
    if lanes is None or operand.sizes[lanes] == 1:
        return counts, index, 0
    first, size = 4 * index[lanes], operand.sizes[lanes]
    last = 3 if size % 4 == 0 else minimum(3, size - 1 - first)
    return counts, replaced(index, lanes, first + LANE), last


def _group(meta: TensorMeta, index: Sizes, last: Size) -> Sizes | None:
    """The texel, or aligned group of a buffer, whose components are the lanes of `index`."""
    if meta.is_buffer:
        address = meta.address(index)
        position: Sizes = (address // 4,)
        component = address % 4
    else:
        position, component = meta.texel(index)
    return position if component == (0 if last == 0 else LANE) and not _varies(*position) else None


def _varies(*sizes: Size) -> bool:
    return any(_LANE in indices_in(size) for size in sizes)


def _at_lane(index: Sizes, lane: Size) -> Sizes:
    return tuple(substitute(i, {_LANE: lane}) if _varies(i) else i for i in index)
