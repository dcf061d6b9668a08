"""The GGUF container: typed settings, and tensors that are used where they lie in the file."""

import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from wgvk.decoder.description import Weight
from wgvk.errors import FileError, UnsupportedError
from wgvk.files import map_file
from wgvk.layout.dtypes import Array
from wgvk.ops.quantized.blocks import FLOATS, FORMATS

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# By ggml's numbers. Those that wgvk lacks are here to be named.
_TYPES = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - -
    MXFP4 NVFP4"""
_MOST_ENTRIES = 1 << 16  # settings, or tensors
_MOST_STRINGS, _MOST_TEXT_BYTES = 1 << 21, 1 << 26
_SPLIT = re.compile(r"-(\d{5})(-of-\d{5}\.gguf)$")


class Container(NamedTuple):
    """A model's settings and tensors. A tensor of more than two dims is a matrix of its rows."""

    settings: dict[str, Any]
    tensors: dict[str, Weight]


def is_gguf(raw: Array) -> bool:
    return raw[:4].tobytes() == b"GGUF"


def read_container(path: str) -> Container:
    """Reads a file, or all parts of a split one, given any of them."""
    whole = _Reader(map_file(path)).container()
    if (count := whole.settings.get("split.count", 1)) <= 1:
        return whole
    if not _SPLIT.search(path):
        raise FileError(
            f"it is one of {count} parts, so its name must end as -00001-of-{count:05}.gguf"
        )
    whole, *others = (
        _Reader(map_file(_SPLIT.sub(rf"-{number:05}\2", path))).container()
        for number in range(1, count + 1)
    )
    for part in others:
        whole.tensors.update(part.tensors)
    if len(whole.tensors) != whole.settings.get("split.tensors.count"):
        raise FileError("its parts do not belong together")
    return whole


class _Reader:
    def __init__(self, raw: Array) -> None:
        self._raw, self._bytes, self._at = raw, raw.data, 4
        self._strings_left, self._text_left = _MOST_STRINGS, _MOST_TEXT_BYTES

    def container(self) -> Container:
        if not is_gguf(self._raw):
            raise FileError("it is no GGUF file")
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version % 65536 == 0 else f"of version {version}"
            raise UnsupportedError(f"it is {kind}; wgvk reads little-endian GGUF, versions 2 and 3")
        tensor_count, setting_count = self._number("Q"), self._number("Q")
        if max(tensor_count, setting_count) > _MOST_ENTRIES:
            raise FileError(f"it claims {tensor_count} tensors and {setting_count} settings")
        settings = {self._string(): self._value(self._number("I")) for _ in range(setting_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", 32)
        start = self._at + -self._at % alignment
        tensors = {name: self._tensor(name, start, *rest) for name, *rest in entries}
        if len(tensors) < len(entries) or sum(x.data.nbytes for x in tensors.values()) > len(
            self._raw
        ):
            raise FileError("two of its tensors have the same name or the same bytes")
        return Container(settings, tensors)

    def _entry(self) -> tuple[Any, ...]:
        name = self._string()
        if not 1 <= (rank := self._number("I")) <= 4:
            raise FileError(f"the tensor {name!r:.80} has {rank} dims")
        return name, [self._number("Q") for _ in range(rank)], self._number("I"), self._number("Q")

    def _tensor(self, name: str, start: int, sizes: list[int], kind: int, offset: int) -> Weight:
        format = dict(enumerate(_TYPES.split())).get(kind, "-").replace("-", f"number {kind}")
        if format not in FLOATS and format not in FORMATS:
            raise UnsupportedError(
                f"the tensor {name!r:.80} has the format {format}; wgvk reads "
                + ", ".join([*FLOATS, *FORMATS])
            )
        weights, nbytes = FORMATS[format][:2] if format in FORMATS else (1, FLOATS[format].itemsize)
        if sizes[0] % weights or 0 in sizes:
            raise FileError(f"the tensor {name!r:.80} of {format} has the sizes {sizes}")
        self._at = start + offset
        data = self._array(
            Weight(self._raw, format).dtype.numpy, math.prod(sizes) // weights * nbytes
        )
        return Weight(data.reshape(math.prod(sizes[1:]), -1) if sizes[1:] else data, format)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind, count = self._number("I"), self._number("Q")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        dtype = np.dtype("<" + self._code(kind))
        return self._array(dtype, count * dtype.itemsize)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise FileError(f"a setting has the unknown type {kind}")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self._bytes, self._take(struct.calcsize("<" + code)))[
            0
        ]

    def _string(self) -> str:
        start = self._take(length := self._number("Q"))
        self._strings_left, self._text_left = self._strings_left - 1, self._text_left - length
        if self._strings_left < 0 or self._text_left < 0:
            raise FileError("its header holds more text than any vocabulary")
        return str(self._bytes[start : self._at], "utf-8", "replace")

    def _array(self, dtype: np.dtype[Any], nbytes: int) -> Array:
        return self._raw[self._take(nbytes) : self._at].view(dtype)

    def _take(self, nbytes: int) -> int:
        start, self._at = self._at, self._at + nbytes
        if self._at > len(self._raw):
            raise FileError(
                f"it ends after {len(self._raw):,} bytes, and should go on; download it again"
            )
        return start
