"""Lets an embedding read the copy of its table that a linear layer keeps."""

from dataclasses import replace

from wgvk.compiler.program import Program


def tie_weights(program: Program) -> Program:
    packed = {node.args[1] for node in program.nodes if node.op == "aten.linear.default"}
    packed &= {x for x in program.fixed_values() if len(x.sizes) == 2}
    result = program.rewritten([])
    for node in program.nodes:
        if node.op == "aten.embedding.default" and node.args[0] in packed:
            table = result.call("wgvk.tied_weight", node.args[0], source=node.source)
            node = replace(node, args=(table, *node.args[1:]))
        result.nodes.append(node)
    return result
