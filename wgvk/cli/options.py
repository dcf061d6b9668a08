"""The arguments and the output that several subcommands have in common."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from wgvk.compiler.model import Model
from wgvk.errors import ArgumentError
from wgvk.loading import load
from wgvk.trees import map_leaves


def add_model(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    """The model's file, and for a subcommand that `runs` it, the other arguments of `load`."""
    parser.add_argument("model", metavar="MODEL", help="a .pte or .wgvk file")
    parser.add_argument(
        "--data", action="append", metavar="FILE.ptd", help="a .pte file's weights; may be repeated"
    )
    parser.add_argument(
        "--method",
        default="forward",
        help=f"the method to {'run' if runs else 'draw'} (default: forward)",
    )
    if runs:
        parser.add_argument(
            "--as-exported",
            action="store_true",
            help="keep a .pte file's operators, storages and layouts",
        )
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help=".npy files in the order of the inputs, or .npz files by name",
    )


def load_model(arguments: argparse.Namespace) -> Model:
    return load(arguments.model, arguments.method, arguments.data, arguments.as_exported)


def refuse_overwriting(arguments: argparse.Namespace, output: str | None) -> None:
    """Refuses an output file that is one of those being read."""
    read = [
        arguments.model,
        *arguments.inputs,
        *(arguments.data or ()),
        getattr(arguments, "expect", None),
    ]
    if output and Path(output).resolve() in {Path(path).resolve() for path in read if path}:
        raise ArgumentError(f"{output!r} is also read; write to another file")


def print_json(data: Any) -> None:
    """With null for the floats that JSON lacks."""
    print(json.dumps(map_leaves(lambda x: x if math.isfinite(x) else None, data, float), indent=2))
