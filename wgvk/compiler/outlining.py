"""Makes a branch of calls that were added to a Program as if both its arms were to run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from wgvk.compiler.program import LARGEST_READING, Program, Value, symbol_names
from wgvk.errors import UnsupportedError
from wgvk.layout.symbolic import Expr, Size
from wgvk.trees import leaves


@contextmanager
def outlined(program: Program) -> Iterator[Program]:
    """A body, which gets what the block adds to `program`."""
    body, nodes, guards = (
        Program(examples=program.examples),
        len(program.nodes),
        len(program.guards),
    )
    measured = set(program.measurements)
    yield body
    body.nodes, body.guards = program.nodes[nodes:], program.guards[guards:]
    del program.nodes[nodes:], program.guards[guards:]
    body.readings = {x: program.readings.pop(x) for x in program.measurements.keys() - measured}


def add_branch(
    program: Program,
    test: Value | Size,
    arms: Sequence[Program],
    results: Sequence[Sequence[Value]],
) -> Any:
    """For each of `results`, the first arm's value unless `test` is 0, and else the second's."""
    outside: dict[Value, None] = {}
    for at, arm in enumerate(arms):
        arm.result = tuple(pair[at] for pair in results)
        own = {y for node in arm.nodes for y in node.outputs}
        read = [
            x
            for x in (*(x for node in arm.nodes for x in node.inputs), *arm.result)
            if x not in own
        ]
        arm.constants = {x: program.constants[x] for x in read if x in program.constants}
        arm.adopt([*own, *read])
        outside |= dict.fromkeys(x for x in read if x not in program.constants)
    for arm in arms:
        arm.parameters = {f"x{at}": x for at, x in enumerate(outside)}
    late = set().union(*(arm.late_symbols for arm in arms))
    used = leaves([node.args for arm in arms for node in arm.nodes], Expr)
    sizes = [x for x in dict.fromkeys(used) if late.isdisjoint(symbol_names([x]))]
    metas = []
    for a, b in results:
        if (a.dtype, len(a.sizes)) != (b.dtype, len(b.sizes)):
            raise UnsupportedError(f"the arms of a branch give {a} and {b}")
        pairs = zip(a.sizes, b.sizes, strict=True)
        metas.append(
            ([x if x == y else program.late_symbol(0, LARGEST_READING) for x, y in pairs], a.dtype)
        )
    return program.call("wgvk.cond", metas, sizes, test, *arms, list(outside))
