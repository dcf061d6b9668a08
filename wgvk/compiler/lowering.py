"""Builds the ComputeGraph for a Program: it fuses, places each result, and reuses memory."""

from collections import Counter

from wgvk.compiler.fusion import Fused, Group, fuse
from wgvk.compiler.program import Program, Value
from wgvk.errors import Error
from wgvk.gpu.context import Context
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.nodes import OperatorNode
from wgvk.graph.shared import best_fit
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import TensorMeta
from wgvk.shaders.operands import Stored
from wgvk.shaders.placement import place
from wgvk.tensor.vtensor import vTensor


def lower(program: Program, context: Context, config: GraphConfig | None = None) -> ComputeGraph:
    """A graph that is ready to run, with the inputs and outputs of `program` in order."""
    program = _with_own_outputs(program)
    graph = ComputeGraph(config, context=context)
    graph.symbols.update(program.examples)
    refs: dict[Value, ValueRef] = {}
    for value, data in program.constants.items():
        refs[value] = graph.add_tensorref(value.sizes, value.dtype, data)
    for values, is_output in ((program.inputs, False), (program.outputs, True)):
        for value in values:
            refs[value] = graph.add_staged_tensor(value.sizes, value.dtype, is_output).value

    groups, memory = fuse(program), _MemoryPlan(graph)
    readers_left = Counter(value for group in groups for value in group.inputs)
    for group in groups:
        try:
            _add_group(graph, group, refs, memory)
        except Error as error:
            source = next((node.source for node in group.nodes[::-1] if node.source), "")
            raise type(error)(f"{error}\n  at {source}" if source else str(error)) from None
        for value in group.inputs:
            readers_left[value] -= 1
            if not readers_left[value]:
                memory.release(refs[value])
    graph.prepare()
    graph.prepack()
    return graph


def _with_own_outputs(program: Program) -> Program:
    """Copies the outputs that are inputs, constants or each other, so that a node stores each."""
    result = program.rewritten(program.nodes)
    unclaimed = {value for node in program.nodes for value in node.outputs}
    outputs = []
    for value in program.outputs:
        outputs.append(value if value in unclaimed else result.call("aten.clone", value))
        unclaimed.discard(value)
    result.result = outputs
    return result


def _add_group(
    graph: ComputeGraph, group: Group, refs: dict[Value, ValueRef], memory: "_MemoryPlan"
) -> None:
    function, inputs = Fused.of(group), [graph.unpack(refs[value]) for value in group.inputs]
    stand_ins = (Stored(0, x.declared, not isinstance(x, vTensor)) for x in inputs)
    for value, result in zip(group.outputs, function(*stand_ins), strict=True):
        if value not in refs:
            refs[value] = memory.add(
                place(value.sizes, value.dtype, result.lanes, graph.context.traits)
            )
    name = "+".join(dict.fromkeys(node.op.split(".")[1] for node in group.nodes))
    outputs = [graph.get_tensor(refs[value]) for value in group.outputs]
    node = OperatorNode(graph, name, function, inputs, outputs)
    graph.execute_nodes.append(node)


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
