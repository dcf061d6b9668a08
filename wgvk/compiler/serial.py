"""Programs as JSON data, and back. docs/files.md describes the format."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from wgvk import errors
from wgvk.compiler.program import Placement, Program, Reading, Value
from wgvk.errors import Error, FileError, UnsupportedError
from wgvk.layout.dtypes import Array, ScalarType, convert_dtype
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import OPERATIONS, Atom, Expr, Size, product, symbols_in
from wgvk.trees import Fields, Record, leaves, record


def dump_program(program: Program, name_array: Callable[[Array], Any]) -> dict[str, Any]:
    """Values are numbered: the inputs, the constants, the states, then each node's results."""
    results = [value for node in program.nodes for value in node.outputs]
    values = [*program.inputs, *program.constants, *program.states, *results]
    numbers = {value: number for number, value in enumerate(values)}
    symbols: dict[str, Atom] = {}

    def dump(tree: Any) -> Any:
        if isinstance(tree, Expr):
            symbols.update((atom.text, atom) for atom in symbols_in(tree))
            return {"sum": [[n, *map(dump, atoms)] for atoms, n in tree.terms.items()]}
        if isinstance(tree, Atom):
            return {tree.kind: dump(tree.args) or tree.text}
        if isinstance(tree, Value):
            return {"value": numbers[tree]}
        if isinstance(tree, Program):
            return {"program": dump_program(tree, name_array)}
        if isinstance(tree, ScalarType):
            return {"dtype": str(tree)}
        if isinstance(tree, Record):
            return {"record": dump(tuple(zip(tree._fields, tree, strict=True)))}
        if isinstance(tree, dict):
            return {"fields" if isinstance(tree, Fields) else "dict": dump(tuple(tree.items()))}
        if isinstance(tree, tuple | list):
            items = list(map(dump, tree))
            return items if isinstance(tree, tuple) else {"list": items}
        if isinstance(tree, float) and not math.isfinite(tree):
            return {"float": str(tree)}
        if tree is None or type(tree) in (bool, int, float, str):
            return tree
        raise UnsupportedError(f"the model takes or returns {tree!r}, which a file cannot hold")

    def dump_arrays(arrays: Mapping[Value, Array]) -> list[Any]:
        return [[name_array(array), str(value.dtype)] for value, array in arrays.items()]

    placed = program.placements
    data = {
        "inputs": [[dump(x.sizes), str(x.dtype)] for x in program.inputs],
        "constants": dump_arrays(program.constants),
        "states": dump_arrays(program.states),
        "nodes": [[n.op, dump(n.args), _without_folders(n.source)] for n in program.nodes],
        "parameters": dump(program.parameters),
        "keyword_only": program.keyword_only,
        "result": dump(program.result),
        "updates": dump(tuple(program.updates.items())),
        "guards": [
            [dump(g.slack), g.message, g.error.__name__] for g in dict.fromkeys(program.guards)
        ],
        "readings": dump(tuple((name, *reading) for name, reading in program.readings.items())),
        "strides": dump(tuple(program.strides.items())),
        "precision": program.precision,
        "placements": placed and [[numbers[x], *at] for x, at in placed.items() if x in numbers],
    }
    ranges = {name: (program.examples[name], a.low, a.high) for name, a in symbols.items()}
    return {"symbols": {name: dump(numbers) for name, numbers in ranges.items()}, **data}


def load_program(
    data: Mapping[str, Any], find_array: Callable[[Any, ScalarType], Array]
) -> Program:
    """The inverse of `dump_program`. Every call is checked as it is added."""
    program, values, symbols = Program(), list[Value](), dict[str, Size]()

    def load(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tuple(map(load, tree)) if isinstance(tree, list) else tree
        ((tag, content),) = tree.items()
        if tag == "program":
            return load_program(content, find_array)
        return OPERATIONS[tag](*load(content)) if tag in OPERATIONS else tags[tag](load(content))

    tags: dict[str, Callable[[Any], Any]] = {
        "sum": lambda terms: sum(map(product, terms)),
        "symbol": symbols.__getitem__,
        "value": values.__getitem__,
        "dtype": convert_dtype,
        "record": lambda items: record(*zip(*items, strict=True)),
        **{kind.__name__.lower(): kind for kind in (Fields, dict, list, float)},
    }
    symbols.update((name, program.symbol(name, *load(r))) for name, r in data["symbols"].items())
    values += [program.value(load(sizes), dtype) for sizes, dtype in data["inputs"]]
    for is_state, entries in ((False, data["constants"]), (True, data["states"])):
        for name, dtype in ((name, convert_dtype(dtype)) for name, dtype in entries):
            values.append(program.borrowed(find_array(name, dtype), dtype, is_state))
    for op, args, source in data["nodes"]:
        values += leaves(program.call(op, *load(args), source=source), Value)
    program.parameters, program.keyword_only = load(data["parameters"]), data["keyword_only"]
    is_named = all(isinstance(name, str) for name in program.parameters)
    if not is_named or program.inputs != values[: len(data["inputs"])]:
        raise FileError("its parameters are not its inputs")
    program.output(load(data["result"]))
    for target, value in load(data["updates"]):
        program.update(target, value)
    program.guards = [Guard(load(s), text, _error(kind)) for s, text, kind in data["guards"]]
    if not all(isinstance(guard.slack, int | Expr) for guard in program.guards):
        raise FileError("it has a guard that is no integer")
    program.readings = {name: Reading(*rest) for name, *rest in load(data["readings"])}
    program.strides = dict(load(data.get("strides", [])))
    program.precision = data["precision"]
    if data["placements"] is not None:
        program.placements = {values[x]: Placement(*at) for x, *at in data["placements"]}
    return program


def _without_folders(source: str) -> str:
    """A file that is passed on should not tell where its author keeps things."""
    return re.sub(r"^.*?([^/\\]+:\d+(:|$))", r"\1", source)


def _error(name: str) -> type[Error]:
    kind: type[Error] = getattr(errors, name)
    if not issubclass(kind, Error):
        raise FileError(f"it names the unknown error {name!r}")
    return kind
