"""Prepares GLSL text: includes, macros, specialization constants, and what WGSL has no form for."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wgvk.errors import ArgumentError, ShaderError
from wgvk.glsl import integer_dot
from wgvk.glsl.tools import run_tool

SOURCE = "shader.comp"
Constant = bool | int | float | str
_DEFAULT_LOCAL_SIZE = (64, 1, 1)
_COMMENT = re.compile(r"//(?:\\\n|[^\n])*|/\*.*?\*/", re.DOTALL)


class Line(NamedTuple):
    """A line after preprocessing, and the "file:line" that it comes from."""

    text: str
    origin: str


def prepared_lines(
    shader: str | os.PathLike[str],
    defines: Mapping[str, object],
    include_dirs: Sequence[Path],
    constants: Mapping[Any, Constant],
    local_size: Sequence[int] | None,
    folder: Path,
) -> list[Line]:
    """The shader as glslang is to compile it. `folder` is for temporary files."""
    if isinstance(shader, str) and "\n" in shader:
        name, source, home = "<shader>", shader.removeprefix("\ufeff"), Path()
    else:
        name, source, home = str(shader), _read(Path(shader)), Path(shader).parent
    names = {SOURCE: name}
    source = _copy_includes(_cleaned(source), home, include_dirs, folder, names)
    lines = _preprocess(source, defines, folder, names)
    whole = "\n".join(line.text for line in lines)
    texts = _rewrite(whole, constants, local_size).split("\n")
    lines = [line._replace(text=text) for line, text in zip(lines, texts, strict=True)]
    if integer_dot.CALL.search(whole):
        directives = [line for line in lines if line.text.lstrip().startswith("#")]
        rest = [line for line in lines if not line.text.lstrip().startswith("#")]
        return [*directives, rest[0]._replace(text=integer_dot.definitions(whole)), *rest]
    return lines


def _cleaned(source: str) -> str:
    """Without comments, and without the extension that wgvk itself provides. Its lines stay."""
    bare = _COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), source)
    return integer_dot.EXTENSION.sub("", bare)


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
            text = _copy_includes(_cleaned(_read(path)), path.parent, search, folder, names)
            (folder / alias).write_text(f"{text}\n", encoding="utf-8")
        return f'{found[1]}"{alias}"'

    return re.sub(r'(?m)^([ \t]*#[ \t]*include[ \t]*)["<](.+?)[">]', copy, source)


def _preprocess(
    source: str, defines: Mapping[str, object], folder: Path, names: Mapping[str, str]
) -> list[Line]:
    """The lines after includes and macros, with `#version` first."""

    def with_real_names(text: str) -> str:
        return re.sub(r"(?:\./)?(\d+\.h|shader\.comp)", lambda m: names.get(m[1], m[0]), text)

    name = names[SOURCE]
    version = re.search(r"(?m)^[ \t]*#[ \t]*version\b.*", source)
    if not version:
        raise ShaderError(f"{name} has no #version line; a compute shader starts with #version 450")
    for macro in defines:
        if not macro.isidentifier():
            raise ArgumentError(f"{macro!r} is not the name of a macro")
    extensions = ("GL_GOOGLE_include_directive", "GL_EXT_samplerless_texture_functions")
    preamble = [version[0], *(f"#extension {extension} : require" for extension in extensions)]
    body = source[: version.start()] + source[version.end() :]
    (folder / SOURCE).write_text("\n".join([*preamble, "#line 1", body, ""]), encoding="utf-8")
    options = [f"-D{macro}={value}" for macro, value in defines.items()]
    try:
        output = run_tool("glslangValidator", "-E", *options, SOURCE, folder=folder)
    except ShaderError as error:
        raise ShaderError(with_real_names(str(error))) from None

    lines, file, number = list[Line](), name, 1
    for text in output.split("\n"):
        if directive := re.fullmatch(r'\s*#line (\d+)(?: "(.*)"| \d+)?\s*', text):
            number, file = (
                int(directive[1]),
                with_real_names(directive[2]) if directive[2] else file,
            )
        else:
            lines += [Line(text, f"{file}:{number}")] if text.strip() else []
            number += 1
    return lines


def _rewrite(text: str, constants: Mapping[Any, Constant], local_size: Sequence[int] | None) -> str:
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

    rewritten = integer_dot.CALL.sub(r"wgvk_\g<0>", rewritten)
    # WGSL cannot print.
    printing = r'\bdebugPrintfEXT\s*\((?:"(?:\\.|[^"])*"|[^;"])*;'
    rewritten = re.sub(printing, lambda found: ";" + "\n" * found[0].count("\n"), rewritten)
    # texelFetch needs no sampler, and WGSL has no type that combines the two.
    rewritten = re.sub(r"\b([iu]?)sampler([123]D)\b", r"\1texture\2", rewritten)
    # A storage buffer has the layout of push constants, and needs no optional feature.
    free = 1 + max(map(int, re.findall(r"\bbinding\s*=\s*(\d+)", text)), default=-1)
    push = r"\bpush_constant\b([^)]*\)[\w\s]*?)\buniform\b"
    return re.sub(push, rf"std430, binding = {free}\1readonly buffer", rewritten)


def _literal(value: Constant) -> str:
    text = str(value).lower()
    if not re.fullmatch(r"true|false|[-+]?(0x[\da-f]+|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", text):
        raise ArgumentError(
            f"a specialization constant is a finite number or a bool, not {value!r}"
        )
    return text
