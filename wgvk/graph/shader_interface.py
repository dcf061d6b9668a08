"""Reads the bindings and the workgroup size from a whole WGSL shader."""

import re
from typing import NamedTuple

from wgvk.errors import ShaderError, UnsupportedError
from wgvk.gpu.pipelines import BindingType

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VARIABLE = re.compile(r"((?:@\w+\s*\([^)]*\)\s*)+)var\s*(?:<([^>]*)>)?\s*(\w+)\s*:\s*([^;]+);")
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
