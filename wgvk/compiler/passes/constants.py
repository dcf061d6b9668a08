"""Computes, once, whatever depends on no input."""

from wgvk.compiler.compiled import CompiledProgram, Download
from wgvk.compiler.fusion import Kind, kind_of
from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.program import Node, Program, Value
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.gpu.context import Context
from wgvk.layout.symbolic import Symbols

# A result that outgrows what it is made from by more than this is cheaper to compute than to keep.
_MOST_GROWTH_BYTES = 1 << 20


def fold_constants(program: Program, context: Context, keeps_schedules: bool) -> Program:
    known, computed = set(program.constants), set[Value]()
    folded, kept = list[Node](), list[Node]()
    for node in program.nodes:
        if known.issuperset(node.inputs) and _is_worth_folding(node):
            known.update(node.outputs)
            folded.append(node)
            # A mere view of a weight stays one, for its reader to pack as it likes.
            is_view = kind_of(node) is Kind.VIEW and computed.isdisjoint(node.inputs)
            if (not is_view and node.inputs) or kind_of(node) is Kind.KERNEL:
                computed.update(node.outputs)
                continue
        kept.append(node)
    result = remove_dead_code(program.rewritten(kept))
    needed = [*result.outputs, *(value for node in result.nodes for value in node.inputs)]
    wanted = [value for value in dict.fromkeys(needed) if value in computed]
    if wanted:
        part = program.rewritten(folded)
        part.parameters, part.result, part.states, part.updates = {}, wanted, {}, {}
        part.guards, part.readings = [], {}
        part.precision, part.placements, part.strides = None, None, {}
        part.dim_orders = ()
        memory = WeightsAndState(context, keeps_schedules=keeps_schedules)
        ticket, outputs = CompiledProgram(remove_dead_code(part), memory).start([], Symbols())
        ticket.wait()
        for value, output in zip(wanted, outputs, strict=True):
            assert isinstance(output, Download)
            result.constants[value] = output.read()
    return result


def _is_worth_folding(node: Node) -> bool:
    if node.dynamic_sizes or node.properties.is_control or node.properties.stays_packed:
        return False
    before, after = (sum(int(v.meta.nbytes) for v in side) for side in (node.inputs, node.outputs))
    return after <= before + _MOST_GROWTH_BYTES
