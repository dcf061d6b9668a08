"""Reads the bindings and the workgroup size from a whole WGSL shader, and wraps its entry point."""

import re
from typing import NamedTuple

from wgvk.codegen import templates
from wgvk.errors import ShaderError, UnsupportedError
from wgvk.gpu.pipelines import BindingType

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VARIABLE = re.compile(r"((?:@\w+\s*\([^)]*\)\s*)+)var\s*(?:<([^>]*)>)?\s*(\w+)\s*:\s*([^;]+);")
_ATTRIBUTE = r"@\w+\s*(?:\([^)]*\))?"
_ENTRY = re.compile(rf"((?:{_ATTRIBUTE}\s*)+)fn\s+(\w+)\s*\(([^{{]*)\)\s*{{")
_SAMPLE_TYPES = {"f32": "unfilterable-float", "i32": "sint", "u32": "uint"}


class Interface(NamedTuple):
    """What a shader needs from whoever launches it."""

    bindings: tuple[BindingType, ...]
    workgroup: tuple[int, int, int]


def read_interface(source: str) -> Interface:
    source = _COMMENT.sub(" ", source)
    sizes = re.findall(r"@workgroup_size\s*\(([^)]*)\)", source)
    numbers = [
        part.strip().rstrip("ui") for size in sizes for part in size.split(",") if part.strip()
    ]
    if len(sizes) != 1 or not all(map(str.isdigit, numbers)):
        raise ShaderError("a shader needs one entry point, with numbers in its @workgroup_size")
    x, y, z = [*map(int, numbers), 1, 1][:3]
    found = (_binding(*variable) for variable in _VARIABLE.findall(source))
    return Interface(tuple(sorted(found)), (x, y, z))


def with_loop_check(source: str, status_binding: int, code: int) -> str:
    """The shader, which now reports `code` if the driver cuts its loops short. Its lines stay."""
    bare = _COMMENT.sub(_blanked, source)
    entry = next((found for found in _ENTRY.finditer(bare) if "@compute" in found[1]), None)
    if entry is None:
        return source  # the compiler will say what is wrong with it
    attributes, name, parameters = entry.groups()
    return templates.load("custom/checked_entry.wgsl").render(
        source=bare[: entry.start()]
        + re.sub(_ATTRIBUTE, _blanked, entry[0])
        + source[entry.end() :],
        attributes=attributes,
        name=name,
        parameters=parameters,
        arguments=re.findall(r"(\w+)\s*:", parameters),
        status_binding=status_binding,
        code=code,
    )


def _blanked(found: re.Match[str]) -> str:
    return re.sub(r"\S", " ", found[0])


def _binding(attributes: str, space: str, name: str, type: str) -> BindingType:
    numbers = dict(re.findall(r"@(\w+)\s*\(\s*(\d+)[ui]?\s*\)", attributes))
    if numbers.get("group") != "0" or "binding" not in numbers:
        raise UnsupportedError(f"{name} needs a numbered binding in group (descriptor set) 0")
    number, (space, *access) = int(numbers["binding"]), re.split(r"\s*,\s*", space.strip())
    if space in ("uniform", "storage"):
        return BindingType(number, "uniform" if space == "uniform" else "buffer", *access)
    type = re.sub(r"\s", "", type)
    if storage := re.fullmatch(r"texture_storage_([23]d)<(\w+),(\w+)>", type):
        return BindingType(number, "storage_texture", storage[3], storage[2], storage[1])
    if sampled := re.fullmatch(r"texture_([23]d)<([fiu]32)>", type):
        return BindingType(number, "texture", "read", _SAMPLE_TYPES[sampled[2]], sampled[1])
    raise UnsupportedError(f"{name} is a {type}; a graph can bind buffers and 2D or 3D textures")
