"""Translate a GLSL compute shader, or a folder of them, to WGSL."""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os.path import realpath
from pathlib import Path

from wgvk.errors import AccessError, ArgumentError, ShaderError, UnsupportedError
from wgvk.files import accessing, replacing
from wgvk.glsl.translate import translate_glsl
from wgvk.gpu.workers import THREADS
from wgvk.progress import tracked
from wgvk.terminal import printable

_SUFFIXES = (".glsl", ".comp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shader", type=Path, help="a GLSL file, or a folder of .glsl or .comp files"
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="the WGSL file (default: print it), or their folder"
    )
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


def run(arguments: argparse.Namespace) -> bool:
    if arguments.shader.is_dir():
        return _translate_folder(arguments)
    if arguments.output and realpath(arguments.output) == realpath(arguments.shader):
        raise ArgumentError("the output would overwrite the shader")
    _translate(arguments, arguments.shader, arguments.output)
    return True


def _translate(arguments: argparse.Namespace, shader: Path, output: Path | None) -> None:
    wgsl = translate_glsl(
        shader,
        defines=dict(arguments.define),
        include_dirs=arguments.include,
        constants=dict(arguments.constant),
        local_size=arguments.local_size,
    )
    if output is None:
        return print(wgsl, end="")
    with replacing(output) as temporary:
        temporary.write_text(wgsl, encoding="utf-8")


def _translate_folder(arguments: argparse.Namespace) -> bool:
    """Goes on past a shader that fails, and lists those at the end."""
    folder, output = arguments.shader, arguments.output
    if output is None:
        raise ArgumentError("a folder of shaders needs -o, the folder for their translations")
    found = sorted(x for x in folder.rglob("*") if x.suffix.lower() in _SUFFIXES and x.is_file())
    targets = {output / x.relative_to(folder).with_suffix(".wgsl"): x for x in found}
    if not found:
        raise ArgumentError(f"{str(folder)!r} has no .glsl or .comp file")
    if twins := set(found) - set(targets.values()):
        raise ArgumentError(f"{str(min(twins))!r} and another shader differ only in suffix")

    def attempt(target: Path) -> str | None:
        try:
            with accessing(target.parent):
                target.parent.mkdir(parents=True, exist_ok=True)
            _translate(arguments, targets[target], target)
        except (AccessError, ArgumentError, ShaderError, UnsupportedError) as error:
            text = " ".join(" ".join(str(error).splitlines()[:2]).split())
            return text if text.startswith(str(targets[target])) else f"{targets[target]}: {text}"
        return None

    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(attempt, target) for target in targets]
        try:
            failures = list(filter(None, (job.result() for job in tracked(jobs, "Translating"))))
        finally:
            pool.shutdown(cancel_futures=True)
    for failure in failures:
        print(printable(failure), file=sys.stderr)
    print(
        printable(f"Translated {len(found) - len(failures)} of {len(found)} shaders into {output}")
    )
    return not failures


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    return name, value if equals else "1"
