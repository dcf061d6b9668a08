"""ATen's byte copies to and from a mapped staging buffer."""

from __future__ import annotations

from enum import IntFlag
from typing import Any

import numpy as np

from wgvk.errors import ArgumentTypeError, StateError
from wgvk.layout.dtypes import Array, ScalarType, ScalarTypeLike, convert_dtype
from wgvk.runtime.host import HostTensor, as_host, dense
from wgvk.tensor.staging_buffer import StagingBuffer


class MemoryAccessType(IntFlag):
    """What the host means to do with a mapping."""

    READ = 1
    WRITE = 2


class MemoryMap:
    """A staging buffer's bytes, for a `with` block. What is written arrives when the block ends.

    The bytes are a copy, so an array that outlives the block never points into freed memory.
    """

    def __init__(
        self,
        buffer: StagingBuffer,
        access: MemoryAccessType = MemoryAccessType.READ | MemoryAccessType.WRITE,
    ) -> None:
        if not isinstance(buffer, StagingBuffer):
            raise ArgumentTypeError(
                f"a MemoryMap needs a StagingBuffer, not {type(buffer).__name__}"
            )
        self._buffer, self._writes = buffer, bool(access & MemoryAccessType.WRITE)
        self._elements: Array | None = None

    def __repr__(self) -> str:
        return f"<wgvk.MemoryMap of {self.nbytes} bytes>"

    def __enter__(self) -> MemoryMap:
        elements = np.empty(self._buffer.numel, self._buffer.dtype.numpy)
        self._buffer.read(elements)
        elements.flags.writeable = self._writes
        self._elements = elements
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        elements, self._elements = self._elements, None
        if self._writes and elements is not None and error is None:
            self._buffer.write(elements)

    @property
    def nbytes(self) -> int:
        """The size of the buffer."""
        return self._buffer.nbytes

    def data(self, dtype: ScalarTypeLike | None = None) -> Array:
        """The contents as a vector of `dtype`, by default the buffer's own."""
        if self._elements is None:
            raise StateError("a MemoryMap has data only inside its `with` block")
        kind = self._buffer.dtype if dtype is None else convert_dtype(dtype)
        whole = self.nbytes - self.nbytes % kind.itemsize
        return self._elements.view(np.uint8)[:whole].view(kind.numpy)


def memcpy_to_mapping(src: Any, dst_mapping: MemoryMap) -> None:
    """Copies a host tensor's bytes, in row-major order, as far as both reach."""
    host = as_host(src, "the source")
    target = _bytes_of(dst_mapping)
    raw = dense(host).reshape(-1).view(np.uint8)[: target.size]
    if not target.flags.writeable:
        raise StateError("this MemoryMap was opened for reading only")
    target[: raw.size] = raw != 0 if host.dtype is ScalarType.Bool else raw


def memcpy_from_mapping(src_mapping: MemoryMap, dst: Any) -> None:
    """Fills a host tensor's bytes, in row-major order, as far as both reach."""
    host = as_host(dst, "the destination", writable=True)
    elements = dense(host)
    raw = _bytes_of(src_mapping)[: elements.nbytes]
    target = elements.reshape(-1).view(np.uint8)[: raw.size]
    target[...] = raw != 0 if host.dtype is ScalarType.Bool else raw
    if elements is not host.array:
        host.array[...] = elements


def memcpy_to_mapping_uint8(src: Any, dst_mapping: MemoryMap) -> None:
    """Writes a bool tensor as bytes that are 0 or 1."""
    _require_bool(as_host(src, "the source"))
    memcpy_to_mapping(src, dst_mapping)


def memcpy_from_mapping_bool(src_mapping: MemoryMap, dst: Any) -> None:
    """Reads bytes into a bool tensor; any but 0 is true."""
    _require_bool(as_host(dst, "the destination"))
    memcpy_from_mapping(src_mapping, dst)


# The original's templates on the element type, which an array carries with it.
memcpy_to_mapping_impl = memcpy_to_mapping
memcpy_from_mapping_impl = memcpy_from_mapping


def _bytes_of(mapping: MemoryMap) -> Array:
    if not isinstance(mapping, MemoryMap):
        raise ArgumentTypeError(f"expected a MemoryMap, not {type(mapping).__name__}")
    return mapping.data(ScalarType.Byte)


def _require_bool(host: HostTensor) -> None:
    if host.dtype is not ScalarType.Bool:
        raise ArgumentTypeError(f"Invalid Data Type: expected bool, not {host.dtype}")
