"""Holds elementwise calls on lists of tensors back, and runs them all as one kernel.

An optimizer's step is ten or so `_foreach_` calls. Fused, they read and write each parameter and
its state once, in place, and never store the lists in between, which have been dropped by then.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from wgvk.caches import Cache
from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Operand, Stored
from wgvk.gpu.commands import Command
from wgvk.gpu.context import Context
from wgvk.gpu.queue import SIZES_BYTES
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta, cached_meta
from wgvk.layout.symbolic import Size, Symbols, symbol
from wgvk.ops.kernels.multi_tensor import Column, emit_multi_tensor
from wgvk.ops.promotion import rounded
from wgvk.runtime.copies import upload
from wgvk.runtime.executable import Executable
from wgvk.runtime.host import HostTensor
from wgvk.torch.memory import Layouts, Memory

Float = ScalarType.Float
_MOST_STEPS = 24  # bounds a kernel's text
_MOST_COLUMNS = 12
_SIZES_OF_A_COLUMN = 8  # the uniforms beside the places of its numbers
_KEPT_KERNELS = 256


class Tensors(NamedTuple):
    """A list of whole tensors in contiguous buffers. `forms` say how each lies in its own."""

    memories: Sequence[Memory]
    forms: Sequence[Hashable]
    dtype: ScalarType


# One tensor of one element for all, or a number for all or for each.
type Argument = Tensors | Memory | float | Sequence[float]
# It takes float32 operands, and gives one for each list that it writes.
type Function = Callable[..., Sequence[Operand]]


class _Source(NamedTuple):
    """Where an argument is: "list", "shared" or "number", and which one of those."""

    kind: str
    number: int


class _Step(NamedTuple):
    function: Function
    reads: tuple[_Source, ...]
    writes: tuple[int, ...]


class _Register(NamedTuple):
    """A list's place in a kernel."""

    dtype: ScalarType
    is_broadcast: bool


class _Code(NamedTuple):
    """All that a kernel's text depends on, but for the number of its columns."""

    steps: tuple[_Step, ...]
    registers: tuple[_Register, ...]
    bound: tuple[int, ...]  # the registers that are not dropped
    shared: tuple[ScalarType, ...]
    numbers: int


