"""What the subcommands print and write."""

import argparse
import json
import math
from os.path import realpath
from typing import Any

from wgvk.errors import ArgumentError
from wgvk.trees import map_leaves


def refuse_overwriting(arguments: argparse.Namespace, output: str | None) -> None:
    """Refuses an output file that is one of those being read."""
    read = [
        arguments.model,
        *arguments.inputs,
        *(arguments.data or ()),
        getattr(arguments, "expect", None),
    ]
    if output and realpath(output) in {realpath(path) for path in read if path}:
        raise ArgumentError(f"{output!r} is also read; write to another file")


def print_json(data: Any) -> None:
    """With null for the floats that JSON lacks."""
    print(json.dumps(map_leaves(lambda x: x if math.isfinite(x) else None, data, float), indent=2))
