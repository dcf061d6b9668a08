"""Puts the calls that a composite operator makes in its place."""

from functools import partial

from wgvk.compiler.program import Program, Value
from wgvk.ops.registry import get_operator
from wgvk.trees import leaves


def expand_composites(program: Program) -> Program:
    if not any(get_operator(node.op).expansion for node in program.nodes):
        return program
    result, renames = program.rewritten([]), dict[Value, Value]()
    for node in program.nodes:
        if expansion := get_operator(node.op).expansion:
            outputs = expansion(partial(result.call, source=node.source), *node.args)
            found = (renames.get(value, value) for value in leaves(outputs, Value))
            renames.update(zip(node.outputs, found, strict=True))
        else:
            result.nodes.append(node)
    return expand_composites(result.rewritten(result.nodes, renames))
