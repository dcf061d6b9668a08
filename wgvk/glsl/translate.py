"""Translates GLSL compute shaders to WGSL: glslang makes SPIR-V of them, and naga WGSL of that.

In between, the idioms that naga refuses are rewritten into ones that it takes.
"""

import bisect
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wgvk.errors import ArgumentError, ShaderError, UnsupportedError
from wgvk.glsl.spirv import read_blocks
from wgvk.glsl.tools import run_tool

_DEFAULT_LOCAL_SIZE = (64, 1, 1)
_SOURCE = "shader.comp"
_Value = bool | int | float | str


class _Line(NamedTuple):
    text: str
    origin: str  # file:line


def translate_glsl(
    shader: str | os.PathLike[str],
    *,
    defines: Mapping[str, object] = {},
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    constants: Mapping[Any, _Value] = {},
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
    folders = [Path(folder) for folder in include_dirs]
    if isinstance(shader, str) and "\n" in shader:
        name, source = "<shader>", shader.removeprefix("\ufeff")
        home = Path()
    else:
        name, source = str(shader), _read(Path(shader))
        home = Path(shader).parent
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        names = {_SOURCE: name}
        source = _copy_includes(source, home, folders, folder, names)
        lines = _preprocess(source, defines, folder, names)
        text = _rewrite("\n".join(line.text for line in lines), constants, local_size)
        lines = [line._replace(text=new) for line, new in zip(lines, text.split("\n"), strict=True)]
        lines = _with_float_tests(lines)
        _compile(lines, folder)
        try:
            return _convert(folder)
        except ShaderError as error:
            line = _first_untranslatable(lines, folder)
            reason = re.sub(r"(?m)^\[WARN.*\n", "", str(error))
            raise UnsupportedError(
                f"{line.origin}: WGSL cannot express this:\n    {line.text.strip()}\n{reason}"
            ) from None


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in source:
        raise ArgumentError(f"{path} is not GLSL in UTF-8; it looks like UTF-16 or a binary file")
    return source


def _copy_includes(
    source: str, home: Path, search: Sequence[Path], folder: Path, names: dict[str, str]
) -> str:
    """Points `source` at clean copies in `folder`, since glslang trips over a byte order mark."""

    def copy(found: re.Match[str]) -> str:
        path = next((p for base in (home, *search) if (p := base / found[2]).is_file()), None)
        if path is None:
            return found[0]  # an error, unless it is in a branch that is left out
        alias = f"{zlib.crc32(os.fsencode(path.resolve()))}.h"
        if alias not in names:
            names[alias] = str(path)
            text = _copy_includes(_read(path), path.parent, search, folder, names)
            (folder / alias).write_text(f"{text}\n", encoding="utf-8")
        return f'{found[1]}"{alias}"'

    return re.sub(r'(?m)^([ \t]*#[ \t]*include[ \t]*)["<](.+?)[">]', copy, source)


def _preprocess(
    source: str, defines: Mapping[str, object], folder: Path, names: Mapping[str, str]
) -> list[_Line]:
    """The lines after includes and macros, with `#version` first."""

    def with_real_names(text: str) -> str:
        return re.sub(r"(?:\./)?(\d+\.h|shader\.comp)", lambda m: names.get(m[1], m[0]), text)

    name = names[_SOURCE]
    version = re.search(r"(?m)^[ \t]*#[ \t]*version\b.*", source)
    if not version:
        raise ShaderError(f"{name} has no #version line; a compute shader starts with #version 450")
    for macro in defines:
        if not macro.isidentifier():
            raise ArgumentError(f"{macro!r} is not the name of a macro")
    extensions = ("GL_GOOGLE_include_directive", "GL_EXT_samplerless_texture_functions")
    preamble = [version[0], *(f"#extension {extension} : require" for extension in extensions)]
    body = source[: version.start()] + source[version.end() :]
    (folder / _SOURCE).write_text("\n".join([*preamble, "#line 1", body, ""]), encoding="utf-8")
    options = [f"-D{macro}={value}" for macro, value in defines.items()]
    try:
        output = run_tool("glslangValidator", "-E", *options, _SOURCE, folder=folder)
    except ShaderError as error:
        raise ShaderError(with_real_names(str(error))) from None

    lines, file, number = list[_Line](), name, 1
    for text in output.split("\n"):
        if directive := re.fullmatch(r'\s*#line (\d+)(?: "(.*)"| \d+)?\s*', text):
            number, file = (
                int(directive[1]),
                with_real_names(directive[2]) if directive[2] else file,
            )
        else:
            lines += [_Line(text, f"{file}:{number}")] if text.strip() else []
            number += 1
    return lines


def _rewrite(text: str, constants: Mapping[Any, _Value], local_size: Sequence[int] | None) -> str:
    """Keeps every line where it is."""
    values = {str(key): _literal(value) for key, value in constants.items()}
    unused = set(values)

    def take(*keys: str) -> str | None:
        unused.difference_update(keys)
        return next((values[key] for key in keys if key in values), None)

    def fix_constant(found: re.Match[str]) -> str:
        id, kind, name, default = found.groups()
        value = take(id, name)
        if value and kind in ("int", "uint") and "." in value:
            raise ArgumentError(f"the constant {name} is an integer, which {value} is not")
        fixed = f"const {kind} {name} = {kind}({value or ' '.join(default.split())});"
        return fixed + "\n" * found[0].count("\n")

    def fix_local_size(found: re.Match[str]) -> str:
        axis, size = "xyz".index(found[1]), found[2]
        if id := re.search(rf"\blocal_size_{found[1]}_id\s*=\s*(\d+)", text):
            declared = re.search(rf"\blocal_size_{found[1]}\s*=\s*(\d+)", text)
            default = declared[1] if declared else _DEFAULT_LOCAL_SIZE[axis]
            size = take(id[1]) or (local_size[axis] if local_size else default)
        return f"local_size_{found[1]} = {size}" + "\n" * found[0].count("\n")

    if local_size is not None and (np.shape(local_size) != (3,) or min(local_size) < 1):
        raise ArgumentError(f"a local size is three positive ints, not {local_size}")
    if local_size and not re.search(r"\blocal_size_[xyz]_id\b", text):
        raise ArgumentError("the shader fixes its own local size: it has no local_size_x_id")
    qualifier = r"layout\s*\(\s*constant_id\s*=\s*(\d+)\s*\)"
    constant = qualifier + r"\s*const\s+(?:\w+p\s+)?(\w+)\s+(\w+)\s*=([^;]*);"
    rewritten = re.sub(constant, fix_constant, text)
    rewritten = re.sub(r"\blocal_size_([xyz])(?:_id)?\s*=\s*(\d+)", fix_local_size, rewritten)
    if unused:
        raise ArgumentError(
            f"the shader has no specialization constant {', '.join(sorted(unused))}"
        )

    # texelFetch needs no sampler, and WGSL has no type that combines the two.
    rewritten = re.sub(r"\b([iu]?)sampler([123]D)\b", r"\1texture\2", rewritten)
    # A storage buffer has the layout of push constants, and needs no optional feature.
    free = 1 + max(map(int, re.findall(r"\bbinding\s*=\s*(\d+)", text)), default=-1)
    push = r"\bpush_constant\b([^)]*\)[\w\s]*?)\buniform\b"
    return re.sub(push, rf"std430, binding = {free}\1readonly buffer", rewritten)


def _with_float_tests(lines: list[_Line]) -> list[_Line]:
    """WGSL has no `isnan` or `isinf`, but can look at the bits."""
    call = re.compile(r"\bis(nan|inf)\b")
    if not any(call.search(line.text) for line in lines):
        return lines
    bits, functions = "floatBitsToUint(x) & 0x7fffffffu", list[str]()
    for name, scalar, vector in (("nan", ">", "greaterThan"), ("inf", "==", "equal")):
        functions.append(
            f"bool bits_are_{name}(float x) {{ return ({bits}) {scalar} 0x7f800000u; }}"
        )
        for n in (2, 3, 4):
            test = f"{vector}({bits}, uvec{n}(0x7f800000u))"
            functions.append(f"bvec{n} bits_are_{name}(vec{n} x) {{ return {test}; }}")
    lines = [line._replace(text=call.sub(r"bits_are_\1", line.text)) for line in lines]
    at = next(at for at, line in enumerate(lines) if not line.text.lstrip().startswith("#"))
    return [*lines[:at], lines[at]._replace(text=" ".join(functions)), *lines[at:]]


def _literal(value: _Value) -> str:
    text = str(value).lower()
    if not re.fullmatch(r"true|false|[-+]?(0x[\da-f]+|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", text):
        raise ArgumentError(
            f"a specialization constant is a finite number or a bool, not {value!r}"
        )
    return text


def _compile(lines: Sequence[_Line], folder: Path, ending: str = "") -> None:
    """Leaves shader.spv in `folder`."""
    source = "\n".join([*(line.text for line in lines), ending])
    (folder / _SOURCE).write_text(source, encoding="utf-8")
    options = ("-V", "--target-env", "vulkan1.1", "--keep-uncalled", "-o", "shader.spv")
    try:
        run_tool("glslangValidator", *options, _SOURCE, folder=folder)
    except ShaderError as error:
        first = re.search(rf"ERROR: {_SOURCE}:(\d+): (.*)", str(error))
        if not first:
            raise ShaderError(str(error).replace(_SOURCE, "").strip()) from None
        line = lines[min(int(first[1]), len(lines)) - 1]
        if re.search(r"'texture\w*' : no matching", first[2]):
            message = "a translated shader has no samplers, so it can only use texelFetch"
            raise UnsupportedError(f"{line.origin}: {message}:\n    {line.text.strip()}") from None
        raise ShaderError(f"{line.origin}: {first[2].strip()}\n    {line.text.strip()}") from None


def _convert(folder: Path) -> str:
    run_tool("naga", "shader.spv", "shader.wgsl", folder=folder)
    run_tool("naga", "shader.wgsl", "back.spv", folder=folder)  # naga can write what it cannot read
    before, after = (
        read_blocks((folder / name).read_bytes()) for name in ("shader.spv", "back.spv")
    )
    wgsl = (folder / "shader.wgsl").read_text(encoding="utf-8")
    for binding, block in before.items():
        if after.get(binding, block).fields != block.fields:
            raise ShaderError(
                f"WGSL would lay out the block at binding {binding} differently; "
                "use std430 and padding members in place of offsets, alignments and std140 arrays"
            )
        if block.is_read_only:
            wgsl = re.sub(
                rf"(@binding\({binding}\)\s*var<storage), read_write>", r"\1, read>", wgsl
            )
    return wgsl


def _first_untranslatable(lines: Sequence[_Line], folder: Path) -> _Line:
    """naga cannot tell where in the GLSL its trouble is, so this bisects over prefixes."""
    ends = [at for at, line in enumerate(lines) if line.text.rstrip().endswith((";", "{", "}"))]

    def verdict(start: int) -> tuple[bool, _Line]:
        """Whether the first prefix from `start` on that is valid GLSL fails, and its last line."""
        for end in ends[start:]:
            prefix = lines[: end + 1]
            for ending in _endings("\n".join(line.text for line in prefix)):
                if _succeeds(_compile, prefix, folder, ending):
                    return not _succeeds(_convert, folder), lines[end]
        return True, lines[-1]

    return verdict(bisect.bisect(range(len(ends)), False, key=lambda start: verdict(start)[0]))[1]


def _succeeds(step: Callable[..., object], *arguments: object) -> bool:
    try:
        step(*arguments)
    except ShaderError:
        return False
    return True


def _endings(prefix: str) -> list[str]:
    """Ways to complete a shader that has been cut after a statement."""
    closing = "}" * (prefix.count("{") - prefix.count("}"))
    main = "" if re.search(r"\bvoid\s+main\b", prefix) else "void main() {}"
    kinds = re.findall(r"(\w+)\s+\w+\s*\([^;{}]*\)\s*\{", prefix)
    returned = next((kind for kind in kinds[::-1] if kind != "else"), "void")
    ways = (closing, f"{closing};", f"{closing[1:]} {returned} cut; return cut; }}")
    return [way + main for way in ways]
