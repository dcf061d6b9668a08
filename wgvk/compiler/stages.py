"""StagedProgram: runs a Program that must wait for the GPU on its way, to read a size or a test."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from wgvk.compiler.compiled import Allocate, CompiledProgram, Run
from wgvk.compiler.outlining import detach
from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.program import Node, Program, Value, symbol_names
from wgvk.compiler.seeds import Library
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import ArgumentError
from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.context import Context
from wgvk.layout.guards import Guard, check_guards
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Expr, Symbols, symbols_in
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.host import HostTensor
from wgvk.tensor.copy import from_vulkan
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves

type _Tensors = Sequence[HostTensor | vTensor]


def has_stages(program: Program) -> bool:
    return bool(program.measurements) or any(x.properties.is_control for x in program.nodes)


class _Stage:
    """Kernels that need no wait, and then the sizes that are read and the branches and loops."""

    def __init__(self, program: Program, controls: list[Node], read: dict[str, Value]) -> None:
        self.program, self.controls, self.read = program, controls, read
        self.guards: list[Guard] = []  # that can be checked before it
        self.compiled: CompiledProgram | None = None


class StagedProgram:
    """It starts runs as a CompiledProgram does. A stage is lowered for the sizes of its first."""

    def __init__(self, program: Program, memory: WeightsAndState) -> None:
        self.program, self.memory, self.context = program, memory, memory.context
        self._stages, self._inputs = list(_split(program)), program.inputs
        self._bodies = {
            id(body): StagedProgram(body, memory)
            for node in program.nodes
            for body in leaves(node.args, Program)
        }
        sizes = [[x.args, [y.sizes for y in x.outputs]] for x in program.nodes]
        self._ranges = {x.text: x for y in leaves(sizes, Expr) for x in symbols_in(y)}

    def shrink(self) -> None:
        for compiled in (*(stage.compiled for stage in self._stages), *self._bodies.values()):
            if compiled:
                compiled.shrink()

    def start(
        self,
        inputs: _Tensors,
        symbols: Symbols,
        allocate: Allocate | None = None,
        library: Library = "numpy",
    ) -> Run:
        """Runs all but the last stage, and starts that. `symbols` gets the sizes that are read."""
        values, (*earlier, last) = dict(zip(self._inputs, inputs, strict=True)), self._stages
        with self.memory.lock:  # so that all stages see one state
            for stage in earlier:
                if stage.program.result:
                    ticket, made = self._start(stage, values, symbols, self._allocate, library)
                    ticket.wait()
                    values.update(zip(stage.program.result, made, strict=True))  # type: ignore[arg-type]
                else:
                    check_guards(stage.guards, symbols)
                for name, value in stage.read.items():
                    self._bind(name, _number(values[value]), symbols)
                for node in stage.controls:
                    args = map_leaves(values.__getitem__, node.args[2:], Value)
                    tensors = getattr(self, f"_{node.base_name}")(node, symbols, library, *args)
                    values.update(zip(node.outputs, tensors, strict=True))
                    self._bind_sizes(node, tensors, symbols)
            return self._start(last, values, symbols, allocate, library)

    def _start(
        self,
        stage: _Stage,
        values: Any,
        symbols: Symbols,
        allocate: Allocate | None,
        library: Library,
    ) -> Run:
        check_guards(stage.guards, symbols)
        if not stage.compiled:
            tuned = replace(stage.program, examples=dict(symbols.values))
            stage.compiled = CompiledProgram(tuned, self.memory)
        inputs = [values[x] for x in stage.program.inputs]
        return stage.compiled.start(inputs, symbols, allocate, library=library)

    def _allocate(self, context: Context, meta: TensorMeta) -> Allocation:
        return Allocation.recycled(context, meta, self.memory.allocator)

    def _bind(self, name: str, number: int, symbols: Symbols) -> None:
        if (atom := self._ranges.get(name)) and not atom.low <= number <= atom.high:
            raise ArgumentError(
                f"a size or a number that depends on data is {number}, and the model was traced "
                f"for {atom.low} to {atom.high}"
            )
        symbols.update({name: number})

    def _bind_sizes(self, node: Node, tensors: Sequence[vTensor], symbols: Symbols) -> None:
        known = symbol_names([node.args[1], [x.sizes for x in node.inputs]])
        for value, tensor in zip(node.outputs, tensors, strict=True):
            for size, number in zip(value.sizes, _sizes(tensor), strict=True):
                if str(size) in self._ranges and str(size) not in known:
                    self._bind(str(size), number, symbols)
                elif symbols.evaluate(size) != number:
                    raise ArgumentError(f"{node.op} gives sizes {_sizes(tensor)} for {value}")

    def _call(self, body: Program, inputs: _Tensors, symbols: Symbols, library: Library) -> Any:
        own = Symbols(body.examples | symbols.values)
        ticket, outputs = self._bodies[id(body)].start(inputs, own, self._allocate, library=library)
        if ticket.faults:
            ticket.wait()
        return outputs

    def _cond(self, node: Node, symbols: Symbols, library: Library, *args: Any) -> Any:
        test, then, otherwise, operands = args
        is_true = symbols.evaluate(test) if isinstance(test, int | Expr) else _number(test)
        return self._call(then if is_true else otherwise, operands, symbols, library)

    def _while_loop(self, node: Node, symbols: Symbols, library: Library, *args: Any) -> Any:
        test, body, carried, operands = args
        while _number(*self._call(test, (*carried, *operands), symbols, library)):
            carried = self._call(body, (*carried, *operands), symbols, library)
        return carried

    def _scan(self, node: Node, symbols: Symbols, library: Library, *args: Any) -> Any:
        step, count, body, carried, operands = args
        metas = (y.meta.evaluated(symbols) for y in node.outputs[len(carried) :])
        stacks = [vTensor.over(self._allocate(self.context, meta), meta) for meta in metas]
        for at in range(symbols.evaluate(count)):
            made = self._call(
                body, (*carried, *operands), Symbols(symbols.values | {step: at}), library
            )
            carried = made[: len(carried)]
            for y, stack in zip(made[len(carried) :], stacks, strict=True):
                if nbytes := y.numel * y.dtype.itemsize:
                    buffers = y.allocation.buffer, stack.allocation.buffer
                    self.context.queue.enqueue([BufferCopy(*buffers, nbytes, 0, at * nbytes)])
        return [*carried, *stacks]


def _split(program: Program) -> Iterator[_Stage]:
    """Each node runs in the first stage that has what it needs."""
    fixed = program.fixed_values()
    stage_of, symbol_stages = _stage_numbers(program)
    last = max([0, *stage_of.values(), *symbol_stages.values()])
    bare = replace(program, constants={}, readings={}, guards=[], strides={}, _known=set())
    bare.parameters, bare.result, bare.updates = {}, [], {}
    stages = [_Stage(bare.rewritten([]), [], {}) for _ in range(last + 1)]
    positions = {node: at for at, node in enumerate(program.nodes)}
    # What comes of constants alone is computed where it is read, so that it can be prepacked.
    shared: dict[Value, Node] = {}
    made: dict[Value, int] = {}  # by the other kernels, each with its stage
    held = {*program.constants, *program.states}
    wanted = [dict[Value, None]() for _ in stages]  # by later stages, and by the host

    def hand_on(values: Iterable[Value], number: int, is_for_host: bool = False) -> None:
        """Makes values reach a stage's kernels, or the host after them."""
        for value in values:
            if value in made and (is_for_host or made[value] < number):
                wanted[made[value]][value] = None
            elif is_for_host and (value in shared or value in held):
                wanted[number][value] = None

    for node in program.nodes:
        if node.properties.is_control:
            number = stage_of[node.outputs[0]] - 1
            stages[number].controls.append(node)
            hand_on(node.inputs, number, is_for_host=True)
        elif fixed.issuperset(node.outputs):
            shared |= dict.fromkeys(node.outputs, node)
        else:
            number = stage_of[node.outputs[0]]
            stages[number].program.nodes.append(node)
            made |= dict.fromkeys(node.outputs, number)
            hand_on(node.inputs, number)
    for name, reading in program.measurements.items():
        number = symbol_stages[name] - 1
        stages[number].read[name] = reading.input
        hand_on([reading.input], number, is_for_host=True)
    hand_on(program.outputs, last)
    for guard in dict.fromkeys(program.guards):
        number = max((symbol_stages.get(x, 0) for x in symbol_names([guard.slack])), default=0)
        stages[number].guards.append(guard)

    for number, stage in enumerate(stages):
        part = stage.program
        if number < last:
            part.result = list(wanted[number])
        else:
            part.result, part.updates = program.result, program.updates
        nodes, read = set(part.nodes), [*part.outputs, *(y for x in part.nodes for y in x.inputs)]
        while read:
            if (source := shared.get(read.pop())) and source not in nodes:
                nodes.add(source)
                read += source.inputs
        stage.program = remove_dead_code(part.rewritten(sorted(nodes, key=positions.__getitem__)))
        detach(program, [stage.program])
        yield stage


def _stage_numbers(program: Program) -> tuple[dict[Value, int], dict[str, int]]:
    """The first stage that can have each computed value, and each symbol that comes late."""
    values, symbols = dict[Value, int](), dict[str, int]()
    read = program.measurements

    def of_symbol(name: str) -> int:
        if name in read:
            return symbols.setdefault(name, values.get(read[name].input, 0) + 1)
        return symbols.get(name, 0)

    late = program.late_symbols
    for node in program.nodes:
        args = node.args[1:] if node.properties.is_control else node.args
        needs = [*map(of_symbol, symbol_names([args])), *(values.get(x, 0) for x in node.inputs)]
        number = max(needs, default=0) + node.properties.is_control
        values |= dict.fromkeys(node.outputs, number)
        for name in symbol_names(y.sizes for y in node.outputs) & late - read.keys():
            symbols.setdefault(name, number)
    return values, symbols | {name: of_symbol(name) for name in read}


def _number(tensor: HostTensor | vTensor) -> int:
    return int((tensor.array if isinstance(tensor, HostTensor) else from_vulkan(tensor)).item())


def _sizes(tensor: HostTensor | vTensor) -> Sequence[int]:
    return tensor.array.shape if isinstance(tensor, HostTensor) else tensor.sizes
