"""Translates GLSL compute shaders to WGSL: glslang makes SPIR-V of them, and naga WGSL of that."""

import bisect
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from wgvk.errors import ShaderError, UnsupportedError
from wgvk.glsl.conversion import cut_after, lines_in, to_wgsl
from wgvk.glsl.source import SOURCE, Constant, Line, prepared_lines
from wgvk.glsl.tools import run_tool


def translate_glsl(
    shader: str | os.PathLike[str],
    *,
    defines: Mapping[str, object] = {},
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    constants: Mapping[Any, Constant] = {},
    local_size: Sequence[int] | None = None,
) -> str:
    """The WGSL for a GLSL compute shader. It needs naga-cli and glslang on the PATH.

    Binding numbers are kept. Push constants become a read-only buffer, bound after the last.

    Args:
        shader: A path, or the GLSL itself.
        defines: Macros.
        include_dirs: Where to look for `#include` files, after the shader's own folder.
        constants: Values for specialization constants, by id or name. All are fixed in the WGSL.
        local_size: The workgroup size, where the shader has `local_size_x_id` and its kind.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, folders = Path(temporary), list(map(Path, include_dirs))
        lines = prepared_lines(shader, defines, folders, constants, local_size, folder)
        spirv = _compile(lines, folder)
        try:
            return to_wgsl(spirv, folder)
        except ShaderError as error:
            line = _first_untranslatable(lines, folder)
            reason = re.sub(r"(?m)^\[.*WARN.*\n", "", str(error))
            raise UnsupportedError(
                f"{line.origin}: WGSL cannot express this:\n    {line.text.strip()}\n{reason}"
            ) from None


def _compile(lines: Sequence[Line], folder: Path, *options: str) -> bytes:
    (folder / SOURCE).write_text("".join(f"{line.text}\n" for line in lines), encoding="utf-8")
    options = ("-V", "--target-env", "vulkan1.1", *options, "-o", "shader.spv", SOURCE)
    try:
        run_tool("glslangValidator", *options, folder=folder)
    except ShaderError as error:
        first = re.search(rf"ERROR: {SOURCE}:(\d+): (.*)", str(error))
        if not first:
            raise ShaderError(str(error).replace(SOURCE, "").strip()) from None
        line = lines[min(int(first[1]), len(lines)) - 1]
        if re.search(r"'texture\w*' : no matching", first[2]):
            message = "a translated shader has no samplers, so it can only use texelFetch"
            raise UnsupportedError(f"{line.origin}: {message}:\n    {line.text.strip()}") from None
        if "extension not supported" in first[2] or "coopmat" in line.text:
            raise UnsupportedError(f"{line.origin}: cannot translate {line.text.strip()}") from None
        raise ShaderError(f"{line.origin}: {first[2].strip()}\n    {line.text.strip()}") from None
    return (folder / "shader.spv").read_bytes()


def _first_untranslatable(lines: Sequence[Line], folder: Path) -> Line:
    """naga cannot tell where its trouble is, so this bisects over the code, or the declarations."""

    def fails(make: Callable[[], bytes]) -> bool:
        try:
            to_wgsl(make(), folder)
        except ShaderError:
            return True
        return False

    def declarations(end: int) -> bytes:
        has_main = any(re.search(r"\bvoid\s+main\b", line.text) for line in lines[:end])
        main = [] if has_main else [Line("void main() {}", "")]
        return _compile([*lines[:end], *main], folder)

    def first(ends: list[int], make: Callable[[int], bytes]) -> Line:
        at = bisect.bisect(ends, False, key=lambda end: fails(lambda: make(end)))
        return lines[ends[min(at, len(ends) - 1)] - 1]

    spirv = _compile(lines, folder, "-g")
    if not fails(lambda: cut_after(spirv, 0)):
        return first(lines_in(spirv), lambda end: cut_after(spirv, end))
    depths = accumulate(line.text.count("{") - line.text.count("}") for line in lines)
    ends = [
        number
        for number, (line, depth) in enumerate(zip(lines, depths, strict=True), 1)
        if not depth and line.text.rstrip().endswith((";", "}"))
    ]
    return first(ends, declarations)
