"""Translate a GLSL compute shader to WGSL."""

import argparse
from collections.abc import Callable
from os.path import realpath
from pathlib import Path

from wgvk.errors import ArgumentError
from wgvk.glsl.translate import translate_glsl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shader", type=Path, help="the GLSL file")
    parser.add_argument("-o", "--output", type=Path, help="the WGSL file (default: print it)")
    repeatable: dict[tuple[str, str], tuple[str, str, Callable[[str], object]]] = {
        ("-D", "--define"): ("NAME[=VALUE]", "define a macro", _definition),
        ("-I", "--include"): ("FOLDER", "look for #include files here too", Path),
        ("-c", "--constant"): (
            "ID=VALUE",
            "set a specialization constant, by id or name",
            _definition,
        ),
    }
    for flags, (metavar, help, kind) in repeatable.items():
        parser.add_argument(
            *flags, action="append", default=[], metavar=metavar, help=help, type=kind
        )
    parser.add_argument(
        "--local-size",
        type=int,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help="the workgroup size, where the shader has local_size_x_id (default: 64 1 1)",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.output and realpath(arguments.output) == realpath(arguments.shader):
        raise ArgumentError("the output would overwrite the shader")
    wgsl = translate_glsl(
        arguments.shader,
        defines=dict(arguments.define),
        include_dirs=arguments.include,
        constants=dict(arguments.constant),
        local_size=arguments.local_size,
    )
    if arguments.output:
        arguments.output.write_text(wgsl, encoding="utf-8")
    else:
        print(wgsl, end="")


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    return name, value if equals else "1"
