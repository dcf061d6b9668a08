"""`Model.graph`: a compiled Program as a ComputeGraph, with a node for each of its steps."""

from wgvk.compiler.compiled import CompiledProgram
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.nodes import OperatorNode
from wgvk.graph.prepack import PrepackNode
from wgvk.runtime.memory_plan import Lifetime, plan_memory


def as_graph(compiled: CompiledProgram) -> ComputeGraph:
    """A prepared graph with the same kernels, weights and states, and its own activations."""
    lowered, halves = compiled.variants[0].lowered, compiled.program.precision == "fp16"
    graph = ComputeGraph(GraphConfig(half_weights=halves), context=compiled.context)
    graph.symbols.update(compiled.program.examples)
    constants = (graph.add_tensorref(constant.host) for constant in compiled.constants)
    refs = dict(zip(lowered.constants, constants, strict=True))
    for slot in (*lowered.inputs, *lowered.outputs):
        meta = lowered.tensors[slot]
        refs[slot] = graph.add_staged_tensor(meta.sizes, meta.dtype, slot in lowered.outputs).value
    refs.update(zip(lowered.states, map(graph.add_tensor, compiled.states), strict=True))
    first = {slot: at for at, step in enumerate(lowered.steps) for slot in step.outputs}
    last = first | {slot: at for at, step in enumerate(lowered.steps) for slot in step.inputs}
    scratch = {x: meta for x, meta in lowered.schedule.scratch.items() if x in first}
    plan = plan_memory(
        scratch, {x: Lifetime(first[x], last[x]) for x in scratch}, compiled.examples
    )
    shared_objects = {slot: index for index, slots in enumerate(plan) for slot in slots}
    for slot in (slot for slot in first if slot not in refs):
        refs[slot] = graph.add_described_tensor(lowered.tensors[slot], shared_objects.get(slot, -1))
    for step in lowered.steps:
        if lowered.is_prepack(step):
            graph.prepack_nodes.append(
                PrepackNode(graph, refs[step.inputs[0]], refs[step.outputs[0]])
            )
            continue
        inputs, outputs = (
            [graph.unpack(refs[x]) for x in side] for side in (step.inputs, step.outputs)
        )
        graph.execute_nodes.append(OperatorNode(graph, step.name, step.function, inputs, outputs))
        graph.execute_nodes[-1].source = step.source
    graph.prepare()
    graph.prepack(compiled.memory.weights)
    return graph
