"""Staging buffers: the kept memory through which a graph's inputs and outputs pass."""

import numpy as np

from wgvk.errors import ArgumentError
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.staging import Staging, Transfer
from wgvk.layout.dtypes import Array, ScalarTypeLike, convert_dtype
from wgvk.layout.meta import TensorMeta, as_sizes
from wgvk.runtime.allocation import Allocation


class StagingBuffer:
    """Contiguous elements that both the host and kernels can reach.

    Kernels see `allocation`. The copies to and from the host ride in the same submit as they do.
    """

    def __init__(self, dtype: ScalarTypeLike, numel: int, context: Context | None = None) -> None:
        meta = TensorMeta(as_sizes([numel]), convert_dtype(dtype))
        self.dtype, self.numel, self.context = meta.dtype, int(numel), context_or_default(context)
        self.allocation = Allocation(self.context, meta)
        self._staging = Staging(self.context.queue.fence)
        self._unsent: Transfer | None = None  # what the host has written, and kernels cannot see
        self._fetched: Transfer | None = None  # what kernels have written, on the host
        self._used_bytes = 0  # the most that have been written or fetched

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
            self.numel, self._unsent, self._fetched = numel, None, None

    def write(self, data: Array) -> None:
        """Replaces the first elements with `data`, which may have any strides and byte order."""
        if (nbytes := self._bytes_for(data.size)) < (self._unsent.nbytes if self._unsent else 0):
            self.flush()
        if nbytes % 4 and nbytes < self._used_bytes:  # a copy moves whole words
            words = np.empty(min(data.size + -nbytes % 4 // data.itemsize, self.numel), data.dtype)
            self.read(words)
            words[: data.size], data = data.reshape(-1), words
        if nbytes:
            self._used_bytes = max(self._used_bytes, nbytes)
            self._unsent = self._fetched = None
            self._unsent = self._staging.send(data).to(self.allocation.buffer)

    def read(self, into: Array) -> None:
        """Fills `into` from the first elements."""
        if self._fetched and self._fetched.nbytes >= self._bytes_for(into.size):
            self._fetched.read(into)
        elif self._bytes_for(into.size):
            self.flush()
            self.context.queue.enqueue_transfer(transfer := self.fetch(into.size))
            self.context.queue.wait()
            transfer.read(into)

    def flush(self) -> None:
        """Sends what the host has written, for a reader that is not a graph."""
        if self._unsent:
            self.context.queue.enqueue_transfer(self._unsent)
            self.context.queue.flush()
            self._unsent = None

    def start_run(self) -> Transfer | None:
        """The upload that must come before a run's kernels, if there is one."""
        self._fetched = None
        return self._unsent

    def fetch(self, numel: int) -> Transfer:
        """A download of the first elements."""
        self._used_bytes = max(self._used_bytes, self._bytes_for(numel))
        return self._staging.fetch(self.allocation.buffer, self._bytes_for(numel))

    def end_run(self, fetched: Transfer | None) -> None:
        """Notes that a run has taken the upload, and has ended with this download."""
        self._unsent, self._fetched = None, fetched

    def _bytes_for(self, numel: int) -> int:
        if numel > self.numel:
            raise ArgumentError(f"{numel} elements do not fit a staging buffer of {self.numel}")
        return numel * self.dtype.itemsize
