"""Builds the ComputeGraph for a Program: it fuses, places each result, and reuses memory."""

import logging
from collections import Counter
from typing import NamedTuple

from wgvk.compiler.exported import Placer
from wgvk.compiler.fusion import Fused, Group, Kind, fuse, keep_apart, kind_of
from wgvk.compiler.halves import stored_as_halves
from wgvk.compiler.memory import MemoryPlan
from wgvk.compiler.program import Program, Value
from wgvk.compiler.residents import Residents
from wgvk.errors import Error
from wgvk.gpu.commands import BufferCopy, Command, TextureCopy
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.nodes import OperatorNode
from wgvk.graph.prepack import PrepackNode
from wgvk.graph.values import ValueRef
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.progress import tracked
from wgvk.shaders.builder import is_patch_of
from wgvk.shaders.operands import Operand, Stored
from wgvk.shaders.placement import place, working_type
from wgvk.tensor.host import HostTensor
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves


class Lowered(NamedTuple):
    """A graph whose outputs are a Program's results, then the updates of its inputs."""

    graph: ComputeGraph
    commit: list[Command]  # after a run, stores the updates of the states that it has not changed


def lower(program: Program, residents: Residents) -> Lowered:
    """Builds a graph that is ready to run."""
    lowering = _Lowering(_with_own_outputs(program), residents)
    lowering.graph.prepare()
    lowering.graph.prepack(residents.constants)
    logging.getLogger("wgvk").debug(
        "lowered %d operators to %r", len(program.nodes), lowering.graph
    )
    return Lowered(lowering.graph, lowering.commit)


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
    def __init__(self, program: Program, residents: Residents) -> None:
        halves = program.precision == "fp16"
        self.graph = ComputeGraph(GraphConfig(half_weights=halves), context=residents.context)
        self.commit: list[Command] = []
        self._program, self._memory = program, MemoryPlan(self.graph)
        self._placer = Placer(residents.context.traits)
        self._state_of = {y: x for x, y in program.updates.items() if x in program.states}
        self._add_boundary(residents)

        groups = fuse(program) if program.placements is None else keep_apart(program)
        narrowed = stored_as_halves(groups).difference(program.outputs) if halves else set()
        self._readers_left = Counter(value for group in groups for value in group.inputs)
        for group in tracked(groups, "Writing kernels"):
            self._readers_left.subtract(group.inputs)
            try:
                self._add_group(group, Fused.of(group, narrowed))
            except Error as error:
                source = _source_of(group)
                raise type(error)(f"{error}\n  at {source}" if source else str(error)) from None
            for value in group.inputs:
                if not self._readers_left[value]:
                    self._memory.release(self._refs[value])
        self._placer.report()

    def _add_boundary(self, residents: Residents) -> None:
        program, graph = self._program, self.graph
        graph.symbols.update(program.examples)
        self._refs = refs = {
            x: graph.add_tensorref(HostTensor(data, x.dtype))
            for x, data in program.constants.items()
        }
        returned = [
            *program.result,
            *(y for y in program.updates.values() if y not in self._state_of),
        ]
        for values, is_output in ((program.inputs, False), (returned, True)):
            for value in values:
                refs[value] = graph.add_staged_tensor(value.sizes, value.dtype, is_output).value
        for state, first in program.states.items():
            refs[state] = graph.add_tensor(residents.state(first, state.dtype))

    def _add_group(self, group: Group, function: Fused) -> None:
        graph, refs, last = self.graph, self._refs, group.nodes[-1]
        inputs = [graph.unpack(refs[value]) for value in group.inputs]
        operands = {
            value: Stored(slot, x.declared, not isinstance(x, vTensor))
            for slot, (value, x) in enumerate(zip(group.inputs, inputs, strict=True))
        }
        results = function(*operands.values())
        if last.op == "et_vk.prepack.default" and self._is_plain_prepack(group):
            (packed,) = group.outputs
            refs[packed] = graph.add_described_tensor(self._exported_meta(packed))
            graph.prepack_nodes.append(PrepackNode(graph, refs[last.args[0]], refs[packed]))
            return
        for value, result, narrowed in zip(group.outputs, results, function.narrowed, strict=True):
            if state := self._state_of.get(value):
                is_alone = len(results) == 1 and not self._readers_left[state]
                in_place = is_alone and state in operands and is_patch_of(result, operands[state])
                refs[value] = refs[state] if in_place else self._add_twin(state)
            elif value not in refs:
                refs[value] = self._add_result(value, result, narrowed)
        name = last.op if self._program.placements is not None else _name_of(group)
        outputs = [graph.get_tensor(refs[value]) for value in group.outputs]
        graph.execute_nodes.append(node := OperatorNode(graph, name, function, inputs, outputs))
        node.source = _source_of(group)

    def _add_result(self, value: Value, result: Operand, is_narrowed: bool) -> ValueRef:
        if self._program.placements is not None:
            return self._memory.add(self._exported_meta(value))
        dtype = ScalarType.Half if is_narrowed else working_type(value.dtype)
        return self._memory.add(place(value.sizes, dtype, result.lanes, self.graph.context.traits))

    def _add_twin(self, state: Value) -> ValueRef:
        """A tensor for a state's next contents, so that a call that raises changes nothing."""
        old = self.graph.get_tensor(self._refs[state])
        ref = self.graph.add_described_tensor(old.declared)
        src, dst = self.graph.get_tensor(ref).allocation, old.allocation
        if old.declared.is_buffer:
            self.commit.append(BufferCopy(src.buffer, dst.buffer, dst.nbytes))
        else:
            self.commit.append(TextureCopy("commit", src.texture, dst.texture, dst.capacity))
        return ref

    def _is_plain_prepack(self, group: Group) -> bool:
        is_new = (
            self._program.placements is not None and group.outputs[0] not in self._program.outputs
        )
        return is_new and group.inputs[0] in self._program.constants

    def _exported_meta(self, value: Value) -> TensorMeta:
        return self._placer(value, (self._program.placements or {}).get(value))


def _name_of(group: Group) -> str:
    working = [node for node in group.nodes if kind_of(node) is not Kind.VIEW] or group.nodes[-1:]
    return "+".join(dict.fromkeys(node.base_name for node in working))


def _source_of(group: Group) -> str:
    """That of its kernel, or else of its last node."""
    nodes = sorted(group.nodes[::-1], key=lambda node: kind_of(node) is not Kind.KERNEL)
    return next((node.source for node in nodes if node.source), "")
