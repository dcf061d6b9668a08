"""Every patch of wgpu-py, of its C library and of its cffi parser, each with its reason."""

import re
from functools import partial
from typing import Any

import cffi.model
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib, lib_version_info

from wgvk.errors import StateError

_CFFI_VERSIONS = {(1, 17), (2, 0), (2, 1)}
_LEAKS_UNSUBMITTED = lib_version_info == (29, 0, 1, 1)
_DROP_FLAG = 8 + ffi.sizeof("void *")  # after an id and a pointer

if wgpu.version_info[:2] != (0, 33):
    raise StateError(f"wgvk needs wgpu 0.33, not {wgpu.__version__}; pip install 'wgpu==0.33.*'")

# A partial can be redirected later, and unlike Python code it cannot swallow a Ctrl-C.
RELEASE: dict[str, Any] = {
    kind: partial(getattr(lib, f"wgpu{kind}Release"))
    for kind in ("CommandEncoder", "CommandBuffer", "BindGroup")
}


def free_even_if_unsubmitted(commands: Any) -> None:
    """One release of the C library frees a command buffer only if a submit has set a flag in it.

    One that was encoded ahead and never run would keep all of its model's memory for good.
    """
    if _LEAKS_UNSUBMITTED:
        ffi.cast("uint8_t *", commands)[_DROP_FLAG] = 1


def protect(resource: Any) -> None:
    """Makes `destroy` leave the freeing to the last reference: wgpu aborts on what is destroyed."""
    resource.destroy = lambda: None


def abandon_objects() -> None:
    """For a forked child, where releasing the parent's objects would hang or harm the parent."""
    for kind in (_api.GPUObjectBase, _api.GPUAdapter, _api.GPUDevice):
        kind._release = lambda _: None
    for release in RELEASE.values():
        release.__setstate__((id, (), {}, None))


def _parse_type(slow: Any, declaration: str) -> Any:
    """For each new type, cffi parses all of wgpu's typedefs again: a quarter of a cold start."""
    declaration, parse = declaration.strip().removesuffix(" const"), partial(_parse_type, slow)
    if declaration == "void":
        return cffi.model.void_type
    if callback := re.fullmatch(r"void\(([^()]+)\)", declaration):
        parameters = tuple(map(parse, callback[1].split(",")))
        return cffi.model.RawFunctionType(parameters, cffi.model.void_type, False)
    if declaration.endswith("[]"):
        return cffi.model.ArrayType(parse(declaration[:-2]), None)
    if declaration.endswith("*"):
        return cffi.model.PointerType(parse(declaration[:-1]))
    if declaration in cffi.model.PrimitiveType.ALL_PRIMITIVE_TYPES:
        return cffi.model.PrimitiveType(declaration)
    found = ffi._parser._declarations.get(f"typedef {declaration}")
    return found[0] if found else slow(declaration)


if cffi.__version_info__[:2] in _CFFI_VERSIONS:  # it only saves time
    ffi._parser.parse_type = partial(_parse_type, ffi._parser.parse_type)
