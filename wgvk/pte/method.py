"""Joins a method's delegates and CPU kernel calls into one Program."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from wgvk.compiler.outlining import add_branch, add_loop, outlined
from wgvk.compiler.program import LARGEST_READING, Program, Value
from wgvk.errors import FileError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Expr, Symbols
from wgvk.pte import schema
from wgvk.pte.calls import Calls
from wgvk.pte.container import VULKAN, Container, checked_sizes
from wgvk.pte.delegate import DelegateFrame
from wgvk.pte.dynamic import Dims, Restart
from wgvk.pte.loops import NO_LOOP, Loop, find_loops
from wgvk.pte.names import STACK, delegated_name, is_in_place, kernel_name
from wgvk.pte.tables import Table, item
from wgvk.pte.value_table import Frame
from wgvk.pte.versions import operator_advice, require_json_spec
from wgvk.pte.xnnpack.blob import XNNPACK, Blob
from wgvk.pte.xnnpack.delegate import add_delegate, unsupported_nodes


def import_method(container: Container, name: str, as_exported: bool) -> Program:
    """The Program, before the passes. Its `precision` is the one that the file asks for."""
    container.require_unchanged()
    plan, dims = container.methods[name], Dims()
    if problems := unsupported(container, plan):
        raise UnsupportedError("\n  ".join([f"its method {name!r} uses:", *problems]))
    while True:
        try:
            return _MethodFrame(Calls(dims, as_exported), container, plan).program
        except Restart:
            continue


def instructions(plan: schema.Plan) -> Iterator[Table]:
    """A method's calls, in order."""
    return (instruction.call for chain in plan.chains for instruction in chain.instructions)


def unsupported(container: Container, plan: schema.Plan) -> list[str]:
    """Everything in a method that wgvk cannot run, each with what to do."""
    problems, unknown = list[str](), list[str]()
    for delegate in plan.delegates:
        if delegate.backend == VULKAN:
            calls = container.blob(delegate).graph.calls
            unknown += [call.name for call in calls if not delegated_name(call.name)]
        elif delegate.backend == XNNPACK:
            problems += unsupported_nodes(Blob(container, delegate))
        else:
            advice = "lower it with VulkanPartitioner, XnnpackPartitioner, both or none"
            problems.append(f"the backend {delegate.backend!r}; {advice}")
    unknown += [
        f"{op.name}.{op.overload}" for op in plan.operators if not kernel_name(op.name, op.overload)
    ]
    problems += [f"the operator {name!r}; {operator_advice(name)}" for name in unknown]
    return list(dict.fromkeys(problems))


