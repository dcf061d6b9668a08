"""Builds the ComputeGraph for a Program: it fuses, places each result, and reuses memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from wgvk.codegen.builder import is_patch_of
from wgvk.codegen.placement import place, working_type
from wgvk.compiler.fp16_storage import stored_as_halves
from wgvk.compiler.fusion import Fused, Group, Kind, fuse, keep_apart, kind_of
from wgvk.compiler.memory import Lifetime, MemoryPlan
from wgvk.compiler.program import Program, Value
from wgvk.compiler.pte_placement import Placer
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
from wgvk.tensor.host import HostTensor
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
    described = repr(lowering.graph)  # a kept log record must not keep the graph's memory
    logging.getLogger("wgvk").debug("lowered %d operators to %s", len(program.nodes), described)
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
        self._program, self._placer = program, Placer(residents.context.traits)
        self._state_of = {y: x for x, y in program.updates.items() if x in program.states}
        self._add_boundary(residents)

        groups = fuse(program) if program.placements is None else keep_apart(program)
        narrowed = stored_as_halves(groups).difference(program.outputs) if halves else set()
        steps = [(group, Fused.of(group, narrowed)) for group in groups if not self._prepack(group)]
        self._last_read = {x: at for at, (group, _) in enumerate(steps) for x in group.inputs}
        self._results: dict[Value, tuple[TensorMeta, Lifetime]] = {}
        for at, (group, function) in enumerate(steps):
            with _located(group):
                self._place_results(at, group, function)
        self._placer.report()

        memory = MemoryPlan(self.graph, self._results)
        for value, (meta, _) in self._results.items():
            self._refs[value] = self.graph.add_described_tensor(meta, memory.objects[value])
        for at, (group, function) in enumerate(tracked(steps, "Writing kernels")):
            with _located(group):
                node = self._add_node(group, function)
            node.idle_memory = list(memory.free_during(Lifetime(at, at)).values())

    def _add_boundary(self, residents: Residents) -> None:
        program, graph = self._program, self.graph
        graph.symbols.update(program.examples)
        self._refs = refs = {
            x: graph.add_tensorref(HostTensor(data, x.dtype))
            for x, data in program.constants.items()
        }
        changed = (y for y in program.updates.values() if y not in self._state_of)
        for values, is_output in ((program.inputs, False), ([*program.result, *changed], True)):
            for value in values:
                refs[value] = graph.add_staged_tensor(value.sizes, value.dtype, is_output).value
        for state, first in program.states.items():
            refs[state] = graph.add_tensor(residents.state(first, state.dtype))

    def _prepack(self, group: Group) -> bool:
        """Makes an exporter's own upload of a constant a PrepackNode, if that is what it is."""
        program, refs, node = self._program, self._refs, group.nodes[-1]
        if program.placements is None or node.op != "et_vk.prepack.default":
            return False
        (source,), (packed,) = node.inputs, node.outputs
        if source not in program.constants or packed in refs or packed in self._state_of:
            return False
        meta = self._placer(packed, program.placements.get(packed))
        refs[packed] = self.graph.add_described_tensor(meta)
        self.graph.prepack_nodes.append(PrepackNode(self.graph, refs[source], refs[packed]))
        return True

    def _place_results(self, at: int, group: Group, function: Fused) -> None:
        program, refs = self._program, self._refs
        operands = group.operands(map(self._meta_of, group.inputs), program)
        results = function(*operands.values())
        for value, result, narrowed in zip(group.outputs, results, function.narrowed, strict=True):
            if state := self._state_of.get(value):
                is_last = len(results) == 1 and self._last_read.get(state) == at
                in_place = is_last and is_patch_of(result, operands[state])
                refs[value] = refs[state] if in_place else self._add_twin(state)
            elif value not in refs:
                if program.placements is None:
                    dtype = ScalarType.Half if narrowed else working_type(value.dtype)
                    meta = place(value.sizes, dtype, result.lanes, self.graph.context.traits)
                else:
                    meta = self._placer(value, program.placements.get(value))
                self._results[value] = meta, Lifetime(at, self._last_read.get(value, at))

    def _meta_of(self, value: Value) -> TensorMeta:
        if value in self._results:
            return self._results[value][0]
        meta: TensorMeta = self.graph.unpack(self._refs[value]).declared
        return meta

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

    def _add_node(self, group: Group, function: Fused) -> OperatorNode:
        graph, refs = self.graph, self._refs
        name = _name_of(group) if self._program.placements is None else group.nodes[-1].op
        inputs, outputs = (
            [graph.unpack(refs[x]) for x in side] for side in (group.inputs, group.outputs)
        )
        graph.execute_nodes.append(node := OperatorNode(graph, name, function, inputs, outputs))
        node.source = _source_of(group)
        return node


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
