"""The .wgvk file: a safetensors file of weights, with the Programs as JSON in its header."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from wgvk.compiler.program import Program
from wgvk.compiler.serial import dump_program, load_program
from wgvk.errors import FileError, UnsupportedError
from wgvk.files import FilePath, replacing, require_unchanged
from wgvk.layout.dtypes import Array, ScalarType

VERSION = 2
# By safetensors' names. A bfloat16 is held as its bits.
_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
Builders = dict[str, Callable[[], Program]]


def encode(programs: Mapping[str, Program]) -> tuple[str, dict[str, Array]]:
    """The methods as JSON, and the arrays that it names. Zeros are not stored."""
    names, arrays, zeros = dict[int, str](), dict[str, Array](), dict[str, tuple[int, ...]]()

    def name_array(array: Array) -> str:
        if id(array) not in names:
            require_unchanged(array)
            name = names[id(array)] = str(len(names))
            if array.view(f"u{array.itemsize}").any():
                arrays[name] = np.asarray(array, order="C")
            else:
                zeros[name] = array.shape
        return names[id(array)]

    methods = {name: dump_program(program, name_array) for name, program in programs.items()}
    return json.dumps({"methods": methods, "zeros": zeros}, separators=(",", ":")), arrays


def decode(text: str, arrays: Mapping[str, Array]) -> Builders:
    """The inverse of `encode`."""
    data, found = json.loads(text), dict[str, Array]()

    def find_array(name: str, dtype: ScalarType) -> Array:
        if name not in found:
            zero = np.zeros((), dtype.numpy)
            found[name] = (
                arrays[name] if name in arrays else np.broadcast_to(zero, data["zeros"][name])
            )
        if found[name].dtype != dtype.numpy:
            raise FileError(f"its tensor {name!r} is not {dtype}")
        require_unchanged(found[name])
        return found[name]

    return {name: partial(load_program, x, find_array) for name, x in data["methods"].items()}


def save(programs: Mapping[str, Program], path: FilePath) -> None:
    """Writes a file. Whatever goes wrong, one that was there before stays whole."""
    text, arrays = encode(programs)
    header = {"format": "wgvk", "version": str(VERSION), "model": text}
    header["crc32"] = _checksum(text, arrays)
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, header)
        except safetensors.SafetensorError as error:
            raise OSError(None, str(error)) from None


def is_archive(raw: Array) -> bool:
    """Whether a file starts as safetensors files do."""
    return raw[8:9].tobytes() == b"{"


def read(path: FilePath, raw: Array) -> Builders:
    """The methods of the file that is mapped as `raw`. Their weights stay in it."""
    header, tensors = map_tensors(path, raw)
    if header.get("format") != "wgvk":
        raise FileError("it holds weights and no model; load them into a module, and compile that")
    if int(header["version"]) > VERSION:
        raise UnsupportedError(
            f"it has format version {int(header['version'])}, and this wgvk reads up to {VERSION}; "
            "upgrade wgvk"
        )
    if int(header["version"]) < 1:
        raise FileError("it is damaged: there is no such format version")
    arrays = {name: array for name, (array, _) in tensors.items()}
    if _checksum(header["model"], arrays) != header["crc32"]:
        raise FileError("it is damaged: its checksum does not match")
    return decode(header["model"], arrays)


def map_tensors(path: FilePath, raw: Array) -> tuple[dict[str, str], dict[str, tuple[Array, str]]]:
    """The header of any safetensors file, and each tensor in `raw`, with its dtype's name."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header, names = file.metadata() or {}, file.offset_keys()
            layouts = [(part.get_dtype(), part.get_shape()) for part in map(file.get_slice, names)]
    except safetensors.SafetensorError as error:
        raise FileError(f"it is damaged or incomplete: {error}") from None
    # The library would copy each tensor. It has checked that they lie end to end.
    tensors, end = dict[str, tuple[Array, str]](), raw.size
    for name, (code, shape) in reversed(list(zip(names, layouts, strict=True))):
        if code not in _DTYPES:
            raise UnsupportedError(f"the tensor {name!r} has the dtype {code}")
        dtype = np.dtype(_DTYPES[code])
        start = end - math.prod(shape) * dtype.itemsize
        tensors[name] = raw[start:end].view(dtype).reshape(shape), code
        end = start
    return header, tensors


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array: Any = arrays[name]
        checksum = zlib.crc32(f"{name}{list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8), checksum)
    return str(checksum)
