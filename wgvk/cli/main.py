"""Parses the command line, and reports a user's mistake without a traceback."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import wgvk
from wgvk.cli import chat, check, generate, info, inspect, profile, run, translate, tune
from wgvk.errors import Error
from wgvk.terminal import printable

_COMMANDS = {
    x.__name__.rpartition(".")[2]: x
    for x in (info, check, chat, generate, run, inspect, profile, tune, translate)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand, and returns the exit status."""
    _redirect_in_utf8()
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="wgvk", description="Runs models on any Vulkan GPU.")
    parser.add_argument("--version", action="version", version=wgvk.__version__)
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        subparser = subcommands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("-v", "--verbose", action="store_true", help="log what wgvk does")
    if not argv or argv[0] not in _COMMANDS:
        parser.parse_args(argv)  # which prints help or an error, and exits
    arguments = subcommands.choices[argv[0]].parse_intermixed_args(argv[1:])
    if arguments.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("wgvk").setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(message)
            succeeded = _COMMANDS[argv[0]].run(arguments) is not False
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if succeeded else 1


def _redirect_in_utf8() -> None:
    """Windows gives pipes and files a legacy code page, which garbles prompts and drops text."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _complain(message: object) -> None:
    print(f"wgvk: {printable(str(message))}", file=sys.stderr)
