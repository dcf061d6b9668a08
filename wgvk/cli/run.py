"""Run a model on arrays from files, and compare its results with expected ones."""

import argparse
from typing import Any

import numpy as np

from wgvk.accuracy import differences, error_scales
from wgvk.cli import options
from wgvk.cli.arrays import list_arrays, match_arrays, named_leaves, read_arguments, write_arrays
from wgvk.cli.output import print_json, refuse_overwriting
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import Array
from wgvk.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="where to save the results")
    parser.add_argument(
        "--expect",
        metavar="REF.npz",
        help="exit with 1 unless the results match these, by name or in order",
    )
    parser.add_argument("--rtol", type=float, default=1e-3, help="of a float (default: 1e-3)")
    parser.add_argument(
        "--atol",
        type=float,
        help="of a float (default: rtol / 10 times the largest expected value, outliers apart)",
    )


def run(arguments: argparse.Namespace) -> bool:
    refuse_overwriting(arguments, arguments.output)
    model = options.load_model(arguments)
    inputs = read_arguments(model.program, arguments.inputs)
    names = [name for name, _ in named_leaves(model.program.result)]
    if len(names) != 1 and (arguments.output or "").lower().endswith(".npy"):
        raise ArgumentError(f"a .npy file holds one array, and the results are {names}; use .npz")
    expected = {} if arguments.expect is None else _read_expected(arguments.expect, names)
    results = {name: np.asarray(x) for name, x in named_leaves(model(**inputs))}
    if arguments.output is not None:
        write_arrays(arguments.output, results)

    rows = [
        {"name": name, "dtype": x.dtype.name, "sizes": list(x.shape)}
        | (_compare(x, expected[name], arguments) if expected else {})
        for name, x in results.items()
    ]
    matches = all(row.get("matches", True) for row in rows)
    if arguments.json:
        print_json({"outputs": rows} | ({"matches": matches} if expected else {}))
    for row in () if arguments.json else rows:
        verdict = (
            f"  {'matches' if row['matches'] else 'DIFFERS'}: {row['detail']}" if expected else ""
        )
        print(printable(f"{row['name']}: {row['dtype']}{row['sizes']}{verdict}"))
    return matches


def _read_expected(path: str, names: list[str]) -> dict[str, Array]:
    """If there is an array for each output, and none has an output's name, they count in order."""
    arrays = list_arrays(path)
    if len(arrays) == len(names) and not any(name in names for name, _ in arrays):
        arrays = [(None, array) for _, array in arrays]
    return match_arrays(names, arrays, "outputs")


def _compare(got: Array, want: Array, arguments: argparse.Namespace) -> dict[str, Any]:
    if got.dtype.kind == want.dtype.kind == "c":
        got, want = (np.stack([x.real, x.imag], -1) for x in (got, want))
    if got.shape != want.shape or not {got.dtype.kind, want.dtype.kind} <= set("biuf"):
        return {"matches": False, "detail": f"expected {want.dtype.name}{list(want.shape)}"}
    errors = differences(got, want)
    if got.dtype.kind == "f":
        atol = (
            arguments.rtol / 10 * error_scales(want) if arguments.atol is None else arguments.atol
        )
        allowed = atol + arguments.rtol * np.abs(np.nan_to_num(want.astype(float)))
        wrong = int((np.isinf(errors) | ~(errors <= allowed)).sum())
    else:
        wrong = int((got != want).sum())
    error = float(errors.max(initial=0))
    detail = f"largest error {error:.3g}"
    if wrong:
        detail += f", {wrong} of {got.size} beyond the tolerance"
    return {"matches": not wrong, "largest_error": error, "mismatches": wrong, "detail": detail}
