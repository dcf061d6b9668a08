"""Every patch of wgpu-py, of its C library and of its cffi parser, each with its reason."""

import importlib
import re
from functools import partial
from typing import Any

import cffi.cparser
import cffi.model
import wgpu

from wgvk.disk_cache import recall
from wgvk.errors import StateError

_KNOWS_CFFI = cffi.__version_info__[:2] in {(2, 0), (2, 1)}  # its patches only save time


def _import_backend() -> Any:
    """Caches cffi's parse of wgpu's C header, which would take a quarter of each start."""
    parse = cffi.cparser.Parser.parse

    def parse_once(parser: Any, text: str, **options: Any) -> None:
        def parsed() -> Any:
            parse(parser, text, **options)
            return parser._declarations, parser._int_constants

        if "WGPUDevice" not in text:  # another thread's
            return parse(parser, text, **options)  # type: ignore[no-any-return]
        key = f"{cffi.__version__} {text}"
        found = recall("headers", key, parsed, lambda kind: kind.__module__ == "cffi.model")
        parser._declarations, parser._int_constants = found

    try:
        cffi.cparser.Parser.parse = parse_once if _KNOWS_CFFI else parse
        return importlib.import_module("wgpu.backends.wgpu_native")
    finally:
        cffi.cparser.Parser.parse = parse


_backend = _import_backend()
_api, ffi, lib = _backend._api, _backend._ffi.ffi, _backend._ffi.lib
_LEAKS_UNSUBMITTED = _backend._ffi.lib_version_info == (29, 0, 1, 1)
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
    """For each new type, cffi parses all of wgpu's typedefs again, for as long."""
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


if _KNOWS_CFFI:
    ffi._parser.parse_type = partial(_parse_type, ffi._parser.parse_type)
