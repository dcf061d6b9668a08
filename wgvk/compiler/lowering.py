"""Builds the ComputeGraph for a Program: it fuses, places each result, and reuses memory."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from wgvk.compiler.fusion import Fused, Group, Kind, fuse, kind_of
from wgvk.compiler.halves import stored_as_halves
from wgvk.compiler.program import Program, Value
from wgvk.errors import Error
from wgvk.gpu.context import Context
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.nodes import OperatorNode
from wgvk.graph.shared import best_fit
from wgvk.graph.values import ValueRef
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import TensorMeta
from wgvk.shaders.operands import Stored
from wgvk.shaders.placement import place, working_type
from wgvk.tensor.host import HostTensor
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves


class Lowered(NamedTuple):
    """A graph whose outputs are a Program's results, then the updates of its inputs."""

    graph: ComputeGraph
    states: dict[Value, tuple[vTensor, vTensor | None]]  # each with its update, if it has one


def lower(
    program: Program, context: Context, config: GraphConfig | None = None, halves: bool = False
) -> Lowered:
    """Builds a graph that is ready to run. With `halves`, large float32 tensors take 16 bits."""
    program = _with_own_outputs(program)
    graph = ComputeGraph(replace(config or GraphConfig(), half_weights=halves), context=context)
    graph.symbols.update(program.examples)
    refs = {
        x: graph.add_tensorref(HostTensor(data, x.dtype)) for x, data in program.constants.items()
    }
    returned = [
        *program.result,
        *(y for x, y in program.updates.items() if x not in program.states),
    ]
    for values, is_output in ((program.inputs, False), (returned, True)):
        for value in values:
            refs[value] = graph.add_staged_tensor(value.sizes, value.dtype, is_output).value
    states = {}
    for state in program.states:
        pair = [value for value in (state, program.updates.get(state)) if value]
        refs.update({value: graph.add_described_tensor(value.meta) for value in pair})
        current, *update = (graph.get_tensor(refs[value]) for value in pair)
        states[state] = current, next(iter(update), None)

    groups, memory = fuse(program), _MemoryPlan(graph)
    narrowed = stored_as_halves(groups).difference(refs) if halves else set()
    readers_left = Counter(value for group in groups for value in group.inputs)
    for group in groups:
        try:
            _add_group(graph, group, Fused.of(group, narrowed), refs, memory)
        except Error as error:
            source = next((node.source for node in group.nodes[::-1] if node.source), "")
            raise type(error)(f"{error}\n  at {source}" if source else str(error)) from None
        for value in group.inputs:
            readers_left[value] -= 1
            if not readers_left[value]:
                memory.release(refs[value])
    graph.prepare()
    graph.prepack()
    return Lowered(graph, states)


def _with_own_outputs(program: Program) -> Program:
    """Copies the outputs that are inputs, constants or each other, so that a node stores each."""
    result = program.rewritten(program.nodes)
    unclaimed = {value for node in program.nodes for value in node.outputs}

    def claim(value: Value) -> Value:
        own: Value = value if value in unclaimed else result.call("aten.clone", value)
        unclaimed.discard(value)
        return own

    result.result = [claim(value) for value in leaves(program.result, Value)]
    result.updates = {target: claim(value) for target, value in program.updates.items()}
    return result


def _add_group(
    graph: ComputeGraph,
    group: Group,
    function: Fused,
    refs: dict[Value, ValueRef],
    memory: "_MemoryPlan",
) -> None:
    inputs = [graph.unpack(refs[value]) for value in group.inputs]
    results = function(*(Stored(0, x.declared, not isinstance(x, vTensor)) for x in inputs))
    for value, result, is_narrowed in zip(group.outputs, results, function.narrowed, strict=True):
        if value not in refs:
            dtype = ScalarType.Half if is_narrowed else working_type(value.dtype)
            refs[value] = memory.add(place(value.sizes, dtype, result.lanes, graph.context.traits))
    working = [node for node in group.nodes if kind_of(node) is not Kind.VIEW] or group.nodes[-1:]
    name = "+".join(dict.fromkeys(node.base_name for node in working))
    outputs = [graph.get_tensor(refs[value]) for value in group.outputs]
    graph.execute_nodes.append(OperatorNode(graph, name, function, inputs, outputs))


class _MemoryPlan:
    """Gives each new tensor the shared object that suits it best among those that are free."""

    def __init__(self, graph: ComputeGraph) -> None:
        self._graph = graph
        self._free: list[int] = []
        self._in_use: dict[ValueRef, int] = {}

    def add(self, meta: TensorMeta) -> ValueRef:
        objects = self._graph.shared_objects
        free = ((index, objects[index]) for index in self._free)
        index = best_fit(free, meta.evaluated(self._graph.symbols))
        if index is None:
            index = len(objects)
        else:
            self._free.remove(index)
        ref = self._graph.add_described_tensor(meta, index)
        self._in_use[ref] = index
        return ref

    def release(self, ref: ValueRef) -> None:
        if ref in self._in_use:
            self._free.append(self._in_use.pop(ref))
