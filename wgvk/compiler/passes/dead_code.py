"""Drops the nodes and constants that no output depends on."""

from wgvk.compiler.program import Program


def remove_dead_code(program: Program) -> Program:
    live, kept = set(program.outputs), []
    for node in reversed(program.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    program = program.rewritten(kept[::-1])
    program.constants = {value: data for value, data in program.constants.items() if value in live}
    return program