class _MethodFrame(Frame):
    def __init__(self, calls: Calls, container: Container, plan: schema.Plan) -> None:
        super().__init__(calls, plan.values)
        self._container, self._plan = container, plan
        self._written: list[int] = []  # planned tensors, the latest last
        self._counters: list[int] = []  # of the loops that are open; their own values come after
        self._overwritten = {
            call.args[0]
            for call in instructions(plan)
            if isinstance(call, schema.KernelCall)
            and is_in_place(item(plan.operators, call.operator, "operator").name)
        }
        inputs = self._add_inputs()
        self._instructions = list(instructions(plan))
        self._loops = find_loops(plan, self._instructions)
        self._carried = {number for loop in self._loops.values() for number in loop.carried}
        self._add_instructions(0, len(self._instructions))
        self.keep_states()
        changed = [number for number, value in inputs.items() if self.current[number] is not value]
        for number in changed:
            self.program.update(inputs[number], self.current[number])
        # The inputs that it changes are listed before the outputs.
        results = tuple(map(self.get, plan.outputs[len(changed) :]))
        self.program.output(results[0] if len(results) == 1 else results)
        self._choose_examples()

    def get(self, number: int) -> Any:
        """A view of fixed sizes has no instruction: it is planned in its base's memory."""
        tensor = self.entry(number)
        if number in self.current or not isinstance(tensor, schema.Tensor) or not tensor.allocation:
            return super().get(number)
        base = next((n for n in reversed(self._written) if _overlap(self.entry(n), tensor)), None)
        if self._counters and (base or 0) < self._counters[-1] < number:
            raise UnsupportedError(
                "a loop views a tensor from outside it, and ExecuTorch has left out which; export "
                "with ExecutorchBackendConfig(remove_view_copy=False)"
            )
        if base is None:  # so it is a mutable buffer, or a view of one
            numbers = range(len(self._plan.values))
            base = next(n for n in numbers if n == number or _overlap(self.entry(n), tensor))
            self.set(base, super().get(base))
        if _span(self.entry(base)) != _span(tensor) or self.current[base].dtype is not tensor.dtype:
            raise FileError(f"it is damaged: its value {number} is read before it is written")
        value = self.current[base]
        return value if base == number else self.calls.call("aten.view", value, tensor.sizes)

    def has_contents(self, number: int) -> bool:
        tensor = self.entry(number)
        is_saved = isinstance(tensor, schema.Tensor) and (tensor.data_index or tensor.info)
        return super().has_contents(number) or bool(is_saved) or number in self._overwritten

    def first_value(self, number: int, tensor: schema.Tensor) -> Value:
        array = None if tensor.allocation else self._container.contents(tensor)
        if array is not None:
            return self.calls.constant(array, tensor.dtype)
        self.states[number] = self.program.borrowed(
            self._container.state(tensor), tensor.dtype, True
        )
        return self.states[number]

    def set(self, number: int, value: Any) -> None:
        super().set(number, value)
        tensor = self.entry(number)
        if isinstance(tensor, schema.Tensor) and tensor.allocation:
            self._written.append(number)
        if isinstance(tensor, schema.Tensor) and not tensor.is_dynamic:
            for size, declared in zip(value.sizes, tensor.sizes, strict=False):
                self.calls.dims.require_zero(size - declared)

    def _add_inputs(self) -> dict[int, Value]:
        plan, program, tensors = self._plan, self.program, {}
        calls = (call for call in instructions(plan) if hasattr(call, "args"))
        read = {member for call in calls for n in call.args for member in self.members(n)}
        for at, (name, number) in enumerate(zip(input_names(plan), plan.inputs, strict=True)):
            entry = self.entry(number)
            if isinstance(entry, schema.Tensor):
                sizes: Any = checked_sizes(entry.sizes)
                if entry.is_dynamic:
                    sizes = self.calls.dims.declare(program, f"input{at}", sizes)
                program.parameters[name] = tensors[number] = self.calls.input(sizes, entry.dtype)
                self.set(number, tensors[number])
            elif isinstance(entry, schema.Int | schema.Null) and number in read:
                program.parameters[name] = self.calls.input((), ScalarType.Long)
                self.current[number] = self.calls.item(program.parameters[name])
            else:
                program.parameters[name] = self.get(number)
        return tensors

    def _add_instructions(self, at: int, end: int) -> None:
        while at < end:
            self.calls.source = f"instruction {at} of the method {self._plan.name!r}"
            if loop := self._loops.pop(at, None):
                at = self._add_loop(loop, at, end)
            elif isinstance(call := self._instructions[at], schema.JumpCall):
                at = self._add_branch(call, at + 1, end)
            else:
                self._add_instruction(call)
                at += 1

    def _add_branch(self, jump: schema.JumpCall, first: int, limit: int) -> int:
        """Its first arm ends in a jump over the second. Returns where that goes."""
        last = self._instructions[jump.target - 1] if first < jump.target <= limit else None
        if not isinstance(last, schema.JumpCall) or not jump.target <= last.target <= limit:
            raise FileError("it is damaged: its jumps make no branch")
        test, before, written = self.get(jump.test), self.current, self._written
        arms, ends = list[Program](), list[dict[int, Any]]()
        for span in ((first, jump.target - 1), (jump.target, last.target)):
            self.current, self._written = self.states | before, list(written)
            with outlined(self.program) as arm, self.calls.forgetting():
                self._add_instructions(*span)
            arms.append(arm)
            ends.append(self.current)
        self.current, self._written = self.states | before, written
        then, otherwise = (self.states | end for end in ends)
        changed = [x for x in then if x in otherwise and then[x] is not otherwise[x]]
        if not all(isinstance(end[x], Value) for end in (then, otherwise) for x in changed):
            raise UnsupportedError("a branch gives something that is no tensor")
        results = add_branch(self.program, test, arms, [(then[x], otherwise[x]) for x in changed])
        for number, result in zip(changed, results, strict=True):
            self.set(number, result)
        return int(last.target)

    def _add_loop(self, loop: Loop, first: int, limit: int) -> int:
        """Returns the position after it."""
        start, stride, count = map(self.get, (loop.counter, loop.stride, loop.limit))
        carried = [self.current.get(number) for number in loop.carried]
        counts = (start, stride) == (0, 1) and isinstance(count, int | Expr)
        if loop.after > limit or not counts or not all(isinstance(x, Value) for x in carried):
            raise FileError(NO_LOOP)
        program, before, written = self.program, self.current, self._written
        step = program.late_symbol(0, LARGEST_READING)
        stand_ins = {program.value(x.sizes, x.dtype): x for x in carried if x}
        self.current, self._written = before | {loop.counter: step}, list(written)
        for number, value in zip(loop.carried, stand_ins, strict=True):
            self.set(number, value)
        ends = loop.carried | loop.stacked
        self._counters.append(loop.counter)
        with outlined(program) as body, self.calls.forgetting():
            self._add_instructions(first, loop.end)
            body.result = tuple(map(self.get, ends.values()))
        self._counters.pop()
        if not body.result or not all(isinstance(x, Value) for x in body.result):
            raise FileError(NO_LOOP)
        for new, old in zip(body.result, stand_ins, strict=False):
            for size, other in zip(new.sizes, old.sizes, strict=False):
                self.calls.dims.require_zero(size - other)
        self.current, self._written = self.states | before | {loop.counter: count}, written
        for number, result in zip(
            ends, add_loop(program, step, count, body, stand_ins), strict=True
        ):
            self.set(number, result)
        return loop.after

    def _add_instruction(self, call: Table) -> None:
        if isinstance(call, schema.DelegateCall):
            self._add_delegate(item(self._plan.delegates, call.delegate, "delegate"), call.args)
        elif isinstance(call, schema.MoveCall):
            self.set(call.target, self.get(call.source))
        elif isinstance(call, schema.KernelCall):
            operator = item(self._plan.operators, call.operator, "operator")
            name = str(kernel_name(operator.name, operator.overload))
            if name == STACK:
                raise FileError(NO_LOOP)
            *args, returned = call.args
            if operator.name == "aten::copy_" and returned in self._carried:  # its first value
                return self.set(returned, self.get(args[1]))
            outputs = self.members(returned)
            if is_in_place(operator.name):
                outputs = args[:1]
            elif args[-len(outputs) :] == outputs:  # an out variant has its outputs twice
                del args[-len(outputs) :]
            elif self.members(args[-1]) == outputs:
                del args[-1]
            self.run(name, args, outputs)

    def _add_delegate(self, delegate: schema.Delegate, args: Sequence[int]) -> None:
        if delegate.backend == XNNPACK:
            return add_delegate(self, Blob(self._container, delegate), args)
        blob = self._container.blob(delegate)
        if blob.specs.get("force_fp16", b"").strip(b"\0"):
            self.program.precision = "fp16"
        DelegateFrame(self, self._container, blob, args)

    def _choose_examples(self) -> None:
        """A number that is read from an input is tuned for as 0, unless it cannot be that."""
        program, symbols = self.program, Symbols()
        symbols.update(program.examples)
        if any(symbols.evaluate(guard.slack) < 0 for guard in program.early_guards):
            program.examples |= dict.fromkeys(program.readings, 1)


def _span(tensor: Table) -> tuple[int, int, int]:
    """The memory that a tensor is planned in, and its first byte and its end there."""
    if not isinstance(tensor, schema.Tensor) or not tensor.allocation:
        return -1, 0, 0
    memory, start = tensor.allocation.memory_id, tensor.allocation.offset
    return memory, start, start + math.prod(checked_sizes(tensor.sizes)) * tensor.dtype.itemsize


def _overlap(a: Table, b: Table) -> bool:
    (memory, start, end), (other, other_start, other_end) = _span(a), _span(b)
    return memory == other and max(start, other_start) < min(end, other_end)


def input_names(plan: schema.Plan) -> list[str]:
    """Only the names of keyword arguments are in the file."""
    names = [f"arg{at}" for at in range(len(plan.inputs))]
    if plan.containers and plan.containers.inputs:
        _, layout = json.loads(require_json_spec(plan.containers.inputs))
        for kwargs in layout["children_spec"][1:]:
            keys, values = json.loads(kwargs["context"]), kwargs["children_spec"]
            if keys and not any(value["type"] for value in values):
                names[-len(keys) :] = map(str, keys)
    if len(set(names)) != len(plan.inputs):
        raise FileError("it is damaged: its inputs do not match their names")
    return names
