"""Lowers a Program to a Schedule: it fuses, places each result, and traces. It needs no GPU."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from wgvk.codegen.builder import is_patch_of
from wgvk.codegen.operands import Stored
from wgvk.codegen.placement import buffer_for, place, working_type
from wgvk.codegen.schedule import Schedule
from wgvk.compiler.fp16_storage import stored_as_halves
from wgvk.compiler.fusion import Fused, Group, Kind, fuse, keep_apart, kind_of
from wgvk.compiler.program import Node, Program, Value
from wgvk.compiler.pte_placement import Placer
from wgvk.errors import Error, Float64Error
from wgvk.gpu.adapter import Traits
from wgvk.gpu.allocator import check_limits
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols
from wgvk.ops.tracing import Input, Output, Tracer
from wgvk.progress import tracked
from wgvk.trees import leaves


class Step(NamedTuple):
    """One fused group of operators: `function` takes the slots `inputs` to the slots `outputs`."""

    name: str
    source: str
    function: Fused
    inputs: list[int]
    outputs: list[int]
    dispatches: range  # its part of the schedule's
    problems: list[str]  # those of the schedule's choices that it has made


@dataclass
class Lowered:
    """A Program as plain data. The first slots are its inputs, outputs, states and constants.

    Attributes:
        tensors: What each of those slots holds, and each step's results.
        outputs: The slots of the results, and then of the inputs' updates.
        notices: What the user should be warned of.
    """

    schedule: Schedule = field(default_factory=Schedule)
    tensors: dict[int, TensorMeta] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def is_prepack(self, step: Step) -> bool:
        """Whether a step runs only once, as the upload of a constant."""
        return any(slot in self.schedule.packed for slot in step.outputs)


def lower(program: Program, tracer: Tracer, symbols: Symbols) -> Lowered:
    """A schedule that suits these sizes, and as many others as it can."""
    return _Lowering(_with_own_outputs(program), tracer, symbols).lowered


def state_meta(value: Value, traits: Traits) -> TensorMeta:
    """How a state is stored, which all methods must agree on."""
    return place(value.sizes, value.dtype, len(value.sizes) - 1 if value.sizes else None, traits)


def preferred_lanes(program: Program) -> dict[Value, int | None]:
    """For each computed value, the dim along which its kernel would best store it."""
    lanes: dict[Value, int | None] = {}
    for node in program.nodes:
        inputs = {x: Stored(0, buffer_for(x.sizes, x.dtype, lanes.get(x))) for x in node.inputs}
        with suppress(Float64Error):  # a precision may yet make it float32
            lanes.update(zip(node.outputs, (y.lanes for y in node.trace(inputs)), strict=True))
    return lanes


def _with_own_outputs(program: Program) -> Program:
    """Copies the outputs that are inputs, constants or each other, so that a node stores each."""
    result = program.rewritten(program.nodes)
    unclaimed = {value for node in program.nodes for value in node.outputs}

    def claim(value: Value) -> Value:
        own: Value = value if value in unclaimed else result.call("aten.clone", value)
        unclaimed.discard(value)
        return own

    result.updates = {target: claim(value) for target, value in program.updates.items()}
    unclaimed.difference_update(program.placements or ())
    result.result = [claim(value) for value in leaves(program.result, Value)]
    return result


class _Lowering:
    def __init__(self, program: Program, tracer: Tracer, symbols: Symbols) -> None:
        self._program, self._tracer, self._symbols = program, tracer, symbols
        self._placer, self._slots, self._count = Placer(tracer.traits), dict[Value, int](), 0
        self._state_of = {y: x for x, y in program.updates.items() if x in program.states}
        changed = [y for y in program.updates.values() if y not in self._state_of]
        self.lowered = lowered = Lowered()
        lowered.inputs = [self._add(x, x.meta) for x in program.inputs]
        lowered.outputs = [
            self._add(y, y.meta.reconfigured(y.sizes, order) if order else y.meta)
            for y, order in zip_longest((*program.result, *changed), program.dim_orders)
        ]
        lowered.states = [self._add(x, state_meta(x, tracer.traits)) for x in program.states]
        lowered.constants = [self._add(x, x.meta) for x in program.constants]

        groups = fuse(program) if program.placements is None else keep_apart(program)
        halves = stored_as_halves(groups) if program.precision == "fp16" else set()
        halves.difference_update(program.outputs)
        self._last_reader = {x: group for group in groups for x in group.inputs}
        for group in tracked(groups, "Writing kernels"):
            with _located(group):
                self._place_results(group, function := Fused.of(group, halves))
                self._add_step(group, function)
        for value, state in self._state_of.items():
            if self._slots[value] != self._slots[state]:
                group = Group([Node("aten.clone.default", (value, None), (state,))], [state])
                self._add_step(group, Fused.of(group, ()), is_commit=True)
        lowered.notices = self._placer.notices()
        lowered.schedule.assumptions = list(dict.fromkeys(lowered.schedule.assumptions))

    def _add(self, value: Value, meta: TensorMeta) -> int:
        check_limits(meta.evaluated(self._symbols), self._tracer.traits)
        slot = self._slots[value] = self._new_slot()
        self.lowered.tensors[slot] = meta
        return slot

    def _new_slot(self) -> int:
        self._count += 1
        return self._count - 1

    def _place_results(self, group: Group, function: Fused) -> None:
        program, tensors, slots = self._program, self.lowered.tensors, self._slots
        operands = group.operands((tensors[slots[x]] for x in group.inputs), program)
        results = function(*operands.values())
        for value, result, narrowed in zip(group.outputs, results, function.narrowed, strict=True):
            if state := self._state_of.get(value):
                is_last = len(results) == 1 and self._last_reader.get(state) is group
                if is_last and is_patch_of(result, operands[state]):
                    slots[value] = slots[state]
                    continue
                meta = tensors[slots[state]]  # the last step stores it, unless the call has failed
            elif value in slots:
                continue
            elif program.placements is None:
                dtype = ScalarType.Half if narrowed else working_type(value.dtype)
                meta = place(value.sizes, dtype, result.lanes, self._tracer.traits)
            else:
                meta = self._placer(value, program.placements.get(value))
            self.lowered.schedule.scratch[self._add(value, meta)] = meta

    def _add_step(self, group: Group, function: Fused, is_commit: bool = False) -> None:
        """Traces a group over slots of its own, so that like groups share the trace."""
        program, lowered, schedule = self._program, self.lowered, self.lowered.schedule
        inputs, outputs = ([self._slots[x] for x in side] for side in (group.inputs, group.outputs))
        own = list(dict.fromkeys([*inputs, *outputs]))
        is_prepack = self._is_prepack(group)
        arguments = [
            Input(own.index(at), lowered.tensors[at], x in program.constants and not is_prepack)
            for x, at in zip(group.inputs, inputs, strict=True)
        ]
        results = [Output(own.index(at), lowered.tensors[at]) for at in outputs]
        name = _name_of(group) if program.placements is None else group.nodes[-1].op
        part = self._tracer(name, function, arguments, results, self._symbols, is_commit).schedule
        slots = dict(enumerate(own)) | {x: self._new_slot() for x in (*part.scratch, *part.packed)}
        dispatches, first = [d.renumbered(slots) for d in part.dispatches], len(schedule.dispatches)
        _append_all_but_dispatches(schedule, part, slots)
        if is_prepack:
            schedule.packed[outputs[0]] = schedule.scratch.pop(outputs[0]), dispatches
        else:
            schedule.dispatches += dispatches
        span, source = range(first, len(schedule.dispatches)), _source_of(group)
        lowered.steps.append(Step(name, source, function, inputs, outputs, span, [*part.choices]))

    def _is_prepack(self, group: Group) -> bool:
        """Whether it is an exporter's own upload of a constant."""
        program, node = self._program, group.nodes[-1]
        return (
            program.placements is not None
            and node.op == "et_vk.prepack.default"
            and node.inputs[0] in program.constants
            and node.outputs[0] not in program.outputs
        )


def _append_all_but_dispatches(whole: Schedule, part: Schedule, slots: Mapping[int, int]) -> None:
    whole.scratch |= {slots[slot]: meta for slot, meta in part.scratch.items()}
    for slot, (meta, packing) in part.packed.items():
        whole.packed[slots[slot]] = meta, [dispatch.renumbered(slots) for dispatch in packing]
    whole.assumptions += part.assumptions
    whole.choices |= part.choices


@contextmanager
def _located(group: Group) -> Iterator[None]:
    try:
        yield
    except Error as error:
        source = _source_of(group)
        raise type(error)(f"{error}\n  at {source}" if source else str(error)) from None


def _name_of(group: Group) -> str:
    working = [node for node in group.nodes if kind_of(node) is not Kind.VIEW] or group.nodes[-1:]
    return "+".join(dict.fromkeys(node.base_name for node in working))


def _source_of(group: Group) -> str:
    """That of its kernel, or else of its last node."""
    nodes = sorted(group.nodes, key=lambda node: kind_of(node) is Kind.KERNEL)
    return next((node.source for node in reversed(nodes) if node.source), "")
