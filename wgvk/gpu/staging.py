"""Staging buffers: the kept memory through which a graph's inputs and outputs pass."""

import math

import numpy as np

from wgvk.errors import ArgumentError
from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.memory import Allocation
from wgvk.gpu.resources import MAPPABLE, HostBuffer
from wgvk.gpu.transfer import copy_array, whole_words
from wgvk.layout.dtypes import Array, ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.meta import TensorMeta, as_sizes


class StagingBuffer:
    """Contiguous elements that both the host and kernels can reach.

    Kernels see `allocation`. The host sees a mapped twin for each direction, and the copies
    between them ride in the same submit as the kernels. Where host and GPU share their memory, the
    host maps `allocation` itself.
    """

    def __init__(self, dtype: ScalarTypeLike, numel: int, context: Context | None = None) -> None:
        meta = TensorMeta(as_sizes([numel]), convert_dtype(dtype))
        self.dtype, self.numel, self.context = meta.dtype, int(numel), context_or_default(context)
        self.allocation = Allocation(self.context, meta)
        self.is_direct = self.context.traits.shares_memory
        if self.is_direct:
            self.allocation.usage = MAPPABLE
        self._twins: dict[bool, HostBuffer] = {}
        self._unsent_bytes = 0  # written by the host, and not yet on their way
        self._fetched_bytes = 0  # of the read twin, that match what kernels see

    def __repr__(self) -> str:
        return f"<wgvk.StagingBuffer of {self.numel} {self.dtype}>"

    @property
    def nbytes(self) -> int:
        """The size of the elements."""
        return self.numel * self.dtype.itemsize

    def reserve(self, numel: int) -> None:
        """Makes room for `numel` elements. Growing discards the contents."""
        if numel > self.numel:
            self.allocation.reserve(TensorMeta((numel,), self.dtype))
            self.numel, self._twins = numel, {}
            self._unsent_bytes = self._fetched_bytes = 0

    def write(self, data: Array) -> None:
        """Replaces the first elements with `data`, which may have any strides and byte order."""
        nbytes = self._bytes_for(data.size)
        if self.is_direct:
            return self._copy_directly(data, write=True)
        if self._unsent_bytes > nbytes:
            self.flush()
        copy_array(self._elements(True, data.shape), data)
        self._unsent_bytes, self._fetched_bytes = nbytes, 0

    def read(self, into: Array) -> None:
        """Fills `into` from the first elements."""
        nbytes = self._bytes_for(into.size)
        if self.is_direct:
            return self._copy_directly(into, write=False)
        if self._fetched_bytes < nbytes:
            self.flush()
            self.context.queue.enqueue([self.fetch_command(nbytes)])
            self.context.queue.wait()
            self._fetched_bytes = nbytes
        copy_array(into, self._elements(False, into.shape))

    def flush(self) -> None:
        """Sends what the host has written, for a reader that is not a graph."""
        if self._unsent_bytes:
            self.context.queue.enqueue([self.send_command()])
            self.context.queue.flush()
            self._unsent_bytes = 0

    @property
    def unsent_bytes(self) -> int:
        """What the host has written, and kernels cannot see yet."""
        return self._unsent_bytes

    def send_command(self) -> BufferCopy:
        """Shows kernels what the host has written."""
        nbytes = whole_words(self._unsent_bytes)
        return BufferCopy(self._twin(True), self.allocation.buffer, nbytes)

    def fetch_command(self, nbytes: int) -> BufferCopy:
        """Shows the host what kernels have written."""
        return BufferCopy(self.allocation.buffer, self._twin(False), whole_words(nbytes))

    def note_run(self, fetched_bytes: int) -> None:
        """Notes that kernels have run, between the send command and a fetch command."""
        self._unsent_bytes, self._fetched_bytes = 0, fetched_bytes

    def _copy_directly(self, array: Array, write: bool) -> None:
        queue = self.context.queue
        with queue.lock:
            raw = queue.map(self.allocation.buffer, write)
            elements = elements_in(raw, self.dtype, array.shape)
            copy_array(*((elements, array) if write else (array, elements)))
            queue.unmap()

    def _bytes_for(self, numel: int) -> int:
        if numel > self.numel:
            raise ArgumentError(f"{numel} elements do not fit a staging buffer of {self.numel}")
        return numel * self.dtype.itemsize

    def _twin(self, write: bool) -> HostBuffer:
        if write not in self._twins:
            self._twins[write] = HostBuffer(self.context.device, self.allocation.nbytes, write)
        return self._twins[write]

    def _elements(self, write: bool, shape: tuple[int, ...]) -> Array:
        return elements_in(self._twin(write).mapped(), self.dtype, shape)


def elements_in(raw: Array, dtype: ScalarType, shape: tuple[int, ...]) -> Array:
    """The array that the first bytes of a mapping hold."""
    return np.frombuffer(raw, dtype.numpy, math.prod(shape)).reshape(shape)
