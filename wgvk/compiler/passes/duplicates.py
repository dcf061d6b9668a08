"""Computes a repeated call once, and drops calls that return their input."""

from wgvk.compiler.program import Node, Program, Value
from wgvk.trees import map_leaves


def merge_duplicates(program: Program) -> Program:
    renames: dict[Value, Value] = {}
    seen: dict[tuple[str, str], Node] = {}
    for node in program.nodes:
        operands = node.placeholders()
        origins = {operand: renames.get(value, value) for value, operand in operands.items()}
        results = node.trace(operands)
        if all(result in origins for result in results):
            renames.update(zip(node.outputs, map(origins.__getitem__, results), strict=True))
            continue
        # By their text, 1, 1.0 and True are different arguments, as they must be.
        args = map_leaves(lambda value: {id(renames.get(value, value))}, node.args, Value)
        args = map_leaves(id, args, Program)
        first = seen.setdefault((node.op, repr(args)), node)
        renames.update(zip(node.outputs, first.outputs, strict=True))
    return program.rewritten(list(seen.values()), renames)
