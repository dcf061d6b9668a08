"""Element types, and how each is stored."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgvk.errors import ArgumentTypeError, UnsupportedError

Array = NDArray[Any]


class ScalarType(IntEnum):
    """The element type of a tensor. Those from Long on live in buffers only."""

    Byte = 0
    Char = 1
    Int = 2
    Bool = 3
    Half = 4
    Float = 5
    QInt8 = 6
    QUInt8 = 7
    QInt32 = 8
    Long = 9
    Short = 10
    BFloat16 = 11
    Double = 12
    UInt16 = 13
    UInt32 = 14
    Float8E4M3FN = 15
    Float8E5M2 = 16

    def __str__(self) -> str:
        return _FORMATS[self].name

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same bits. For a float that NumPy lacks, it is unsigned."""
        return _FORMATS[self].numpy

    @property
    def itemsize(self) -> int:
        """Bytes per element."""
        return _FORMATS[self].numpy.itemsize

    @property
    def texel_format(self) -> str | None:
        """The format of a texture that holds this type, if one can."""
        return _FORMATS[self].texel_format

    @property
    def wgsl(self) -> str:
        """The WGSL type in which kernels compute on this type."""
        return _FORMATS[self].wgsl

    @property
    def is_floating_point(self) -> bool:
        """Whether this is Half, BFloat16, Float or Double."""
        return self.wgsl in ("f32", "f64")

    @property
    def is_storage_only(self) -> bool:
        """Whether it can only be moved and converted. Kernels hold its bits in an i32."""
        return self >= ScalarType.UInt16

    @property
    def is_quantized(self) -> bool:
        """Whether elements are integer codes that go with a scale and a zero point."""
        return self in (ScalarType.QInt8, ScalarType.QUInt8, ScalarType.QInt32)


class _Format(NamedTuple):
    name: str
    numpy: np.dtype[Any]
    wgsl: str
    texel_format: str | None = None


_FORMATS = {
    ScalarType.Byte: _Format("uint8", np.dtype("u1"), "i32", "rgba8uint"),
    ScalarType.Char: _Format("int8", np.dtype("i1"), "i32", "rgba8sint"),
    ScalarType.Int: _Format("int32", np.dtype("i4"), "i32", "rgba32sint"),
    ScalarType.Bool: _Format("bool", np.dtype("?"), "bool", "rgba8sint"),
    ScalarType.Half: _Format("float16", np.dtype("f2"), "f32", "rgba16float"),
    ScalarType.Float: _Format("float32", np.dtype("f4"), "f32", "rgba32float"),
    ScalarType.QInt8: _Format("qint8", np.dtype("i1"), "i32", "rgba8sint"),
    ScalarType.QUInt8: _Format("quint8", np.dtype("u1"), "i32", "rgba8uint"),
    ScalarType.QInt32: _Format("qint32", np.dtype("i4"), "i32", "rgba32sint"),
    ScalarType.Long: _Format("int64", np.dtype("i8"), "i64"),
    ScalarType.Short: _Format("int16", np.dtype("i2"), "i32"),
    ScalarType.BFloat16: _Format("bfloat16", np.dtype("u2"), "f32"),
    ScalarType.Double: _Format("float64", np.dtype("f8"), "f64"),
    ScalarType.UInt16: _Format("uint16", np.dtype("u2"), "i32"),
    ScalarType.UInt32: _Format("uint32", np.dtype("u4"), "i32"),
    ScalarType.Float8E4M3FN: _Format("float8_e4m3fn", np.dtype("u1"), "i32"),
    ScalarType.Float8E5M2: _Format("float8_e5m2", np.dtype("u1"), "i32"),
}
FLOAT8_MANTISSAS = {ScalarType.Float8E4M3FN: 3, ScalarType.Float8E5M2: 2}
_BY_NAME = {row.name: dtype for dtype, row in _FORMATS.items()}
_BY_NUMPY = {row.numpy: dtype for dtype, row in _FORMATS.items() if row.numpy.name == row.name}
_BY_NUMBER = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"]))
_BY_NUMBER |= {7: "float64", 11: "bool", 12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16"}

type ScalarTypeLike = Any  # a ScalarType, a NumPy or torch dtype, or a name


def convert_dtype(dtype: ScalarTypeLike) -> ScalarType:
    """The ScalarType for a NumPy dtype of either byte order, a torch dtype or a name."""
    if isinstance(dtype, ScalarType):
        return dtype
    if isinstance(dtype, np.dtype) and dtype in _BY_NUMPY:  # NumPy is slow to give a name
        return _BY_NUMPY[dtype]
    spelled = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    name = str(dtype).removeprefix("torch.") if spelled else None
    if name not in _BY_NAME and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = None
    if name not in _BY_NAME:
        raise ArgumentTypeError(
            f"Not a supported Vulkan ScalarType! Got {dtype}; supported are {', '.join(_BY_NAME)}"
        )
    return _BY_NAME[name]


def dtype_numbered(number: int) -> ScalarType:
    """The dtype with a number of PyTorch's, which ExecuTorch shares. Codes count as integers."""
    if number not in _BY_NUMBER:
        raise UnsupportedError(f"PyTorch's scalar type {number} is none of {', '.join(_BY_NAME)}")
    return _BY_NAME[_BY_NUMBER[number]]


def is_bitw8(dtype: ScalarTypeLike) -> bool:
    """Whether `dtype` is an 8-bit integer type. Bool is not one."""
    dtype = convert_dtype(dtype)
    return dtype.itemsize == 1 and dtype is not ScalarType.Bool and not dtype.is_storage_only
