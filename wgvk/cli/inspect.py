"""Describe a model's methods, inputs, operators and weights. It needs no GPU."""

import argparse
from collections import Counter
from typing import Any

from wgvk.cli import options
from wgvk.cli.arrays import named_leaves
from wgvk.cli.dot import draw
from wgvk.cli.output import print_json
from wgvk.compiler.program import Program, Value
from wgvk.errors import ArgumentError, MissingMethodError, MissingWeightsError, UnsupportedError
from wgvk.layout.symbolic import symbols_in
from wgvk.loading import ModelFile
from wgvk.pte.survey import declared, survey
from wgvk.terminal import printable

_PTE_TITLES = {
    "operators": "on a phone's GPU, with Vulkan",
    "xnnpack_operators": "on a phone's CPU, with XNNPACK",
    "cpu_operators": "on a phone's CPU, with portable kernels",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=False)
    parser.add_argument(
        "--dot", action="store_true", help="print a Graphviz graph, with storages and layouts"
    )


def run(arguments: argparse.Namespace) -> None:
    file = ModelFile(arguments.model, arguments.data, as_exported=None)
    if arguments.dot and arguments.json:
        raise ArgumentError("--dot and --json exclude each other")
    chosen = "forward" if arguments.method is None and arguments.dot else arguments.method
    with file.blame():
        if chosen not in (None, *file.builders):
            raise MissingMethodError(f"it has only the methods {list(file.builders)}")
        names = list(file.builders) if chosen is None else [chosen]
        drawing = draw(file.builders[chosen](), chosen) if arguments.dot else None
        methods = {} if drawing else {name: _describe(file, name) for name in names}
    if drawing:
        return print(drawing)
    if arguments.json:
        return print_json({"format": "pte" if file.container else "wgvk", "methods": methods})
    titles = _PTE_TITLES if file.container else {}
    for name, method in methods.items():
        print(printable(f"method {name!r}"))
        for key, entries in method.items():
            lines = list(map(_line, entries.items() if isinstance(entries, dict) else entries))
            print(f"  {titles.get(key, key)}:" + ("" if lines else " none"))
            for line in lines:
                print(f"    {printable(line)}")


def _describe(file: ModelFile, name: str) -> dict[str, Any]:
    found: dict[str, Any] = survey(file.container, name) if file.container else {"unsupported": []}
    try:
        program = file.builders[name]()
    except (UnsupportedError, MissingWeightsError) as error:
        key = "missing" if isinstance(error, MissingWeightsError) else "unsupported"
        found[key] = found.get(key) or [str(error)]
        if not file.container:
            return found
        inputs, outputs = declared(file.container, name)
        return {"inputs": _tensors(inputs), "outputs": _tensors(outputs), **found}
    if not file.container:
        found = {"operators": dict(Counter(n.op for n in program.nodes).most_common()), **found}
    return {
        "inputs": _tensors(program.parameters),
        "outputs": _tensors(program.result),
        "dynamic_sizes": _ranges(program),
        "weights": _totals(program.constants),
        "state": _totals(program.states),
        **found,
    }


def _tensors(tree: Any) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": str(x.dtype),
            "sizes": [n if isinstance(n, int) else str(n) for n in x.sizes],
        }
        if isinstance(x, Value)
        else {"name": name, "value": str(x)}
        for name, x in named_leaves(tree)
    ]


def _ranges(program: Program) -> dict[str, str]:
    atoms = {atom for x in program.inputs for size in x.sizes for atom in symbols_in(size)}
    return {atom.text: f"{atom.low} to {atom.high}" for atom in sorted(atoms)}


def _totals(arrays: dict[Value, Any]) -> dict[str, int]:
    return {"tensors": len(arrays), "bytes": sum(array.nbytes for array in arrays.values())}


def _line(entry: Any) -> str:
    if isinstance(entry, dict):
        sizes = ", ".join(map(str, entry.get("sizes", ())))
        return f"{entry['name']}: " + str(entry.get("value") or f"{entry['dtype']}[{sizes}]")
    if isinstance(entry, tuple):
        return (
            f"{entry[0]}: {entry[1]:,}" if isinstance(entry[1], int) else f"{entry[0]}: {entry[1]}"
        )
    return str(entry)
