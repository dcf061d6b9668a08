"""Staging: the mapped host buffers through which every array goes to or from the GPU."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import defaultdict
from itertools import pairwise

import numpy as np

from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.resources import Buffer, Fence, HostBuffer
from wgvk.gpu.workers import THREADS, workers
from wgvk.layout.dtypes import Array
from wgvk.locks import Lock

_BYTES_PER_THREAD = 1 << 20
_SMALLEST_BYTES = 4 << 10
# Uploads of one size wait for the GPU only when this much, or this many, are on their way.
_IN_FLIGHT_BYTES, _IN_FLIGHT_COUNT = 4 << 20, 64


class Transfer:
    """One array's trip. Its host buffer is lent to no other for as long as this object lives.

    Attributes:
        command: The copy between the host buffer and the GPU's, for the queue.
    """

    __slots__ = ("__weakref__", "_host", "command", "nbytes")
    command: BufferCopy

    def __init__(self, host: HostBuffer, nbytes: int) -> None:
        self._host, self.nbytes = host, nbytes

    def to(self, buffer: Buffer, offset: int = 0) -> Transfer:
        self.command = BufferCopy(self._host, buffer, self.nbytes + -self.nbytes % 4, 0, offset)
        return self

    def out_of(self, buffer: Buffer, offset: int = 0) -> Transfer:
        self.command = BufferCopy(buffer, self._host, self.nbytes + -self.nbytes % 4, offset)
        return self

    def read(self, into: Array) -> None:
        """Waits for a download that has been submitted, and copies it out."""
        copy_array(into, self.elements(into))

    def elements(self, like: Array) -> Array:
        """The first bytes of the host buffer, as an array of another's shape and type."""
        dtype = like.dtype if like.dtype.isnative else like.dtype.newbyteorder("=")
        return np.frombuffer(self._host.mapped(), dtype, math.prod(like.shape)).reshape(like.shape)


class Staging:
    """A pool of host buffers. A program that repeats itself gets the same ones each time."""

    def __init__(self, fence: Fence) -> None:
        self._fence, self._lock = fence, Lock()
        # For each direction and size, the buffers and their last borrowers.
        self._pools: dict[tuple[bool, int], dict[HostBuffer, weakref.ref[Transfer]]]
        self._pools = defaultdict(dict)

    def send(self, array: Array) -> Transfer:
        """An upload of an array with any strides, which is free to change on return."""
        transfer = self._lend(array.nbytes, write=True)
        copy_array(transfer.elements(array), array)
        return transfer

    def fetch(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Transfer:
        """A download."""
        return self._lend(nbytes, write=False).out_of(buffer, offset)

    def _lend(self, nbytes: int, write: bool) -> Transfer:
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BYTES)
        size = size if size <= 4 * _IN_FLIGHT_BYTES else nbytes + -nbytes % _IN_FLIGHT_BYTES
        with self._lock:
            pool = self._pools[write, size]
            busy: list[HostBuffer] = []
            for host, borrower in pool.items():
                if borrower() is None:
                    if not write or host.submission <= self._fence.completed:
                        break
                    busy.append(host)
            else:
                if len(busy) >= min(max(_IN_FLIGHT_BYTES // size, 2), _IN_FLIGHT_COUNT):
                    host = min(busy, key=lambda host: host.submission)
                else:
                    self._drop_outgrown(write, size)
                    host = HostBuffer(self._fence, size, write)
            pool[host] = weakref.ref(transfer := Transfer(host, nbytes))
            return transfer

    def _drop_outgrown(self, write: bool, size: int) -> None:
        """Large sizes are many, so growing inputs would leave a buffer of each behind."""
        for key in [x for x in self._pools if x[0] == write and 4 * _IN_FLIGHT_BYTES < x[1] < size]:
            del self._pools[key]


def copy_array(dst: Array, src: Array) -> None:
    """`dst[...] = src`, on several threads if it is large: one cannot fill a PCIe link."""
    _copy(dst, src, min(dst.nbytes // _BYTES_PER_THREAD, THREADS))


def prefault(array: Array) -> None:
    """Has the system map a large new array's pages, which would slow the first write to each."""
    if array.nbytes >= 2 * _BYTES_PER_THREAD:
        pages = array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
        _copy(pages, np.zeros_like(pages), min(array.nbytes // _BYTES_PER_THREAD, THREADS))


def _copy(dst: Array, src: Array, threads: int) -> None:
    if threads < 2:
        dst[...] = src
        return
    if dst.flags.c_contiguous and src.flags.c_contiguous:
        dst, src = dst.reshape(-1), src.reshape(-1)
    dim = next((d for d, size in enumerate(dst.shape) if size >= threads), 0)
    dst, src = dst.swapaxes(0, dim), src.swapaxes(0, dim)
    first, *rest = (
        slice(*e) for e in pairwise(len(dst) * k // threads for k in range(threads + 1))
    )
    jobs = [workers("copy").submit(dst.__setitem__, part, src[part]) for part in rest]
    try:
        dst[first] = src[first]
    finally:  # the other threads must be out of a mapping before it can go
        for job in jobs:
            job.result()
