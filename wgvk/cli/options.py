"""The arguments that several subcommands have in common."""

import argparse

from wgvk.loading import load
from wgvk.model.model import Model


def add_model(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    """The model's file, and for a subcommand that `runs` it, the other arguments of `load`."""
    parser.add_argument("model", metavar="MODEL", help="a .pte or .wgvk file")
    parser.add_argument(
        "--data", action="append", metavar="FILE.ptd", help="a .pte file's weights; may be repeated"
    )
    parser.add_argument(
        "--method",
        default="forward" if runs else None,
        help="the method to run (default: forward)" if runs else "show only this method",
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
