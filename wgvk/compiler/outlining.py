"""Makes Programs of their own, such as the bodies of branches and loops, from parts of one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wgvk.compiler.program import LARGEST_READING, Program, Value, symbol_names
from wgvk.errors import UnsupportedError
from wgvk.layout.dtypes import ScalarType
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


def detach(program: Program, parts: Sequence[Program], first: Sequence[Value] = ()) -> list[Value]:
    """Gives parts of `program` the constants that they read, and the rest as their parameters.

    All get the same ones: `first`, and then those that are returned.
    """
    outside: dict[Value, None] = {}
    for part in parts:
        own = {*first, *(y for node in part.nodes for y in node.outputs)}
        read = [*(x for node in part.nodes for x in node.inputs), *part.outputs]
        part.adopt([*own, *read])
        read = [x for x in read if x not in own and x not in part.states]
        part.constants = {x: program.constants[x] for x in read if x in program.constants}
        outside |= dict.fromkeys(x for x in read if x not in part.constants)
    for part in parts:
        part.parameters = {f"x{at}": x for at, x in enumerate((*first, *outside))}
    return list(outside)


def add_branch(
    program: Program,
    test: Value | Size,
    arms: Sequence[Program],
    results: Sequence[Sequence[Value]],
) -> Any:
    """For each of `results`, the first arm's value unless `test` is 0, and else the second's."""
    for at, arm in enumerate(arms):
        arm.result = tuple(pair[at] for pair in results)
    outside, metas = detach(program, arms), []
    for a, b in results:
        if (a.dtype, len(a.sizes)) != (b.dtype, len(b.sizes)):
            raise UnsupportedError(f"the arms of a branch give {a} and {b}")
        pairs = zip(a.sizes, b.sizes, strict=True)
        metas.append(
            ([x if x == y else program.late_symbol(0, LARGEST_READING) for x, y in pairs], a.dtype)
        )
    return program.call("wgvk.cond", metas, _outer_sizes(arms), test, *arms, outside)


def add_loop(
    program: Program, step: Size, count: Size, body: Program, carried: Mapping[Value, Value]
) -> tuple[Value, ...]:
    """`add_scan` for an outlined body. `carried` maps its stand-ins to their first values."""
    operands = detach(program, [body], list(carried))
    sizes = _outer_sizes([body], str(step))
    return add_scan(program, sizes, step, count, body, list(carried.values()), operands)


def add_scan(
    program: Program,
    sizes: Sequence[Size],
    step: Size,
    count: Size,
    body: Program,
    carried: Sequence[Value],
    operands: Sequence[Value],
) -> tuple[Value, ...]:
    """`wgvk.scan`, for a body whose results have any dtypes."""
    made = body.result
    ys = [body.call("aten._to_copy", y, _in_words(y.dtype)) for y in made[len(carried) :]]
    body.output((*made[: len(carried)], *ys))
    results = [(x.sizes, x.dtype) for x in carried] + [((count, *y.sizes), y.dtype) for y in ys]
    found = program.call("wgvk.scan", results, sizes, str(step), count, body, carried, operands)
    return tuple(
        program.call("aten._to_copy", x, y.dtype) for x, y in zip(found, made, strict=True)
    )


def _in_words(dtype: ScalarType) -> ScalarType:
    if dtype.itemsize >= 4:
        return dtype
    return ScalarType.Float if dtype.is_floating_point else ScalarType.Int


def _outer_sizes(bodies: Sequence[Program], *steps: str) -> list[Size]:
    """The dynamic sizes that some bodies use, and do not find out for themselves."""
    own = set(steps).union(*(body.late_symbols for body in bodies))
    used = leaves([node.args for body in bodies for node in body.nodes], Expr)
    return [x for x in dict.fromkeys(used) if own.isdisjoint(symbol_names([x]))]
