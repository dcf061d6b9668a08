"""Parses the command line, and reports a user's mistake without a traceback."""

import argparse
import sys
from collections.abc import Sequence

from wgvk.cli import info, translate
from wgvk.errors import Error
from wgvk.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="wgvk", description="Runs models on any Vulkan GPU.")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (info, translate):
        name = module.__name__.rpartition(".")[2]
        subparser = subcommands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (Error, OSError) as error:
        print(f"wgvk: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
