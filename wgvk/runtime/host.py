"""NumPy arrays and CPU torch tensors, seen alike, without importing torch."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wgvk.errors import ArgumentTypeError
from wgvk.layout.dtypes import FLOAT8_MANTISSAS, Array, ScalarType, convert_dtype


class HostTensor(NamedTuple):
    """Elements in host memory. `array` holds bfloat16 as uint16, and quantized types as codes."""

    array: Array
    dtype: ScalarType
    quantization: tuple[float, int] | None = None


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_host(value: Any, role: str = "input tensor", writable: bool = False) -> HostTensor:
    """`value`'s elements, in its own memory if it is `writable`."""
    if isinstance(value, HostTensor):
        host = value
    elif is_torch_tensor(value):
        host = _from_torch(value, role, writable)
    elif isinstance(value, np.ma.MaskedArray):
        raise ArgumentTypeError(f"{role} is a masked array; fill it first, with .filled()")
    elif isinstance(value, np.ndarray | np.generic):
        array, dtype = np.asarray(value), convert_dtype(value.dtype)
        host = HostTensor(array.view(np.uint16) if dtype is ScalarType.BFloat16 else array, dtype)
    else:
        raise ArgumentTypeError(
            f"{role} must be a CPU tensor! Pass a NumPy array or a torch tensor, "
            f"not {type(value).__name__}"
        )
    if writable and (isinstance(value, np.generic) or not host.array.flags.writeable):
        raise ArgumentTypeError(f"{role} is read-only")
    steps = zip(host.array.shape, host.array.strides, strict=True)
    if writable and host.array.size and any(size > 1 and not stride for size, stride in steps):
        raise ArgumentTypeError(f"{role} is a broadcast, whose elements overlap")
    return host


def _from_torch(tensor: Any, role: str, writable: bool) -> HostTensor:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise ArgumentTypeError(
            f"{role} must be a CPU tensor! This one is {tensor.layout}, on {tensor.device}"
        )
    if tensor.is_nested or (writable and tensor.is_neg()):
        raise ArgumentTypeError(f"{role} is {'nested' if tensor.is_nested else 'a negated view'}")
    dtype, quantization = convert_dtype(tensor.dtype), None
    if writable:
        torch.autograd.graph.increment_version(tensor)  # so that autograd notices the write
    elif tensor.is_neg():
        tensor = tensor.resolve_neg()
    if dtype.is_quantized:
        if tensor.qscheme() != torch.per_tensor_affine:
            raise ArgumentTypeError(f"{role} is {tensor.qscheme()}; a vTensor has one scale")
        quantization = tensor.q_scale(), tensor.q_zero_point()
    if not tensor.data_ptr() and tensor.numel():
        raise ArgumentTypeError(
            f"{role} is a {type(tensor).__name__} that has no memory of its own"
        )
    return HostTensor(memory_of_torch(tensor, dtype), dtype, quantization)


def memory_of_torch(tensor: Any, dtype: ScalarType, sizes: Sequence[int] | None = None) -> Array:
    """A CPU tensor's elements, or with `sizes`, its memory as such a contiguous array."""
    return np.asarray(_TorchMemory(tensor, dtype, sizes))


class _TorchMemory:
    """Shows NumPy a tensor's memory. `Tensor.numpy` would leave it unable to be resized."""

    def __init__(self, tensor: Any, dtype: ScalarType, sizes: Sequence[int] | None) -> None:
        self._storage, size = tensor.untyped_storage(), dtype.itemsize
        is_dense = sizes is not None or tensor.is_contiguous()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or size, False),
            "shape": tuple(tensor.shape if sizes is None else sizes),
            "typestr": dtype.numpy.str,
            "strides": None if is_dense else tuple(n * size for n in tensor.stride()),
        }


def dense(host: HostTensor) -> Array:
    """The elements in row-major order and native byte order, copied only if they must be."""
    return np.asarray(host.array, host.dtype.numpy, order="C")


def to_numpy(array: Array, dtype: ScalarType) -> Array:
    """What a NumPy user gets for these elements: bfloat16 and float8 become float32."""
    if mantissa := FLOAT8_MANTISSAS.get(dtype):
        halves = (array.astype(np.uint16) & 127) << 10 - mantissa
        sizes = halves.view(np.float16).astype(np.float32) * (256 if mantissa == 3 else 1)
        return np.where(array & 127 == 127, np.nan, np.where(array > 127, -sizes, sizes))
    if dtype is not ScalarType.BFloat16:
        return array
    widened = array.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32)


def to_bfloat16(floats: Array) -> HostTensor:
    """Rounds to nearest even."""
    bits = np.where(np.isnan(floats), np.nan, floats).astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return HostTensor(np.asarray(rounded, np.uint16), ScalarType.BFloat16)


def new_torch_tensor(sizes: Sequence[int], dtype: ScalarType) -> tuple[Any, Array]:
    """An empty CPU tensor, and the array through which to fill it."""
    torch = sys.modules["torch"]
    kind = dtype.numpy.name if dtype.is_quantized else str(dtype)
    tensor = torch.empty(sizes, dtype=getattr(torch, kind), device="cpu")
    return tensor, memory_of_torch(tensor, dtype)


def to_torch(array: Array, dtype: ScalarType) -> Any:
    """A torch tensor with a copy of these elements."""
    tensor, elements = new_torch_tensor(array.shape, dtype)
    elements[...] = array
    return tensor