class ListProgram:
    """Calls on lists of like tensors, each of which is a column. Calling it queues them.

    It keeps their inputs, but none of their results, alive.
    """

    def __init__(self, kernels: "ListKernels", forms: Sequence[Hashable]) -> None:
        self._kernels, self._forms = kernels, forms
        self._steps: list[_Step] = []
        self._registers: dict[tuple[ref[Memory], ...], _Register] = {}
        self._given: list[Sequence[Memory]] = []
        self._shared: list[Memory] = []
        self._seen: set[ref[Memory]] = set()
        self._numbers: list[float | Sequence[float]] = []

    def add(self, function: Function, reads: Sequence[Argument], writes: Sequence[Tensors]) -> bool:
        """Takes a call, unless a tensor would be in two lists, or one kernel could not do all."""
        lists = {_key(x): x for x in reads if isinstance(x, Tensors)}
        made = {key: x for x in writes if (key := _key(x)) not in lists}
        new = {key: x for key, x in (lists | made).items() if key not in self._registers}
        shared = [
            *dict.fromkeys(x for x in reads if isinstance(x, Memory) and x not in self._shared)
        ]
        members = [*(x for key in new for x in key), *map(ref, shared)]
        bindings = len(self._registers) + len(new) + len(self._shared) + len(shared)
        if (
            any(x.forms != self._forms for x in writes)
            or len(self._steps) == _MOST_STEPS
            or bindings > self._kernels.bindings
            or len(set(members)) < len(members)
            or not self._seen.isdisjoint(members)
        ):
            return False
        self._seen.update(members)
        self._shared += shared
        for key, x in new.items():
            self._registers[key] = _Register(x.dtype, x.forms != self._forms)
            self._given += [x.memories] * (key not in made)
        numbers = {key: number for number, key in enumerate(self._registers)}

        def source(x: Argument) -> _Source:
            if isinstance(x, Tensors):
                return _Source("list", numbers[_key(x)])
            if isinstance(x, Memory):
                return _Source("shared", self._shared.index(x))
            self._numbers.append(x)
            return _Source("number", len(self._numbers) - 1)

        written = tuple(numbers[_key(x)] for x in writes)
        self._steps.append(_Step(function, tuple(map(source, reads)), written))
        return True

    def __call__(self) -> None:
        context, lists = self._kernels.layouts.context, self._live_lists()
        shared = tuple(x.layout.meta.dtype for x in self._shared)
        registers, count = tuple(self._registers.values()), len(self._forms)
        code = _Code(tuple(self._steps), registers, tuple(lists), shared, len(self._numbers))
        if lists.keys().isdisjoint(number for step in self._steps for number in step.writes):
            return
        wide = next(x for at, x in lists.items() if not registers[at].is_broadcast)
        lengths = [int(x.layout.meta.numel) for x in wide]
        order = sorted(range(count), key=lambda column: -lengths[column])
        table = self._table(order)
        width = min((self._kernels.bindings - len(shared)) // len(lists), _MOST_COLUMNS)
        width = min(width, SIZES_BYTES // 4 // (code.numbers + _SIZES_OF_A_COLUMN))
        commands: list[Command] = []
        for first in range(0, count, width):
            columns = order[first : first + width]
            symbols = Symbols({"row": first} | {f"n{k}": lengths[c] for k, c in enumerate(columns)})
            memories = [table, *self._shared, *(x[c] for c in columns for x in lists.values())]
            executable = self._kernels.executable(code, symbols)
            allocations = [x.allocation for x in memories]
            commands += executable.recording(allocations, symbols).commands
            if context.queue.deferred:
                executable.pass_tickets(allocations, None)
        self._steps = []  # they work in place, so a Ctrl-C must not make them run twice
        context.queue.enqueue(commands, faults={})

    def _live_lists(self) -> dict[int, list[Memory]]:
        """A list of which only some results are left is still computed whole."""
        lists = {}
        for number, key in enumerate(self._registers):
            if any(memories := [x() for x in key]):
                lists[number] = [x or self._spare(number, c) for c, x in enumerate(memories)]
        return lists

    def _spare(self, number: int, column: int) -> Memory:
        numel = max(int(given[column].layout.meta.numel) for given in self._given)
        dtype = list(self._registers.values())[number].dtype
        return Memory(self._kernels.layouts.of(cached_meta((numel,), dtype)))

    def _table(self, order: Sequence[int]) -> Memory:
        """The numbers, a row for each column. They are data, so that new ones compile nothing."""
        numbers = np.empty((len(order), max(len(self._numbers), 1)), np.float32)
        with np.errstate(over="ignore"):
            for at, x in enumerate(self._numbers):
                numbers[:, at] = x
        table = Memory(self._kernels.layouts.of(meta := cached_meta(numbers.shape, Float)))
        if self._numbers:
            upload(HostTensor(numbers[order], Float), table.allocation, meta)
        return table


class ListKernels:
    """The kernels of one context. Lengths are uniforms, so a few serve all of a model.

    Attributes:
        bindings: How many tensors a kernel can reach, beside its numbers and the status word.
        arrangements: What `foreach.py` has worked out for lists of tensors, by their forms.
    """

    def __init__(self, layouts: Layouts) -> None:
        self.layouts, self.bindings = layouts, layouts.context.traits.buffer_bindings - 2
        self.arrangements = Cache[Hashable, Any](_KEPT_KERNELS)
        self._executables = Cache[tuple[_Code, int], Executable](_KEPT_KERNELS)

    def executable(self, code: _Code, symbols: Symbols) -> Executable:
        key = code, len(symbols.values) - 1
        found = self._executables.get(key)
        return found or self._executables.keep(key, _compile(self.layouts.context, *key))


def _key(tensors: Tensors) -> tuple[ref[Memory], ...]:
    return tuple(map(ref, tensors.memories))


def _compile(context: Context, code: _Code, width: int) -> Executable:
    """Its slots are the table of numbers, the shared tensors, and each column's bound lists."""
    row, lengths = symbol("row", 0, 1 << 20), [symbol(f"n{k}", 1, 2**31 - 1) for k in range(width)]
    table = Stored(0, TensorMeta((row + width, max(code.numbers, 1)), Float))
    shared = [Stored(1 + at, TensorMeta((1,), dtype)) for at, dtype in enumerate(code.shared)]
    first, step = 1 + len(shared), len(code.bound)
    columns = [
        _trace(code, first + k * step, length, shared, table.select(0, row + k))
        for k, length in enumerate(lengths)
    ]
    examples = Symbols({"row": 0} | {f"n{k}": 1 for k in range(width)})
    builder = Builder(context.traits, examples, first + width * step)
    emit_multi_tensor(builder, columns, "foreach")
    return Executable(context, builder.schedule, range(first + width * step))


def _trace(
    code: _Code, slot: int, length: Size, shared: Sequence[Operand], numbers: Operand
) -> Column:
    stored: dict[int, Operand] = {}
    for at, number in enumerate(code.bound):
        dtype, is_broadcast = code.registers[number]
        stored[number] = Stored(slot + at, TensorMeta((1 if is_broadcast else length,), dtype))
    values = dict(stored)

    def read(source: _Source) -> Operand:
        if source.kind == "number":
            return numbers.narrow(0, source.number, 1)
        return (values[source.number] if source.kind == "list" else shared[source.number]).to(Float)

    for function, reads, writes in code.steps:
        for number, value in zip(writes, function(*map(read, reads)), strict=True):
            values[number] = rounded(value.to(code.registers[number].dtype)).expand(length)
    return [(x, values[number]) for number, x in stored.items() if values[number] is not x]
